"""JetBrains' Mellum 2: Qwen3's experts, sliding windows with unscaled RoPE, and an MTP layer."""

from typing import Any, ClassVar

from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.mtp import with_mtp_layers
from pyllama.core.layers.windows import read_window_base, typed_layers, window_pattern_keys, window_rope_keys
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the last layer of so many has no window
_HF_MTP = {  # a checkpoint's names under "mtp.", and those within the MTP layer
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}


class Mellum(MoeTransformer):
    name = "mellum"
    hf_classes = ("MellumForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "rope_parameters": {"full_attention": {"rope_theta": 500000.0}, "sliding_attention": {"rope_theta": 10000.0}},
        "sliding_window": 1024,
    }
    hf_has_mtp = drafts = True
    rope_style = "halves"
    head_norms = True
    scales_window_rope = False
    moe_style = MoeStyle(normalize=True)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, _PERIOD)
        self.window_base = read_window_base(metadata, self.name)

    def declared_name(self, hf_name: str) -> str | None:
        for own, usual in _HF_MTP.items():
            if hf_name.startswith(f"mtp.{own}"):
                hf_name = f"layers.{self.hparams.n_layer}.{usual}{hf_name.removeprefix(f'mtp.{own}')}"
        return super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        slides = typed_layers(config) or [False] * keys["block_count"]
        if n_mtp := config.integer("num_nextn_predict_layers", 0):
            slides.append(config.get("mtp_layer_types") != ["full_attention"])
        if any(slides):
            keys |= window_rope_keys(config, keys["attention.key_length"])
        return with_mtp_layers(keys, n_mtp) | window_pattern_keys(config, slides)
