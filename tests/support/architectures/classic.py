from tests.support.architectures import Case, layered, usual
from tests.support.tiny import N_VOCAB

TABLE, WIDTH = [N_VOCAB, 64], [64]


def plain(model_class, model_type, **settings):
    return {"architectures": [model_class], "model_type": model_type, "vocab_size": N_VOCAB} | settings


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def layer_normed(model_class, model_type, **changes):
    return without(usual(model_class, model_type, layer_norm_eps=1e-2), "rms_norm_eps") | changes


def modules(shapes, biased=()):
    """Their weights, and the biases of some."""
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": shapes[name][:1] for name in (shapes if biased is True else biased)}


def damped(tensors):
    """llama.cpp knows some variants by their depth. Through so many layers, rounding must not grow."""
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values *= 0.25


# llama.cpp's converter writes no RoPE base for several of these, and takes their feed-forward to be 4 times as wide.
USUAL_BASE = {"rope_theta": 10000.0}
GPT = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 320, "layer_norm_epsilon": 1e-2, "eos_token_id": 0}
GPT |= {"bos_token_id": 0}
FALCON = plain("FalconForCausalLM", "falcon", hidden_size=64, num_attention_heads=4, num_hidden_layers=2)
FALCON |= {"layer_norm_epsilon": 1e-2, "alibi": False, "bias": False, "parallel_attn": True}
NEOX = layer_normed("GPTNeoXForCausalLM", "gpt_neox", rotary_pct=0.5, rotary_emb_base=10000)
NEOX = without(NEOX, "num_key_value_heads", "rope_theta")
COHERE = {"logit_scale": 0.25, "tie_word_embeddings": True}
STABLELM = layer_normed("StableLmForCausalLM", "stablelm", partial_rotary_factor=0.5, **USUAL_BASE)
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
MPT = plain("MPTForCausalLM", "mpt", d_model=96, n_heads=6, n_layers=2, max_seq_len=320, expansion_ratio=4)
GATED = {"mlp.gate_proj": [96, 64], "mlp.up_proj": [96, 64], "mlp.down_proj": [64, 96]}
NORMS = {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}


def baichuan(n_layer):
    config = without(usual("BaichuanForCausalLM", "baichuan"), "num_key_value_heads", "rope_theta")
    layer = modules(NORMS | GATED | {"self_attn.W_pack": [192, 64], "self_attn.o_proj": [64, 64]})
    return Case(
        config | {"num_hidden_layers": n_layer},
        damped,
        converter_fails="it recurses without end",
        shapes=modules({"model.embed_tokens": TABLE, "model.norm": WIDTH, "lm_head": TABLE})
        | layered("model.layers", n_layer, layer),
    )


def qwen_shapes():
    layer = {"ln_1": WIDTH, "attn.c_attn": [192, 64], "attn.c_proj": [64, 64], "ln_2": WIDTH}
    layer |= {"mlp.w1": [96, 64], "mlp.w2": [96, 64], "mlp.c_proj": [64, 96]}
    outer = modules({"transformer.wte": TABLE, "transformer.ln_f": WIDTH, "lm_head": TABLE})
    return outer | layered("transformer.h", 2, modules(layer, ["attn.c_attn"]))


def codeshell_shapes():
    layer = {"ln_1": WIDTH, "attn.c_attn": [128, 64], "attn.c_proj": [64, 64], "ln_2": WIDTH}
    layer = modules(layer | {"mlp.c_fc": [256, 64], "mlp.c_proj": [64, 256]}, True) | {"attn.rotary_emb.inv_freq": [8]}
    outer = modules({"transformer.ln_f": WIDTH, "lm_head": TABLE}, ["transformer.ln_f"])
    return outer | layered("transformer.h", 2, layer)


def refact_shapes():
    layer = {"ln_1": WIDTH, "attn.q": [64, 64], "attn.kv": [32, 64], "attn.c_proj": [64, 64], "ln_2": WIDTH}
    layer |= {"mlp.gate_up_proj": [512, 64], "mlp.c_proj": [64, 256]}
    return modules({"transformer.wte": TABLE, "ln_f": WIDTH, "lm_head": TABLE}) | layered(
        "transformer.h", 2, modules(layer)
    )


def biased_mpt_shapes():
    layer = {name: [96] for name in ("norm_1", "norm_2")}
    layer |= {"attn.Wqkv": [288, 96], "attn.out_proj": [96, 96], "ffn.up_proj": [384, 96], "ffn.down_proj": [96, 384]}
    outer = {"transformer.wte": [N_VOCAB, 96], "transformer.wpe": [320, 96], "transformer.norm_f": [96]}
    layers = layered("transformer.blocks", 2, modules(layer, True))
    return modules(outer, ["transformer.norm_f"]) | layers


