"""Builds the graph of one micro-batch. Model modules are written against this."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyllama.core.activations import ActivationSums
from pyllama.core.adapters import Adapters, LowRank
from pyllama.core.layers.rope import Rope
from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.model import Model
from pyllama.core.weights import Layer, Parameter
from pyllama.ggml import Graph, Tensor, constant, index_input, ops, placeholder
from pyllama.ggml.passes import select_rows


@dataclass(frozen=True)
class Setup:
    """What all the graphs of a context are built from."""

    model: Model
    rope: Rope | None
    adapters: Adapters


class GraphShape(NamedTuple):
    """All else that a graph depends on. Micro-batches of one shape share a program."""

    n_tokens: int
    n_outputs: int  # rows of logits
    table_shape: tuple[int, int]
    states: tuple[int, ...]  # the hidden states to give, in place of logits
    takes_embeddings: bool  # in place of tokens


class Inputs:
    def __init__(self, shape: GraphShape, model: Model, n_pages: int) -> None:
        each_token = (shape.n_tokens,)
        n_tables, table_pages = shape.table_shape
        self.tokens = index_input(each_token, model.hparams.n_vocab, "tokens")
        self.embeddings = placeholder((shape.n_tokens, model.hparams.n_embd), "embeddings")
        self.segments = index_input(each_token, model.architecture.n_token_types, "segments")
        self.positions = index_input(each_token, model.architecture.n_positions, "positions")
        self.slots = index_input(each_token, n_pages * ops.PAGE_CELLS, "slots")
        self.output_rows = index_input((max(shape.n_outputs, 1),), shape.n_tokens, "output rows")
        self.tables = index_input((n_tables * table_pages,), n_pages, "page tables")
        self.sees = ops.Visibility(
            self.tables.reshape(*shape.table_shape),
            index_input(each_token, n_tables, "page table"),
            index_input(each_token, table_pages * ops.PAGE_CELLS, "last cell"),
        )


class RowBuilder:
    """The steps that take each row by itself. Those that read a weight apply its LoRA adapters."""

    def __init__(self, setup: Setup) -> None:
        self._model, self._adapters = setup.model, setup.adapters
        self.hparams, self.weights = setup.model.hparams, Layer(setup.model.tensors)

    def linear(self, x: Tensor, parameter: Parameter) -> Tensor:
        y = ops.matmul(x, parameter.weight)
        y = y + parameter.bias if parameter.bias else y
        for lora, scale in self._adapters.loras:
            if change := lora.matrices.get(parameter.weight.name):
                y = y + _widened(ops.matmul(x, change.a), change, scale)
        return y

    def lookup(self, table: Parameter, rows: Tensor) -> Tensor:
        y = ops.get_rows(table.weight, rows)
        for lora, scale in self._adapters.loras:
            if change := lora.tables.get(table.weight.name):
                y = y + _widened(ops.get_rows(change.a, rows), change, scale)
        return y

    def norm(self, x: Tensor, parameter: Parameter) -> Tensor:
        architecture = self._model.architecture
        if architecture.centered_norms:
            return ops.layer_norm(x, parameter.weight, parameter.bias, architecture.norm_epsilon)
        return ops.rms_norm(x, parameter.weight, architecture.norm_epsilon)


def _widened(narrow: Tensor, change: LowRank, scale: float) -> Tensor:
    return ops.matmul(narrow * constant(np.full(narrow.shape[1], scale * change.scale, np.float32)), change.b)


class GraphBuilder(RowBuilder):
    def __init__(self, setup: Setup, cache: KvCache, shape: GraphShape) -> None:
        super().__init__(setup)
        self.inputs = Inputs(shape, setup.model, cache.pages.n_pages)
        self._cache, self._rope, self._shape = cache, setup.rope, shape
        self._layer = 0
        self._stores: list[Tensor] = []

    def build(self, sums: ActivationSums | None = None) -> Graph:
        architecture = self._model.architecture
        states = architecture.forward(self)
        if self._shape.states:
            return Graph([states[depth] for depth in self._shape.states], self._stores)
        logits = architecture.head(self, self.weights, states[-1])
        effects = self._stores + (sums.effects(logits) if sums else [])
        if self._shape.n_outputs == 0:
            return Graph([], effects)
        return select_rows(logits, self.inputs.output_rows, effects)

    def tokens(self, table: Parameter) -> Tensor:
        """The batch's rows of the table, or the embeddings that it has in their place."""
        return self.inputs.embeddings if self._shape.takes_embeddings else self.lookup(table, self.inputs.tokens)

    def layers(self) -> Iterator[Layer]:
        """Each layer's weights. `attend` and `steer` act for the layer last yielded."""
        for layer in range(self.hparams.n_layer):
            self._layer = layer
            yield Layer(self._model.tensors, f"blk.{layer}.")

    def steer(self, x: Tensor) -> Tensor:
        """Add the layer's control vector."""
        direction = self._adapters.directions.get(self._layer)
        return x + direction if direction else x

    def qkv(self, w: Layer, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as (tokens, heads, width), from three matrices or from one."""
        hp = self.hparams
        if fused := w.get("attn_qkv"):
            both = self.linear(x, fused)
            q_end, k_end = hp.n_head * hp.head_dim, (hp.n_head + hp.n_head_kv) * hp.head_dim
            q, k, v = (ops.columns(both, *span) for span in ((0, q_end), (q_end, k_end), (k_end, both.shape[1])))
        else:
            q, k, v = (self.linear(x, parameter) for parameter in (w.attn_q, w.attn_k, w.attn_v))
        tokens = x.shape[0]
        return (
            q.reshape(tokens, hp.n_head, -1),
            k.reshape(tokens, hp.n_head_kv, -1),
            v.reshape(tokens, hp.n_head_kv, -1),
        )

    def rope(self, x: Tensor) -> Tensor:
        return ops.rope(x, self._rope_table, interleaved=self._model.architecture.rope_style == "interleaved")

    @cached_property
    def _rope_table(self) -> Tensor:
        assert self._rope, "an architecture that uses RoPE declares its rope_style"
        divisors = self.weights.get("rope_freqs")
        frequencies = self._rope.frequencies() / (divisors.weight.numpy() if divisors else 1)
        return ops.rope_table(self.inputs.positions, constant(frequencies), self._rope.magnitude())

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """New keys and values are read back from the cache, as later tokens will read them."""
        keys, values = self._cache.store(self._layer, k, v, self.inputs.slots)
        self._stores += [keys, values]
        return ops.attention(q, keys, values, self.inputs.sees, self._model.architecture.attention_scale)

    def ffn(self, w: Layer, x: Tensor, act: ops.Activation) -> Tensor:
        return self.linear(ops.activate(self.linear(x, w.ffn_up), act), w.ffn_down)

    def gated_ffn(self, w: Layer, x: Tensor, act: ops.Activation) -> Tensor:
        return self.linear(ops.activate(self.linear(x, w.ffn_gate), act, self.linear(x, w.ffn_up)), w.ffn_down)
