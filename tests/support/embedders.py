"""Small seeded models that read a whole text at once, with every feature on: encoders, and diffusion models."""

import json

import numpy as np
from safetensors.numpy import save_file

import include_api as api
from pyllama.api.model import core_model
from pyllama.common.embedding import embed, hidden_states
from pyllama.core.pooling import Pooling
from tests.support import architectures, engine, probes, tiny
from tests.support.architectures import FileCase, drawn, usual

TOKENS = [token for token in tiny.TOKENS if token != 1][:150]  # beyond every window and bucket; 1 is MPNet's padding
ROWS = [0, 1, 17, 70, 149]  # which are recorded
MASK = 1
EXACT = architectures.EXACT | {"n_threads": 1, "n_threads_batch": 1}

_BERT = {
    "vocab_size": tiny.N_VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "pad_token_id": 1,
}
_CLASSES = {"id2label": {"0": "no", "1": "yes", "2": "maybe"}}
_GEMMA = {"head_dim": 16, "num_hidden_layers": 3, "tie_word_embeddings": True}
_GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA |= {"vocab_size": 274}  # the tokenizer's, as llama.cpp's converter drops further rows
_GEMMA_2 = usual("EmbeddingGemma2Model", "embedding_gemma2_text", sliding_window=10, global_head_dim=32, **_GEMMA)
_GEMMA_2 |= {"hidden_size_per_layer_input": 32, "embedding_dim": 96}
_GEMMA_2["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "default", "rope_theta": 500.0},
}
_LFM2 = {"norm_eps": 1e-2, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM2 |= {"block_auto_adjust_ff_dim": False, "conv_L_cache": 3, "conv_bias": False}


def _bert(model_class, model_type, **changes):
    return _BERT | {"architectures": [model_class], "model_type": model_type} | changes


# Checkpoints, whose recorded results are those of transformers and sentence-transformers.
CONFIGS = {
    "distilbert": _CLASSES
    | {"architectures": ["DistilBertForSequenceClassification"], "model_type": "distilbert"}
    | {"vocab_size": tiny.N_VOCAB, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
    "mpnet": _bert("MPNetForSequenceClassification", "mpnet", layer_norm_eps=1e-2, **_CLASSES),
    "modern-bert": _bert(
        "ModernBertForSequenceClassification", "modernbert", norm_eps=1e-2, layer_norm_eps=1e-2, **_CLASSES
    )
    | {"num_hidden_layers": 4, "global_attn_every_n_layers": 3, "local_attention": 20, "classifier_pooling": "cls"}
    | {"global_rope_theta": 500.0, "local_rope_theta": 50.0, "classifier_activation": "silu"}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
    "jina-bert-v3": _bert("JinaEmbeddingsV3Model", "jina_embeddings_v3", layer_norm_eps=1e-2, rope_theta=500.0),
    "eurobert": usual("EuroBertModel", "eurobert", num_key_value_heads=4, mask_token_id=1, classifier_pooling="mean"),
    "llama-embed": usual("LlamaBidirectionalModel", "llama", is_causal=False),
    "gemma-embedding": usual("Gemma3TextModel", "gemma3_text", use_bidirectional_attention=True, **_GEMMA)
    | {"sliding_window": 20, "query_pre_attn_scalar": 16, "rope_local_base_freq": 50.0},
    "gemma-embedding2": {
        "architectures": ["EmbeddingGemma2Model"],
        "model_type": "embedding_gemma2",
        "text_config": _GEMMA_2,
    },
    "lfm2-colbert": usual("Lfm2Model", "lfm2", **_LFM2),
    "qwen3-dense": usual("Qwen3Model", "qwen3", head_dim=16),
}


def dense(columns, rows, activation="linear.Identity", bias=False):
    settings = {"in_features": columns, "out_features": rows, "bias": bias}
    return "Dense", settings | {"activation_function": f"torch.nn.modules.{activation}"}


def pooling(mode):
    return "Pooling", {"word_embedding_dimension": 64, "pooling_mode": mode}


NORMALIZE = ("Normalize", None)
MODULES = {
    "gemma-embedding": [pooling("mean"), dense(64, 96), dense(96, 64), NORMALIZE],
    "lfm2-colbert": [("Dense", dense(64, 32)[1] | {"module_input_name": "token_embeddings"})],
    "qwen3-dense": [pooling("lasttoken"), NORMALIZE, dense(64, 32, "activation.Tanh", bias=True)],
}


def _join_gates(tensors):
    for name in [name for name in tensors if ".ffn_up." in name]:
        tensors[name] = drawn(name, (192, *tensors[name].shape[1:]))


def _add_dense(tensors):
    tensors |= {name: drawn(name, shape) for name, shape in (("dense_2.weight", (32, 64)), ("dense_2.bias", (32,)))}


_ENCODER = {"attention.causal": False, "attention.head_count_kv": 4, "attention.layer_norm_epsilon": 1e-2}
_ENCODER |= {"tokenizer.ggml.token_type_count": 2}
_BIASES = r".*(attn_output|ffn_down|ffn_up)\.bias"
# Files, whose recorded results are llama.cpp's.
FILES = {
    "nomic-bert-moe": FileCase(
        "nomic-bert-moe",
        _ENCODER | {"moe_every_n_layers": 2, "expert_count": 4, "expert_used_count": 2},
        rf"token_types.*|.*attn_qkv\.(weight|bias)|{_BIASES}",
    ),
    "jina-bert-v2": FileCase(
        "jina-bert-v2", _ENCODER, rf"cls\.(weight|bias)|.*attn_[qkv]\.bias|{_BIASES}", _join_gates
    ),
    "jina-bert-v2-code": FileCase(
        "jina-bert-v2", _ENCODER, r".*(_[qk]_norm|norm_2)\..*|.*ffn_gate\.weight|.*(attn_output|ffn_down)\.bias"
    ),
    "neo-bert": FileCase(
        "neo-bert",
        {"attention.causal": False, "classifier.output_labels": ["no", "yes"]},
        r"cls.*\.(weight|bias)|.*attn_qkv\.weight",
    ),
    "lfm2-bidirectional": FileCase(
        "lfm2",
        {"attention.causal": False, "shortconv.l_cache": 3, "embedding_length_out": 32}
        | {"attention.head_count_kv": np.array([0, 2], np.int32)},
        "",
        _add_dense,
    ),
}
_DIFFUSION = {"attention.causal": False, "tokenizer.ggml.mask_token_id": MASK}
_EXPERTS = _DIFFUSION | {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
DIFFUSION = {
    "dream": FileCase("dream", _DIFFUSION, r"output\.weight|.*attn_[qkv]\.bias"),
    "llada": FileCase("llada", _DIFFUSION),
    "llada-moe": FileCase("llada-moe", _EXPERTS),
    "rnd1": FileCase("rnd1", _EXPERTS),
}
NAMES = [*CONFIGS, *FILES, *DIFFUSION]


def write_modules(folder, modules):
    listing = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for at, (kind, settings) in enumerate(modules, 1):
        listing.append({"path": (path := f"{at}_{kind}"), "type": f"sentence_transformers.models.{kind}"})
        if settings:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(settings))
        if kind == "Dense":
            shapes = {"linear.weight": (settings["out_features"], settings["in_features"])}
            shapes |= {"linear.bias": (settings["out_features"],)} if settings["bias"] else {}
            tensors = {name: np.float32(drawn(f"{path}.{name}", shape)) for name, shape in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listing))


def recorded(kind, name):
    return probes.recorded("embedders").get(f"{kind} {name}")


def write_checkpoint(folder, name, shapes=None):
    shapes = shapes or json.loads(recorded("shapes", name).tobytes())
    tensors = {tensor: np.float32(drawn(tensor, shape)) for tensor, shape in shapes.items()}
    tiny.write_checkpoint(folder, settings={"chat_template": None})  # for its tokenizer
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    if name in MODULES:
        write_modules(folder, MODULES[name])
    return folder


def gguf(folder, name, recipe="F32"):
    if name in CONFIGS:
        return architectures.converted(write_checkpoint(folder / name, name), recipe)
    return architectures.write_file(folder, name, (FILES | DIFFUSION)[name], recipe)


def results(model, name):
    """By kind, as they are recorded."""
    ctx = engine.context(model, **EXACT)
    if name in DIFFUSION:
        return {"logits": engine.decode_all(ctx, TOKENS)[ROWS]}
    found = {"states": hidden_states(ctx, TOKENS, [-1])[0][ROWS]} if name in CONFIGS else {}
    if name in FILES or name == "lfm2-colbert":
        found["tokens"] = embed(ctx, [TOKENS], Pooling.NONE)[0][ROWS]
    if api.llama_pooling_type(ctx) not in (Pooling.NONE, Pooling.RANK):
        found["pooled"] = embed(ctx, [TOKENS])[0]
    if core_model(model).classifies:
        found["scores"] = embed(ctx, [TOKENS], Pooling.RANK)[0]
    return found
