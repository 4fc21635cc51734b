"""Hunyuan-A13B: experts and a shared one in every layer, and a QK norm after RoPE."""

from typing import Any, ClassVar

from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import layer_values
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer
from pyllama.core.positions.rope import with_ntk_alpha
from pyllama.errors import UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata


class HunyuanMoe(MoeTransformer):
    name = "hunyuan-moe"
    hf_classes = ("HunYuanMoEV1ForCausalLM",)
    hf_defaults: ClassVar = {"rms_norm_eps": 1e-5, "moe_topk": 1}
    hf_q_norm, hf_k_norm = "self_attn.query_layernorm", "self_attn.key_layernorm"
    rope_style = "halves"
    head_norms = qk_norm_after_rope = True
    moe_style = MoeStyle(normalize="always", n_shared=1, hf=MoeNames(router="mlp.gate.wg", shared="mlp.shared_mlp"))

    def __init__(self, metadata: Metadata) -> None:
        # The experts are as wide as feed_forward_length, whatever their own key says.
        super().__init__(Metadata({**metadata, f"{self.name}.expert_feed_forward_length": 0}))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "use_cla", False)
        keys = super().keys_from_hf(with_ntk_alpha(config))
        for key, setting in {"expert_count": "num_experts", "expert_used_count": "moe_topk"}.items():
            keys[key], *others = set(layer_values(config, setting, keys["block_count"], Metadata.count))
            if others:
                raise UnsupportedError(f"{setting} differs between layers, which is not supported")
        widths = ("expert_feed_forward_length", "expert_shared_feed_forward_length")
        return keys | dict.fromkeys(widths, keys["feed_forward_length"]) | {"expert_shared_count": 1}
