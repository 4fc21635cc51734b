"""Gemma 3: SigLIP on the whole, stretched to a square, with squares of patches averaged. Its tokens see each other."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling

from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, squares
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, Projector, Rearrangements, TokenLimits
from pyllama.core.vision.scaling import pixels_of, scaled
from pyllama.core.weights import Matrix, Vector, Weights, plus_one
from pyllama.ggml import GgmlType, Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

_PROJECTION = "mm.input_projection"


class Gemma3Projector(Projector):
    name = "gemma3"
    hf_classes = ("Gemma3ForConditionalGeneration",)
    hf_parts = ("vision_model.", "multi_modal_projector.")
    hf_defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    hf_defaults |= {"image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    fixed_types = {_PROJECTION: GgmlType.F32}  # llama.cpp transposes it, which blocks do not allow
    causal = False

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = self.require_squares(metadata.count("clip.vision.projector.scale_factor", 4))
        self.n_out = shapes.get(f"{_PROJECTION}.weight", (self.n_out,))[-1]

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        pixels = pixels_of(scaled(image, self.image_size, self.image_size, Resampling.BILINEAR))
        side = self.side // self.merge
        return ["\n\n<start_of_image>", ImageChunk((pixels,), (side, side), causal=False), "<end_of_image>\n\n"]

    def forward(self, g: VisionBuilder) -> Tensor:
        x = g.averaged(self.encoded(g), squares(g.grid, self.merge).reshape(-1, self.merge**2))
        return g.linear(ops.rms_norm(x, g["mm.soft_emb_norm"].weight, self.epsilon), g[_PROJECTION])

    def projection_weights(self) -> Weights:
        hf = "multi_modal_projector.mm"
        return {
            "mm.soft_emb_norm": Vector(self.n_embd, hf=f"{hf}_soft_emb_norm", from_hf=plus_one),
            _PROJECTION: Matrix(self.n_embd, self.n_out, hf=f"{hf}_input_projection_weight", hf_suffix=""),
        }

    def rearrangements(self) -> Rearrangements:
        return {f"{_PROJECTION}.weight": np.transpose}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.preprocessor, "do_pan_and_scan", False)
        side = hf.vision.count("image_size") // hf.vision.count("patch_size")
        merge = side // math.isqrt(hf.whole.count("mm_tokens_per_image", 256))
        return super().keys_from_hf(hf) | {"vision.projector.scale_factor": merge}
