"""Hybrids of the delta rule and attention, other than Qwen3.5's."""

import numpy as np

from tests.support.architectures import Case, FileCase, usual

_LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
# transformers norms the latents with this epsilon, whatever the others have.
_KDA = _LATENT | {"num_hidden_layers": 3, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "moe_intermediate_size": 32}
_KDA |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "num_shared_experts": 2, "num_experts": 8}
_KIMI_K3 = {
    "block_count": 4,
    "attention.head_count_kv": np.array([0, 1, 0, 1], np.int32),
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 48,
    "attention.key_length_mla": 48,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 16,
    "ssm.conv_kernel": 4,
    "kda.head_dim": 32,
    "kda.gate_lower_bound": -5.0,
    "leading_dense_block_count": 1,
    "expert_count": 8,
    "expert_used_count": 2,
    "expert_feed_forward_length": 32,
    "expert_shared_count": 2,
    "expert_latent_length": 32,
    "expert_gating_func": 2,
    "expert_weights_norm": True,
    "expert_weights_scale": 1.5,
    "attn_res.block_size": 2,
    "activation.situ_beta": 1.5,
    "activation.situ_linear_beta": 2.5,
}
_KIMI_K3_ALSO = r"output\.weight|.*(attn_gate\.weight|ffn_routed_norm\.weight|exp_probs_b\.bias)"


def _lasting(tensors):
    """Decays that last a few tokens."""
    for name, values in tensors.items():
        if name.endswith(("dt_bias", "ssm_dt.bias")):
            values[:] = 3 * values - 2
        elif name.endswith("ssm_a"):
            values[:] = -np.exp(values)


def _as_kimi_publishes(tensors):
    """transformers saves the dense layer under the experts' name."""
    for name in [name for name in tensors if ".0.block_sparse_moe." in name]:
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)
    _lasting(tensors)


CASES = {
    "kimi-linear": Case(
        usual("KimiLinearForCausalLM", "kimi_linear", **_KDA)
        | {"num_experts_per_token": 2, "moe_renormalize": True, "moe_router_activation_func": "sigmoid"}
        | {"num_expert_group": 1, "topk_group": 1, "mla_use_nope": True, "model_max_length": 1024}
        | {
            "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3], "head_dim": 32, "num_heads": 4}
            | {"short_conv_kernel_size": 4}
        },
        _as_kimi_publishes,
        raw_config=True,
    ),
    "bailingmoe3": Case(
        usual("BailingMoeV3ForCausalLM", "bailing_hybrid", **_KDA)
        | {"num_hidden_layers": 4, "layer_group_size": 2, "head_dim": 32, "q_lora_rank": 32}
        | {"num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "norm_topk_prob": True, "score_function": "sigmoid"}
        | {"short_conv_kernel_size": 4, "no_kda_lora": True, "kda_safe_gate": True, "kda_lower_bound": -3.0}
        | {"gated_attention_proj_granularity_type": "head_wise", "moe_shared_expert_intermediate_size": 32}
        | {"expert_swiglu_limit_list": [0, 0.5, 0, 1], "share_expert_swiglu_limit_list": [0, 0, 0.75, 0.5]}
        | {"num_nextn_predict_layers": 0, "num_shared_experts": 1},
        _lasting,
        raw_config=True,
    ),
    "clover_moe": FileCase(
        "clover_moe",
        {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 16}
        | {"full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.inner_size": 192}
        | {"ssm.group_count": 2, "ssm.time_step_rank": 6, "expert_count": 5, "expert_used_count": 2}
        | {"expert_feed_forward_length": 32, "expert_shared_count": 1, "expert_shared_feed_forward_length": 64},
        edit=_lasting,
    ),
    "kimi-k3": FileCase("kimi-k3", _KIMI_K3, _KIMI_K3_ALSO, _lasting),
}
