"""Nomic BERT: BERT with RoPE in place of learned positions, and a gated feed-forward."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights, require_setting
from pyllama.core.positions.rope import rope_keys_from_hf
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.bert import Bert

_ONLY_SETTINGS = {
    "activation_function": "swiglu",
    "hidden_act": "silu",
    "moe_every_n_layers": 0,
    "rotary_emb_fraction": 1,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
}


def _rope_keys(config: Metadata) -> dict[str, Any]:
    """Dynamic scaling changes nothing within the trained length, which the file gives as its context."""
    given = config.get("rope_parameters") or {}
    if isinstance(given, dict) and given.get("rope_type") == "dynamic":
        given = {"rope_theta": given.get("rope_theta")}
    base = config.number("rope_theta", config.number("rotary_emb_base", 1000.0))
    return rope_keys_from_hf(Metadata({**config, "rope_theta": base, "rope_parameters": given}))


class NomicBert(Bert):
    name = "nomic-bert"
    hf_classes = ("NomicBertModel", "NomicBertForMaskedLM", "NomicBertForPreTraining")
    hf_layers = "encoder.layers"
    rope_style = "halves"
    learned_positions = False

    def model_weights(self) -> Weights:
        hp, inherited = self.hparams, super().model_weights()
        norm = Vector(hp.n_embd, hf="emb_ln", bias=True)
        return {name: inherited[name] for name in ("token_embd", "token_types")} | {"token_embd_norm": norm}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        apart = {name: replace(weight, hf=None) for name, weight in attention_weights(hp, hf="").items()}
        return apart | {
            "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd, hf="attn.Wqkv", optional=True),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="attn.out_proj"),
            "attn_output_norm": Vector(hp.n_embd, hf="norm1", bias=True),
            "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf="mlp.fc11"),
            "ffn_gate": Matrix(hp.n_ff, hp.n_embd, hf="mlp.fc12"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="mlp.fc2"),
            "layer_output_norm": Vector(hp.n_embd, hf="norm2", bias=True),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        x = g.norm(x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output), w.attn_output_norm)
        return g.norm(x + g.gated_ffn(w, x, "silu"), w.layer_output_norm)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """Nomic's own configs name the sizes as GPT-2's do, and transformers' as BERT's."""
        for key, only in _ONLY_SETTINGS.items():
            require_setting(config, key, only)

        def size(own: str, other: str) -> int:
            return config.count(own if own in config else other)

        longest = config.count("n_positions", config.count("max_position_embeddings", 2048))
        n_embd, n_head = size("n_embd", "hidden_size"), size("n_head", "num_attention_heads")
        head_dim = config.count("head_dim", n_embd // n_head)
        return _rope_keys(config) | {
            "block_count": size("n_layer", "num_hidden_layers"),
            "context_length": min(longest, config.count("max_trained_positions", 2048)),
            "embedding_length": n_embd,
            "feed_forward_length": size("n_inner", "intermediate_size"),
            "attention.head_count": n_head,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", config.number("layer_norm_eps", 1e-12)),
            "attention.causal": False,
            "tokenizer.ggml.token_type_count": config.count("type_vocab_size", 2),
        }

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.endswith("inv_freq") else super().declared_name(hf_name.removeprefix("nomic_bert."))

    def unused_hf_rows(self, config: Metadata) -> dict[str, int]:
        return {}