def bitnet_shapes():
    layer = {f"self_attn.{part}_proj": [rows, 64] for part, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    layer |= NORMS | GATED | {"self_attn.inner_attn_ln": WIDTH, "mlp.ffn_layernorm": [96]}
    return modules({"model.embed_tokens": TABLE, "model.norm": WIDTH}) | layered("model.layers", 2, modules(layer))


def openelm_shapes():
    shapes = modules({"transformer.token_embeddings": TABLE, "transformer.norm": WIDTH})
    for layer, (heads, kv_heads, width) in enumerate([(2, 1, 32), (4, 2, 96), (6, 2, 160)]):
        own = {"attn_norm": WIDTH, "attn.q_norm": [16], "attn.k_norm": [16], "ffn_norm": WIDTH}
        own |= {"attn.qkv_proj": [16 * (heads + 2 * kv_heads), 64], "attn.out_proj": [64, 16 * heads]}
        own |= {"ffn.proj_1": [2 * width, 64], "ffn.proj_2": [64, width]}
        shapes |= modules({f"transformer.layers.{layer}.{name}": shape for name, shape in own.items()})
    return shapes


CASES = {
    "phi2": Case(
        layer_normed("PhiForCausalLM", "phi", intermediate_size=256, num_key_value_heads=4, partial_rotary_factor=0.5)
        | USUAL_BASE
    ),
    "qwen1": Case(
        plain("QWenLMHeadModel", "qwen", hidden_size=64, intermediate_size=192, num_attention_heads=4, kv_channels=16)
        | {"num_hidden_layers": 2, "max_position_embeddings": 1024, "seq_length": 1024, "layer_norm_epsilon": 1e-2}
        | {"rotary_emb_base": 500, "rotary_pct": 1.0, "use_dynamic_ntk": True, "tie_word_embeddings": False}
        | {"rms_norm_eps": 1e-2},  # without it, llama.cpp cannot load its converter's file
        unlike_converter={"qwen.attention.layer_norm_epsilon": "it has no layer norms"},
        shapes=qwen_shapes(),
    ),
    "command-r": Case(layer_normed("CohereForCausalLM", "cohere", model_max_length=4096, **COHERE)),
    "command-r-plus": Case(
        layer_normed("CohereForCausalLM", "cohere", use_qk_norm=True, num_hidden_layers=64, **COHERE), damped
    ),
    "cohere2": Case(
        layer_normed("Cohere2ForCausalLM", "cohere2", num_hidden_layers=4, sliding_window=24, **COHERE)
        | {"sliding_window_pattern": 4, "rotary_pct": 1.0}
    ),
    "falcon-7b": Case(FALCON | {"multi_query": True, "new_decoder_architecture": False}, raw_config=True),
    "falcon-40b": Case(FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "tie_word_embeddings": False}),
    "starcoder": Case(plain("GPTBigCodeForCausalLM", "gpt_bigcode", multi_query=True, **GPT)),
    "starcoder2": Case(without(usual("Starcoder2ForCausalLM", "starcoder2", norm_epsilon=1e-2), "rms_norm_eps")),
    "starcoder2-window": Case(
        without(usual("Starcoder2ForCausalLM", "starcoder2", norm_epsilon=1e-2, sliding_window=24), "rms_norm_eps"),
        unlike_llama_cpp="it has no window",
    ),
    "codeshell": Case(
        plain("CodeShellForCausalLM", "kclgpt", group_query_attention=True, num_query_groups=2, **GPT),
        shapes=codeshell_shapes(),
    ),
    "refact": Case(plain("GPTRefactForCausalLM", "gpt_refact", **GPT), shapes=refact_shapes()),
    "olmo1": Case(without(usual("OlmoForCausalLM", "olmo", clip_qkv=1.5), "rms_norm_eps")),
    "olmo2": Case(usual("Olmo2ForCausalLM", "olmo2")),
    "olmo3": Case(
        usual(
            "Olmo3ForCausalLM", "olmo3", num_hidden_layers=4, sliding_window=24, rope_scaling=YARN, rope_theta=500000
        ),
        unlike_converter={"olmo2.attention.sliding_window_pattern|olmo2.rope.freq_base_swa": "they are the defaults"},
    ),
    "gptneox": Case(NEOX, raw_config=True),
    "gptneox-serial": Case(NEOX | {"use_parallel_residual": False}, raw_config=True),
    "bloom": Case(
        plain("BloomForCausalLM", "bloom", hidden_size=96, n_head=6, n_layer=2, layer_norm_epsilon=1e-2, seq_length=512)
    ),
    "baichuan-7b": baichuan(32),
    "baichuan-13b": baichuan(40),
    "stablelm": Case(STABLELM | {"use_qkv_bias": True, "use_parallel_residual": False}),
    "stablelm-12b": Case(
        STABLELM | {"qk_layernorm": True, "use_parallel_residual": True},
        converter_fails="it drops the norms of the heads",
    ),
    "mpt": Case(MPT | {"attn_config": {"alibi": True, "alibi_bias_max": 8, "clip_qkv": 2.0, "softmax_scale": None}}),
    "mpt-biased": Case(
        MPT | {"no_bias": False, "attn_config": {"alibi": False, "clip_qkv": None}},
        shapes=biased_mpt_shapes(),
    ),
    "bitnet": Case(
        usual("BitNetForCausalLM", "bitnet", hidden_act="relu2", tie_word_embeddings=True),
        unlike_llama_cpp="it has SiLU for the squared ReLU",
        converter_fails="it knows only the reproductions' names for the inner norms",
    ),
    "bitnet-reproduced": Case(
        usual("BitnetForCausalLM", "llama", hidden_act="silu", tie_word_embeddings=True), shapes=bitnet_shapes()
    ),
    "openelm": Case(
        plain("OpenELMForCausalLM", "openelm", model_dim=64, head_dim=16, num_transformer_layers=3, ffn_dim_divisor=32)
        | {"num_query_heads": [2, 4, 6], "num_kv_heads": [1, 2, 2], "ffn_multipliers": [0.5, 1.2, 2.6]}
        | {"max_context_length": 1024, "rope_freq_constant": 500, "activation_fn_name": "swish"},
        shapes=openelm_shapes(),
    ),
}
