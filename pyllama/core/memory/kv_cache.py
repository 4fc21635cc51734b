"""The paged cache of keys and values."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.batch import Batch
from pyllama.core.layers.attention import Attention
from pyllama.core.layers.rope import KeyRotation
from pyllama.core.memory.pages import PageTable
from pyllama.errors import UnsupportedError
from pyllama.ggml import Backend, GgmlType, Tensor, ops
from pyllama.ggml.ops import PAGE_CELLS
from pyllama.ggml.paged import PagedCache, runs_of

_NARROWEST_TABLE = 8  # pages; tables widen by doubling, so that a growing sequence seldom needs a new graph
_TURNED_AT_ONCE = 256  # cells, so that their floats stay in the processor's cache

CACHE_TYPES = {type.name.lower(): type for type in ops.CELL_TYPES}  # by the names that -ctk and -ctv take


@dataclass(frozen=True)
class CacheTypes:
    keys: GgmlType = GgmlType.F16
    values: GgmlType = GgmlType.F16

    @classmethod
    def from_numbers(cls, type_k: int, type_v: int) -> Self:
        for field, number in (("type_k", type_k), ("type_v", type_v)):
            if number not in ops.CELL_TYPES:
                name = next((type.name.lower() for type in GgmlType if type == number), repr(number))
                raise UnsupportedError(f"{field} cannot be {name}: the cache's types are {', '.join(CACHE_TYPES)}")
        return cls(GgmlType(type_k), GgmlType(type_v))

    def require_fit(self, layer: Attention) -> None:
        for field, type, width in (("type_k", self.keys, layer.key_width), ("type_v", self.values, layer.value_width)):
            if width % type.block_size:
                raise UnsupportedError(
                    f"{field} cannot be {type.name.lower()}: this model's heads are {width} wide, "
                    f"which is no multiple of {type.block_size}"
                )


@dataclass(slots=True)
class Placement:
    """Where a micro-batch's tokens are stored, and what each sees (see ops.Visibility)."""

    slots: list[int]
    tables: list[int]  # row after row
    table_shape: tuple[int, int]
    table: list[int]
    last: list[int]
    first: dict[int, list[int]]  # by window
    flow: tuple[list[int], list[int]] | None = None  # the sources and targets of ggml.flow.Flow


class _Sheets:
    """The tensors. Kept apart from the page table that calls them, so that no cycle delays freeing them."""

    def __init__(self, layers: list[Attention], backend: Backend, types: CacheTypes) -> None:
        self._layers, self._backend, self._types = layers, backend, types
        self.keys: list[PagedCache] = []
        self.values: list[PagedCache] = []

    def resize(self, n_pages: int, kept: int) -> None:
        zeros, types, layers = self._backend.zeros, self._types, self._layers
        key_tensors = [zeros((n_pages, one.kv_heads, one.key_width, PAGE_CELLS), types.keys) for one in layers]
        value_tensors = [zeros((n_pages, one.kv_heads, PAGE_CELLS, one.value_width), types.values) for one in layers]
        keys = [PagedCache(tensor, transposed=True) for tensor in key_tensors]
        values = [PagedCache(tensor, transposed=False) for tensor in value_tensors]
        for old, new in zip(self.keys + self.values, keys + values, strict=False):
            new.tensor.storage.write(0, old.tensor.storage.read(0, kept * old.page_bytes))
        self.keys[:], self.values[:] = keys, values

    def fill_page(self, page: int, slots: Sequence[int]) -> None:
        runs = runs_of(slots)
        for cache in self.keys + self.values:
            cache.fill_page(page, runs)


class KvCache:
    """`keys` and `values` have an entry for each of `layers`, which are those that keep their own."""

    def __init__(
        self, model: Architecture, backend: Backend, n_cells: int, n_sequences: int, types: CacheTypes
    ) -> None:
        attentions = model.attentions
        for attention in attentions.values():
            types.require_fit(attention)
        self.layers = [layer for layer, attention in attentions.items() if attention.source is None]
        self.windows = {attention.window for attention in attentions.values()} - {0}
        # Slot 0 stays zero, and each sequence has one of the others.
        self.n_state_slots = n_sequences + 1
        self.states = {
            name: backend.zeros((self.n_state_slots, *shape), GgmlType.F32)
            for name, shape in model.state_shapes.items()
        }
        sheets = _Sheets([attentions[layer] for layer in self.layers], backend, types)
        self.pages = PageTable(n_cells, n_sequences, sheets)
        self.keys, self.values = sheets.keys, sheets.values

    def store(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's caches, once these are written to them."""
        key_cache, value_cache = (part[self.layers.index(layer)].tensor for part in (self.keys, self.values))
        return ops.store_keys(key_cache, keys, slots), ops.store_values(value_cache, values, slots)

    def place(self, batch: Batch, causal: bool = True) -> Placement:
        """Add a cell for each token of a micro-batch. Unless `causal`, each sees all the cells of its sequence."""
        pages = self.pages
        rows: dict[int, int] = {}
        slots, table, last = [], [], []
        for position, members in zip(batch.positions, batch.sequences, strict=True):
            last.append(pages.length(members[0]))
            slots.append(pages.append(members[0], position))
            table.append(rows.setdefault(members[0], len(rows)))
        if not causal:
            last = [pages.length(members[0]) - 1 for members in batch.sequences]
        first, *others = batch.sequences[0]  # shared tokens have a micro-batch to themselves
        for other in others:
            pages.copy(first, other, -1, -1)
        width = max(_NARROWEST_TABLE, 1 << (max(last) // PAGE_CELLS).bit_length())
        height = min(len(slots), pages.n_sequences)
        tables = [0] * (height * width)
        for sequence, row in rows.items():
            own = pages.pages(sequence)
            tables[row * width : row * width + len(own)] = own
        firsts = {window: self._firsts(batch, window) for window in self.windows}
        placed = Placement(slots, tables, (height, width), table, last, firsts)
        if self.states:
            targets = [members[0] + 1 for members in batch.sequences]
            placed.flow = [slot if index else 0 for slot, index in zip(targets, last, strict=True)], targets
        return placed

    def _firsts(self, batch: Batch, window: int) -> list[int]:
        pairs = zip(batch.positions, batch.sequences, strict=True)
        return [bisect_left(self.pages.cells(members[0]), (position - window + 1,)) for position, members in pairs]

    def move(
        self,
        sequence: int,
        bounds: tuple[int, int],
        new_position: Callable[[int], int],
        rotations: Sequence[KeyRotation | None],
    ) -> None:
        """Give the cells within `bounds` new positions, and turn each layer's keys to match."""

        def turn_keys(slots: list[int], distances: list[int]) -> None:
            for at in range(0, len(slots), _TURNED_AT_ONCE):
                runs = runs_of(slots[at : at + _TURNED_AT_ONCE])
                turns = {one: one.by(distances[at : at + _TURNED_AT_ONCE]) for one in set(rotations) if one}
                for layer, cache in zip(self.layers, self.keys, strict=True):
                    if rotation := rotations[layer]:
                        cache.write_floats(runs, turns[rotation](cache.read_floats(runs)))

        self.pages.move(sequence, bounds, new_position, turn_keys)

    def clear(self, *, erase: bool) -> None:
        """With `erase`, also overwrite every page that was ever used."""
        self.pages.clear()
        for cache in self.keys + self.values if erase else ():
            blank = np.zeros(cache.page_bytes, np.uint8)
            for page in range(self.pages.n_touched):
                cache.tensor.storage.write(page * blank.size, blank)
