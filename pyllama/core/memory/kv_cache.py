"""The paged cache of keys and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.hparams import Hparams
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

    def require_fit(self, hp: Hparams) -> None:
        for field, type, width in (("type_k", self.keys, hp.head_dim), ("type_v", self.values, hp.value_dim)):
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


class _Sheets:
    """The tensors. Kept apart from the page table that calls them, so that no cycle delays freeing them."""

    def __init__(self, hp: Hparams, backend: Backend, types: CacheTypes) -> None:
        self._hp, self._backend, self._types = hp, backend, types
        self.keys: list[PagedCache] = []
        self.values: list[PagedCache] = []

    def resize(self, n_pages: int, kept: int) -> None:
        hp = self._hp

        def layers(sheet: tuple[int, int], type: GgmlType, transposed: bool) -> list[PagedCache]:
            tensors = (self._backend.zeros((n_pages, hp.n_head_kv, *sheet), type) for _ in range(hp.n_layer))
            return [PagedCache(tensor, transposed=transposed) for tensor in tensors]

        keys = layers((hp.head_dim, PAGE_CELLS), self._types.keys, transposed=True)
        values = layers((PAGE_CELLS, hp.value_dim), self._types.values, transposed=False)
        for old, new in zip(self.keys + self.values, keys + values, strict=False):
            new.tensor.storage.write(0, old.tensor.storage.read(0, kept * old.page_bytes))
        self.keys[:], self.values[:] = keys, values

    def fill_page(self, page: int, slots: Sequence[int]) -> None:
        runs = runs_of(slots)
        for cache in self.keys + self.values:
            cache.fill_page(page, runs)


class KvCache:
    def __init__(self, hp: Hparams, backend: Backend, n_cells: int, n_sequences: int, types: CacheTypes) -> None:
        types.require_fit(hp)
        sheets = _Sheets(hp, backend, types)
        self.pages = PageTable(n_cells, n_sequences, sheets)
        self.keys, self.values = sheets.keys, sheets.values

    def store(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's caches, once these are written to them."""
        key_cache, value_cache = self.keys[layer].tensor, self.values[layer].tensor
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
        return Placement(slots, tables, (height, width), table, last)

    def move(
        self, sequence: int, bounds: tuple[int, int], new_position: Callable[[int], int], rotation: KeyRotation
    ) -> None:
        """Give the cells within `bounds` new positions, and turn their keys to match."""

        def turn_keys(slots: list[int], distances: list[int]) -> None:
            for at in range(0, len(slots), _TURNED_AT_ONCE):
                runs = runs_of(slots[at : at + _TURNED_AT_ONCE])
                turn = rotation.by(distances[at : at + _TURNED_AT_ONCE])
                for cache in self.keys:
                    cache.write_floats(runs, turn(cache.read_floats(runs)))

        self.pages.move(sequence, bounds, new_position, turn_keys)

    def clear(self, *, erase: bool) -> None:
        """With `erase`, also overwrite every page that was ever used."""
        self.pages.clear()
        for cache in self.keys + self.values if erase else ():
            blank = np.zeros(cache.page_bytes, np.uint8)
            for page in range(self.pages.n_touched):
                cache.tensor.storage.write(page * blank.size, blank)
