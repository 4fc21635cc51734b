"""BERT and RoBERTa: encoders with learned positions and a norm after each sum, for embeddings and for ranking."""

import re
from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.standard import require_setting
from pyllama.core.pooling import Pooling
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_ACTIVATIONS: dict[str, ops.Activation] = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
_POOLER_ACTIVATIONS: dict[str, ops.Activation] = {"tanh": "tanh", "gelu": "gelu_erf", "silu": "silu"}
_MAX_UNNAMED_LABELS = 1 << 16
_NOT_NEEDED = re.compile(r"^(cls\.(predictions|seq_relationship)|lm_head)\.|\.(position|token_type)_ids$")
_OTHER_NAMES = {
    r"^(bert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^classifier\.dense\.": "pooler.dense.",
    r"^classifier\.out_proj\.": "classifier.",
}


def _first_position(config: Metadata) -> int:
    """RoBERTa's positions start after the id of its padding."""
    return 0 if config["architectures"][0].startswith("Bert") else config.integer("pad_token_id", 1) + 1


def _labels(config: Metadata) -> list[str]:
    if not (names := config.get("id2label")):
        return [f"LABEL_{at}" for at in range(config.count("num_labels", 2, limit=_MAX_UNNAMED_LABELS))]
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise ModelFileError(f"id2label must name the classes from 0 on, but is {names!r:.60}")
    return [str(names[str(at)]) for at in range(len(names))]


class Bert(Architecture):
    name = "bert"
    hf_classes = tuple(
        family + task
        for family in ("Bert", "Roberta", "XLMRoberta")
        for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
    )
    hf_prefix, hf_layers = "", "encoder.layer"
    centered_norms = learned_positions = True
    generates = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.n_token_types = metadata.count("tokenizer.ggml.token_type_count", 2)
        if (activation := metadata.string("bert.hidden_activation", "gelu")) not in _ACTIVATIONS:
            raise UnsupportedError(f"bert.hidden_activation is {activation!r}, but only GELU is supported")
        self._activation = _ACTIVATIONS[activation]
        named = metadata.string(key := f"{self.name}.classifier.activation", "tanh")
        require_setting(metadata, key, *_POOLER_ACTIVATIONS)
        self._pooler_activation = _POOLER_ACTIVATIONS[named]

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="embeddings.word_embeddings"),
            "token_types": Table(
                self.n_token_types, hp.n_embd, keep_f32=True, hf="embeddings.token_type_embeddings", optional=True
            ),
            "position_embd": Table(hp.n_ctx_train, hp.n_embd, keep_f32=True, hf="embeddings.position_embeddings"),
            "token_embd_norm": Vector(hp.n_embd, hf="embeddings.LayerNorm", bias=True),
            "cls": Matrix(hp.n_embd, hp.n_embd, hf="pooler.dense", optional=True),
            "cls.output": Matrix(self.n_cls_out, hp.n_embd, hf="classifier", optional=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_q": Matrix(hp.n_head * hp.head_dim, hp.n_embd, hf="attention.self.query"),
            "attn_k": Matrix(hp.n_head_kv * hp.head_dim, hp.n_embd, hf="attention.self.key"),
            "attn_v": Matrix(hp.n_head_kv * hp.value_dim, hp.n_embd, hf="attention.self.value"),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="attention.output.dense"),
            "attn_output_norm": Vector(hp.n_embd, hf="attention.output.LayerNorm", bias=True),
            "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf="intermediate.dense"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="output.dense"),
            "layer_output_norm": Vector(hp.n_embd, hf="output.LayerNorm", bias=True),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        x = super().embed(g, w)
        if types := w.get("token_types"):
            x = x + g.lookup(types, g.inputs.segments)
        if positions := w.get("position_embd"):
            x = x + g.lookup(positions, g.inputs.positions)
        return g.norm(x, w.token_embd_norm)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = g.norm(x + g.linear(g.attend(*g.qkv(w, x)), w.attn_output), w.attn_output_norm)
        return g.norm(x + g.ffn(w, x, self._activation), w.layer_output_norm)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return x

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        if not (pooler := w.get("cls")):
            raise UnsupportedError(
                "this file cannot rank: it lacks BERT's pooler (cls.weight), which llama.cpp's converter drops, so its "
                "scores would be wrong; run the original checkpoint with -hf, or convert it with llama-convert"
            )
        return super().classify(g, w, ops.activate(g.linear(x, pooler), self._pooler_activation))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", *_ACTIVATIONS)
        require_setting(config, "position_embedding_type", "absolute")
        require_setting(config, "is_decoder", False)
        keys = {
            "block_count": config.count("num_hidden_layers"),
            "context_length": config.count("max_position_embeddings", 512) - _first_position(config),
            "embedding_length": config.count("hidden_size"),
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": config.count("num_attention_heads"),
            "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
            "attention.causal": False,
            "hidden_activation": config.string("hidden_act", "gelu"),
            "tokenizer.ggml.token_type_count": config.count("type_vocab_size", 2),
        }
        if config["architectures"][0].endswith("ForSequenceClassification"):
            keys |= {"classifier.output_labels": _labels(config), "pooling_type": int(Pooling.RANK)}
        return keys

    def declared_name(self, hf_name: str) -> str | None:
        for pattern, declared in _OTHER_NAMES.items():
            hf_name = re.sub(pattern, declared, hf_name)
        return None if _NOT_NEEDED.search(hf_name) or (hf_name.startswith("pooler.") and not self.labels) else hf_name

    def unused_hf_rows(self, config: Metadata) -> dict[str, int]:
        return {"position_embd.weight": _first_position(config)}
