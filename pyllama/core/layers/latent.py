"""DeepSeek's latent attention: every head's keys and values are projections of one short vector for each token.

A key is a small rotated part, which all heads share, and then a plain part. Files have those the other way round, but
only leading elements can be K-shifted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import Hparams, require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import RopeStyle, hf_rope_parameters
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import ExpertStack, Layer, Matrix, Parameter, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.extent import FEW_ROWS
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.attention_ops import Selection
from pyllama.ggml.tensor import row_constant


def by_head(g: GraphBuilder, x: Tensor, stack: Parameter) -> Tensor:
    """Each head of `x` (tokens, heads, width) times its own matrix. In a prompt, a head's rows are brought together."""
    tokens, heads, _ = x.shape
    rows = x.reshape(tokens * heads, -1)
    if tokens <= FEW_ROWS:
        if (name := f"head of row, of {heads}") not in g.kept:  # the layers share it
            g.kept[name] = row_constant(np.arange(tokens * heads) % heads, tokens * heads, heads)
        return g.stacked_linear(rows, stack, g.kept[name]).reshape(tokens, heads, -1)
    which, there, back = g.inputs.by_head(heads)
    y = g.stacked_linear(ops.get_rows(rows, there), stack, which)
    return ops.get_rows(y, back).reshape(tokens, heads, -1)


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA)."""

    heads: int
    query_rank: int  # 0 if the queries come from one matrix
    rank: int  # the latent's width
    n_rot: int  # may be 0
    plain: int  # may be 0 unless absorbed
    value_width: int
    # The cache holds the latent, and the projections are applied to queries and results. Older files have them in one
    # matrix whose blocks cannot be transposed, so with those it holds every head's key and value.
    absorbed: bool

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams, n_rot: int, suffix: str = "") -> Self:
        """The keys for layers with a window may have a `suffix`."""
        key = f"{arch}.attention"
        widths = [metadata.integer(f"{key}.{part}_length_mla{suffix}", 0) for part in ("key", "value")]
        key_width, value_width = widths if all(widths) else (hp.head_dim, hp.value_dim)
        if key_width < n_rot + all(widths):
            raise ModelFileError(
                f"keys are {key_width} wide, which leaves nothing beside the {n_rot} that RoPE rotates"
            )
        ranks = metadata.integer(f"{key}.q_lora_rank", 0), metadata.count(f"{key}.kv_lora_rank{suffix}")
        return cls(hp.n_head, *ranks, n_rot, key_width - n_rot, value_width, all(widths))

    def attention(self, indexer: EntryConfig | None = None, *, sparse: bool = False) -> AttentionConfig:
        """A sparse layer's keys are also its values, from whose weighted sum the latent is then cut."""
        scale, width = (self.n_rot + self.plain) ** -0.5, self.n_rot + self.rank
        if sparse and not self.absorbed:
            raise ModelFileError("sparse latent attention needs attention.key_length_mla and value_length_mla")
        if sparse:
            return AttentionConfig(self.heads, 1, width, width, scale, sparse=True, shares_kv=True, indexer=indexer)
        if self.absorbed:
            return AttentionConfig(self.heads, 1, width, self.rank, scale)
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

    def query_latent(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """What the queries are projected from."""
        return g.norm(g.linear(x, w.attn_q_a), w.attn_q_a_norm) if self.query_rank else x

    def _rotated(self, g: GraphBuilder, x: Tensor, norm: Parameter | None = None) -> Tensor:
        """The last `n_rot` of each head or row, as heads."""
        part = ops.columns(x, x.shape[-1] - self.n_rot, x.shape[-1]).reshape(x.shape[0], -1, self.n_rot)
        return g.rope(g.norm(part, norm) if norm else part)

    def _queries(self, g: GraphBuilder, w: Layer, query_latent: Tensor) -> Tensor:
        whole = g.linear(query_latent, w.attn_q_b if self.query_rank else w.attn_q)
        whole = whole.reshape(whole.shape[0], self.heads, -1)
        if not self.plain:
            return g.rope(whole)
        plain = ops.columns(whole, 0, self.plain) if self.n_rot else whole
        plain = by_head(g, plain, w.attn_k_b) if self.absorbed else plain
        return ops.concat(self._rotated(g, whole), plain) if self.n_rot else plain

    def _cells(self, g: GraphBuilder, w: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that the cache holds."""
        tokens, both = x.shape[0], g.linear(x, w.attn_kv_a_mqa)
        latent = g.norm(ops.columns(both, 0, self.rank), w.attn_kv_a_norm)
        if self.absorbed:
            k = v = latent.reshape(tokens, 1, -1)
        else:
            kv = g.linear(latent, w.attn_kv_b).reshape(tokens, self.heads, -1)
            k, v = ops.columns(kv, 0, self.plain) if self.plain else kv, ops.columns(kv, self.plain, kv.shape[2])
        if not self.n_rot:
            return k, v
        rotated = self._rotated(g, both, w.get("attn_k_norm"))
        if not self.absorbed:
            if "token of row" not in g.kept:
                g.kept["token of row"] = row_constant(np.arange(tokens).repeat(self.heads), tokens * self.heads, tokens)
            rotated = ops.get_rows(rotated.reshape(tokens, -1), g.kept["token of row"]).reshape(tokens, self.heads, -1)
        return ops.concat(rotated, k) if self.plain else rotated, v

    def attend(
        self,
        g: GraphBuilder,
        w: Layer,
        x: Tensor,
        scaled: Callable[[Tensor], Tensor] = lambda q: q,
        chosen: Selection | None = None,
        *,
        tail: bool = False,
        query_latent: Tensor | None = None,
    ) -> Tensor:
        """`scaled` has the last word on the queries. A layer without `attn_kv_a_mqa` reads another's cache."""
        tokens, sinks = x.shape[0], w.tensor("attn_sinks.weight")
        q = scaled(self._queries(g, w, query_latent or self.query_latent(g, w, x)))
        k, v = self._cells(g, w, x) if w.get("attn_kv_a_mqa") else (None, None)
        if not self.absorbed:
            return g.attend(q, k, v, sinks)
        y = g.attend_sparse(q, k, None, chosen, sinks, tail=tail) if chosen else g.attend(q, k, v, sinks)
        y = y.reshape(tokens, self.heads, -1)
        y = ops.columns(y, self.n_rot, y.shape[2]) if y.shape[2] > self.rank else y
        return by_head(g, y, w.attn_v_b).reshape(tokens, -1)


class LatentTransformer(Transformer):
    """A transformer with latent attention, and with YaRN as DeepSeek has it. As a mixin it goes first."""

    rope_style: RopeStyle = "interleaved"
    absorbs: ClassVar[bool] = True  # its files may have the form whose cache holds the latent

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        read = Metadata({key: value for key, value in metadata.items() if self.absorbs or "_mla" not in key})
        self.latent = LatentAttention.read(read, self.name, self.hparams, self.rope.width)
        self._log_multiplier = self.yarn_log_multiplier(metadata)
        if self._log_multiplier:  # YaRN then scales whole queries, and not the rotated parts
            self.rope = replace(self.rope, yarn_magnitude=self.rope.yarn_magnitude or 1.0)

    def yarn_log_multiplier(self, metadata: Metadata) -> float:
        return metadata.number(f"{self.name}.rope.scaling.yarn_log_multiplier", 0.0)

    def latent_of(self, layer: int) -> LatentAttention:
        return self.latent

    def attention(self, layer: int) -> AttentionConfig:
        return self.latent_of(layer).attention()

    def attention_weights(self, layer: int) -> Weights:
        return self.latent_of(layer).weights(self.hparams.n_embd, "self_attn")

    def scaled_queries(self, g: GraphBuilder, w: Layer, q: Tensor) -> Tensor:
        rope = g.layer_rope  # the context may stretch it by another factor
        factor = 1 / rope.freq_scale if rope and rope.scaling != "none" else 1.0
        return ops.affine(q, (1 + self._log_multiplier * math.log(max(factor, 1.0))) ** 2)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.latent_of(g.layer).attend(g, w, x, lambda q: self.scaled_queries(g, w, q))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "rope_interleave", True)
        require_setting(config, "attention_bias", False)
        keys = super().keys_from_hf(config)
        rank, n_rot = config.count("kv_lora_rank", 512), config.count("qk_rope_head_dim", 64)
        kind, rope = hf_rope_parameters(config)
        if kind != "default" and (weight := rope.number("mscale_all_dim", 0.0)):
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * weight
            usual = 1 + 0.1 * math.log(max(rope.number("factor"), 1.0))
            if not math.isclose(magnitude := usual * keys.pop("rope.scaling.attn_factor", 1.0), 1):
                keys["rope.scaling.yarn_attn_factor"] = magnitude
        keys |= {
            "attention.q_lora_rank": config.integer("q_lora_rank", 0),
            "attention.kv_lora_rank": rank,
            "rope.dimension_count": n_rot,
        }
        widths = config.count("qk_nope_head_dim", 128) + n_rot, config.count("v_head_dim", 128)
        if not cls.absorbs:
            return keys | {"attention.key_length": widths[0], "attention.value_length": widths[1]}
        return keys | {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + n_rot,
            "attention.value_length": rank,
            "attention.key_length_mla": widths[0],
            "attention.value_length_mla": widths[1],
        }


class WarmedLatentTransformer(LatentTransformer):
    """Its queries may also grow with their position, as in Mistral Large 3 and Mistral Small 4."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._warmth = metadata.number(f"{self.name}.attention.temperature_scale", 0.0)
        self._warm_step = metadata.count(f"{self.name}.attention.temperature_length") if self._warmth else 1

    def query_scale(self, position: int) -> float:
        return 1 + self._warmth * math.log1p(position // self._warm_step)

    def scaled_queries(self, g: GraphBuilder, w: Layer, q: Tensor) -> Tensor:
        return super().scaled_queries(g, w, g.by_position(q) if self._warmth else q)
