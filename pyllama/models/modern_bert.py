"""ModernBERT, mmBERT, Ettin and Granite Embedding R2: embeddings and ranking, with a window in two layers of three."""

import re
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers import encoder
from pyllama.core.layers.standard import standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_window_base, read_windows, typed_layers
from pyllama.core.pooling import Pooling
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_ACTIVATIONS: dict[str, ops.Activation] = encoder.GELUS | {"gelu_python": "gelu_erf", "gelu_fast": "gelu"}
_ACTIVATIONS |= {"silu": "silu", "swish": "silu", "relu": "relu", "geglu": "gelu", "swiglu": "silu", "reglu": "relu"}
_POOLINGS = {"cls": Pooling.CLS, "mean": Pooling.MEAN}


def _base(config: Metadata, layer_type: str, key: str) -> float:
    kind, given = hf_rope_parameters(Metadata({**config, "rope_theta": config.number(key)}), layer_type)
    if kind != "default":
        raise UnsupportedError(f"RoPE scaling of type {kind!r} is not supported in modern-bert")
    return given.number("rope_theta")


class ModernBert(Transformer):
    name = "modern-bert"
    hf_classes = ("ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification")
    hf_defaults: ClassVar = {"max_position_embeddings": 8192, "global_rope_theta": 160000.0, "local_rope_theta": 1e4}
    rope_style = "halves"
    centered_norms = True
    generates = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        name = self.name
        self.windows = read_windows(metadata, name, self.hparams.n_layer, 3, full_first=True)
        self.window_base = read_window_base(metadata, name, 10000.0)
        self.activation = encoder.read_activation(metadata, f"{name}.hidden_activation", _ACTIVATIONS, "gelu")
        key = f"{name}.classifier.activation"
        self.head_activation = encoder.read_activation(metadata, key, encoder.HEAD_ACTIVATIONS, "gelu")
        if metadata.integer(f"{name}.classifier.pooling_type", -1) != Pooling.CLS:  # early files lack the key
            self.classifier_pooling = Pooling.MEAN

    def attention(self, layer: int) -> AttentionConfig | None:
        return (own := super().attention(layer)) and encoder.both_ways(own)

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="embeddings.tok_embeddings"),
            "token_embd_norm": Vector(hp.n_embd, hf="embeddings.norm"),
            "output_norm": Vector(hp.n_embd, hf="final_norm"),
            "cls.norm": Vector(hp.n_embd, hf="head.norm", optional=True),
            **encoder.classifier_weights(self, "head.dense", "classifier"),
        }

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="attn_norm", optional=layer == 0),
            "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd, hf="attn.Wqkv"),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="attn.Wo"),
            "ffn_norm": Vector(hp.n_embd, hf="mlp_norm"),
            "ffn_up": Matrix(2 * hp.n_ff, hp.n_embd, hf="mlp.Wi"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="mlp.Wo"),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(super().embed(g, w), w.token_embd_norm)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + self.self_attention(g, w, g.norm(x, norm) if (norm := w.get("attn_norm")) else x)
        return x + self.feed_forward(g, w, g.norm(x, w.ffn_norm))

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return encoder.class_scores(g, w, x, self.head_activation)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "norm_bias", False)
        require_setting(config, "classifier_pooling", *_POOLINGS)
        keys, period = standard_keys_from_hf(config), config.count("global_attn_every_n_layers", 3)
        del keys["attention.layer_norm_rms_epsilon"]
        slides = typed_layers(config)
        is_periodic = all(one == bool(layer % period) for layer, one in enumerate(slides))
        keys |= encoder.classifier_keys(config)
        return keys | {
            "attention.layer_norm_epsilon": config.number("norm_eps", 1e-5),
            "attention.causal": False,
            "attention.sliding_window": config.count("local_attention", 128),
            "attention.sliding_window_pattern": period if is_periodic else np.array(slides),
            "rope.freq_base": _base(config, "full_attention", "global_rope_theta"),
            "rope.freq_base_swa": _base(config, "sliding_attention", "local_rope_theta"),
            "hidden_activation": config.string("hidden_activation", "gelu"),
            "classifier.pooling_type": int(_POOLINGS[config.string("classifier_pooling", "cls")]),
            "classifier.activation": config.string("classifier_activation", "gelu"),
        }

    def declared_name(self, hf_name: str) -> str | None:
        """Without classes, the head is the one that predicts masked tokens."""
        return None if re.match(r"(head|decoder)\.", hf_name) and not self.labels else super().declared_name(hf_name)
