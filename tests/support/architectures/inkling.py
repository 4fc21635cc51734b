"""Inkling 2, and its looped form."""

from tests.support import tiny
from tests.support.architectures import Case, usual

INKLING = (
    {"vocab_size": tiny.N_VOCAB + 5, "unpadded_vocab_size": tiny.N_VOCAB}
    | {"head_dim": 16, "swa_head_dim": 32, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 1}
    | {"sliding_window_size": 21, "d_rel": 16, "rel_extent": 32, "log_scaling_n_floor": 16, "log_scaling_alpha": 0.3}
    | {"qk_l2_clip_threshold": 4.0, "rel_l2_clip_threshold": 4.0, "conv_kernel_size": 4}
    | {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "route_scale": 1.5}
    | {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 2.0, "final_logit_softcapping": 3.0}
)


def _config(*names, **changes):
    return {key: value for key, value in usual(*names, **INKLING, **changes).items() if key != "rope_theta"}


def _sharpened(tensors):
    """So that attention over the blocks is far from an average."""
    for name, values in tensors.items():
        if "quer" in name:
            tensors[name] = values * (4 if values.ndim > 1 else 1.5)


CASES = {
    "inkling2": Case(
        _config("Inkling2ForCausalLM", "inkling2_text", num_hidden_layers=3, n_layers_per_attn_res_block=2)
        | {"layer_types": ["hybrid", "hybrid_sliding", "hybrid"]},
        edit=_sharpened,
    ),
    "inkling2_loop": Case(
        _config("Inkling2LoopForCausalLM", "inkling2_loop_text", num_hidden_layers=4, rms_norm_eps=1e-6)
        | {"layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid_sliding"]}
        | {"loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 32, "is_varloop": False}}
        | {"n_layers_per_attn_res_block": 1, "num_experts_per_tok": 5},
        edit=_sharpened,
    ),
}
