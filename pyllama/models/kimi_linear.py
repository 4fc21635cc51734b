"""Kimi Linear: three layers of Kimi Delta Attention to each of latent attention without RoPE, and experts."""

from typing import Any, ClassVar

from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import listed_layers
from pyllama.core.layers.kda import KdaStyle, KdaTransformer, linear_settings
from pyllama.core.layers.moe import MoeNames, MoeStyle
from pyllama.ggml.gguf.metadata import Metadata


class KimiLinear(KdaTransformer):
    name = "kimi-linear"
    hf_classes = ("KimiLinearForCausalLM", "KimiLinearModel")
    hf_defaults: ClassVar = {
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.446,
    }
    hf_claims_a_tie = True
    hf_renamed: ClassVar = {".block_sparse_moe.": ".mlp."}
    kda_style = KdaStyle(rate_shape=(1, 1, -1, 1), hf_rate_shape=(1, 1, -1, 1))
    moe_style = MoeStyle("sigmoid", normalize="always", hf=MoeNames(projections=("w1", "w3", "w2")))

    def is_inert(self, tensor: str) -> bool:
        is_applied = tensor.endswith(".attn_output.scale") and self.attends(int(tensor.split(".")[1]))
        return super().is_inert(tensor) and not is_applied

    @classmethod
    def attending_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        if "full_attn_layers" not in (linear := linear_settings(config)):
            return [layer > 0 and layer % 4 == 0 for layer in range(n_layer)]
        return listed_layers(linear, "full_attn_layers", n_layer + 1, usual=False)[1:]  # they count from 1

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for setting in ("mla_use_nope", "moe_renormalize", "norm_topk_prob"):
            require_setting(config, setting, True)
        return super().keys_from_hf(config)
