"""The language model of PaddleOCR-VL: ERNIE 4.5 with M-RoPE."""

from typing import Any

from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.ernie4_5 import Ernie45


class PaddleOcr(Transformer):
    name = "paddleocr"
    hf_classes = ("PaddleOCRVLForConditionalGeneration",)
    hf_defaults = Ernie45.hf_defaults
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mrope = MRope.read(metadata, self.name, interleaved=False)

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith(("mlp_AR.", "model.projector.")) else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | mrope_keys_from_hf(config, (16, 24, 24))
