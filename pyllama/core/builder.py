"""Builds the graph of one micro-batch. Model modules are written against this."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyllama.core.adapters import Adapters, LowRank
from pyllama.core.memory.cross_cache import CrossCache
from pyllama.core.memory.kv_cache import KvCache
from pyllama.core.positions.alibi import alibi_slopes
from pyllama.core.positions.rope import RopeConfig, RopeStyle
from pyllama.core.spec import ModelSpec
from pyllama.core.weights import Layer, Parameter
from pyllama.ggml import Tensor, constant, index_input, ops, placeholder
from pyllama.ggml.ops import attention_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Entries, PositionBias, Selection, Visibility, attention
from pyllama.ggml.ops.expert_ops import expert_matmul
from pyllama.ggml.ops.scan_ops import StateFlow

if TYPE_CHECKING:
    from pyllama.core.hadamard import HadamardRotation
    from pyllama.core.memory.image_cells import ImageInputs


@dataclass(frozen=True)
class GraphConfig:
    """What all the graphs of a context are built from. `Model.graph_config` makes one."""

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    tied_head: Tensor | None
    ropes: tuple[RopeConfig | None, ...]  # by layer
    adapters: Adapters
    cross: CrossCache | None = None  # for a decoder that attends to encoded inputs


class GraphShape(NamedTuple):
    """A micro-batch's sizes and kind. Those of one shape share a program. The counts may be `Extent`s."""

    n_tokens: int
    n_outputs: int  # rows of logits
    table_shape: tuple[int, int]
    states: tuple[int, ...]  # the hidden states to give, in place of logits
    takes_embeddings: bool  # in place of tokens
    takes_mrope: bool = False  # positions by row and by column
    only_layer: int | None = None  # of an encoder; any but the first takes the one before's output as embeddings
    are_patches: bool = False  # of an image: only cross-attention layers read them, for their keys and values
    sees_patches: bool = False  # some of its sequences have such an image


class Inputs:
    """A graph's input tensors, which the runner feeds for each micro-batch."""

    def __init__(self, shape: GraphShape, spec: ModelSpec, cache: KvCache) -> None:
        n_pages, n_window_pages, n_states = cache.sizes
        each_token = (shape.n_tokens,)
        n_tables, table_pages = shape.table_shape
        self.tokens = index_input(each_token, spec.hparams.n_vocab, "tokens")
        self.embeddings = placeholder((shape.n_tokens, spec.n_embd_inp), "embeddings")
        self.segments = index_input(each_token, spec.n_token_types, "segments")
        self.positions = index_input(each_token, spec.n_positions, "positions")
        axes = ("time", "row", "column") if shape.takes_mrope else ()
        self.mrope_positions = [index_input(each_token, self.positions.limit, f"positions by {axis}") for axis in axes]
        self.cell_ids = index_input(each_token, n_pages * PAGE_CELLS, "cell ids")
        self.output_rows = index_input((max(shape.n_outputs, 1),), shape.n_tokens, "output rows")
        self.tables = index_input((n_tables * table_pages,), n_pages, "page tables")
        self.sees = Visibility(
            self.tables.reshape(*shape.table_shape),
            index_input(each_token, n_tables, "page table"),
            index_input(each_token, table_pages * PAGE_CELLS, "last cell"),
        )
        self.window_cell_ids = index_input(each_token, n_window_pages * PAGE_CELLS, "cell ids of windows")
        self.window_tables = index_input(self.tables.shape, n_window_pages, "page tables of windows")
        self.firsts = {window: index_input(each_token, self.sees.last.limit, "first cell") for window in cache.windows}
        self.lasts = {
            window: index_input(each_token, self.sees.last.limit, "last cell") for window in cache.symmetric_windows
        }
        self.flow = StateFlow(*(index_input(each_token, n_states, f"{end} state") for end in ("source", "target")))
        self.images: ImageInputs | None = None
        if shape.sees_patches:
            from pyllama.core.memory import image_cells  # which few models need

            self.images = image_cells.ImageInputs(self.sees)
        self.query_scales: Tensor | None = None  # made if the model asks for them
        self.cell_positions: Tensor | None = None  # likewise
        self.own_cells: Tensor | None = None  # likewise
        self.cross: Visibility | None = None  # likewise
        self.head_orders: dict[int, tuple[Tensor, ...]] = {}  # likewise, by the number of heads
        self.neighbours: dict[int, tuple[Tensor, Tensor]] = {}  # likewise, by distance: rows, and 1 where there is one
        self.entry_rows: dict[int, tuple[tuple[int, str], Tensor]] = {}  # likewise by stride, with a cache that has it

    def by_head(self, heads: int) -> tuple[Tensor, ...]:
        """For a row of each head of each token, sorted by head: each one's head, its old place, and the way back."""
        if heads not in self.head_orders:
            rows = self.tokens.shape[0] * heads
            limits = {"sorted heads": heads, "rows by head": rows, "places of rows": rows}
            self.head_orders[heads] = tuple(index_input((rows,), limit, name) for name, limit in limits.items())
        return self.head_orders[heads]

    def position_bias(self, weights: Tensor) -> PositionBias:
        n_tables, table_pages = self.sees.tables.shape
        if self.cell_positions is None:
            self.cell_positions = index_input((n_tables, table_pages * PAGE_CELLS), 2**31, "cell positions")
        return PositionBias(weights, self.positions, self.cell_positions)


