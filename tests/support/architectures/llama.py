from tests.support.architectures import Case, usual

CASES = {
    "llama": Case(usual("LlamaForCausalLM", "llama")),
    "mixtral": Case(usual("MixtralForCausalLM", "mixtral", num_local_experts=5, num_experts_per_tok=2)),
    "gpt2": Case(
        {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": 277, "n_embd": 64, "n_head": 4}
        | {
            "n_layer": 2,
            "n_positions": 320,
            "n_ctx": 320,
            "layer_norm_epsilon": 1e-2,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
    ),
}
