"""The language model of Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE."""

from typing import Any

from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen2 import Qwen2


class Qwen2Vl(Qwen2):
    name = "qwen2vl"
    hf_classes = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration", "Qwen2VLModel")
    hf_defaults = Qwen2.hf_defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mrope = MRope.read(metadata, self.name, interleaved=False)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | mrope_keys_from_hf(config, (16, 24, 24))
