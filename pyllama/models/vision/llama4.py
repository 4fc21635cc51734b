"""Llama 4: square tiles of the image on black, and then the whole, with RoPE by column and row, and squares merged."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling

from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import hf_rope_parameters, read_base
from pyllama.core.vision.builder import VisionBuilder, with_row
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.core.vision.projector import HfConfigs, Projector, TokenLimits, extent_of, tile_range
from pyllama.core.vision.scaling import closest_canvas, pixels_of, scaled, tiles_of
from pyllama.core.weights import Matrix, Values, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

_USUAL_TILES = 16
_MISNAMED = "attn_post_norm"  # newer converters take ln2 for Gemma 4's norm, whose name it has in a checkpoint


def _on_canvas(image: Image, size: int, across: int, down: int) -> Image:
    """In the top left corner. It is enlarged no further than to one tile."""
    width, height = min(max(image.width, size), across * size), min(max(image.height, size), down * size)
    if width / image.width < height / image.height:
        height = min(math.floor(image.height * (width / image.width)), height)
    else:
        width = min(math.floor(image.width * (height / image.height)), width)
    return scaled(image, width, height, Resampling.BILINEAR).crop((0, 0, across * size, down * size))


class Llama4Projector(Projector):
    name = "llama4"
    hf_classes = ("Llama4ForConditionalGeneration",)
    hf_parts = ("vision_model.", "multi_modal_projector.")
    hf_layers = "model.layers"
    hf_defaults = {"hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "num_attention_heads": 16}
    hf_defaults |= {"image_size": 448, "patch_size": 14, "hidden_act": "gelu", "norm_eps": 1e-5}
    interleaved_rope = exact_gelu = takes_limits = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = self.require_squares(metadata.count("clip.vision.projector.scale_factor", 2))
        self.n_inner = extent_of(metadata, shapes, "mm.model.mlp.1.weight", "projector.feed_forward_length")
        _, self.max_tiles = tile_range(metadata, 1, _USUAL_TILES)
        self.base = read_base(metadata, "clip.vision.rope.freq_base", 10000.0)
        self.second_norm = _MISNAMED if f"v.blk.0.{_MISNAMED}.weight" in shapes else "ln2"
        self.require_rope_by_axis()

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        size, side = self.image_size, self.side // self.merge
        most = min(self.max_tiles, max(limits.max_tokens // side**2 - 1, 1)) if limits.max_tokens else self.max_tiles
        across, down = closest_canvas(*image.size, size, most)

        def chunk(pixels: Pixels) -> ImageChunk:
            return ImageChunk((pixels,), (side, side))

        parts: list[str | ImageChunk] = ["<|image_start|>"]
        whole = _on_canvas(image, size, across, down)
        if across * down > 1:
            for tiles in tiles_of(whole, size):
                for column, tile in enumerate(tiles, start=1):
                    parts += [chunk(tile), "<|tile_x_separator|>" if column < across else "<|tile_y_separator|>"]
            whole = scaled(image, size, size, Resampling.BILINEAR)
        return [*parts, "<|image|>", chunk(pixels_of(whole)), "<|image_end|>"]

    def forward(self, g: VisionBuilder) -> Tensor:
        pairs = self.n_embd // self.n_head // 4
        places = np.vstack([np.indices(g.grid).reshape(2, -1)[::-1].T + 1, [0, 0]])  # the class token is last
        rotation = g.rotation((places[:, :, None] * self.base ** (-np.arange(pairs) / pairs)).reshape(len(places), -1))
        x = with_row(g.linear(g.patches, g["v.patch_embd"]), g.weights.values("v.class_embd"))
        x = self.norm(x + g["v.position_embd"].weight, g["v.pre_ln"])
        for w in g.layers(self.n_layer):
            x = self.block(g, w, x, rotation)
        x = g.merged(self.norm(x, g["v.post_ln"]), self.merge)
        for at in (1, 2):
            x = ops.activate(g.linear(x, g[f"mm.model.mlp.{at}"]), "gelu_erf")
        return g.linear(x, g["mm.model.fc"])

    def tower_weights(self) -> Weights:
        width, places, hf = self.n_embd, self.side**2 + 1, "vision_model"
        return {
            "v.patch_embd": Matrix(width, 3 * self.patch**2, hf=f"{hf}.patch_embedding.linear", keep_f32=True),
            "v.class_embd": Values((width,), hf=f"{hf}.class_embedding", hf_suffix=""),
            "v.position_embd.weight": Values((places, width), hf=f"{hf}.positional_embedding_vlm", hf_suffix=""),
            **{f"v.{end}_ln": Vector(width, hf=f"{hf}.layernorm_{end}", bias=True) for end in ("pre", "post")},
        }

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer)
        names = {"ln1": "input_layernorm", "attn_out": "self_attn.o_proj", "ln2": "post_attention_layernorm"}
        weights |= {name: replace(weights[name], hf=hf) for name, hf in names.items()}
        weights[self.second_norm] = weights.pop("ln2")
        return weights

    def arranged(self, tensor: Tensor) -> Tensor:
        return replace(tensor, name=tensor.name.replace(_MISNAMED, "ln2"))

    def projection_weights(self) -> Weights:
        hf = "vision_model.vision_adapter.mlp"
        return {
            "mm.model.mlp.1": Matrix(self.n_inner, self.n_embd * self.merge**2, hf=f"{hf}.fc1"),
            "mm.model.mlp.2": Matrix(self.n_inner, self.n_inner, hf=f"{hf}.fc2"),
            "mm.model.fc": Matrix(self.n_out, self.n_inner, hf="multi_modal_projector.linear_1"),
        }

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.vision, "hidden_act", "gelu")
        require_setting(hf.vision, "pixel_shuffle_ratio", 0.5, 0.25, 1)
        require_setting(hf.preprocessor, "resize_to_max_canvas", False)
        vision = Metadata({**hf.vision, "layer_norm_eps": hf.vision["norm_eps"]})
        return super().keys_from_hf(hf._replace(vision=vision)) | {
            "vision.projector.scale_factor": round(1 / vision.number("pixel_shuffle_ratio", 0.5)),
            "vision.projector.feed_forward_length": vision.count("projector_input_dim", 4096),
            "vision.preproc_max_tiles": hf.preprocessor.count("max_patches", _USUAL_TILES),
            "vision.rope.freq_base": hf_rope_parameters(vision)[1].number("rope_theta"),
        }
