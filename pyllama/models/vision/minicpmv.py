"""MiniCPM-V: SigLIP on the whole image and on slices of it, each in its own shape.

Up to 4.5, a resampler's queries attend to the patches. Later models merge squares of patches, in the encoder and after.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from pyllama.core.hparams import MAX_LAYERS
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, squares
from pyllama.core.vision.chunk import IMAGE_NUMBER, ImageChunk, Pixels
from pyllama.core.vision.projector import (
    MAX_TILE_SIDE,
    MAX_TILES,
    HfConfigs,
    Projector,
    TokenLimits,
    extent_of,
    table_side,
)
from pyllama.core.vision.scaling import grids_of, pixels_of, scaled, tiles_of
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Floats, Shape

_USUAL_SLICES = 9
_HEAD = 128  # the width of the resampler's
_MERGER, _MARKS, _START = "v.vit_merger", "v.tok_embd_sep", "v.token_embd.img_start"
_IMAGE_END, _SLICE, _SLICE_END, _NEWLINE, _IMAGE = range(5)  # the rows of _MARKS, and then _START


def _rounded(length: float, step: int) -> int:
    return max(round(length / step), 1) * step


def _slice_grid(width: int, height: int, size: int, most: int) -> tuple[int, int]:
    """Columns and rows, in the nearest proportion, of about as many slices as the image has the pixels for."""
    if (needed := min(math.ceil(width * height / size**2), most)) <= 1:
        return 1, 1
    grids = grids_of(max(needed - 1, 2), min(needed + 1, most))
    return min(grids, key=lambda grid: (abs(math.log(width / height) - math.log(grid[0] / grid[1])), -grid[1]))


class Sliced(Projector):
    """What all versions share: the slices, and a table of positions from which each patch takes the nearest before."""

    takes_limits = True
    merge = 1  # patches to the side of a token

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        metadata.count("clip.vision.image_size", limit=MAX_TILE_SIDE * self.patch)
        self.table_side = table_side(metadata, shapes)
        self.max_slices = metadata.count("clip.vision.max_slice_nums", _USUAL_SLICES, limit=MAX_TILES)

    def token_grid(self, width: int, height: int) -> tuple[int, int]:
        return height // (self.patch * self.merge), width // (self.patch * self.merge)

    def _size(self, width: float, height: float) -> tuple[int, int]:
        """In that proportion, with about the pixels of a square of the usual size."""
        ratio, step = width / height, self.patch * self.merge
        height = int(self.image_size / math.sqrt(ratio))
        return _rounded(int(height * ratio), step), _rounded(height, step)

    def cut(self, image: Image, limits: TokenLimits) -> tuple[Pixels, list[list[Pixels]]]:
        """The whole image, and its slices row by row."""
        size = self._size(*image.size)
        whole, spare = (
            pixels_of(scaled(image, *size)),
            (limits.max_tokens or math.inf) - math.prod(self.token_grid(*size)),
        )
        for most in range(self.max_slices, 1, -1):
            across, down = _slice_grid(*image.size, self.image_size, most)
            width, height = self._size(_rounded(image.width, across) / across, _rounded(image.height, down) / down)
            if across * down > 1 and across * down * math.prod(self.token_grid(width, height)) <= spare:
                return whole, tiles_of(scaled(image, across * width, down * height), width, height)
        return whole, []

    def marked(self, image: Image, limits: TokenLimits, mark: str = "slice") -> list[str | ImageChunk]:
        def between(mark: str, pixels: Pixels) -> list[str | ImageChunk]:
            return [f"<{mark}>", ImageChunk((pixels,), self.token_grid(*pixels.shape[1::-1])), f"</{mark}>"]

        whole, rows = self.cut(image, limits)
        parts = between("image", whole)
        for at, row in enumerate(rows):
            parts += ["\n"] * (at > 0) + [part for pixels in row for part in between(mark, pixels)]
        return parts

    def embedded(self, g: VisionBuilder) -> Tensor:
        rows, columns = (np.arange(n) * self.table_side // n for n in g.grid)
        places = g.take(g["v.position_embd"].weight, np.add.outer(rows * self.table_side, columns))
        return g.linear(g.patches, g["v.patch_embd"]) + places

    def tower_weights(self) -> Weights:
        table = Values((self.table_side**2, self.n_embd), hf="vision_model.embeddings.position_embedding")
        return super().tower_weights() | {"v.position_embd.weight": table}


class Resampler(Sliced):
    name = "resampler"

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        require_setting(metadata, "clip.minicpmv_version", 2, 0, 3, 4, 5, 6, 100045)
        self.is_first = metadata.integer("clip.minicpmv_version", 2) <= 2  # MiniCPM-Llama3-V 2.5
        self.n_queries, self.n_out = (extent_of(metadata, shapes, "resampler.query", "", axis) for axis in (-2, -1))
        while f"v.blk.{self.n_layer}.ln1.weight" in shapes:  # the first converter counted one too few
            self.n_layer += 1
        if self.n_out % _HEAD:
            raise ModelFileError(f"the resampler's width is {self.n_out}, but its heads' is {_HEAD}")

    def token_grid(self, width: int, height: int) -> tuple[int, int]:
        return 1, self.n_queries

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        parts = self.marked(image, limits, "image" if self.is_first else "slice")
        return [*parts[:3], "<slice>", *parts[3:], "</slice>"] if self.is_first and parts[3:] else parts

    def forward(self, g: VisionBuilder) -> Tensor:
        pairs, (rows, columns) = self.n_out // 4, np.indices(g.grid).reshape(2, -1, 1)
        angles = (places * 10000.0 ** (-np.arange(pairs) / pairs) for places in (columns, rows))
        positions = g.loaded(np.hstack([wave(own) for own in angles for wave in (np.sin, np.cos)]))
        queries = self.norm(g.weights.values("resampler.query"), g["resampler.ln_q"])
        x = self.norm(g.linear(self.encoded(g), g["resampler.kv"]), g["resampler.ln_kv"])
        q, k, v = (
            g.linear(rows, g[f"resampler.attn.{part}"]).reshape(rows.shape[0], -1, _HEAD)
            for part, rows in (("q", queries), ("k", x + positions), ("v", x))
        )
        x = self.norm(g.linear(g.attend(q, k, v), g["resampler.attn.out"]), g["resampler.ln_post"])
        return g.linear(x, g["resampler.proj"])

    def projection_weights(self) -> Weights:
        width = self.n_out
        return {
            "resampler.query": Values((self.n_queries, width)),
            "resampler.kv": Matrix(width, self.n_embd),
            **{f"resampler.ln_{part}": Vector(width, bias=True) for part in ("q", "kv", "post")},
            **{f"resampler.attn.{part}": Matrix(width, width, bias=True) for part in ("q", "k", "v", "out")},
            "resampler.proj": Matrix(width, width),
        }

    def skips(self, tensor: str) -> bool:
        return tensor.startswith("resampler.pos_embed") or super().skips(tensor)  # sines, for one shape of image


class MiniCpmV46(Sliced):
    name = "minicpmv4_6"
    hf_classes: ClassVar[tuple[str, ...]] = ("MiniCPMV4_6ForConditionalGeneration",)
    hf_parts = ("vision_model.", "merger.")
    hf_defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    hf_defaults |= {"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    multi_axis = True  # as its language model takes positions, though here all axes are alike

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        require_setting(metadata, "clip.vision.projector.scale_factor", 4, 2)
        self.merge = metadata.count("clip.vision.projector.scale_factor", 4)
        self.number = f"<image_id>{IMAGE_NUMBER}</image_id>" * metadata.flag("clip.vision.use_image_id", True)
        listed = metadata.numbers("clip.vision.wa_layer_indexes", np.array([0])).tolist() or [0]
        self.merging_layer = listed[0] if self.merge == 4 else None  # the one that the first merger follows
        if self.merging_layer not in (None, *range(min(self.n_layer, MAX_LAYERS))):
            raise ModelFileError(f"clip.vision.wa_layer_indexes is {listed!r:.60}, but there are {self.n_layer} layers")

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        return [self.number, *self.marked(image, limits)]

    def _halved(self, g: VisionBuilder, x: Tensor) -> Tensor:
        """The patches of each square attend to each other, and become one."""
        w, x = g.under(_MERGER), g.take(x, squares(g.grid, 2))
        q, k, v = self.qkv(g, w, self.norm(x, w.ln1))
        x = (x + g.linear(g.attend(q, k, v, np.full(x.shape[0] // 4, 4)), w.attn_out)).reshape(-1, 4 * self.n_embd)
        widened = ops.activate(g.linear(self.norm(x, w.ds_ln), w.ds_ffn_up), "gelu")
        return g.linear(widened, w.ds_ffn_down) + ops.affine(g.summed(x, 4), 1 / 4)

    def forward(self, g: VisionBuilder) -> Tensor:
        x, grid = self.embedded(g), g.grid
        for layer, w in enumerate(g.layers(self.n_layer)):
            x = self.block(g, w, x)
            if layer == self.merging_layer:
                x, grid = self._halved(g, x), (grid[0] // 2, grid[1] // 2)
        x = g.take(self.norm(x, g["v.post_ln"]), squares(grid, 2)).reshape(-1, 4 * self.n_embd)
        x = g.linear(self.norm(x, g["mm.input_norm"], 1e-6), g["mm.up"])
        return g.linear(ops.activate(x, "gelu_erf"), g["mm.down"])

    def tower_weights(self) -> Weights:
        if self.merging_layer is None:
            return super().tower_weights()
        own = {name: weight for name, weight in self.layer_weights(0).items() if name.startswith(("ln1", "attn"))}
        own["ds_ln"] = Vector(4 * self.n_embd, hf="pre_norm", bias=True)
        own["ds_ffn_up"] = Matrix(4 * self.n_ff, 4 * self.n_embd, hf="linear_1")
        own["ds_ffn_down"] = Matrix(self.n_embd, 4 * self.n_ff, hf="linear_2")
        merger = {
            f"{_MERGER}.{name}": replace(one, hf=f"vision_model.vit_merger.{one.hf}") for name, one in own.items()
        }
        return super().tower_weights() | merger

    def projection_weights(self) -> Weights:
        merged, hf = 4 * self.n_embd, "merger.mlp.0"
        return {
            "mm.input_norm": Vector(merged, hf=f"{hf}.pre_norm", bias=True),
            "mm.up": Matrix(merged, merged, hf=f"{hf}.linear_1"),
            "mm.down": Matrix(self.n_out, merged, hf=f"{hf}.linear_2"),
        }

    def skips(self, tensor: str) -> bool:
        return (self.merging_layer is None and ".vit_merger." in tensor) or super().skips(tensor)

    def declared_name(self, hf_name: str) -> str | None:
        return None if self.skips(hf_name) else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        settings = Metadata({**hf.whole, **hf.preprocessor})
        require_setting(settings, "downsample_mode", "16x", "4x")
        require_setting(hf.whole, "merger_times", 1)
        require_setting(hf.whole, "merge_kernel_size", [2, 2])
        require_setting(hf.vision, "window_kernel_size", [2, 2])
        slices = settings.count("max_slice_nums", _USUAL_SLICES) if settings.flag("slice_mode", True) else 1
        return super().keys_from_hf(hf) | {
            "vision.image_size": settings.count("scale_resolution", 448),
            "vision.position_count": (hf.vision.count("image_size") // hf.vision.count("patch_size")) ** 2,
            "vision.projector.scale_factor": 2 if settings.get("downsample_mode") == "4x" else 4,
            "vision.max_slice_nums": slices,
            "vision.use_image_id": settings.flag("use_image_id", True),
            "vision.wa_layer_indexes": np.array([hf.whole.integer("insert_layer_id", 6)])
            .clip(-1, 2**30)
            .astype(np.int32),
        }


@dataclass(frozen=True, eq=False)
class Canvas(ImageChunk):
    """The whole image and its slices, with the marks among them, all at one time and each at its place on the image."""

    places: tuple[tuple[int, int], ...] = ()  # each token's row and column
    rows: tuple[int, ...] = ()  # each token's, among the marks' embeddings and then the tiles'
    span: int = 0
    has_time_last = True

    @cached_property
    def offsets(self) -> Array:
        return np.array(self.places).T

    @property
    def n_positions(self) -> int:
        return self.span

    @cached_property
    def digest(self) -> bytes:
        return self.digest_with(self.places)


class MiniCpmV47(MiniCpmV46):
    name = "minicpmv4_7"
    hf_classes = ("MiniCPMV4_7ForConditionalGeneration",)
    hf_token_rows = {_MARKS: ("</image>", "<slice>", "</slice>", "\n")}
    model_rows = {_START: "<image>"}

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        whole, slices = self.cut(image, limits)
        own = self.token_grid(*whole.shape[1::-1])
        high, wide = self.token_grid(*slices[0][0].shape[1::-1]) if slices else own
        height, width = (len(slices) * high, len(slices[0]) * wide) if slices else own
        tokens, unused = [(_IMAGE, (-1, -1))], count(_IMAGE + 1)

        def add(rows: Iterable[int], columns: Iterable[int]) -> None:
            tokens.extend((next(unused), place) for place in product(rows, columns))

        add(
            *(
                np.linspace(0, end - 1, n).round().astype(int).tolist()
                for end, n in zip((height, width), own, strict=True)
            )
        )
        tokens.append((_IMAGE_END, (height, width)))
        for top, left in product(range(0, height, high), range(0, width, wide)) if slices else ():
            tokens += [(_NEWLINE, (top - 1, width))] * (top > 0 and left == 0) + [(_SLICE, (top, left))]
            add(range(top, top + high), range(left, left + wide))
            tokens.append((_SLICE_END, (top + high - 1, left + wide - 1)))
        (rows, places), tiles = zip(*tokens, strict=True), (whole, *(tile for row in slices for tile in row))
        return [self.number, Canvas(tiles, (1, len(rows)), True, places=places, rows=rows, span=max(height, width) + 1)]

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        if not isinstance(chunk, Canvas):
            return super().joined(chunk, tiles, w)
        return np.vstack([w.values(_MARKS).numpy(), w.values(_START).numpy(), *tiles])[list(chunk.rows)]

    def projection_weights(self) -> Weights:
        return super().projection_weights() | {_MARKS: Values((4, self.n_out))}
