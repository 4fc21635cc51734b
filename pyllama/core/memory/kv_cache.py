"""The paged F16 cache of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.hparams import Hparams
from pyllama.core.memory.pages import PageTable
from pyllama.errors import UnsupportedError
from pyllama.ggml import Backend, GgmlType, Tensor, ops
from pyllama.ggml.ops import PAGE_CELLS
from pyllama.ggml.types import Array

_NARROWEST_TABLE = 8  # pages; tables widen by doubling, so that a growing sequence seldom needs a new graph


@dataclass(frozen=True)
class CacheTypes:
    keys: GgmlType = GgmlType.F16
    values: GgmlType = GgmlType.F16

    @classmethod
    def from_numbers(cls, type_k: int, type_v: int) -> Self:
        if (type_k, type_v) != (GgmlType.F16, GgmlType.F16):
            raise UnsupportedError(f"type_k={type_k} with type_v={type_v} is not supported")
        return cls()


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

    def __init__(self, hp: Hparams, backend: Backend) -> None:
        self._hp, self._backend = hp, backend
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def resize(self, n_pages: int, kept: int) -> None:
        hp = self._hp
        keys, values = (
            [self._backend.zeros((n_pages, hp.n_head_kv, *sheet), GgmlType.F16) for _ in range(hp.n_layer)]
            for sheet in ((hp.head_dim, PAGE_CELLS), (PAGE_CELLS, hp.value_dim))
        )
        for old, new in zip(self.keys + self.values, keys + values, strict=False):
            new.storage.write(0, old.storage.read(0, kept * old.nbytes // old.shape[0]))
        self.keys[:], self.values[:] = keys, values

    def fill_page(self, page: int, slots: Sequence[int]) -> None:
        sources, cells = np.divmod(slots, PAGE_CELLS)
        is_prefix = (cells == np.arange(len(slots))).all() and (sources == sources[0]).all()
        for tensors, cell_axis in ((self.keys, 2), (self.values, 1)):
            for tensor in tensors:
                filled = _read_page(tensor, sources[0])
                if not is_prefix:
                    filled = np.zeros_like(filled)
                    for source in set(sources.tolist()):
                        chosen = np.flatnonzero(sources == source)
                        moved = np.moveaxis(_read_page(tensor, source), cell_axis, 0)[cells[chosen]]
                        np.moveaxis(filled, cell_axis, 0)[chosen] = moved
                tensor.storage.write(page * filled.nbytes, filled.reshape(-1).view(np.uint8))


def _read_page(tensor: Tensor, page: int) -> Array:
    size = tensor.nbytes // tensor.shape[0]
    return tensor.storage.read(page * size, (page + 1) * size).view(np.float16).reshape(tensor.shape[1:])


class KvCache:
    def __init__(self, hp: Hparams, backend: Backend, n_cells: int, n_sequences: int, types: CacheTypes) -> None:
        if types != CacheTypes():
            raise UnsupportedError("keys and values can be cached only as F16")
        sheets = _Sheets(hp, backend)
        self.pages = PageTable(n_cells, n_sequences, sheets)
        self.keys, self.values = sheets.keys, sheets.values

    def store(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's caches, once these are written to them."""
        return ops.store_keys(self.keys[layer], keys, slots), ops.store_values(self.values[layer], values, slots)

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

    def clear(self, *, erase: bool) -> None:
        """With `erase`, also overwrite every page that was ever used."""
        for sequence in range(self.pages.n_sequences):
            self.pages.truncate(sequence, 0)
        for tensor in (*self.keys, *self.values) if erase else ():
            blank = np.zeros(tensor.nbytes // tensor.shape[0], np.uint8)
            for page in range(self.pages.n_touched):
                tensor.storage.write(page * blank.size, blank)
