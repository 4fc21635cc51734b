from tests.support.architectures import Case, usual

QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 6.0, "residual_multiplier": 0.6, "logits_scaling": 3.0}

CASES = {
    "qwen2moe": Case(usual("Qwen2MoeForCausalLM", "qwen2_moe", **QWEN, shared_expert_intermediate_size=128)),
    "qwen3moe": Case(usual("Qwen3MoeForCausalLM", "qwen3_moe", **QWEN, head_dim=32, norm_topk_prob=True)),
    "granite": Case(usual("GraniteForCausalLM", "granite", **GRANITE, attention_bias=True, mlp_bias=True)),
    "granitemoe": Case(
        usual("GraniteMoeSharedForCausalLM", "granitemoeshared", **GRANITE, tie_word_embeddings=True)
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
    ),
}
