"""Small seeded checkpoints in Hugging Face's layout, with weights large enough that any wrong term shows."""

import json

import numpy as np
from safetensors.numpy import save_file

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "A A", "AA AA", "Ġ Ġ", "Ċ Ċ", "o n", "on e", "w o", "Ġt wo", "1 2"]
N_VOCAB = 277  # more than the tokenizer has, and no multiple of a panel
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENS = np.random.RandomState(1).randint(3, 259, 300).tolist()

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama": _LLAMA,
    "llama-tied-biased": _LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-wide-heads": _LLAMA | {"head_dim": 40, "num_key_value_heads": 4},
    "llama-linear": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-llama3": _LLAMA | {"rope_scaling": _LLAMA3},
    "llama-yarn": _LLAMA | {"rope_scaling": _YARN},
    "llama-yarn-magnitude": _LLAMA | {"rope_scaling": _YARN | {"attention_factor": 0.8}},
    "llama-yarn-tuned": _LLAMA | {"rope_scaling": _YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_positions": 320,
        "layer_norm_epsilon": 1e-2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
}


def byte_letters():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def byte_tokens(data):
    """The ids that spell `data` one byte at a time."""
    return [len(CONTROL) + byte for byte in data]


def _llama_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield from {"model.embed_tokens.weight": (N_VOCAB, width), "model.norm.weight": (width,)}.items()
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (N_VOCAB, width)
    matrices = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    matrices |= {"self_attn.o": (width, queries), "mlp.gate": (inner, width), "mlp.up": (inner, width)}
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{norm}.weight", (width,)
        for name, shape in (matrices | {"mlp.down": (width, inner)}).items():
            yield f"model.layers.{layer}.{name}_proj.weight", shape
            if config.get("attention_bias"):
                yield f"model.layers.{layer}.{name}_proj.bias", shape[:1]


def _gpt2_shapes(config):
    width = config["n_embd"]
    yield from {"wte.weight": (N_VOCAB, width), "wpe.weight": (config["n_positions"], width)}.items()
    parts = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width), "ln_2": (width,)}
    parts |= {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    layers = {f"h.{layer}.{name}": shape for layer in range(config["n_layer"]) for name, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        yield from {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}.items()


def drawn(shapes):
    rng = np.random.RandomState(0)  # its stream is frozen, unlike default_rng's

    def draw(name, shape):
        if len(shape) == 2:
            return rng.standard_normal(shape) / 8
        return rng.standard_normal(shape) * 0.3 + name.endswith("weight")

    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes}


def weights(config):
    return drawn(_gpt2_shapes(config) if config["model_type"] == "gpt2" else _llama_shapes(config))


def tokenizer_json():
    texts = [*CONTROL, *byte_letters(), *(merge.replace(" ", "") for merge in MERGES)]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "added_tokens": [{"id": at, "content": text, "special": True} | plain for at, text in enumerate(CONTROL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {text: at for at, text in enumerate(texts)}, "merges": MERGES},
    }


def write_checkpoint(folder, name="llama", *, sizes=(), config=(), settings=(), edit=None):
    """`config` and `settings` change only config.json and tokenizer_config.json, and `sizes` the weights too."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = weights(CONFIGS[name] | dict(sizes))
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    roles = {"bos_token": CONTROL[0], "eos_token": CONTROL[2], "chat_template": TEMPLATE}
    for file, content in {
        "config.json": CONFIGS[name] | {"vocab_size": N_VOCAB} | dict(sizes) | dict(config),
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": roles | dict(settings),
    }.items():
        (folder / file).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")
    return folder
