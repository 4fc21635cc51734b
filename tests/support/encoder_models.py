"""Small seeded T5 and Nomic BERT checkpoints, in the layouts of the published ones, and the inputs given to them."""

import json

from safetensors.numpy import save_file

import include_api as api
from tests.support import architectures, engine, tiny
from tests.support.tiny_encoders import WORDS

SOURCE, TARGET = tiny.TOKENS[:150], [0, *tiny.TOKENS[150:290]]  # both go beyond the last bucket of distances
ROWS = [0, 1, 17, 70, 140]  # which are recorded
FLAN = "google/flan-t5-small"
PROMPTS = [
    "translate English to German: How old are you?",
    "translate English to German: The house is wonderful.",
    "translate English to French: The lighthouse keeper wrote down the weather twice a day for 41 years.",
    "Answer the question.\nWhat is the  boiling point of water?",
    "summarize: When the lamp was automated in 1987, the keeper's notebooks went to the harbour museum, where nobody "
    "opened them until a student needed old tide tables.",
]

_T5 = {
    "architectures": ["T5ForConditionalGeneration"],
    "model_type": "t5",
    "vocab_size": tiny.N_VOCAB,
    "d_model": 64,
    "d_kv": 16,
    "d_ff": 96,
    "num_heads": 6,
    "num_layers": 2,
    "layer_norm_epsilon": 1e-2,
    "relative_attention_num_buckets": 32,
    "decoder_start_token_id": 0,
    "eos_token_id": 2,
}
_FLAN = _T5 | {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "num_layers": 3,
    "num_decoder_layers": 2,
}
_UNUSUAL = {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 40, "dense_act_fn": "silu"}
_UNUSUAL |= {"num_decoder_layers": 4}
DECODERS = {
    "t5": _T5,
    "flan-t5": _FLAN,
    "flan-t5-saved-again": _FLAN | {"tie_word_embeddings": True, "scale_decoder_outputs": False},
    "mt5": _FLAN | {"architectures": ["MT5ForConditionalGeneration"], "model_type": "mt5", "tie_word_embeddings": True},
    "umt5": _FLAN | _UNUSUAL | {"architectures": ["UMT5ForConditionalGeneration"], "model_type": "umt5"},
}
ENCODERS = {
    "t5encoder": _FLAN | {"architectures": ["T5EncoderModel"]},
    "nomic-bert": {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "vocab_size": tiny.N_VOCAB,
        "n_embd": 64,
        "n_head": 4,
        "n_inner": 96,
        "n_layer": 2,
        "n_positions": 8192,
        "layer_norm_epsilon": 1e-2,
        "activation_function": "swiglu",
        "rotary_emb_base": 500,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "type_vocab_size": 2,
        **dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    },
}
CONFIGS = DECODERS | ENCODERS
NOMIC_IN_TRANSFORMERS = {  # the same model, under the keys that transformers reads
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "vocab_size": tiny.N_VOCAB,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "layer_norm_eps": 1e-2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def _t5_shapes(config):
    is_gated, stacks = "feed_forward_proj" in config, {"encoder": config["num_layers"]}
    yield "shared", (tiny.N_VOCAB, 64)
    if config["architectures"] != ["T5EncoderModel"]:
        stacks["decoder"] = config.get("num_decoder_layers", config["num_layers"])
        biases = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias"
        yield ("lm_head", (tiny.N_VOCAB, 64)) if is_gated else (biases, (32, 6))
    attention = dict.fromkeys("qkv", (96, 64)) | {"o": (64, 96)}
    ffn = dict.fromkeys(("wi_0", "wi_1") if is_gated else ("wi",), (96, 64)) | {"wo": (64, 96)}
    for stack, count in stacks.items():
        yield f"{stack}.final_layer_norm", (64,)
        for layer in range(count):
            modules = {"SelfAttention": attention} | ({"EncDecAttention": attention} if stack == "decoder" else {})
            if layer == 0 or config["model_type"] == "umt5":
                bias = {"relative_attention_bias": (config["relative_attention_num_buckets"], 6)}
                modules["SelfAttention"] = attention | bias
            for part, (module, matrices) in enumerate((modules | {"DenseReluDense": ffn}).items()):
                prefix = f"{stack}.block.{layer}.layer.{part}"
                yield f"{prefix}.layer_norm", (64,)
                yield from ((f"{prefix}.{module}.{name}", shape) for name, shape in matrices.items())


def _nomic_shapes():
    parts = {"attn.Wqkv": (192, 64), "attn.out_proj": (64, 64), "norm1": (64,), "norm2": (64,)}
    parts |= {"mlp.fc11": (96, 64), "mlp.fc12": (96, 64), "mlp.fc2": (64, 96)}
    shapes = {f"encoder.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
    shapes |= {"embeddings.word_embeddings": (tiny.N_VOCAB, 64), "embeddings.token_type_embeddings": (2, 64)}
    for name, shape in (shapes | {"emb_ln": (64,)}).items():
        yield f"{name}.weight", shape
        if len(shape) == 1:
            yield f"{name}.bias", shape


def _write_wordpiece(folder):
    model = {"type": "WordPiece", "unk_token": "[UNK]", "vocab": {word: at for at, word in enumerate(WORDS)}}
    steps = {"normalizer": {"type": "BertNormalizer", "lowercase": True}, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    (folder / "tokenizer.json").write_text(json.dumps(steps | {"model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))


def write_checkpoint(folder, name, config=None):
    if name == "nomic-bert":
        tensors = tiny.drawn(_nomic_shapes())
    else:
        tensors = tiny.drawn((f"{module}.weight", shape) for module, shape in _t5_shapes(config or CONFIGS[name]))
    for tensor, values in tensors.items():  # T5 does not scale its scores, and its bias must show beside them
        values *= 12 if "relative" in tensor else 0.3 if tensor.endswith(".q.weight") else 1
    tiny.write_checkpoint(folder, settings={"add_eos_token": True, "chat_template": None})  # for its tokenizer
    if name == "nomic-bert":
        _write_wordpiece(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config or CONFIGS[name]))
    return folder


def gguf(folder, name, recipe="F32", config=None):
    return architectures.converted(write_checkpoint(folder / name, name, config), recipe)


def encode(ctx, tokens, *sequences):
    batch = engine.batch_of((token, at, sequences or [0], True) for at, token in enumerate(tokens))
    assert api.llama_encode(ctx, batch) == 0


def outputs(path):
    """The encoder's states for SOURCE, and any decoder's logits for TARGET."""
    model = engine.load(path)
    ctx = engine.context(model, pooling_type=api.LLAMA_POOLING_TYPE_NONE, **architectures.EXACT)
    encode(ctx, SOURCE)
    found = {"states": api.llama_get_embeddings(ctx)}
    if api.llama_model_decoder_start_token(model) >= 0:
        found["logits"] = engine.decode_all(ctx, TARGET)
    return found
