"""The language model of HunyuanOCR, for text, where its XD-RoPE is Hunyuan's plain RoPE."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.hunyuan_dense import HunyuanDense


class HunyuanVl(HunyuanDense):
    name = "hunyuan_vl"
    hf_classes = ("HunYuanVLForConditionalGeneration",)
    hf_defaults: ClassVar = HunyuanDense.hf_defaults | {"tie_word_embeddings": True}

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith(("vit.", "model.vit.")) else super().declared_name(hf_name)

    @classmethod
    def ntk_keys(cls, keys: dict[str, Any], alpha: float) -> dict[str, Any]:
        return {"rope.scaling.alpha": alpha}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys, (_, given) = super().keys_from_hf(config), hf_rope_parameters(config)
        sections = given.get("xdrope_section", given.get("mrope_section", []))
        if not isinstance(sections, list) or len(sections) > 4 or not all(type(pairs) is int for pairs in sections):
            raise ModelFileError(f"xdrope_section must have up to four integers, but is {sections!r:.60}")
        return keys | {"rope.dimension_sections": np.array([*sections, 0, 0, 0, 0][:4], np.int32)}
