"""What encoders share: BERT's block, classification heads, and windows and convolutions that reach both ways."""

import re
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import layer_count, require_setting
from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.transformer import normed_heads
from pyllama.core.pooling import Pooling
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Parameter, Table, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata

# By their names in transformers.
GELUS: dict[str, ops.Activation] = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
HEAD_ACTIVATIONS: dict[str, ops.Activation] = {"tanh": "tanh", "gelu": "gelu_erf", "silu": "silu"}
_MAX_UNNAMED_LABELS = 1 << 16
_NOT_NEEDED = re.compile(r"^(cls\.(predictions|seq_relationship)|lm_head)\.|\.(position|token_type)_ids$|inv_freq$")
_OTHER_NAMES = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^classifier\.dense\.": "pooler.dense.",
    r"^classifier\.out_proj\.": "classifier.",
}


def read_activation(metadata: Metadata, key: str, known: dict[str, ops.Activation], default: str) -> ops.Activation:
    named = metadata.string(key, default)
    require_setting(metadata, key, *known)
    return known[named]


def both_ways(own: AttentionConfig) -> AttentionConfig:
    """With half of its window on each side of a token."""
    return replace(own, window=own.window // 2 + 1, is_symmetric=True) if own.window else own


def centered_conv(g: GraphBuilder, conv: Parameter, x: Tensor) -> Tensor:
    """A short convolution of each channel, of an odd width, with zeros beyond the ends of a text."""
    taps = conv.weight.numpy().T
    rows = (g.neighbours(x, at) if at else x for at in range(-(len(taps) // 2), len(taps) // 2 + 1))
    y = reduce(add, (own * constant(tap) for own, tap in zip(rows, taps, strict=True)))
    return y + conv.bias if conv.bias else y


def classifier_keys(config: Metadata) -> dict[str, Any]:
    """None unless the checkpoint is of a class that classifies texts."""
    if not config["architectures"][0].endswith("ForSequenceClassification"):
        return {}
    if not (names := config.get("id2label")):
        labels = [f"LABEL_{at}" for at in range(config.count("num_labels", 2, limit=_MAX_UNNAMED_LABELS))]
    elif isinstance(names, dict) and names.keys() == set(map(str, range(len(names)))):
        labels = [str(names[str(at)]) for at in range(len(names))]
    else:
        raise ModelFileError(f"id2label must name the classes from 0 on, but is {names!r:.60}")
    return {"classifier.output_labels": labels, "pooling_type": int(Pooling.RANK)}


def classifier_weights(model: Architecture, pooler: str | None = None, classifier: str | None = None) -> Weights:
    """The head's two matrices, with their names in a checkpoint."""
    n_embd = model.hparams.n_embd
    return {
        "cls": Matrix(n_embd, n_embd, hf=pooler, optional=True),
        "cls.output": Matrix(model.n_cls_out, n_embd, hf=classifier, optional=True),
    }


def class_scores(g: RowBuilder, w: Layer, x: Tensor, activation: ops.Activation) -> Tensor:
    """Through whichever parts of the head a file has."""
    if pooler := w.get("cls"):
        x = ops.activate(g.linear(x, pooler), activation)
        x = g.norm(x, norm) if (norm := w.get("cls.norm")) else x
    return g.linear(x, output) if (output := w.get("cls.output")) else x


class PostNormEncoder(Architecture):
    """BERT's block: attention and then a feed-forward, with a layer norm after each sum. Positions are optional."""

    hf_prefix, hf_layers = "", "encoder.layer"
    hf_names: ClassVar[dict[str, str]] = {}  # the module of each weight in a checkpoint, beside the tables
    centered_norms = True
    generates = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.n_token_types = metadata.count("tokenizer.ggml.token_type_count", 2)
        self.activation = read_activation(metadata, f"{self.name}.hidden_activation", GELUS, "gelu")
        self.head_activation = read_activation(metadata, f"{self.name}.classifier.activation", HEAD_ACTIVATIONS, "tanh")

    def norm_weights(self, *names: str) -> Weights:
        return {name: Vector(self.hparams.n_embd, hf=self.hf_names.get(name), bias=True) for name in names}

    def model_weights(self) -> Weights:
        hp, types, positions = self.hparams, "embeddings.token_type_embeddings", "embeddings.position_embeddings"
        weights: Weights = {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="embeddings.word_embeddings"),
            "token_types": Table(self.n_token_types, hp.n_embd, keep_f32=True, hf=types, optional=True),
        }
        if self.learned_positions:
            weights["position_embd"] = Table(hp.n_ctx_train, hp.n_embd, keep_f32=True, hf=positions)
        return weights | self.norm_weights("token_embd_norm")

    def layer_weights(self, layer: int) -> Weights:
        weights = attention_weights(self.hparams, hf="") | self.norm_weights("attn_output_norm")
        weights |= self.ffn_weights(layer) | self.norm_weights("layer_output_norm")
        return {name: replace(weight, hf=self.hf_names.get(name)) for name, weight in weights.items()}

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {"ffn_up": Matrix(hp.n_ff, hp.n_embd), "ffn_down": Matrix(hp.n_embd, hp.n_ff)}

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        x = super().embed(g, w)
        if types := w.get("token_types"):
            x = x + g.lookup(types, g.inputs.segments)
        if positions := w.get("position_embd"):
            x = x + g.lookup(positions, g.inputs.positions)
        return g.norm(x, w.token_embd_norm)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = self.self_attention(g, w, x)
        return g.norm(x + self.feed_forward(g, w, x), w.layer_output_norm)

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """With its sum and its norm."""
        q, k, v = g.qkv(w, x)
        q, k = g.rope(normed_heads(g, q, w.get("attn_q_norm"))), g.rope(normed_heads(g, k, w.get("attn_k_norm")))
        y = g.attend(q, k, v, bias=self.position_bias(g))
        return g.norm(x + g.linear(y, w.attn_output), w.attn_output_norm)

    def position_bias(self, g: GraphBuilder) -> Tensor | None:
        return None

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.ffn(w, x, self.activation)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return x

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return class_scores(g, w, x, self.head_activation)

    @classmethod
    def first_position(cls, config: Metadata) -> int:
        """The row of a checkpoint's table of positions that a text's first token has."""
        return 0

    def unused_hf_rows(self, config: Metadata) -> dict[str, int]:
        return {"position_embd.weight": self.first_position(config)}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", *GELUS)
        require_setting(config, "is_decoder", False)
        return classifier_keys(config) | {
            "block_count": layer_count(config, "num_hidden_layers"),
            "context_length": config.count("max_position_embeddings", 512) - cls.first_position(config),
            "embedding_length": config.count("hidden_size"),
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": config.count("num_attention_heads"),
            "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
            "attention.causal": False,
            "hidden_activation": config.string("hidden_act", "gelu"),
            "tokenizer.ggml.token_type_count": config.count("type_vocab_size", 2),
        }

    def renamed(self, hf_name: str, changes: dict[str, str]) -> str | None:
        """For `declared_name`: with each pattern replaced, or None for what only serves training."""
        for pattern, declared in (_OTHER_NAMES | changes).items():
            hf_name = re.sub(pattern, declared, hf_name)
        return None if _NOT_NEEDED.search(hf_name) or (hf_name.startswith("pooler.") and not self.labels) else hf_name
