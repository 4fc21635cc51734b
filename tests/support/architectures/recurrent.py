"""Mamba, its hybrids, LFM2 and RWKV."""

from tests.support.architectures import USUAL, Case, layered, usual


def slow_decay(tensors):
    """As in trained models, some of the state lasts for many tokens."""
    for name, values in tensors.items():
        if name.endswith("A_log"):
            values[...] = 4 * values - 2


def _alone(model_class, model_type, **changes):
    common = ("vocab_size", "hidden_size", "num_hidden_layers", "tie_word_embeddings", "eos_token_id", "pad_token_id")
    names = {"architectures": [model_class], "model_type": model_type, "layer_norm_epsilon": 1e-2}
    return {key: USUAL[key] for key in common} | names | {"state_size": 16, "conv_kernel": 4, "expand": 2} | changes


_FALCON = _alone("FalconMambaForCausalLM", "falcon_mamba", time_step_rank=6, intermediate_size=128, expand=16)
_GRANITE = usual("GraniteMoeHybridForCausalLM", "granitemoehybrid", num_hidden_layers=3, attention_multiplier=0.4) | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_n_groups": 1,
    "mamba_d_state": 8,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
}
_NO_EXPERTS = {r".*\.expert_.*": "it describes experts that are not there"}
_NO_ROPE = {r".*\.rope\..*": "it describes a RoPE that is not used"}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
_NEMOTRON = usual("NemotronHForCausalLM", "nemotron_h", num_hidden_layers=4, head_dim=32, layer_norm_epsilon=1e-2) | {
    "hybrid_override_pattern": "M-*M",
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "n_groups": 3,
    "ssm_state_size": 12,
    "conv_kernel": 4,
}


def _norms(*names, width=64):
    return {f"{name}.{part}": [width] for name in names for part in ("weight", "bias")}


_RWKV = {"vocab_size": 277, "hidden_size": 64, "num_hidden_layers": 3, "intermediate_size": 96}
_RWKV6_LAYER = {
    **_norms("ln1", "ln2", "attention.ln_x"),
    **{f"attention.time_{name}": [1, 1, 64] for name in ("decay", *(f"maa_{part}" for part in "xwkvrg"))},
    **{f"feed_forward.time_maa_{part}": [1, 1, 64] for part in "kr"},
    **{f"attention.{name}.weight": [64, 64] for name in ("receptance", "key", "value", "gate", "output")},
    "attention.time_maa_w1": [64, 160],
    "attention.time_maa_w2": [5, 32, 64],
    "attention.time_decay_w1": [64, 64],
    "attention.time_decay_w2": [64, 64],
    "attention.time_faaaa": [2, 32],
    "feed_forward.key.weight": [96, 64],
    "feed_forward.value.weight": [64, 96],
    "feed_forward.receptance.weight": [64, 64],
}
_RWKV7_RANKS = {"w": 12, "a": 32, "v": 8, "g": 20}
_RWKV7_LAYER = {
    **_norms("attn_norm", "ffn_norm", "attn.g_norm", width=128),
    **{f"attn.x_{part}": [1, 1, 128] for part in "rwkvag"},
    **{f"attn.{part}_proj.weight": [128, 128] for part in "rkvo"},
    **{f"attn.{part}_lora.lora.0.weight": [rank, 128] for part, rank in _RWKV7_RANKS.items()},
    **{f"attn.{part}_lora.lora.2.weight": [128, rank] for part, rank in _RWKV7_RANKS.items()},
    **{name: [128] for name in ("attn.k_k", "attn.k_a", "ffn.x_k", *(f"attn.{p}_lora.lora.2.bias" for p in "wav"))},
    "attn.r_k": [2, 64],
    "ffn.key.weight": [96, 128],
    "ffn.value.weight": [128, 96],
}


def _slow_rwkv(tensors):
    """The state lasts, and the rate of erasing varies."""
    for name, values in tensors.items():
        if name.endswith(("time_decay", "w_lora.lora.2.bias")):
            values -= 2
        elif name.endswith(("k_a", "a_lora.lora.2.bias")):
            values *= 4


