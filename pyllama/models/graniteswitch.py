"""Granite Switch: Granite with LoRA adapters built in, which control tokens switch on for the tokens that follow.

One attention head, the router, averages the numbers of the control tokens that a token can see. Its KV cache is that of
an extra layer after the others, which has no weights.
"""

from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.positions.rope import RopeConfig
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import ExpertStack, Layer, Matrix, TensorSpec, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import expert_matmul, top_k
from pyllama.ggml.tensor import index_constant, row_constant
from pyllama.models.granite import Granite

_MAX_COUNT = 4096  # of adapters, and of their rank
_MAX_GAIN = 1000.0
_TIE_BREAK = 2**-10  # an average that lies between two adapters chooses the later


@dataclass(eq=False, repr=False)
class _LoraStack(ExpertStack):
    """Declared under its whole name. Its first matrix is zero, for no adapter."""

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        return [self._weight(name, hf_prefix, (self.count, self.rows, self.columns), "matrix")]


def _nearest(numbers: Tensor, count: int) -> Tensor:
    """A column of numbers, as the nearest indices below `count`."""
    tokens, candidates = numbers.shape[0], constant(_TIE_BREAK - np.arange(count, dtype=np.float32)[None])
    distances = ops.get_rows(candidates, row_constant(np.zeros(tokens), tokens, 1)) + numbers
    return top_k(distances * ops.affine(distances, -1), 1).reshape(tokens)


def _change(g: GraphBuilder, w: Layer, name: str, x: Tensor) -> Tensor:
    """What each token's adapter adds to a matrix's result."""
    narrow = expert_matmul(x, w.values(f"{name}.lora_a"), g.kept["adapters"])
    return expert_matmul(narrow, w.values(f"{name}.lora_b"), g.kept["adapters"])


def _adapted(g: GraphBuilder, w: Layer, name: str, x: Tensor) -> Tensor:
    return g.linear(x, getattr(w, name)) + _change(g, w, name, x)


class GraniteSwitch(Granite):
    name = "graniteswitch"
    hf_classes = ()

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp, prefix = self.hparams, "graniteswitch.adapters"
        self._router, self.routing, self.windows = hp.n_layer, None, ()
        self.hparams = replace(hp, n_layer=hp.n_layer + 1)
        self._count = metadata.count(f"{prefix}.count", limit=_MAX_COUNT)
        self._rank = metadata.count(f"{prefix}.lora_rank", limit=_MAX_COUNT)
        self._gain = metadata.number(f"{prefix}.router_gain", 15.0)
        if abs(self._gain) > _MAX_GAIN:
            raise ModelFileError(f"{prefix}.router_gain is {self._gain:g}, but may be at most {_MAX_GAIN:g}")

        def tokens(key: str) -> list[int]:
            ids = metadata.numbers(key)
            if ids.dtype.kind not in "iu" or len(ids) != self._count or ids.min() < 0 or ids.max() >= hp.n_vocab:
                raise ModelFileError(f"the key {key} must have a token for each of {self._count} adapters")
            return [int(token) for token in ids]

        self._controls, self._substitutes = (tokens(f"{prefix}.token_ids_{end}") for end in ("activate", "substitute"))

    def stored_layer(self, layer: int) -> int:
        """The router runs first, so its cache lies with the first layer's."""
        return layer % self._router

    def attention(self, layer: int) -> AttentionConfig | None:
        width = self.hparams.head_dim
        return AttentionConfig(1, 1, width, width, 1.0) if layer == self._router else super().attention(layer)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return None if layer == self._router else super().layer_rope(layer, rope, n_ctx)

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            matrix = weights.pop(name) if name in ("attn_q", "attn_k", "attn_v") else weights[name]
            assert isinstance(matrix, Matrix)
            weights[f"{name}.lora_a"] = _LoraStack(self._count + 1, self._rank, matrix.columns)
            weights[f"{name}.lora_b"] = _LoraStack(self._count + 1, matrix.rows, self._rank)
        return weights | {"attn_qkv": replace(weights["attn_qkv"], optional=False)}

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        if g.takes_embeddings:
            raise UnsupportedError("graniteswitch chooses its adapters by token, so it cannot take embeddings")
        numbers = np.zeros((self.hparams.n_vocab, 1), np.float32)  # 0 for a token that switches nothing
        numbers[self._controls, 0] = np.arange(1, self._count + 1)
        own_numbers = ops.get_rows(constant(numbers), g.inputs.tokens)
        own = _nearest(own_numbers, self._count + 1)
        g.kept["adapters"] = self._route(g, own)
        # A control token is read as its substitute.
        table, ids = g.weights.token_embd, index_constant(np.array([0, *self._substitutes]), self.hparams.n_vocab)
        substituted = ops.get_rows(g.lookup(table, ids), own) * ops.affine(own_numbers, 1, high=1)
        x = g.tokens(table) * ops.affine(own_numbers, -1, 1, low=0) + substituted
        states = [ops.affine(x, self.embedding_scale)]
        for w in islice(g.layers(), self._router):
            states.append(g.steer(self.block(g, w, states[-1])))
        return [*states, self.final_norm(g, g.weights, states[-1])]

    def _route(self, g: GraphBuilder, own: Tensor) -> Tensor:
        """Each token's adapter. Only a head's first element is used: a control token's key is high, and others' low."""
        heads = np.zeros((3, self._count + 1, self.hparams.head_dim), np.float32)
        numbers = np.arange(self._count + 1)
        heads[..., 0] = np.ones_like(numbers), np.where(numbers, self._gain, -self._gain), numbers
        q, k, v = (ops.get_rows(constant(part), own).reshape(own.shape[0], 1, -1) for part in heads)
        g.layer = self._router
        return _nearest(ops.columns(g.attend(q, k, v), 0, 1), self._count + 1)

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        parts = zip("qkv", g.qkv(w, x), strict=True)
        q, k, v = (heads + _change(g, w, f"attn_{name}", x).reshape(*heads.shape) for name, heads in parts)
        return _adapted(g, w, "attn_output", g.attend(g.rope(q), g.rope(k), v))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        hidden = ops.activate(_adapted(g, w, "ffn_gate", x), "silu", _adapted(g, w, "ffn_up", x))
        return _adapted(g, w, "ffn_down", hidden)
