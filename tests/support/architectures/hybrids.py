"""Models that join attention with convolutions, Mamba or linear attention."""

import numpy as np

from tests.support.architectures import COMPUTED, Case, FileCase, usual
from tests.support.architectures.recurrent import slow_decay


def _decaying(tensors):
    for name, values in tensors.items():
        if name.endswith("ssm_a"):
            values[...] = -np.exp(4 * values - 2)


def _without_decays(tensors):
    """transformers saves these constants, and computes them where they are missing."""
    for name in [name for name in tensors if name.endswith(COMPUTED)]:
        del tensors[name]


def _slow_rwkv(tensors):
    for name, values in tensors.items():
        if name.endswith(("time_mix_decay.weight", "time_mix_w0.weight")):
            values[...] = 4 * values - 6


_RWKV = {"attention.head_count": 0, "token_shift_count": 1, "embedding_length": 128, "wkv.head_size": 64}
_RANKS = {"decay": 12, "iclr": 32, "value_residual_mix": 8}
_ARWKV = _RWKV | {f"attention.{key}_lora_rank": rank for key, rank in _RANKS.items()} | {"attention.head_count_kv": 0}
_MULTIPLIERS = {"embedding": 3.0, "lm_head": 0.5, "key": 0.7, "attention_in": 1.2, "attention_out": 0.8}
_MULTIPLIERS |= {"ssm_in": 1.3, "ssm_out": 0.6}
_FALCON = usual("FalconH1ForCausalLM", "falcon_h1", head_dim=16, mamba_d_ssm=128, mamba_n_heads=4, mamba_d_head=32)
_FALCON |= {"mamba_d_state": 8, "mamba_d_conv": 4, "mamba_n_groups": 2, "mamba_norm_before_gate": False}
_FALCON |= {f"{name}_multiplier": factor for name, factor in _MULTIPLIERS.items()}
_FALCON |= {"mlp_multipliers": [0.9, 1.4], "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0]}
_LFM = {"norm_eps": 1e-2, "conv_L_cache": 3, "tie_word_embeddings": True}
_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
_ROPES |= {"full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}}

CASES = {
    "lfm2moe": Case(
        usual("Lfm2MoeForCausalLM", "lfm2_moe", **_LFM, layer_types=["conv", "full_attention"], num_dense_layers=1)
        | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.0}
    ),
    "lfm3": Case(
        usual("Lfm3ForCausalLM", "lfm3", **_LFM, num_hidden_layers=3, head_dim=32, sliding_window=24)
        | {"layer_types": ["conv", "sliding_attention", "full_attention"], "rope_parameters": _ROPES}
    ),
    "falcon-h1": Case(_FALCON | {"mamba_rms_norm": True}, slow_decay),
    "falcon-h1-tied": Case(
        _FALCON | {"tie_word_embeddings": True},
        slow_decay,
        unlike_llama_cpp="it gives a tied output the embedding's multiplier",
    ),
    "plamo2": FileCase(
        "plamo2",
        {"attention.head_count_kv": np.array([0, 2], np.int32), "ssm.inner_size": 128, "ssm.conv_kernel": 4}
        | {"ssm.state_size": 8, "ssm.time_step_rank": 4, "ssm.group_count": 0},
        edit=_decaying,
    ),
    "rwkv6qwen2": FileCase(
        "rwkv6qwen2",
        _RWKV
        | {"attention.head_count_kv": 2, "wkv.head_size": 32, "time_mix_extra_dim": 32, "time_decay_extra_dim": 64},
        r"output\.weight|.*lerp_fused\.weight|.*(key|value|receptance)\.bias",
        _slow_rwkv,
    ),
    "arwkv7": FileCase("arwkv7", _ARWKV | {"attention.gate_lora_rank": 20}, r"output\.weight|.*_ln\..*", _slow_rwkv),
    "arwkv7-ungated": FileCase("arwkv7", _ARWKV, edit=_slow_rwkv),
    "minimax-01": Case(
        usual("MiniMaxForCausalLM", "minimax", head_dim=32, num_local_experts=5, num_experts_per_tok=2, block_size=16)
        | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
        | {"intermediate_size": 32, "rms_norm_eps": 1e-5}
        | {f"{part}_alpha_factor": 1.5 for part in ("full_attn", "linear_attn", "mlp")},
        _without_decays,
        converter_fails="it takes only the authors' class",
    ),
}
