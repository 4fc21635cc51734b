"""DeepSeek-V4's attention: one head of keys that are also values, in a short window and in compressed groups of tokens.

RoPE turns the last elements of a head. As values have been turned too, each result is turned back.
"""

from dataclasses import dataclass
from typing import Self

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.layers.latent import by_head
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import ExpertStack, Layer, Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.attention_ops import Selection
from pyllama.ggml.ops.pooling_ops import SoftmaxPool, softmax_pool
from pyllama.ggml.types import Shape


def trailing_rope(g: GraphBuilder, x: Tensor, width: int, *, lag: int = 0, sign: int = 1) -> Tensor:
    """Rotate each head of `width` for the position `lag` before its token's. A `sign` of -1 undoes that."""
    assert g.layer_rope
    if (key := f"table of {g.layer_rope, lag, sign}") not in g.kept:
        g.kept[key] = ops.rope_table(g.inputs.positions, constant(sign * g.layer_rope.frequencies()), lag=lag)
    return ops.rope(x.reshape(x.shape[0], -1, width), g.kept[key], interleaved=True, trailing=True)


@dataclass(frozen=True)
class Compressor:
    """Makes one normed entry of each `ratio` tokens. `name` is the prefix of its weights, and the name of its state."""

    name: str
    width: int
    ratio: int
    overlaps: bool = False  # an entry also draws on the group before
    has_position_bias: bool = True

    @property
    def _pool(self) -> SoftmaxPool:
        return SoftmaxPool(self.ratio, self.overlaps)

    def states(self) -> dict[str, Shape]:
        return {self.name: self._pool.state_shape(self.width)} if self.ratio > 1 else {}

    def weights(self, n_embd: int, hf: str) -> Weights:
        rows = self.width * (1 + self.overlaps)
        weights: Weights = {
            f"{self.name}_kv": Matrix(rows, n_embd, hf=f"{hf}.wkv"),
            f"{self.name}_norm": Vector(self.width, hf=f"{hf}.norm"),
        }
        if self.ratio > 1:
            weights[f"{self.name}_gate"] = Matrix(rows, n_embd, hf=f"{hf}.wgate")
        if self.has_position_bias:
            weights[f"{self.name}_ape.weight"] = Values((self.ratio, rows), hf=f"{hf}.ape", hf_suffix="")
        return weights

    def __call__(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """A row for every token. That of a group's last token is its entry."""
        pooled = g.linear(x, getattr(w, f"{self.name}_kv"))
        if self.ratio > 1:
            scores, bias = g.linear(x, getattr(w, f"{self.name}_gate")), w.tensor(f"{self.name}_ape.weight")
            cells, state = g.inputs.sees.last, g.state(self.name)
            pooled = g.carried(softmax_pool(pooled, scores, cells, bias, state, g.flow, self._pool))
        return g.norm(pooled, getattr(w, f"{self.name}_norm"))

    def store(self, g: GraphBuilder, cache: str, entries: Tensor) -> None:
        """An entry has the position of its group's first token."""
        g.store_entries(cache, trailing_rope(g, entries, entries.shape[1], lag=self.ratio - 1))


@dataclass(frozen=True)
class CompressedAttention:
    """The queries and the output are of low rank, and the output's first matrix is one for each group of heads."""

    heads: int
    width: int
    window: int
    query_rank: int
    groups: int
    output_rank: int
    indexer_heads: int
    indexer_width: int
    top_k: int

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams) -> Self:
        keys = ["sliding_window", "q_lora_rank", "output_group_count", "output_lora_rank"]
        keys += ["indexer.head_count", "indexer.key_length", "indexer.top_k"]
        self = cls(hp.n_head, hp.head_dim, *(metadata.count(f"{arch}.attention.{key}") for key in keys))
        if hp.n_head_kv != 1 or hp.value_dim != hp.head_dim or hp.n_head % self.groups:
            raise ModelFileError(
                f"{arch} needs one KV head, values as wide as keys, and heads that form {self.groups} equal groups"
            )
        return self

    def attention(self) -> AttentionConfig:
        """Without entries."""
        width = self.width
        return AttentionConfig(self.heads, 1, width, width, width**-0.5, self.window, sparse=True, shares_kv=True)

    def weights(self, n_embd: int, hf: str) -> Weights:
        rank, columns = self.groups * self.output_rank, self.heads * self.width // self.groups
        return {
            "attn_q_a": Matrix(self.query_rank, n_embd, hf=f"{hf}.wq_a"),
            "attn_q_a_norm": Vector(self.query_rank, hf=f"{hf}.q_norm"),
            "attn_q_b": Matrix(self.heads * self.width, self.query_rank, hf=f"{hf}.wq_b"),
            "attn_kv": Matrix(self.width, n_embd, hf=f"{hf}.wkv"),
            "attn_kv_a_norm": Vector(self.width, hf=f"{hf}.kv_norm"),
            "attn_sinks": Vector(self.heads, hf=f"{hf}.attn_sink", hf_suffix=""),
            "attn_output_a": ExpertStack(
                self.groups, self.output_rank, columns, hf=f"{hf}.wo_a", hf_shape=(rank, columns), may_be_flat=True
            ),
            "attn_output_b": Matrix(n_embd, rank, hf=f"{hf}.wo_b"),
        }

    def indexer_weights(self, n_embd: int, hf: str) -> Weights:
        """Those of its queries."""
        return {
            "indexer.attn_q_b": Matrix(self.indexer_heads * self.indexer_width, self.query_rank, hf=f"{hf}.wq_b"),
            "indexer.proj": Matrix(self.indexer_heads, n_embd, hf=f"{hf}.weights_proj"),
        }

    def query_latent(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(g.linear(x, w.attn_q_a), w.attn_q_a_norm)

    def indexer_queries(self, g: GraphBuilder, w: Layer, x: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """With the weight of each head."""
        queries = trailing_rope(g, g.linear(latent, getattr(w, "indexer.attn_q_b")), self.indexer_width)
        return queries, g.linear(x, getattr(w, "indexer.proj"))

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor, q: Tensor, chosen: Selection | None) -> Tensor:
        """The layer's output. Queries see the window, and the entries that are `chosen`, or else all."""
        tokens, kv = x.shape[0], g.norm(g.linear(x, w.attn_kv), w.attn_kv_a_norm)
        q, kv = (trailing_rope(g, heads, self.width) for heads in (q, kv))
        y = trailing_rope(g, g.attend_sparse(q, kv, None, chosen, w.attn_sinks.weight), self.width, sign=-1)
        y = by_head(g, y.reshape(tokens, self.groups, -1), w.attn_output_a)
        return g.linear(y.reshape(tokens, -1), w.attn_output_b)
