"""The keys and values that a decoder's layers make of encoded inputs, for cross-attention.

They follow from the inputs and the weights, so they are never saved, and can be dropped at any time.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from pyllama.core.batch import Batch
from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.core.memory.kv_pool import Zeros
from pyllama.core.spec import AttentionConfig
from pyllama.ggml import Tensor, index_input
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility, attention, store_keys, store_values
from pyllama.ggml.tensor import index_constant
from pyllama.ggml.types import Array, Floats

MIN_PAGES = 8  # for each input; more are found by doubling


class CrossCache:
    """The cross-attention cache: `n_places` of `n_pages` each. An input takes one place, whoever reads it."""

    def __init__(
        self, layers: Iterable[AttentionConfig], types: CacheTypes, zeros: Zeros, n_places: int, n_pages: int
    ) -> None:
        total, self._layers = n_places * n_pages, list(layers)
        self.max_input, self.n_cells = n_pages * PAGE_CELLS, total * PAGE_CELLS
        self._keys, self._values = [], []
        for layer, own in enumerate(self._layers):
            self._keys.append(zeros(layer, (total, own.kv_heads, own.key_width, PAGE_CELLS), types.keys))
            self._values.append(zeros(layer, (total, own.kv_heads, PAGE_CELLS, own.value_width), types.values))
        self._tables = index_constant(np.arange(total).reshape(n_places, n_pages), total)
        self._held: list[Floats | None] = [None] * n_places
        self._reads: dict[int, tuple[int, int]] = {}  # by sequence, a place and its last cell

    def prepare(
        self, sequences: Collection[int], inputs: Mapping[int, Floats], fill: Callable[[Floats, Array], None]
    ) -> None:
        """Cache a batch's encoded inputs. `inputs` has every sequence's. `fill` stores states at cell ids."""
        for sequence in sequences:
            states = inputs[sequence]
            place = next((at for at, held in enumerate(self._held) if held is states), None)
            if place is None:
                in_use = set(map(id, inputs.values()))
                place = next(at for at, held in enumerate(self._held) if id(held) not in in_use)
                self._held[place] = None  # in case of an interrupt
                fill(states, place * self.max_input + np.arange(len(states)))
                self._held[place] = states
            self._reads[sequence] = place, len(states) - 1

    def store(self, layer: int, keys: Tensor, values: Tensor, cell_ids: Tensor) -> list[Tensor]:
        """The nodes that write a layer's keys and values, each of (tokens, heads * width)."""
        k, v = (one.reshape(one.shape[0], self._layers[layer].kv_heads, -1) for one in (keys, values))
        return [store_keys(self._keys[layer], k, cell_ids), store_values(self._values[layer], v, cell_ids)]

    def visibility(self, n_tokens: int) -> Visibility:
        """New inputs, through which each token sees the whole input of its sequence."""
        place = index_input((n_tokens,), len(self._held), "input")
        return Visibility(self._tables, place, index_input((n_tokens,), self.max_input, "its end"))

    def attend(self, layer: int, queries: Tensor, sees: Visibility) -> Tensor:
        return attention(queries, self._keys[layer], self._values[layer], sees, self._layers[layer].scale)

    def feeds(self, batch: Batch, sees: Visibility) -> dict[Tensor, ArrayLike]:
        reads = [self._reads[members[0]] for members in batch.sequences]
        return {sees.table: [place for place, _ in reads], sees.last: [last for _, last in reads]}
