"""The language model of DeepSeek-OCR and OCR 2: DeepSeek-V2's experts, with ordinary attention."""

import re
from typing import Any, ClassVar

from pyllama.core.hparams import require_setting
from pyllama.core.layers.moe import MoeTransformer, moe_keys_from_hf
from pyllama.ggml.gguf.metadata import Metadata

_HF_VISION = re.compile(r"(model\.)?(sam_model\.|qwen2_model\.|projector\.|view_sep)")


class DeepSeek2Ocr(MoeTransformer):
    name = "deepseek2-ocr"
    hf_classes = ("DeepseekOCRForCausalLM", "DeepseekOCR2ForCausalLM", "DeepseekOcr2ForConditionalGeneration")
    hf_defaults: ClassVar = {"n_shared_experts": 2}
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        # Whole heads rotate. llama.cpp's converter gives the width of a latent attention's part, which is 0.
        super().__init__(Metadata({key: metadata[key] for key in metadata if ".rope.dimension_count" not in key}))

    def declared_name(self, hf_name: str) -> str | None:
        return None if _HF_VISION.match(hf_name) else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "use_mla", False)
        require_setting(config, "topk_method", "greedy")
        ungrouped = Metadata({key: value for key, value in config.items() if key != "n_group"})
        return super().keys_from_hf(config) | moe_keys_from_hf(ungrouped)
