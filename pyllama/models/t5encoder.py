"""T5's encoder: attention that is not scaled, and that has a learned relative position bias."""

from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.positions.alibi import relative_position_buckets
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import index_constant

_ACTIVATIONS: dict[str, ops.Activation] = {"relu": "relu", "gelu_new": "gelu", "gelu": "gelu_erf", "silu": "silu"}


def _activation(name: str) -> ops.Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation is {name!r}, but only {' or '.join(_ACTIVATIONS)} is supported")
    return _ACTIVATIONS[name]


class T5Encoder(Architecture):
    name = "t5encoder"
    hf_classes: ClassVar[tuple[str, ...]] = ("T5EncoderModel", "MT5EncoderModel", "UMT5EncoderModel")
    hf_prefix, hf_layers = "", "encoder.block"
    layer_prefix = "enc.blk"
    generates, has_encoder, has_decoder = False, True, False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.attention_scale = 1.0
        self._n_buckets = metadata.count(f"{self.name}.attention.relative_buckets_count")
        reach = metadata.count(f"{self.name}.attention.relative_max_distance", 128)
        self._buckets = index_constant(
            relative_position_buckets(self._n_buckets, reach, self.generates), self._n_buckets
        )
        named = metadata.string(f"{self.name}.hidden_activation", "")
        self._activation = _activation(named) if named else None

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="shared"),
            "enc.output_norm": Vector(hp.n_embd, hf="encoder.final_layer_norm"),
        }

    def attention_weights(self, name: str, part: int, module: str) -> Weights:
        hp, hf = self.hparams, f"layer.{part}.{module}"
        return {
            f"{name}_norm": Vector(hp.n_embd, hf=f"layer.{part}.layer_norm"),
            f"{name}_q": Matrix(hp.n_head * hp.head_dim, hp.n_embd, hf=f"{hf}.q"),
            f"{name}_k": Matrix(hp.n_head_kv * hp.head_dim, hp.n_embd, hf=f"{hf}.k"),
            f"{name}_v": Matrix(hp.n_head_kv * hp.value_dim, hp.n_embd, hf=f"{hf}.v"),
            f"{name}_o": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf=f"{hf}.o"),
        }

    def layer_weights(self, layer: int) -> Weights:
        """Only UMT5 has a bias in each layer. The others use the first layer's."""
        hp, last = self.hparams, "layer.2" if self.has_decoder else "layer.1"
        bias, ffn = "layer.0.SelfAttention.relative_attention_bias", f"{last}.DenseReluDense"
        return {
            **self.attention_weights("attn", 0, "SelfAttention"),
            "attn_rel_b": Table(self._n_buckets, hp.n_head, hf=bias, keep_f32=True, optional=layer > 0),
            "ffn_norm": Vector(hp.n_embd, hf=f"{last}.layer_norm"),
            "ffn_gate": Matrix(hp.n_ff, hp.n_embd, hf=f"{ffn}.wi_0", optional=True),
            "ffn_up": Matrix(
                hp.n_ff, hp.n_embd, hf=f"{ffn}.wi_1", otherwise=Matrix(hp.n_ff, hp.n_embd, hf=f"{ffn}.wi")
            ),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf=f"{ffn}.wo"),
        }

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        table = w.get("attn_rel_b") or getattr(g.weights, f"{self.layer_prefix}.0.attn_rel_b")
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        return x + g.linear(g.attend(q, k, v, bias=g.lookup(table, self._buckets)), w.attn_o)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if w.get("ffn_gate"):
            return x + g.gated_ffn(w, g.norm(x, w.ffn_norm), self._activation or "gelu")
        return x + g.ffn(w, g.norm(x, w.ffn_norm), self._activation or "relu")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.feed_forward(g, w, self.self_attention(g, w, x))

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, getattr(w, "enc.output_norm"))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        kind = config.string("feed_forward_proj", "relu" if config["architectures"][0][0] == "T" else "gated-gelu")
        epsilon, head_dim = config.number("layer_norm_epsilon", 1e-6), config.count("d_kv", 64)
        return {
            "block_count": config.count("num_layers"),
            "context_length": config.count("n_positions", 512),
            "embedding_length": config.count("d_model"),
            "feed_forward_length": config.count("d_ff"),
            "attention.head_count": config.count("num_heads"),
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_epsilon": epsilon,
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.relative_buckets_count": config.count("relative_attention_num_buckets", 32),
            "attention.relative_max_distance": config.count("relative_attention_max_distance", 128),
            "hidden_activation": config.string(
                "dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
            ),
        }

    def declared_name(self, hf_name: str) -> str | None:
        if hf_name.endswith(".embed_tokens.weight"):  # a checkpoint may have any of three names for one table
            return "shared.weight"
        return hf_name if self.has_decoder or not hf_name.startswith(("decoder.", "lm_head.")) else None

    def skips(self, tensor: str) -> bool:
        return tensor == "output.weight"
