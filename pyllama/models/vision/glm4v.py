"""GLM-4.1V to 4.6V and GLM-OCR: Qwen2-VL's encoder with RMS norms and gates, and a gated merger.

GLM-OCR norms its queries and keys. The others norm the patches, and add a table of positions that is scaled to them.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from pyllama.core.vision.builder import VisionBuilder, channels_last
from pyllama.core.vision.projector import HfConfigs, PatchConv, Rearrangements, extent_of
from pyllama.core.vision.scaling import cubic_taps
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape
from pyllama.models.vision.qwen2vl import Qwen2VlProjector


def _bicubic(count: int, side: int) -> Array:
    (taps, weights), shares = cubic_taps(count, side), np.zeros((count, side))
    np.add.at(shares, (np.arange(count)[:, None], taps), weights)
    return shares


class Glm4V(Qwen2VlProjector):
    name = "glm4v"
    hf_classes = ("Glm4vForConditionalGeneration", "Glm4vMoeForConditionalGeneration", "GlmOcrForConditionalGeneration")
    hf_defaults = {"depth": 24, "hidden_size": 1536, "intermediate_size": 13696, "num_heads": 12, "patch_size": 14}
    hf_defaults |= {"image_size": 336, "hidden_act": "silu", "rms_norm_eps": 1e-5}
    hf_ffn = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
    marks = ("<|begin_of_image|>", "<|end_of_image|>")
    centered_norms, exact_gelu = False, True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.n_inner = extent_of(metadata, shapes, "mm.up.weight", "projector.feed_forward_length")

    def embedded(self, g: VisionBuilder) -> Tensor:
        x, norm, table = super().embedded(g), g.weights.get("v.norm_embd"), g.weights.get("v.position_embd")
        x = self.norm(x, norm) if norm else x
        return x + g.resized(table.weight, _bicubic) if table else x

    def qkv(self, g: VisionBuilder, w: Layer, x: Tensor) -> list[Tensor]:
        norms = w.get("attn_q_norm"), w.get("attn_k_norm"), None
        return [self.norm(one, norm) if norm else one for one, norm in zip(super().qkv(g, w, x), norms, strict=True)]

    def final(self, g: VisionBuilder, x: Tensor) -> Tensor:
        x, norm = self.norm(x, g["v.post_ln"]).reshape(-1, self.n_merged), g["mm.post_norm"]
        x = g.linear(g.linear(x, g["mm.patch_merger"]), g["mm.model.fc"])
        x = ops.activate(ops.layer_norm(x, norm.weight, norm.bias, 1e-5), "gelu_erf")
        gated = ops.activate(g.linear(x, g["mm.gate"]), self.activation or "silu", g.linear(x, g["mm.up"]))
        return g.linear(gated, g["mm.down"])

    def tower_weights(self) -> Weights:
        width, hf = self.n_embd, "visual.embeddings.position_embedding"
        return super().tower_weights() | {
            "v.norm_embd": Vector(width, hf="visual.post_conv_layernorm", optional=True),
            "v.position_embd.weight": Values((self.side**2, width), hf=hf, optional=True),
            "v.post_ln": Vector(width, hf="visual.post_layernorm"),
        }

    def qkv_weights(self) -> Weights:
        head = self.n_embd // self.n_head
        norms: Weights = {f"attn_{part}_norm": Vector(head, hf=f"attn.{part}_norm", optional=True) for part in "qk"}
        return {"attn_qkv": Matrix(3 * self.n_embd, self.n_embd, hf="attn.qkv"), **norms}

    def projection_weights(self) -> Weights:
        width, hf = self.n_out, "visual.merger"
        return {
            "mm.patch_merger": PatchConv(width, self.n_embd, self.merge, hf="visual.downsample", keep_f32=True),
            "mm.model.fc": Matrix(width, width, hf=f"{hf}.proj"),
            "mm.post_norm": Vector(width, hf=f"{hf}.post_projection_norm", bias=True),
            **{f"mm.{part}": Matrix(self.n_inner, width, hf=f"{hf}.{part}_proj") for part in ("gate", "up")},
            "mm.down": Matrix(width, self.n_inner, hf=f"{hf}.down_proj"),
        }

    def rearrangements(self) -> Rearrangements:
        return {"mm.patch_merger.weight": partial(channels_last, channels=self.n_embd)}

    @classmethod
    def sizes_from_hf(cls, vision: Metadata) -> dict[str, Any]:
        return {"image_size": vision["image_size"], "layer_norm_eps": vision["rms_norm_eps"]}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        keys, width = super().keys_from_hf(hf), hf.whole.count("hidden_size")
        if hf.whole["architectures"][0].startswith("GlmOcr"):
            return keys | {"vision.projector.feed_forward_length": 3 * width}
        inner = keys["vision.feed_forward_length"]  # its intermediate_size is the merger's
        return keys | {"vision.feed_forward_length": width, "vision.projector.feed_forward_length": inner}
