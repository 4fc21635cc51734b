"""The KV pool: the tensors that hold pages of keys and values, and of sparse attention's entries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pyllama.core.positions.rope import KShift
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.errors import freeing_on_failure
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, entry_stride
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.types import Shape, ceil_div

Zeros = Callable[[int, Shape, GgmlType], Tensor]  # makes writable state for that layer

_SHIFTED_AT_ONCE = 256  # cells, so that their floats stay in the processor's cache
_ERASED_AT_ONCE = 16  # pages


def entry_type(name: str, type_k: GgmlType) -> GgmlType:
    """An indexer's keys are not quantized: they are small, and an error in one would change what is attended to."""
    return GgmlType.F16 if name == "indexer" and type_k.block_size > 1 else type_k


class EntryCache(PagedCache):
    """A cache of `Entries`, with a row for each `stride` cells. Its last row takes what the other cells store."""

    def __init__(self, tensor: Tensor, config: EntryConfig) -> None:
        super().__init__(tensor, transposed=False)
        self.config, self.stride = config, entry_stride(config.ratio)

    def has_row(self, cell_id: int) -> bool:
        """A cell's index in its sequence serves as well as its id."""
        return (cell_id + 1) % self.stride == 0

    def rows(self, cell_ids: Sequence[int]) -> list[int]:
        """Of those cells that have one."""
        return [cell_id // self.stride for cell_id in cell_ids if self.has_row(cell_id)]

    def targets(self, cell_ids: Sequence[int]) -> list[int]:
        spare = self.tensor.shape[0] * PAGE_CELLS - 1
        return [cell_id // self.stride if self.has_row(cell_id) else spare for cell_id in cell_ids]


class KvPool:
    """The pages of some layers. Kept apart from the page table that calls it, so that no cycle delays freeing it."""

    def __init__(
        self,
        layers: dict[int, AttentionConfig],
        zeros: Zeros,
        type_k: GgmlType,
        type_v: GgmlType,
        entries: Mapping[tuple[int, str], EntryConfig] = {},
    ) -> None:
        self.layers, self._zeros, self._types, self._entry_configs = layers, zeros, (type_k, type_v), entries
        self.n_pages = 0
        self.keys: dict[int, PagedCache] = {}  # by layer
        self.values: dict[int, PagedCache] = {}  # the same as its keys, if a layer shares them
        self.entries: dict[tuple[int, str], EntryCache] = {}  # by layer and name

    @property
    def parts(self) -> list[PagedCache]:
        """The caches of keys and of values."""
        return list(dict.fromkeys([*self.keys.values(), *self.values.values()]))

    def _extents(self, n_pages: int) -> list[tuple[PagedCache, int]]:
        """Every cache, and how many of its own pages hold so many pages of cells."""
        entries = [(part, ceil_div(n_pages, part.stride)) for part in self.entries.values()]
        return [*((part, n_pages) for part in self.parts), *entries]

    @freeing_on_failure
    def resize(self, n_pages: int, kept: int) -> None:
        zeros, (type_k, type_v) = self._zeros, self._types
        keys, values, entries = {}, {}, {}
        for layer, one in self.layers.items():
            key_page = (PAGE_CELLS, one.key_width) if one.sparse else (one.key_width, PAGE_CELLS)
            value_shape = (n_pages, one.kv_heads, PAGE_CELLS, one.value_width)
            keys[layer] = PagedCache(
                zeros(layer, (n_pages, one.kv_heads, *key_page), type_k), transposed=not one.sparse
            )
            values[layer] = (
                keys[layer] if one.shares_kv else PagedCache(zeros(layer, value_shape, type_v), transposed=False)
            )
        for (layer, name), config in self._entry_configs.items():
            shape = (n_pages // entry_stride(config.ratio) + 1, 1, PAGE_CELLS, config.width)
            entries[layer, name] = EntryCache(zeros(layer, shape, entry_type(name, type_k)), config)
        grown = dict.fromkeys([*keys.values(), *values.values(), *entries.values()])
        for (old, count), new in zip(self._extents(kept), grown, strict=False):
            new.tensor.storage.write(0, old.tensor.storage.read(0, count * old.page_bytes))
        self.n_pages, self.keys, self.values, self.entries = n_pages, keys, values, entries

    def fill_page(self, page: int, cell_ids: Sequence[int]) -> None:
        runs = runs_of(cell_ids)
        for part in self.parts:
            part.fill_page(page, runs)
        for own in self.entries.values():
            targets = own.rows(range(page * PAGE_CELLS, page * PAGE_CELLS + len(cell_ids)))
            own.write(runs_of(targets), own.read(runs_of(own.rows(cell_ids))))

    def k_shift(self, cell_ids: list[int], deltas: list[int], rotations: Sequence[KShift | None]) -> None:
        """The K-shift: rotate each cell's keys by the change in its position. `rotations` are by layer."""
        with_rope = {self.keys[layer]: rotation for layer in self.layers if (rotation := rotations[layer])}
        for (layer, _), own in self.entries.items():
            if own.config.rope and (rotation := rotations[layer]):
                with_rope[own] = replace(rotation, interleaved=own.config.rope == "interleaved")
        for at in range(0, len(cell_ids), _SHIFTED_AT_ONCE):
            runs = runs_of(cell_ids[at : at + _SHIFTED_AT_ONCE])
            rotate = {one: one.by(deltas[at : at + _SHIFTED_AT_ONCE]) for one in set(with_rope.values())}
            for part, rotation in with_rope.items():
                part.write_floats(runs, rotate[rotation](part.read_floats(runs)))

    def erase(self, n_pages: int) -> None:
        for part, count in self._extents(n_pages):
            blank = np.zeros(min(count, _ERASED_AT_ONCE) * part.page_bytes, np.uint8)
            for page in range(0, count, _ERASED_AT_ONCE):
                part.tensor.storage.write(page * part.page_bytes, blank[: (count - page) * part.page_bytes])
        for own in self.entries.values():
            own.write(runs_of(own.targets([0])), np.zeros((1, 1, own.row_bytes), np.uint8))
