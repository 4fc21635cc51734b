"""Llama 3.2 Vision: up to four tiles that are encoded together. The language model reads them by cross-attention."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling, new

from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, squares
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import MAX_SCALED_SIDE, MAX_TILES, HfConfigs, PatchConv, Projector, TokenLimits
from pyllama.core.vision.scaling import pixels_of, scaled
from pyllama.core.weights import Layer, Matrix, Table, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import GgmlType, Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Floats, Shape

_TOKEN = "v.token_embd.image"  # the language model's embedding of <|image|>, which follows the patches
_PADDED_TO = 8  # a tile's rows. The padding is attended to, so it is part of the model.
_OUTER_EPSILON = 1e-5  # of the norms around the local layers


@dataclass(frozen=True, eq=False)
class _CrossAttended(ImageChunk):
    is_cross_attended = True


class MllamaProjector(Projector):
    """The last `n_global` layers are gated. All layers see all tiles, and blank ones up to `max_tiles` too."""

    name = "mllama"
    hf_classes = ("MllamaForConditionalGeneration",)
    hf_parts = ("vision_model.", "multi_modal_projector.")
    hf_layers = "transformer.layers"
    hf_defaults = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_global_layers": 8}
    hf_defaults |= {"attention_heads": 16, "image_size": 448, "patch_size": 14, "hidden_act": "gelu", "norm_eps": 1e-5}
    hf_defaults |= {"max_num_tiles": 4, "intermediate_layers_indices": [3, 7, 15, 23, 30]}
    fixed_types = {r"p(re|ost)_tile_position_embd\.weight": GgmlType.F32}
    exact_gelu = takes_limits = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.max_tiles = metadata.count("clip.vision.max_num_tiles", limit=MAX_TILES)
        self.n_local = self.n_layer - metadata.integer("clip.vision.global.block_count")
        features = metadata.numbers("clip.vision.feature_layer").tolist()  # how many layers each has been through
        if not 0 < self.n_local <= self.n_layer or not all(1 <= one <= self.n_local for one in features):
            raise ModelFileError("clip.vision.global.block_count or feature_layer does not fit clip.vision.block_count")
        if self.image_size % self.patch or self.image_size * self.max_tiles > MAX_SCALED_SIDE:
            raise ModelFileError(f"tiles must be whole patches, and at most {MAX_SCALED_SIDE} pixels side by side")
        self.features, self.tile_rows = [int(one) for one in features], self.side**2 + 1
        counts = range(1, self.max_tiles + 1)
        self.grids = [(rows, columns) for rows in counts for columns in counts if rows * columns <= self.max_tiles]

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        """The image goes at the top left of the black canvas that enlarges it least, or else shrinks it least."""
        most = max((limits.max_tokens - 1) // self.tile_rows, 1) if limits.max_tokens else self.max_tiles
        size, (width, height) = self.image_size, image.size

        def misfit(grid: tuple[int, int]) -> tuple[bool, float, int]:
            scale = min(grid[0] * size / height, grid[1] * size / width)
            return scale < 1, scale if scale >= 1 else -scale, math.prod(grid)

        rows, columns = min((grid for grid in self.grids if math.prod(grid) <= most), key=misfit)
        across, down = min(max(width, size), columns * size), min(max(height, size), rows * size)
        if across / width < down / height:
            down = min(int(height * (across / width)), down)
        else:
            across = min(int(width * (down / height)), across)
        canvas = new("RGB", (columns * size, rows * size))
        canvas.paste(scaled(image, across, down, Resampling.BILINEAR))
        return [_CrossAttended((pixels_of(canvas),), (1, rows * columns * self.tile_rows + 1))]

    def forward(self, g: VisionBuilder) -> Tensor:
        """Its rows are those of the image's tiles, of the blank tiles, and then of all the tiles' padding."""
        rows, columns = (count // self.side for count in g.grid)
        first_tile = (self.grids.index((rows, columns)) + 1) * self.max_tiles  # in the tables, which go by grid
        n_real, n_padding = rows * columns * self.tile_rows, -self.tile_rows % _PADDED_TO
        tiles = first_tile + np.arange(self.max_tiles)
        x = self.norm(self._embedded(g, tiles), g["v.pre_ln"], _OUTER_EPSILON)
        x = _above(x, g.loaded(np.zeros((self.max_tiles * n_padding, self.n_embd))))
        stops = np.where(np.arange(x.shape[0]) < n_real, x.shape[0], n_real)  # blank rows do not see each other
        layers, states = list(g.layers(self.n_layer)), [x]
        for w in layers[: self.n_local]:
            states.append(self._gated_block(g, w, states[-1], stops))
        of_rows = np.concatenate([tiles.repeat(self.tile_rows), tiles.repeat(n_padding)])
        x = self.norm(states[-1], g["v.post_ln"], _OUTER_EPSILON) + _gated_rows(g, "v.post_tile_position_embd", of_rows)
        for w in layers[self.n_local :]:
            x = self._gated_block(g, w, x, stops)
        features = (g.take(one, np.arange(n_real)) for one in (x, *(states[depth] for depth in self.features)))
        return g.linear(reduce(ops.concat, features), g["mm.0"])

    def _embedded(self, g: VisionBuilder, tiles: Array) -> Tensor:
        """Each tile's class token and patches, with their positions."""
        patches, first = g.linear(g.patches, g["v.patch_embd"]), g.weights.values("v.class_embd")
        count, own = patches.shape[0], squares(g.grid, self.side).reshape(-1, self.side**2)
        order = np.full((self.max_tiles, self.side**2), count)  # the row of zeros
        order[: len(own)] = own
        x = g.take(_above(patches, ops.affine(first, 0)), order)
        x = x + _gated_rows(g, "v.pre_tile_position_embd", tiles.repeat(self.side**2))
        with_class = np.insert(np.arange(order.size).reshape(order.shape), 0, order.size, axis=1)
        places = np.arange(self.tile_rows)
        within = g.take(g.weights.values("v.position_embd.weight"), np.tile(places, self.max_tiles))
        x = g.take(_above(x, first), with_class) + ops.affine(within, 1 - _gate(g.weights, "v.tile_position_embd.gate"))
        return x + _gated_rows(g, "v.tile_position_embd", tiles[:, None] * self.tile_rows + places)

    def _gated_block(self, g: VisionBuilder, w: Layer, x: Tensor, stops: Array) -> Tensor:
        q, k, v = self.qkv(g, w, self.norm(x, w.ln1))
        x = x + ops.affine(g.linear(g.attend(q, k, v, stops=stops), w.attn_out), _gate(w, "attn_gate"))
        return x + ops.affine(self.ffn(g, w, self.norm(x, w.ln2)), _gate(w, "ffn_gate"))

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        return np.vstack([*tiles, w.values(_TOKEN).numpy()])

    def tower_weights(self) -> Weights:
        width, n_grids, positions = self.n_embd, len(self.grids) + 1, "vision_model.gated_positional_embedding"
        weights: Weights = {
            "v.patch_embd": PatchConv(width, 3, self.patch, hf="vision_model.patch_embedding", keep_f32=True),
            "v.class_embd": Values((width,), hf="vision_model.class_embedding", hf_suffix=""),
            "v.position_embd.weight": Values((self.tile_rows, width), hf=positions, hf_suffix=".embedding"),
            **{f"v.{at}_ln": Vector(width, hf=f"vision_model.layernorm_{at}", bias=True) for at in ("pre", "post")},
        }
        for name, hf, table, each in (
            ("pre_tile", "vision_model.pre_tile_positional_embedding", "embedding", self.max_tiles),
            ("post_tile", "vision_model.post_tile_positional_embedding", "embedding", self.max_tiles),
            ("tile", positions, "tile_embedding", self.max_tiles * self.tile_rows),
        ):
            weights[f"v.{name}_position_embd.gate"] = Values((1,), hf=hf, hf_suffix=".gate")
            weights[f"v.{name}_position_embd"] = Table(
                n_grids * each, width, hf=f"{hf}.{table}", hf_shape=(n_grids, each * width), from_hf=np.ravel
            )
        return weights

    def layer_weights(self, layer: int) -> Weights:
        width, gated = self.n_embd, ("attn", "ffn") if layer >= self.n_local else ()
        return super().layer_weights(layer) | {
            "ln1": Vector(width, hf="input_layernorm", bias=True),
            "attn_out": Matrix(width, width, hf="self_attn.o_proj"),
            "ln2": Vector(width, hf="post_attention_layernorm", bias=True),
            **{f"{part}_gate": Values((1,), hf=f"gate_{part}", hf_suffix="") for part in gated},
        }

    def projection_weights(self) -> Weights:
        columns, arrange = self.n_embd * (1 + len(self.features)), partial(_by_layer, width=self.n_embd)
        return {
            "mm.0": Matrix(self.n_out, columns, hf="multi_modal_projector", from_hf=arrange, bias=True),
            _TOKEN: Values((self.n_out,)),
        }

    def declared_name(self, hf_name: str) -> str | None:
        """The global layers are numbered on from the local ones."""
        name = super().declared_name(hf_name)
        return name and re.sub(
            r"global_transformer\.layers\.(\d+)", lambda found: f"{self.hf_layers}.{self.n_local + int(found[1])}", name
        )

    @classmethod
    def token_rows_from_hf(cls, config: Metadata) -> Mapping[str, tuple[str | int, ...]]:
        return {_TOKEN: (config.integer("image_token_index", 128256),)}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        vision, tiles, layers = hf.vision, hf.vision.count("max_num_tiles"), hf.vision["intermediate_layers_indices"]
        require_setting(hf.preprocessor, "max_image_tiles", tiles)
        require_setting(hf.preprocessor, "resample", int(Resampling.BILINEAR))
        require_setting(section(hf.preprocessor, "size"), "height", vision.count("image_size"))
        n_local, n_global = vision.count("num_hidden_layers"), vision.integer("num_global_layers")
        if not isinstance(layers, list) or not all(
            type(one) is int and 1 <= one < min(n_local, 2**30) for one in layers
        ):
            raise ModelFileError("intermediate_layers_indices must be a list of the encoder's layers, after the first")
        usual = {"num_attention_heads": vision.count("attention_heads"), "layer_norm_eps": vision.number("norm_eps")}
        return super().keys_from_hf(hf._replace(vision=Metadata(usual | dict(vision)))) | {
            "vision.block_count": n_local + n_global,
            "vision.global.block_count": n_global,
            "vision.max_num_tiles": tiles,
            "vision.feature_layer": np.array(layers, np.int32),  # these layers' inputs, as in the authors' code
        }


def _above(upper: Tensor, lower: Tensor) -> Tensor:
    return ops.concat(upper.reshape(1, -1), lower.reshape(1, -1)).reshape(-1, upper.shape[1])


def _gate(w: Layer, name: str) -> float:
    """1 where there is none."""
    return math.tanh(gate.numpy().item()) if (gate := w.tensor(name)) else 1.0


def _gated_rows(g: VisionBuilder, table: str, rows: Array) -> Tensor:
    return ops.affine(g.take(g[table].weight, rows), _gate(g.weights, f"{table}.gate"))


def _by_layer(values: Floats, width: int) -> Floats:
    """A checkpoint's projection reads the intermediate layers element by element, and not one after another."""
    if values.ndim == 1:  # its bias
        return values
    rest = values[:, width:].reshape(len(values), width, -1).swapaxes(1, 2)
    return np.hstack([values[:, :width], rest.reshape(len(values), -1)])
