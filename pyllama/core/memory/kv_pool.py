"""The KV pool: the tensors that hold pages of keys and values."""

from collections.abc import Callable, Sequence

import numpy as np

from pyllama.core.positions.rope import KShift
from pyllama.core.spec import AttentionConfig
from pyllama.errors import freeing_on_failure
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.ops.paged import PagedCache, runs_of
from pyllama.ggml.types import Shape

Zeros = Callable[[int, Shape, GgmlType], Tensor]  # makes writable state for that layer

_SHIFTED_AT_ONCE = 256  # cells, so that their floats stay in the processor's cache
_ERASED_AT_ONCE = 16  # pages


class KvPool:
    """The pages of some layers. Kept apart from the page table that calls it, so that no cycle delays freeing it."""

    def __init__(self, layers: dict[int, AttentionConfig], zeros: Zeros, type_k: GgmlType, type_v: GgmlType) -> None:
        self.layers, self._zeros, self._types = layers, zeros, (type_k, type_v)
        self.n_pages = 0
        self.keys: dict[int, PagedCache] = {}  # by layer
        self.values: dict[int, PagedCache] = {}

    @property
    def parts(self) -> list[PagedCache]:
        return [*self.keys.values(), *self.values.values()]

    @freeing_on_failure
    def resize(self, n_pages: int, kept: int) -> None:
        zeros, (type_k, type_v) = self._zeros, self._types
        keys, values = {}, {}
        for layer, one in self.layers.items():
            key_shape = (n_pages, one.kv_heads, one.key_width, PAGE_CELLS)
            value_shape = (n_pages, one.kv_heads, PAGE_CELLS, one.value_width)
            keys[layer] = PagedCache(zeros(layer, key_shape, type_k), transposed=True)
            values[layer] = PagedCache(zeros(layer, value_shape, type_v), transposed=False)
        for old, new in zip(self.parts, [*keys.values(), *values.values()], strict=False):
            new.tensor.storage.write(0, old.tensor.storage.read(0, kept * old.page_bytes))
        self.n_pages, self.keys, self.values = n_pages, keys, values

    def fill_page(self, page: int, cell_ids: Sequence[int]) -> None:
        runs = runs_of(cell_ids)
        for part in self.parts:
            part.fill_page(page, runs)

    def k_shift(self, cell_ids: list[int], deltas: list[int], rotations: Sequence[KShift | None]) -> None:
        """The K-shift: rotate each cell's keys by the change in its position. `rotations` are by layer."""
        with_rope = {layer: rotation for layer in self.layers if (rotation := rotations[layer])}
        for at in range(0, len(cell_ids), _SHIFTED_AT_ONCE):
            runs = runs_of(cell_ids[at : at + _SHIFTED_AT_ONCE])
            rotate = {one: one.by(deltas[at : at + _SHIFTED_AT_ONCE]) for one in set(with_rope.values())}
            for layer, rotation in with_rope.items():
                self.keys[layer].write_floats(runs, rotate[rotation](self.keys[layer].read_floats(runs)))

    def erase(self, n_pages: int) -> None:
        for part in self.parts:
            blank = np.zeros(min(n_pages, _ERASED_AT_ONCE) * part.page_bytes, np.uint8)
            for page in range(0, n_pages, _ERASED_AT_ONCE):
                part.tensor.storage.write(page * part.page_bytes, blank[: (n_pages - page) * part.page_bytes])
