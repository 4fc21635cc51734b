"""The cache of sliding-window (SWA) layers. Each page stands in for one of the page table's while it is needed."""

import heapq
from bisect import bisect_left
from collections.abc import Container, Sequence
from typing import NamedTuple

from pyllama.core.memory.kv_pool import KvPool
from pyllama.core.memory.pages import Cell
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

_NONE_PRESENT = bytes(PAGE_CELLS)


class _Page(NamedTuple):
    number: int  # in the KV pool
    present: bytearray  # 1 for each cell that it holds


class WindowPool:
    """Maps the page table's pages and cell ids to a smaller KV pool. `window` is its layers' widest."""

    def __init__(self, kv_pool: KvPool, window: int, n_pages: int) -> None:
        self.kv_pool, self.window = kv_pool, window
        kv_pool.resize(n_pages, 0)
        self.n_touched = 0  # no page from this one on has ever been used
        self._pages: dict[int, _Page] = {}
        self._free: list[int] = []  # a heap: reusing the lowest keeps the committed memory small

    def first_seen(self, cells: list[Cell], length: int) -> int:
        """The first cell that the token after `length` cells sees."""
        return bisect_left(cells, (cells[length - 1].position + 2 - self.window,), 0, length) if length else 0

    def presence(self, pages: list[int]) -> bytes:
        """1 for each cell of these pages that is held, and otherwise 0."""
        return b"".join([own.present if (own := self._pages.get(page)) else _NONE_PRESENT for page in pages])

    def resumable(self, cells: list[Cell], present: bytes, length: int) -> int:
        """The longest length up to `length` whose window is held."""
        while (gap := present.rfind(0, self.first_seen(cells, length), length)) >= 0:
            length = present.rfind(1, 0, gap) + 1
        return length

    def table(self, pages: list[int]) -> list[int]:
        """The page table in this pool. Attention never reads the entries of pages that are not held."""
        return [own.number if (own := self._pages.get(page)) else 0 for page in pages]

    def find(self, cell_id: int) -> int | None:
        """The cell id in this pool, if the cell is held."""
        page, cell = divmod(cell_id, PAGE_CELLS)
        own = self._pages.get(page)
        return own.number * PAGE_CELLS + cell if own and own.present[cell] else None

    def add(self, cell_id: int) -> int:
        """The cell id in this pool that the caller is to fill."""
        page, cell = divmod(cell_id, PAGE_CELLS)
        own = self._page(page)
        own.present[cell] = 1
        return own.number * PAGE_CELLS + cell

    def fill_page(self, page: int, cell_ids: Sequence[int]) -> None:
        """Copy those of the cells that are held to their places at the start of `page`."""
        sources = [self.find(cell_id) for cell_id in cell_ids]
        self.drop(page)
        if sources.count(None) < len(sources):
            own = self._page(page)
            start = own.number * PAGE_CELLS
            self.kv_pool.fill_page(own.number, [start + at if one is None else one for at, one in enumerate(sources)])
            own.present[: len(sources)] = [one is not None for one in sources]

    def drop(self, page: int) -> None:
        if own := self._pages.pop(page, None):
            heapq.heappush(self._free, own.number)

    def keep_only(self, pages: Container[int]) -> None:
        for page in [page for page in self._pages if page not in pages]:
            self.drop(page)

    def _page(self, page: int) -> _Page:
        if page not in self._pages:
            if not self._free:
                if self.n_touched == self.kv_pool.n_pages:
                    self.kv_pool.resize(2 * self.n_touched, self.n_touched)
                self.n_touched += 1
                self._free.append(self.n_touched - 1)
            self._pages[page] = _Page(heapq.heappop(self._free), bytearray(PAGE_CELLS))
        return self._pages[page]