class RowBuilder:
    """Builds the steps that take each row alone. Those that read a weight apply its rotation and LoRA adapters."""

    def __init__(self, config: GraphConfig) -> None:
        self._config, self._spec, self._adapters = config, config.spec, config.adapters
        self._tensors = {**config.tensors, **norms} if (norms := config.adapters.norms) else config.tensors
        self.hparams, self.weights = config.spec.hparams, Layer(self._tensors)
        self._rotations = config.spec.rotations
        self._rotated: dict[tuple[Tensor, HadamardRotation], Tensor] = {}

    def _input_for(self, weight: Tensor, x: Tensor) -> Tensor:
        """`x` in the basis that the weight is stored in. Adapters take it as it is."""
        if (rotation := self._rotations.get(weight.name)) is None:
            return x
        if (x, rotation) not in self._rotated:
            self._rotated[x, rotation] = rotation.of_input(x)
        return self._rotated[x, rotation]

    def linear(self, x: Tensor, parameter: Parameter) -> Tensor:
        weight, head = parameter.weight, self._config.tied_head
        y = ops.matmul(self._input_for(weight, x), head if head and head.name == weight.name else weight)
        y = ops.affine(y, parameter.factor)
        y = y + parameter.bias if parameter.bias else y
        for lora, scale in self._adapters.loras:
            if change := lora.matrices.get(parameter.weight.name):
                y = y + _widened(ops.matmul(x, change.a), change, scale)
        return y

    def stacked_linear(self, x: Tensor, parameter: Parameter, which: Tensor) -> Tensor:
        """Each row times its own matrix of a stack, such as an expert's."""
        y = expert_matmul(self._input_for(parameter.weight, x), parameter.weight, which)
        y = y * ops.get_rows(parameter.scale.reshape(-1, 1), which) if parameter.scale else y
        y = y + ops.get_rows(parameter.bias, which) if parameter.bias else y
        for lora, scale in self._adapters.loras:
            if change := lora.matrices.get(parameter.weight.name):
                narrow = ops.affine(expert_matmul(x, change.a, which), scale * change.scale)
                y = y + expert_matmul(narrow, change.b, which)
        return y

    def lookup(self, table: Parameter, rows: Tensor) -> Tensor:
        y = ops.get_rows(table.weight, rows)
        if rotation := self._rotations.get(table.weight.name):
            y = rotation.undone(y)
        for lora, scale in self._adapters.loras:
            if change := lora.tables.get(table.weight.name):
                y = y + _widened(ops.get_rows(change.a, rows), change, scale)
        return y

    def norm(self, x: Tensor, parameter: Parameter | None) -> Tensor:
        """Apply the model's kind of norm along the last axis. None stands for weights of one."""
        parameter = parameter or Parameter(constant(np.ones(x.shape[-1], np.float32)), None)
        if self._spec.centered_norms:
            return ops.layer_norm(x, parameter.weight, parameter.bias, self._spec.norm_epsilon)
        return ops.rms_norm(x, parameter.weight, self._spec.norm_epsilon)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`, unless the cap is 0."""
        return ops.affine(ops.activate(ops.affine(x, 1 / cap), "tanh"), cap) if cap else x

    def ffn(self, w: Layer, x: Tensor, act: ops.Activation, suffix: str = "") -> Tensor:
        up = self.linear(x, getattr(w, f"ffn_up{suffix}"))
        return self.linear(ops.activate(up, act), getattr(w, f"ffn_down{suffix}"))

    def gated_ffn(self, w: Layer, x: Tensor, act: ops.Activation, suffix: str = "") -> Tensor:
        """The gated FFN. Without `ffn_gate`, the gate is `ffn_up`'s first half. Shared experts' suffix is `_shexp`."""
        up = self.linear(x, getattr(w, f"ffn_up{suffix}"))
        if own := w.get(f"ffn_gate{suffix}"):
            gate = self.linear(x, own)
        else:
            gate, up = ops.columns(up, 0, up.shape[1] // 2), ops.columns(up, up.shape[1] // 2, up.shape[1])
        return self.linear(ops.activate(gate, act, up), getattr(w, f"ffn_down{suffix}"))


def _widened(narrow: Tensor, change: LowRank, scale: float) -> Tensor:
    return ops.matmul(ops.affine(narrow, scale * change.scale), change.b)


class GraphBuilder(RowBuilder):
    """The graph builder, a model's `g`: adds the steps that need positions or the cache, such as RoPE and attention."""

    def __init__(self, config: GraphConfig, cache: KvCache, shape: GraphShape) -> None:
        super().__init__(config)
        self.inputs = Inputs(shape, config.spec, cache)
        self._cache, self._ropes, self.shape = cache, config.ropes, shape
        self.takes_embeddings = shape.takes_embeddings
        self._cross = config.cross
        self.layer = 0  # the one that `layers` last yielded
        self._cached: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's keys and values, with the batch's
        self._rope_tables: dict[RopeConfig, Tensor] = {}
        self.flow = self.inputs.flow
        self._carried: list[Tensor] = []
        self.kept: dict[str, Tensor] = {}  # what a block leaves for later ones
        self.selections: dict[str, Selection] = {}  # likewise
        self._entries: dict[tuple[int, str], Entries] = {}  # by layer and name, with the batch's

    def cache_writes(self) -> list[Tensor]:
        """The nodes so far that write keys, values or states."""
        stores = dict.fromkeys(store for pair in self._cached.values() for store in pair)
        return [*stores, *(own.cache for own in self._entries.values()), *self._carried]

    def tokens(self, table: Parameter) -> Tensor:
        """The batch's rows of the table, or the embeddings that it has in their place."""
        return self.inputs.embeddings if self.takes_embeddings else self.lookup(table, self.inputs.tokens)

    def layers(self) -> Iterator[Layer]:
        """Each layer's weights. The other methods act for the layer last yielded."""
        for layer in range(self.hparams.n_layer):
            self.layer = layer
            yield Layer(self._tensors, f"{self._spec.layer_prefix}.{self._spec.stored_layer(layer)}.")

    def steer(self, x: Tensor) -> Tensor:
        """Add the layer's control vector."""
        direction = self._adapters.directions.get(self.layer)
        return x + direction if direction else x

    def state(self, name: str) -> Tensor:
        """One of the layer's `states`, as (states, *shape). `flow` says which each token reads and writes."""
        return self._cache.states.tensors[self.layer, name]

    def carried(self, node: Tensor) -> Tensor:
        """Marks a node that writes state, so that it runs for every token even when no logits are asked for."""
        self._carried.append(node)
        return node

    def qkv(self, w: Layer, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as (tokens, heads, width), from three matrices or from one."""
        own, tokens = self._spec.attentions[self.layer], x.shape[0]
        if fused := w.get("attn_qkv"):
            both = self.linear(x, fused)
            k_end = both.shape[1] - own.kv_heads * own.value_width
            q_end = k_end - own.kv_heads * own.key_width  # from the end, as queries may have gates among them
            q, k, v = (ops.columns(both, *span) for span in ((0, q_end), (q_end, k_end), (k_end, both.shape[1])))
        else:
            q, k, v = (self.linear(x, parameter) for parameter in (w.attn_q, w.attn_k, w.attn_v))
        return (
            q.reshape(tokens, own.heads, -1),
            k.reshape(tokens, own.kv_heads, -1),
            v.reshape(tokens, own.kv_heads, -1),
        )

    @property
    def layer_rope(self) -> RopeConfig | None:
        return self._ropes[self.layer]

    def rope(self, x: Tensor, style: RopeStyle | None = None) -> Tensor:
        """Rotates the leading elements of each head, unless the layer has no RoPE. The style is usually the model's."""
        if self._ropes[self.layer] is None:
            return x
        return ops.rope(x, self.rope_table(), interleaved=(style or self._spec.rope_style) == "interleaved")

    def rope_table(self) -> Tensor:
        """Each token's cosines and sines, for a layer that has RoPE."""
        rope = self._ropes[self.layer]
        assert rope
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self._rope_table(rope)
        return self._rope_tables[rope]

    def _rope_table(self, rope: RopeConfig) -> Tensor:
        """With M-RoPE each axis has a table, of which a mask keeps its own pairs."""
        frequencies, mrope = constant(rope.divided(self._config.tensors)), self._spec.mrope
        positions = self.inputs.mrope_positions or [self.inputs.positions]
        tables = [ops.rope_table(one, frequencies, rope.magnitude()) for one in positions]
        if not (mrope and self.inputs.mrope_positions):
            return tables[0]
        owners = np.tile(mrope.of_pairs(rope.width // 2), 2)
        by_time, by_row, by_column = (
            table.reshape(-1, rope.width) * constant((owners == axis).astype(np.float32))
            for axis, table in enumerate(tables)
        )
        return (by_time + by_row + by_column).reshape(*tables[0].shape)

    def by_position(self, x: Tensor) -> Tensor:
        """Each token's part, times the architecture's `query_scale` of its position."""
        self.inputs.query_scales = self.inputs.query_scales or placeholder((x.shape[0], 1), "query scales")
        return (x.reshape(x.shape[0], -1) * self.inputs.query_scales).reshape(*x.shape)

    def neighbours(self, x: Tensor, distance: int) -> Tensor:
        """For each token of an encoder's batch, the row of the one that far ahead in its sequence, or zeros."""
        if distance not in self.inputs.neighbours:
            rows = index_input(x.shape[:1], x.shape[0], "neighbours")
            self.inputs.neighbours[distance] = rows, placeholder((x.shape[0], 1), "has a neighbour")
        rows, is_there = self.inputs.neighbours[distance]
        return ops.get_rows(x, rows) * is_there

    def attend_input(self, q: Tensor) -> Tensor:
        """Attention over each token's encoded input, through the layer's `cross_attn_k` and `cross_attn_v`."""
        assert self._cross
        self.inputs.cross = self.inputs.cross or self._cross.visibility(q.shape[0])
        return self._cross.attend(self.layer, q, self.inputs.cross)

    def attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, sinks: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Store the keys and values, and attend. New ones are read back from the cache, as later tokens will be.

        A layer that shares another's has none to give. `bias` is the weights of a `PositionBias`.
        """
        own = self._spec.attentions[self.layer]
        keys, values, sees = self._stored(k, v)
        if images := self.inputs.images:
            return images.attend(q, keys, values, own.scale, to_patches=self.layer in self._spec.cross_layers)
        if own.max_alibi_bias > 0:
            bias = constant(alibi_slopes(own.heads, own.max_alibi_bias))
        by_position = self.inputs.position_bias(bias) if bias else None
        return attention(q, keys, values, sees, own.scale, soft_cap=own.soft_cap, sinks=sinks, bias=by_position)

    def store(self, k: Tensor, v: Tensor) -> None:
        """Store the keys and values, without attending."""
        self._stored(k, v)

    def _stored(self, k: Tensor | None, v: Tensor | None) -> tuple[Tensor, Tensor, Visibility]:
        """The keys and values that the layer reads, with the batch's, and what each token sees of them."""
        own = self._spec.attentions[self.layer]
        inputs, source = self.inputs, self.layer if own.source is None else own.source
        cell_ids, sees = inputs.cell_ids, replace(inputs.sees, first=inputs.firsts.get(own.window))
        if own.is_symmetric:
            sees = replace(sees, last=inputs.lasts[own.window])
        if own.stays_causal and self.takes_embeddings:
            inputs.own_cells = inputs.own_cells or index_input(sees.last.shape, sees.last.limit, "own cell")
            sees = replace(sees, last=inputs.own_cells)
        if self._cache.kv_pool_of(source) is not self._cache.kv_pool:
            cell_ids = inputs.window_cell_ids
            sees = replace(sees, tables=inputs.window_tables.reshape(*sees.tables.shape))
        if k:
            self._cached[self.layer] = self._cache.store(self.layer, k, v, cell_ids)
        return *self._cached[source], sees

    def store_entries(self, name: str, x: Tensor) -> None:
        """Store the layer's "indexer" keys or "compressed" entries. Only a token that ends a group has its row kept."""
        cache, inputs, tokens = self._cache.kv_pool.entries[self.layer, name], self.inputs, x.shape[0]
        if cache.stride not in inputs.entry_rows:
            rows = index_input((tokens,), cache.tensor.shape[0] * PAGE_CELLS, "rows of entries")
            inputs.entry_rows[cache.stride] = (self.layer, name), rows
        stored = attention_ops.store_values(cache.tensor, x.reshape(tokens, 1, -1), inputs.entry_rows[cache.stride][1])
        self._entries[self.layer, name] = Entries(stored, inputs.sees.tables, cache.config.ratio)

    def _entries_read(self, name: str) -> Entries | None:
        source = self._spec.attentions[self.layer].entry_source
        return self._entries.get((self.layer if source is None else source, name))

    def select(
        self,
        q: Tensor,
        weights: Tensor | None,
        top_k: int,
        *,
        block: int = 1,
        local: int = 0,
        within: Selection | None = None,
    ) -> Selection:
        """Choose blocks by the indexer's stored keys, as `select_blocks` says."""
        keys, sees = self._entries_read("indexer"), self.inputs.sees
        assert keys
        return attention_ops.select_blocks(q, weights, keys, sees, top_k, block=block, local=local, within=within)

    def attend_sparse(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        chosen: Selection | None,
        sinks: Tensor | None = None,
        *,
        tail: bool = False,
    ) -> Tensor:
        """Store the keys and any values, and attend as `sparse_attention` says, with any compressed entries."""
        (keys, values, sees), scale = self._stored(k, v), self._spec.attentions[self.layer].scale
        entries = self._entries_read("compressed")
        return attention_ops.sparse_attention(
            q, keys, values, sees, scale, chosen, tail=tail, entries=entries, sinks=sinks
        )
