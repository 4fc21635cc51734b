"""DeepSeek's latent attention: every head's keys and values are projections of one short vector for each token.

A key is a small rotated part, which all heads share, and then a plain part. Files have those the other way round, but
only leading elements can be K-shifted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import ExpertStack, Layer, Matrix, Parameter, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.extent import FEW_ROWS
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import row_constant


def by_head(g: GraphBuilder, x: Tensor, stack: Parameter) -> Tensor:
    """Each head of `x` (tokens, heads, width) times its own matrix. In a prompt, a head's rows are brought together."""
    tokens, heads, _ = x.shape
    rows = x.reshape(tokens * heads, -1)
    if tokens <= FEW_ROWS:
        if "head of row" not in g.kept:  # the layers share it
            g.kept["head of row"] = row_constant(np.arange(tokens * heads) % heads, tokens * heads, heads)
        return g.stacked_linear(rows, stack, g.kept["head of row"]).reshape(tokens, heads, -1)
    which, there, back = g.inputs.by_head(heads)
    y = g.stacked_linear(ops.get_rows(rows, there), stack, which)
    return ops.get_rows(y, back).reshape(tokens, heads, -1)


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA)."""

    heads: int
    query_rank: int  # 0 if the queries come from one matrix
    rank: int  # the latent's width
    n_rot: int
    plain: int
    value_width: int
    # The cache holds the latent, and the projections are applied to queries and results. Older files have them in one
    # matrix whose blocks cannot be transposed, so with those it holds every head's key and value.
    absorbed: bool

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams, n_rot: int) -> Self:
        key = f"{arch}.attention"
        widths = [metadata.integer(f"{key}.{part}_length_mla", 0) for part in ("key", "value")]
        key_width, value_width = widths if all(widths) else (hp.head_dim, hp.value_dim)
        if key_width <= n_rot:
            raise ModelFileError(
                f"keys are {key_width} wide, which leaves nothing beside the {n_rot} that RoPE rotates"
            )
        ranks = metadata.integer(f"{key}.q_lora_rank", 0), metadata.count(f"{key}.kv_lora_rank")
        return cls(hp.n_head, *ranks, n_rot, key_width - n_rot, value_width, all(widths))

    def attention(self) -> AttentionConfig:
        scale = (self.n_rot + self.plain) ** -0.5
        if self.absorbed:
            return AttentionConfig(self.heads, 1, self.n_rot + self.rank, self.rank, scale)
        return AttentionConfig(self.heads, self.heads, self.n_rot + self.plain, self.value_width, scale)

    def weights(self, n_embd: int, hf: str) -> Weights:
        heads, rank, plain, queries = self.heads, self.rank, self.plain, self.heads * (self.n_rot + self.plain)
        weights: Weights = {
            "attn_kv_a_mqa": Matrix(rank + self.n_rot, n_embd, hf=f"{hf}.kv_a_proj_with_mqa"),
            "attn_kv_a_norm": Vector(rank, hf=f"{hf}.kv_a_layernorm"),
            "attn_output": Matrix(n_embd, heads * self.value_width, hf=f"{hf}.o_proj"),
        }
        if self.query_rank:
            weights["attn_q_a"] = Matrix(self.query_rank, n_embd, hf=f"{hf}.q_a_proj")
            weights["attn_q_a_norm"] = Vector(self.query_rank, hf=f"{hf}.q_a_layernorm")
            weights["attn_q_b"] = Matrix(queries, self.query_rank, hf=f"{hf}.q_b_proj")
        else:
            weights["attn_q"] = Matrix(queries, n_embd, hf=f"{hf}.q_proj")
        both, shape = f"{hf}.kv_b_proj", (heads * (plain + self.value_width), rank)
        if not self.absorbed:
            return weights | {"attn_kv_b": Matrix(*shape, hf=both)}
        return weights | {
            "attn_k_b": ExpertStack(heads, rank, plain, hf=both, hf_shape=shape, from_hf=lambda w: w[:plain].T),
            "attn_v_b": ExpertStack(
                heads, self.value_width, rank, hf=both, hf_shape=shape, from_hf=lambda w: w[plain:]
            ),
        }

    def _queries(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        if not self.query_rank:
            return g.linear(x, w.attn_q)
        return g.linear(g.norm(g.linear(x, w.attn_q_a), w.attn_q_a_norm), w.attn_q_b)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor, scaled: Callable[[Tensor], Tensor]) -> Tensor:
        """`scaled` has the last word on the queries."""
        tokens, plain = x.shape[0], self.plain
        q, both = self._queries(g, w, x).reshape(tokens, self.heads, -1), g.linear(x, w.attn_kv_a_mqa)
        q_plain, q_rope = ops.columns(q, 0, plain), g.rope(ops.columns(q, plain, q.shape[2]))
        latent = g.norm(ops.columns(both, 0, self.rank), w.attn_kv_a_norm)
        k_rope = g.rope(ops.columns(both, self.rank, both.shape[1]).reshape(tokens, 1, -1))
        if self.absorbed:
            q, v = ops.concat(q_rope, by_head(g, q_plain, w.attn_k_b)), latent.reshape(tokens, 1, -1)
            mixed = g.attend(scaled(q), ops.concat(k_rope, v), v)
            return by_head(g, mixed.reshape(tokens, self.heads, -1), w.attn_v_b).reshape(tokens, -1)
        kv = g.linear(latent, w.attn_kv_b).reshape(tokens, self.heads, -1)
        if "token of row" not in g.kept:
            g.kept["token of row"] = row_constant(np.arange(tokens).repeat(self.heads), tokens * self.heads, tokens)
        each = ops.get_rows(k_rope.reshape(tokens, -1), g.kept["token of row"])
        k = ops.concat(each.reshape(tokens, self.heads, -1), ops.columns(kv, 0, plain))
        return g.attend(scaled(ops.concat(q_rope, q_plain)), k, ops.columns(kv, plain, kv.shape[2]))
