"""The weights and keys of a Llama-like transformer, under the names that most checkpoints use."""

from functools import partial
from typing import Any

from pyllama.core.hparams import Hparams, layer_count
from pyllama.core.hparams import require_setting as require_setting
from pyllama.core.positions.rope import rope_keys_from_hf
from pyllama.core.weights import Matrix, Table, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats


def embedding_weights(hp: Hparams, hf: str = "embed_tokens") -> Weights:
    return {
        "token_embd": Table(hp.n_vocab, hp.n_embd, hf=hf),
        "output_norm": Vector(hp.n_embd, hf="norm"),
        "output": Matrix(hp.n_vocab, hp.n_embd, hf="lm_head", optional=True),
    }


def interleave_halves(rows: Floats, head_dim: int) -> Floats:
    """transformers rotates element i of each half of a head together; interleaved RoPE wants them side by side."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def attention_weights(hp: Hparams, hf: str, *, interleave: bool = False) -> Weights:
    """llama.cpp's converter can join the first three in `attn_qkv`."""
    reorder = partial(interleave_halves, head_dim=hp.head_dim) if interleave else None
    q, k, v = hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim, hp.n_head_kv * hp.value_dim
    return {
        "attn_q": Matrix(q, hp.n_embd, hf=f"{hf}.q_proj", from_hf=reorder, replaced_by="attn_qkv"),
        "attn_k": Matrix(k, hp.n_embd, hf=f"{hf}.k_proj", from_hf=reorder, replaced_by="attn_qkv"),
        "attn_v": Matrix(v, hp.n_embd, hf=f"{hf}.v_proj", replaced_by="attn_qkv"),
        "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd, optional=True),
        "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf=f"{hf}.o_proj"),
    }


def gated_ffn_weights(hp: Hparams, hf: str, width: int | None = None) -> Weights:
    width = width or hp.n_ff
    return {
        "ffn_gate": Matrix(width, hp.n_embd, hf=f"{hf}.gate_proj"),
        "ffn_up": Matrix(width, hp.n_embd, hf=f"{hf}.up_proj"),
        "ffn_down": Matrix(hp.n_embd, width, hf=f"{hf}.down_proj"),
    }


def gate_up_ffn_weights(hp: Hparams, hf: str) -> Weights:
    """The gate is the first half of `ffn_up`."""
    return {
        "ffn_up": Matrix(2 * hp.n_ff, hp.n_embd, hf=f"{hf}.gate_up_proj"),
        "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf=f"{hf}.down_proj"),
    }


def standard_keys_from_hf(config: Metadata) -> dict[str, Any]:
    n_embd, n_head = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", n_embd // n_head)
    return {
        "block_count": layer_count(config, "num_hidden_layers"),
        "context_length": config.count("max_position_embeddings", 2048),
        "embedding_length": n_embd,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": n_head,
        "attention.head_count_kv": config.count("num_key_value_heads", n_head),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "vocab_size": config.count("vocab_size"),
        "rope.dimension_count": head_dim,
        **rope_keys_from_hf(config),
        **({} if config.flag("is_causal", True) else {"attention.causal": False}),
    }
