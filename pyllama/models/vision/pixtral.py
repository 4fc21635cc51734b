"""Pixtral and Mistral Small 3.1: the whole image in its own shape, with RoPE by row and column.

Mistral Small merges squares of patches. Each row of tokens but the last ends with the embedding of [IMG_BREAK].
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image

from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import interleave_halves, require_setting
from pyllama.core.positions.rope import hf_rope_parameters, read_base
from pyllama.core.vision.builder import VisionBuilder, channels_last
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, PatchConv, Projector, Rearrangements, TokenLimits, side_of
from pyllama.core.vision.scaling import pixels_of, scaled, with_row_ends
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats, Shape, ceil_div

_BREAK = "v.token_embd.img_break"
_MAX_PATCHES = 256  # a side


class Pixtral(Projector):
    name = "pixtral"
    hf_classes = ("LlavaForConditionalGeneration", "Mistral3ForConditionalGeneration")
    hf_parts = ("vision_model.", "multi_modal_projector.")
    hf_layers = "transformer.layers"
    hf_defaults = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    hf_defaults |= {"image_size": 1024, "patch_size": 16, "hidden_act": "gelu", "layer_norm_eps": 1e-5}
    hf_ffn = {"gate": "feed_forward.gate_proj", "up": "feed_forward.up_proj", "down": "feed_forward.down_proj"}
    hf_token_rows = {_BREAK: ("[IMG_BREAK]",)}
    centered_norms, interleaved_rope, exact_gelu, takes_limits = False, True, True, True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = side_of(metadata, "clip.vision.spatial_merge_size", 1)
        self.has_merger = "mm.patch_merger.weight" in shapes or self.merge > 1
        self.longest = side_of(metadata, "clip.vision.preproc_image_size", self.image_size)
        self.base = read_base(metadata, "clip.vision.rope.freq_base", 10000.0)
        self.n_out = shapes.get("mm.2.weight", (self.n_out,))[0]
        self.require_rope_by_axis()

    def _token_grid(self, image: Image, longest: int) -> tuple[int, int]:
        excess, side = max(max(image.size) / longest, 1), self.patch * self.merge
        columns, rows = (max(ceil_div(math.floor(length / excess), side), 1) for length in image.size)
        return rows, columns

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        side = self.patch * self.merge
        for longest in range(min(self.longest, _MAX_PATCHES * self.patch), 0, -side):
            rows, columns = self._token_grid(image, longest)
            if (count := rows * (columns + 1) - 1) <= (limits.max_tokens or count):
                break
        return [ImageChunk((pixels_of(scaled(image, columns * side, rows * side)),), (1, count)), "[IMG_END]"]

    def forward(self, g: VisionBuilder) -> Tensor:
        pairs = self.n_embd // self.n_head // 2
        speeds, (rows, columns) = self.base ** (-np.arange(pairs) / pairs), np.indices(g.grid).reshape(2, -1, 1)
        rotation = g.rotation(np.hstack([rows * speeds[0::2], columns * speeds[1::2]]))
        x = self.norm(g.linear(g.patches, g["v.patch_embd"]), g["v.pre_ln"])
        for w in g.layers(self.n_layer):
            x = self.block(g, w, x, rotation)
        if self.has_merger:
            x = g.linear(g.merged(self.norm(x, g["mm.input_norm"]), self.merge), g["mm.patch_merger"])
        return g.linear(ops.activate(g.linear(x, g["mm.1"]), "gelu_erf"), g["mm.2"])

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        rows = max(len(chunk.tiles[0]) // (self.patch * self.merge), 1)
        return with_row_ends(tiles[0].reshape(rows, -1, self.n_out), w.values(_BREAK).numpy())[:-1]

    def tower_weights(self) -> Weights:
        return {
            "v.patch_embd": PatchConv(self.n_embd, 3, self.patch, hf="vision_model.patch_conv", keep_f32=True),
            "v.pre_ln": Vector(self.n_embd, hf="vision_model.ln_pre"),
        }

    def layer_weights(self, layer: int) -> Weights:
        width, paired = self.n_embd, partial(interleave_halves, head_dim=self.n_embd // self.n_head)
        return {
            "ln1": Vector(width, hf="attention_norm"),
            **{f"attn_{part}": Matrix(width, width, hf=f"attention.{part}_proj", from_hf=paired) for part in "qk"},
            "attn_v": Matrix(width, width, hf="attention.v_proj"),
            "attn_out": Matrix(width, width, hf="attention.o_proj"),
            "ln2": Vector(width, hf="ffn_norm"),
            **self.ffn_weights(),
        }

    def projection_weights(self) -> Weights:
        width, hf = self.n_embd, "multi_modal_projector"
        merger: Weights = {
            "mm.input_norm": Vector(width, hf=f"{hf}.norm"),
            "mm.patch_merger": Matrix(
                width, width * self.merge**2, hf=f"{hf}.patch_merger.merging_layer", keep_f32=True
            ),
        }
        return {
            **(merger if self.has_merger else {}),
            "mm.1": Matrix(self.n_out, width, hf=f"{hf}.linear_1"),
            "mm.2": Matrix(self.n_out, self.n_out, hf=f"{hf}.linear_2"),
            _BREAK: Values((self.n_out,)),
        }

    def rearrangements(self) -> Rearrangements:
        return {"mm.patch_merger.weight": partial(channels_last, channels=self.n_embd)}

    @classmethod
    def takes(cls, config: Metadata) -> bool:
        is_mistral = config["architectures"][0].startswith("Mistral3")
        return is_mistral or section(config, "vision_config").get("model_type") == "pixtral"

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.whole, "projector_hidden_act", "gelu")
        require_setting(hf.whole, "vision_feature_layer", -1)
        merges = hf.whole["architectures"][0].startswith("Mistral3")
        longest = section(hf.preprocessor, "size").count("longest_edge", hf.vision.count("image_size"))
        return super().keys_from_hf(hf) | {
            "vision.preproc_image_size": longest,
            "vision.rope.freq_base": hf_rope_parameters(hf.vision)[1].number("rope_theta"),
            **({"vision.spatial_merge_size": hf.whole.count("spatial_merge_size", 2)} if merges else {}),
        }
