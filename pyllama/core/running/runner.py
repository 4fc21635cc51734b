"""Runs micro-batches through a model and one cache, with a program for each shape that they have."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pyllama.core.architecture import Architecture
from pyllama.core.batch import Batch
from pyllama.core.builder import GraphBuilder, GraphConfig, GraphShape, Inputs
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.programs import Programs, ProgramSpec, row_capacity
from pyllama.core.imatrix import ImatrixSums
from pyllama.core.memory.kv_cache import BatchCells, CacheOptions, KvCache, table_width
from pyllama.core.memory.pages import PageTable
from pyllama.core.running.steps import Steps
from pyllama.core.sampling.candidates import Logits
from pyllama.errors import ComputeError
from pyllama.ggml import Graph, Program, Tensor
from pyllama.ggml.extent import FEW_ROWS, Counts
from pyllama.ggml.graph import Feeds
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import Array, Floats, ceil_div

if TYPE_CHECKING:
    from pyllama.core.devices.logits_store import LogitsStore

_AXES = ("tokens", "outputs", "sequences", "pages", "stored")


@dataclass
class Timings:
    """A context's performance counters. Batches of one token count as generation, and larger ones as prompts."""

    started: float = field(default_factory=time.perf_counter)
    prompt_seconds: float = 0.0
    prompt_tokens: int = 0
    generation_seconds: float = 0.0
    generated_tokens: int = 0
    programs_reused: int = 0

    def add(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self.generated_tokens += 1
            self.generation_seconds += seconds
        else:
            self.prompt_tokens += tokens
            self.prompt_seconds += seconds


def not_finite(what: str) -> ComputeError:
    return ComputeError(f"the {what} are NaN or infinite: a weight is damaged, or a value overflowed")


def _cell_positions(batch: Batch, pages: PageTable, placed: BatchCells) -> Array:
    """For each row of the page tables, the position of each cell."""
    height, width = placed.table_shape
    positions = np.zeros((height, width * PAGE_CELLS), np.int32)
    for row, members in dict(zip(placed.table, batch.sequences, strict=True)).items():
        cells = pages.cells(members[0])
        positions[row, : len(cells)] = [cell.position for cell in cells]
    return positions


def _head_order(tokens: int, heads: int) -> tuple[Array, Array, Array]:
    """See `Inputs.by_head`."""
    rows = np.arange(tokens * heads)
    return rows // tokens, rows.reshape(tokens, heads).T.ravel(), rows.reshape(heads, tokens).T.ravel()


def _neighbours(batch: Batch, distance: int) -> tuple[Array, Array]:
    """See `Inputs.neighbours`."""
    rows = {place: row for row, place in enumerate(zip(batch.sequences, batch.positions, strict=True))}
    found = np.array([rows.get((members, position + distance), -1) for members, position in rows])
    return np.maximum(found, 0), (found >= 0).astype(np.float32)[:, None]


def _shape(batch: Batch, placed: BatchCells, n_outputs: int, depths: tuple[int, ...], layer: int | None) -> GraphShape:
    takes = batch.embeddings is not None, batch.mrope_positions is not None
    patches = batch.n_patches > 0, placed.images is not None
    return GraphShape(len(batch.tokens), n_outputs, placed.table_shape, depths, *takes, layer, *patches)


class Runner:
    """The model runner: places a micro-batch in the cache, finds or compiles its program, and feeds it."""

    def __init__(self, architecture: Architecture, config: GraphConfig, cache: KvCache, backends: Backends) -> None:
        self.cache, self._architecture, self._config, self._backends = cache, architecture, config, backends
        self.imatrix: ImatrixSums | None = None
        self._sizes = cache.sizes
        self._last_layer: int | None = None
        self._programs: Programs[Inputs] = Programs(backends)

    def start_over(self, config: GraphConfig) -> None:
        self._config = config
        self._programs.clear()

    @cached_property
    def store(self) -> "LogitsStore | None":
        """Where logits can stay on their device."""
        if self._last_layer is not None or not (backend := self._backends.head):
            return None
        from pyllama.core.devices.logits_store import LogitsStore, store_rows

        n_vocab = self._architecture.hparams.n_vocab
        n_rows = store_rows(n_vocab, self.cache.pages.n_sequences, self.cache.n_ubatch)
        return LogitsStore.on(backend, n_rows, n_vocab) if n_rows else None

    def up_to(self, layer: int, options: CacheOptions) -> "Runner":
        """A runner with an empty cache of its own, which stops at that layer's keys and values, and has no outputs."""
        backends, n_pages = self._backends, ceil_div(options.n_ubatch, PAGE_CELLS)
        cache = KvCache(self._architecture, backends.cells, backends.states, options, n_pages)
        runner = Runner(self._architecture, self._config, cache, backends)
        runner._last_layer = layer
        return runner

    def _cut(self, graph: Graph, last: int) -> Graph:
        """Only what the layers up to `last` write to the cache."""
        from pyllama.ggml.scheduling.segments import written  # which a run on one device does not otherwise need

        cache, parts = self.cache, zip(self.cache.layers, self.cache.keys, self.cache.values, strict=True)
        kept = {part.tensor.base for layer, *both in parts if layer <= last for part in both}
        kept |= {part.tensor.base for (layer, _), part in cache.kv_pool.entries.items() if layer < last}
        kept |= {tensor.base for (layer, _), tensor in cache.states.tensors.items() if layer < last}
        return Graph([], [effect for effect in graph.effects if written(effect) in kept])

    def run_by_layer(self, batch: Batch, timings: Timings) -> Steps[list[Floats]]:
        """An encoder's final states, with a pause after each layer: its attention needs a text's tokens all at once."""
        for layer in range(self._architecture.hparams.n_layer):
            if layer:
                yield
            self.cache.clear(erase=False)
            [states] = self.states(batch, False, (-1,), timings, layer)
            batch = replace(batch, embeddings=states)
        return [states]

    def states(
        self, batch: Batch, causal: bool, depths: tuple[int, ...], timings: Timings, only_layer: int | None = None
    ) -> list[Floats]:
        """Run a micro-batch, and return every token's hidden states at those depths, an array for each."""
        placed = self.cache.place(batch, causal)
        program, inputs = self._program(_shape(batch, placed, 0, depths, only_layer), False, timings)
        results = program.run(self._feeds(inputs, batch, placed, []))
        if not all(np.isfinite(result).all() for result in results):
            raise not_finite("hidden states")
        return results

    def run(self, batch: Batch, causal: bool, timings: Timings) -> Sequence[Logits]:
        """Run a micro-batch, and return a row of logits for each output."""
        placed, store = self.cache.place(batch, causal), self.store
        rows = [row for row, is_output in enumerate(batch.outputs) if is_output]
        if store and not (rows and store.claim(len(rows), max(placed.table) + 1)):
            store = None
        program, inputs = self._program(_shape(batch, placed, len(rows), (), None), store is not None, timings)
        results = program.run(self._feeds(inputs, batch, placed, rows))
        if not rows:
            return ()
        [result] = results
        # A row's first candidate is any NaN that it has. So is what argmax finds, which is quicker than max.
        best = [result.item(at, 0, 0) for at in range(len(rows))] if store else [result.item(result.argmax())]
        if any(map(math.isnan, best)) or math.isinf(max(best)):
            raise not_finite("logits")
        result.flags.writeable = False
        return store.rows(result) if store else list(result)

    def _feeds(self, inputs: Inputs, batch: Batch, placed: BatchCells, rows: list[int]) -> Feeds:
        feeds: dict[Tensor, ArrayLike] = {
            inputs.tokens: batch.tokens,
            inputs.embeddings: () if batch.embeddings is None else batch.embeddings,
            inputs.segments: batch.segments or (),
            inputs.positions: batch.positions,
            inputs.cell_ids: placed.cell_ids,
            inputs.output_rows: rows or [0],
            inputs.tables: placed.tables,
            inputs.sees.table: placed.table,
            inputs.sees.last: placed.last,
        }
        if batch.mrope_positions is not None:
            feeds.update(zip(inputs.mrope_positions, batch.mrope_positions, strict=True))
        for window, first in placed.first.items():
            feeds[inputs.firsts[window]] = first
        if placed.symmetric_last:
            feeds.update((inputs.lasts[window], last) for window, last in placed.symmetric_last.items())
        for distance, pair in inputs.neighbours.items():
            feeds.update(zip(pair, _neighbours(batch, distance), strict=True))
        if placed.windowed:
            feeds[inputs.window_cell_ids], feeds[inputs.window_tables] = placed.windowed
        for name, entry_rows in inputs.entry_rows.values():
            feeds[entry_rows] = self.cache.kv_pool.entries[name].targets(placed.cell_ids)
        if placed.flow:
            feeds[inputs.flow.source], feeds[inputs.flow.target] = placed.flow
        if inputs.own_cells:
            feeds[inputs.own_cells] = placed.own
        if inputs.query_scales:
            feeds[inputs.query_scales] = [[self._architecture.query_scale(at)] for at in batch.positions]
        for heads, order in inputs.head_orders.items():
            feeds.update(zip(order, _head_order(len(batch.tokens), heads), strict=True))
        if inputs.cell_positions:
            feeds[inputs.cell_positions] = _cell_positions(batch, self.cache.pages, placed)
        if inputs.images and placed.images:
            feeds |= inputs.images.feeds(placed.images)
        if self._config.cross and inputs.cross:
            feeds |= self._config.cross.feeds(batch, inputs.cross)
        return feeds

    def _program(self, shape: GraphShape, is_stored: bool, timings: Timings) -> tuple[Program, Inputs]:
        if self._sizes != self.cache.sizes:  # the cache has grown, and is in new tensors
            self._sizes = self.cache.sizes
            self._programs.clear()
        if recent := self._programs.recent((shape, is_stored)):
            timings.programs_reused += 1
            return recent
        return self._programs.make((shape, is_stored), self._program_spec(shape, is_stored))

    def _program_spec(self, shape: GraphShape, is_stored: bool) -> ProgramSpec[Inputs]:
        store = None if shape.states else self.store

        def build(extents: Counts) -> tuple[Graph, Inputs]:
            tokens, outputs, sequences, pages, stored = (extents[axis] for axis in _AXES)
            own = shape._replace(n_tokens=tokens, n_outputs=outputs, table_shape=(sequences, pages))
            builder = GraphBuilder(self._config, self.cache, own)
            graph = self._architecture.graph(builder, self.imatrix)
            if store:
                graph = store.with_candidates(graph, stored)
            return graph if self._last_layer is None else self._cut(graph, self._last_layer), builder.inputs

        pages, rows = self.cache.pages, row_capacity(shape.n_tokens, self.cache.n_ubatch)
        counts = shape.n_tokens, max(shape.n_outputs, 1), *shape.table_shape, shape.n_outputs if is_stored else 1
        widest = max(table_width(pages.n_pages), shape.table_shape[1])
        # With a logits row for each of thousands of tokens, the head would be more than a GPU's kernels can count.
        outputs = min(rows, row_capacity(max(shape.n_outputs, FEW_ROWS + 1)))
        most = rows, outputs, min(rows, pages.n_sequences), widest, min(outputs, store.capacity) if store else 1
        return ProgramSpec(
            build,
            dict(zip(_AXES, counts, strict=True)),
            dict(zip(_AXES, most, strict=True)),
            kind=shape._replace(n_tokens=0, n_outputs=0, table_shape=(0, 0)),
            outputs=None if shape.states else (int(is_stored),) if shape.n_outputs else (),
        )