CASES = {
    "lfm2": Case(
        usual("Lfm2ForCausalLM", "lfm2", num_hidden_layers=3, tie_word_embeddings=True, norm_eps=1e-2, conv_L_cache=3)
        | {"layer_types": ["conv", "full_attention", "conv"], "block_ff_dim": 100, "block_auto_adjust_ff_dim": True}
        | {"block_ffn_dim_multiplier": 1.25, "block_multiple_of": 32}
    ),
    "mamba": Case(_alone("MambaForCausalLM", "mamba", tie_word_embeddings=True), slow_decay),
    "falcon-mamba": Case(_FALCON | {"mixer_rms_eps": 1e-2}, slow_decay),
    "falcon-mamba-epsilon": Case(_FALCON, slow_decay, unlike_llama_cpp="it has one epsilon for all norms"),
    "mamba2": Case(_alone("Mamba2ForCausalLM", "mamba2", num_heads=4, head_dim=32, n_groups=2), slow_decay),
    "jamba": Case(
        usual("JambaForCausalLM", "jamba", num_hidden_layers=3, num_experts=5, num_experts_per_tok=2, mamba_expand=2)
        | {"attn_layer_period": 3, "attn_layer_offset": 1, "expert_layer_period": 2, "expert_layer_offset": 0},
        slow_decay,
    ),
    "granitehybrid": Case(_GRANITE | _EXPERTS, slow_decay),
    "granitehybrid-dense": Case(_GRANITE | {"attention_bias": True}, slow_decay, unlike_converter=_NO_EXPERTS),
    "granite-4": Case(
        _GRANITE | {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"},
        unlike_converter=_NO_EXPERTS
        | {r"granite\.(ssm\..*|attention.head_count_kv)": "it describes mixers that are not there"},
    ),
    "bamba": Case(
        usual("BambaForCausalLM", "bamba", attn_layer_indices=[1], attn_rotary_emb=8)
        | {key: value for key, value in _GRANITE.items() if key.startswith("mamba_")},
        slow_decay,
        unlike_converter={r"blk.1.attn_[qk].weight": "it pairs the halves of a head, not of the part that turns"},
    ),
    "nemotron_h": Case(_NEMOTRON | {"mlp_bias": True}, slow_decay, unlike_converter=_NO_ROPE),
    "nemotron_h_moe": Case(
        _NEMOTRON
        | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 5, "num_experts_per_tok": 2, "n_shared_experts": 1}
        | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96, "moe_latent_size": 32}
        | {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 1, "topk_group": 1},
        slow_decay,
        unlike_converter=_NO_ROPE,
    ),
    "rwkv6": Case(
        _RWKV
        | {"architectures": ["Rwkv6ForCausalLM"], "head_size": 32, "layer_norm_epsilon": 1e-2, "rescale_every": 2},
        _slow_rwkv,
        shapes={"rwkv.embeddings.weight": [277, 64], "head.weight": [277, 64]}
        | _norms("rwkv.blocks.0.pre_ln", "rwkv.ln_out")
        | layered("rwkv.blocks", 3, _RWKV6_LAYER),
    ),
    # Under AVX-512, llama.cpp's scan is wrong for heads of fewer than 64.
    "rwkv7": Case(
        _RWKV
        | {"architectures": ["RWKV7ForCausalLM"], "hidden_size": 128, "head_dim": 64}
        | {"norm_eps": 1e-2, "tie_word_embeddings": False}
        | {"decay_low_rank_dim": 12, "a_low_rank_dim": 32, "v_low_rank_dim": 8, "gate_low_rank_dim": 20},
        _slow_rwkv,
        shapes={"model.embeddings.weight": [277, 128], "lm_head.weight": [277, 128]}
        | _norms("model.layers.0.pre_norm", "model.norm", width=128)
        | {name: shape for name, shape in layered("model.layers", 3, _RWKV7_LAYER).items() if "0.attn.v_l" not in name},
    ),
}
