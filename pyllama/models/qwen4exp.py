"""Qwen3.8-Flash-Next: Qwen3.5's layers with gated residual streams, n-gram embeddings and sparse attention (QSA)."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import per_layer, require_setting
from pyllama.core.layers import ngrams
from pyllama.core.layers.hybrid import in_layers
from pyllama.core.layers.hyper_connections import MAX_STREAMS, copies, mean
from pyllama.core.layers.ngrams import NgramEmbeddings, normed_streams, stream_norm_weight
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.scan_ops import MAX_UNROLLED, causal_conv
from pyllama.ggml.ops.stream_ops import mix_streams
from pyllama.ggml.tensor import row_constant
from pyllama.ggml.types import Array, Shape
from pyllama.models.qwen35moe import Qwen35Moe


class Qwen4Exp(Qwen35Moe):
    name = "qwen4exp"
    hf_classes = ("Qwen4ExpForConditionalGeneration", "Qwen4ExpForCausalLM")
    hf_defaults: ClassVar = {"head_dim": 256, "max_position_embeddings": 32768}
    hf_ignored = (*Qwen35Moe.hf_ignored, *ngrams.HF_CONSTANTS)
    pre_norms = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        name, hp, self._rope_width = self.name, self.hparams, self.rope.width
        require_setting(metadata, gate := f"{name}.ssm.gate_activation", "sigmoid", "silu")
        self._delta = replace(self._delta, gate=metadata.get(gate, "sigmoid"))
        self.routing = replace(self.routing, normalize=True)
        self._streams = metadata.count(f"{name}.hyper_connection.count", limit=MAX_STREAMS)
        self._rank = metadata.count(f"{name}.hyper_connection.low_rank")
        self._ngrams = NgramEmbeddings.read(metadata, name, hp)
        self._index_heads, self._index_width, self._budget = (
            metadata.count(f"{name}.attention.indexer.{key}") for key in ("head_count", "key_length", "top_k")
        )
        key = f"{name}.attention.compress_ratios"  # tokens to a block of the indexer; 0 for dense attention
        self._ratios = per_layer(metadata, key, hp.n_layer) if key in metadata else [0] * hp.n_layer
        if any(ratio and (not 0 < ratio <= MAX_UNROLLED or self._budget % ratio) for ratio in self._ratios):
            raise ModelFileError(
                f"{key} must divide the indexer's top_k of {self._budget}, and be {MAX_UNROLLED} or less"
            )
        if any(self._ratios) and self._index_width < self._rope_width:
            raise ModelFileError(
                f"the indexer's keys are {self._index_width} wide, but RoPE rotates {self._rope_width}"
            )

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        table = tensors.get(f"{ngrams.TABLE}.weight")
        keys = {"ple.row_count": table.shape[0]} if table else {}
        streams = metadata.count(f"{cls.name}.hyper_connection.count") * metadata.count(f"{cls.name}.embedding_length")
        is_for_mtp = metadata.integer(f"{cls.name}.embedding_length_out", 0) == streams  # whose layer reads them all
        return keys | ({"embedding_length_out": 0} if is_for_mtp else {})

    def attention(self, layer: int) -> AttentionConfig | None:
        own, ratio = super().attention(layer), self._ratios[layer]
        return (
            replace(own, sparse=True, indexer=EntryConfig(self._index_width, ratio, "halves")) if own and ratio else own
        )

    def states(self, layer: int) -> dict[str, Shape]:
        states = super().states(layer)
        if self.attention(layer) and self._ratios[layer] > 1:
            states |= {"block": (self._ratios[layer] - 1, self._index_width + self._rope_width)}
        return states | (self._ngrams.states(layer, self._streams * self.hparams.n_embd) if self._ngrams else {})

    def _mixer_weights(self, name: str, hf: str, *, writes: bool = True) -> Weights:
        """Newer files join the matrices that read the streams."""
        rank, streams, width = self._rank, self._streams, self._streams * self.hparams.n_embd
        joined = f"{name}_down_inject" if writes else None
        weights: Weights = {
            f"{name}_norm.weight": stream_norm_weight(streams, self.hparams.n_embd, f"{hf}.hc_norm"),
            f"{name}_down": Matrix(rank, width, hf=f"{hf}.input_mix_weight_down", replaced_by=joined),
            f"{name}_up": Matrix(width, rank, hf=f"{hf}.input_mix_weight_up"),
        }
        if joined:
            weights[f"{name}_inject"] = Matrix(streams, width, hf=f"{hf}.block_inject_weight", replaced_by=joined)
            weights[joined] = Matrix(rank + streams, width, optional=True)
        return weights

    def model_weights(self) -> Weights:
        weights = super().model_weights() | self._mixer_weights("output_hc", "hyper_connection_mixer", writes=False)
        del weights["output_norm"]
        return weights | (self._ngrams.table_weights() if self._ngrams else {})

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer) | self._mixer_weights("hc_attn", "attn_hyper_connection")
        weights |= self._mixer_weights("hc_ffn", "mlp_hyper_connection")
        if self._ngrams and layer == self._ngrams.layer:
            weights |= self._ngrams.weights(self._streams, self.hparams.n_embd)
        return weights | (self._indexer_weights() if self.attention(layer) else {})

    def _indexer_weights(self) -> Weights:
        n_embd, width, hf = self.hparams.n_embd, self._index_width, "self_attn.indexer"
        queries = self._index_heads * width
        both: dict[str, Any] = {"hf": f"{hf}.index_qk_proj", "hf_shape": (queries + width, n_embd)}
        return {
            "indexer.q_proj": Matrix(queries, n_embd, from_hf=lambda rows: rows[:queries], **both),
            "indexer.k_proj": Matrix(width, n_embd, from_hf=lambda rows: rows[queries:], **both),
            **{f"indexer.{part}_norm": self.norm_weight(f"{hf}.{part}_layernorm", width) for part in "qk"},
        }

    def prediction_weights(self, layer: int) -> Weights:
        return {}

    def is_inert(self, tensor: str) -> bool:
        return tensor.endswith((".attn_q.bias", ".attn_k.bias", ".attn_v.bias"))

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        if self._ngrams:
            g.kept["ngrams"] = self._ngrams.lookup(g)
        return copies(super().embed(g, w), self._streams)

    def _read(self, g: GraphBuilder, w: Layer, name: str, streams: Tensor) -> tuple[Tensor, Tensor | None]:
        """A sublayer's input, a gated mean of the normed streams, and the logits of what each takes of its output."""
        normed, rank, count = normed_streams(g, streams, w.values(f"{name}_norm.weight")), self._rank, self._streams
        logits: Tensor | None
        if joined := w.get(f"{name}_down_inject"):
            both = g.linear(normed, joined)
            narrow, logits = ops.columns(both, 0, rank), ops.columns(both, rank, rank + count)
        else:
            narrow, own = g.linear(normed, getattr(w, f"{name}_down")), w.get(f"{name}_inject")
            logits = g.linear(normed, own) if own else None
        gates = g.linear(ops.activate(ops.affine(narrow, 1 / count), "silu"), getattr(w, f"{name}_up"))
        return mean(ops.activate(gates, "sigmoid", normed).reshape(*streams.shape)), logits

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self._ngrams and g.layer == self._ngrams.layer:
            x = self._ngrams.added(g, w, x, g.kept["ngrams"])
        for name, sublayer in {"hc_attn": self.self_attention, "hc_ffn": self.feed_forward}.items():
            mixed, logits = self._read(g, w, name, x)
            assert logits
            gains = ops.affine(ops.activate(ops.affine(logits, 1 / self._streams), "sigmoid"), 2)
            x = mix_streams(x, sublayer(g, w, mixed), gains)
        return x

    def attend_heads(self, g: GraphBuilder, w: Layer, x: Tensor, heads: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """A token sees the best whole blocks, and the tokens after the last."""
        if not (ratio := self._ratios[g.layer]):
            return g.attend(*heads)
        tokens, count = x.shape[0], self._index_heads
        g.store_entries("indexer", self._block_keys(g, w, x))
        queries = g.norm(g.linear(x, getattr(w, "indexer.q_proj")).reshape(tokens, count, -1), w.get("indexer.q_norm"))
        weights = g.kept.setdefault("ones", row_constant(np.ones((tokens, count), np.float32), tokens))
        return g.attend_sparse(*heads, g.select(g.rope(queries), weights, self._budget // ratio), tail=True)

    def _block_keys(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """Of the block that ends at each token: the mean of its keys, rotated to its first token's position."""
        tokens, width, ratio = x.shape[0], self._index_width, self._ratios[g.layer]
        keys, table = g.linear(x, getattr(w, "indexer.k_proj")), g.rope_table()
        if ratio > 1:  # one convolution averages the keys and delays RoPE's table, as an image's positions may skip
            taps = np.vstack([np.full((width, ratio), 1 / ratio), np.tile(np.eye(1, ratio), (self._rope_width, 1))])
            both = ops.concat(keys, table.reshape(tokens, -1))
            both = g.carried(causal_conv(both, constant(taps), None, g.state("block"), g.flow))
            keys, table = ops.columns(both, 0, width), ops.columns(both, width, both.shape[1]).reshape(*table.shape)
        keys = g.norm(keys, w.get("indexer.k_norm")).reshape(tokens, 1, width)
        return ops.rope(keys, table, interleaved=False).reshape(tokens, width)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self._read(g, w, "output_hc", x)[0]

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        """A layer's input is given as the mean of its streams."""
        *inputs, final = super().forward(g)
        return [*map(mean, inputs), final]

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith(("mtp.", "model.mtp.")) else super().declared_name(hf_name)

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        return {"mtp_num_hidden_layers": 0}

    @classmethod
    def keys_from_hf_tensors(
        cls, config: Metadata, shapes: Mapping[str, Shape], read: Callable[[str], Array]
    ) -> dict[str, Any]:
        return {f"{cls.name}.{key}": value for key, value in ngrams.hash_keys_from_hf(shapes, read).items()}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "output_gate_type", "silu", "sigmoid")
        require_setting(config, "indexer_kv_heads", 1)
        require_setting(config, "attention_bias", False)
        require_setting(config, "norm_topk_prob", True)
        keys = super().keys_from_hf(Metadata({**config, "output_gate_type": "silu"}))
        if config.get("output_gate_type") != "sigmoid":
            keys["ssm.gate_activation"] = "silu"
        ratios = in_layers(config.count("indexer_compress_ratio"), ~keys["attention.recurrent_layers"])
        return (
            keys
            | ngrams.ngram_keys_from_hf(config)
            | {
                "hyper_connection.count": config.count("hc_count", 4),
                "hyper_connection.low_rank": config.count("hc_lowrank", 320),
                "attention.indexer.head_count": config.count("indexer_n_heads"),
                "attention.indexer.key_length": config.count("indexer_head_dim"),
                "attention.indexer.top_k": config.count("indexer_budget"),
                "attention.compress_ratios": ratios,
            }
        )
