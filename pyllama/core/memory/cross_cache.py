"""The keys and values that a decoder's layers make of encoded inputs, for cross-attention.

They follow from the inputs and the weights, so they are never saved, and can be dropped at any time.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from pyllama.core.batch import Batch
from pyllama.core.builder import GraphConfig, RowBuilder
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.programs import Programs
from pyllama.core.layers.attention import Attention
from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.core.memory.kv_pool import Zeros
from pyllama.core.weights import Layer
from pyllama.ggml import Graph, Tensor, index_input, placeholder
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility, attention, store_keys, store_values
from pyllama.ggml.tensor import index_constant
from pyllama.ggml.types import Floats

MIN_PAGES = 8  # for each input; more are found by doubling


class CrossCache:
    """Has `n_places` places of `n_pages` each. An input takes one place, however many sequences read it."""

    def __init__(
        self, layers: Iterable[Attention], types: CacheTypes, zeros: Zeros, n_places: int, n_pages: int
    ) -> None:
        total, self._layers = n_places * n_pages, list(layers)
        self.room = n_pages * PAGE_CELLS  # for one input
        self._keys, self._values = [], []
        for layer, own in enumerate(self._layers):
            self._keys.append(zeros(layer, (total, own.kv_heads, own.key_width, PAGE_CELLS), types.keys))
            self._values.append(zeros(layer, (total, own.kv_heads, PAGE_CELLS, own.value_width), types.values))
        self._tables = index_constant(np.arange(total).reshape(n_places, n_pages), total)
        self._held: list[Floats | None] = [None] * n_places
        self._reads: dict[int, tuple[int, int]] = {}  # by sequence, a place and its last cell
        self._fillers: Programs[tuple[Tensor, Tensor]] | None = None

    def prepare(
        self, sequences: Collection[int], inputs: Mapping[int, Floats], setup: GraphConfig, backends: Backends
    ) -> None:
        """For a batch of those sequences. `inputs` has every sequence's."""
        for sequence in sequences:
            states = inputs[sequence]
            place = next((at for at, held in enumerate(self._held) if held is states), None)
            if place is None:
                wanted = set(map(id, inputs.values()))
                place = next(at for at, held in enumerate(self._held) if id(held) not in wanted)
                self._fill(place, states, setup, backends)
            self._reads[sequence] = place, len(states) - 1

    def _fill(self, place: int, states: Floats, setup: GraphConfig, backends: Backends) -> None:
        self._fillers = self._fillers or Programs(backends)
        program, (x, slots) = self._fillers.for_rows(len(states), partial(self._stores, setup, states.shape[1]))
        self._held[place] = None  # in case of an interrupt
        program.run({x: states, slots: place * self.room + np.arange(len(states))})
        self._held[place] = states

    def _stores(self, setup: GraphConfig, width: int, count: int) -> tuple[Graph, tuple[Tensor, Tensor]]:
        """The graph that fills a place, and its inputs: the states and their slots."""
        g, x = RowBuilder(setup), placeholder((count, width))
        slots, stores = index_input((count,), len(self._held) * self.room), []
        for layer, own in enumerate(self._layers):
            w = Layer(setup.model.tensors, f"{setup.model.architecture.layer_prefix}.{layer}.")
            k, v = (g.linear(x, one).reshape(count, own.kv_heads, -1) for one in (w.cross_attn_k, w.cross_attn_v))
            stores += [store_keys(self._keys[layer], k, slots), store_values(self._values[layer], v, slots)]
        return Graph([], stores), (x, slots)

    def visibility(self, n_tokens: int) -> Visibility:
        """New inputs, through which each token sees the whole input of its sequence."""
        place, last = index_input((n_tokens,), len(self._held), "input"), index_input((n_tokens,), self.room, "its end")
        return Visibility(self._tables, place, last)

    def attend(self, layer: int, queries: Tensor, sees: Visibility) -> Tensor:
        return attention(queries, self._keys[layer], self._values[layer], sees, self._layers[layer].scale)

    def feeds(self, batch: Batch, sees: Visibility) -> dict[Tensor, ArrayLike]:
        reads = [self._reads[members[0]] for members in batch.sequences]
        return {sees.table: [place for place, _ in reads], sees.last: [last for _, last in reads]}
