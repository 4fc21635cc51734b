"""Which cells of which pages each sequence has. This touches no tensor.

A sequence's cells fill its pages in order of position, with no gaps, so cell i is always in its
page `i // PAGE_CELLS`. Sequences share pages by reference count, and copy one before writing to it.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pyllama.errors import ArgumentError
from pyllama.ggml.ops import PAGE_CELLS
from pyllama.ggml.types import ceil_div


class Cell(NamedTuple):
    position: int
    serial: int  # the same in every sequence that shares the cell, even once its page is copied


@dataclass(slots=True)
class _Chain:
    pages: list[int] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)

    def slot(self, index: int) -> int:
        return self.pages[index // PAGE_CELLS] * PAGE_CELLS + index % PAGE_CELLS

    def span(self, start: int, stop: int) -> range:
        """The indices of positions `start` to `stop`. A negative bound is no bound."""
        return range(
            bisect_left(self.cells, (start,)), bisect_left(self.cells, (stop,)) if stop >= 0 else len(self.cells)
        )


class Storage(Protocol):
    def resize(self, n_pages: int, kept: int) -> None:
        """Have room for `n_pages`, of which the first `kept` stay as they are."""

    def fill_page(self, page: int, slots: Sequence[int]) -> None:
        """Copy those slots, in order, to the start of `page`."""


class PageTable:
    def __init__(self, n_cells: int, n_sequences: int, storage: Storage) -> None:
        self.n_cells, self.n_sequences, self._storage = n_cells, n_sequences, storage
        # Beyond the cells, each sequence may have a part-filled last page, and one copied where it branched off.
        self.n_pages = ceil_div(n_cells, PAGE_CELLS) + 2 * n_sequences
        storage.resize(self.n_pages, 0)
        self._chains = [_Chain() for _ in range(n_sequences)]
        self._users: list[int] = []  # for each page that was ever used
        self._free: list[int] = []  # a heap: reusing the lowest keeps the committed memory small
        self._serial = 0

    @property
    def n_touched(self) -> int:
        """No page from this one on has ever been used."""
        return len(self._users)

    def length(self, sequence: int) -> int:
        return len(self._chain(sequence).cells)

    def pages(self, sequence: int) -> list[int]:
        return self._chain(sequence).pages

    def position_range(self, sequence: int) -> tuple[int, int]:
        """The first and last position, or -1 for both."""
        cells = self._chain(sequence).cells
        return (cells[0].position, cells[-1].position) if cells else (-1, -1)

    def same(self, one: int, other: int) -> bool:
        return self._chain(one).cells == self._chain(other).cells

    def has_room(self, count: int) -> bool:
        """A shared cell counts once."""
        if sum([len(chain.cells) for chain in self._chains]) + count <= self.n_cells:
            return True
        return len(set().union(*(chain.cells for chain in self._chains))) + count <= self.n_cells

    def append(self, sequence: int, position: int) -> int:
        """Add a cell, and return the slot that its key and value go to."""
        chain = self._chains[sequence]
        index = len(chain.cells)
        if index % PAGE_CELLS == 0:
            chain.pages.append(self._take_page())
        elif self._users[chain.pages[-1]] > 1:
            self._assign(chain, chain.cells, list(map(chain.slot, range(index))), own_last_page=True)
        self._serial += 1
        chain.cells.append(Cell(position, self._serial))
        return chain.slot(index)

    def truncate(self, sequence: int, length: int) -> None:
        chain = self._chain(sequence)
        if length >= len(chain.cells):
            return
        kept = ceil_div(length, PAGE_CELLS)
        dropped = chain.pages[kept:]
        del chain.cells[length:], chain.pages[kept:]
        self._release(dropped)

    def remove(self, sequence: int, start: int, stop: int) -> None:
        """Remove positions `start` to `stop`. The cells after them move up, and keep their positions."""
        chain = self._chain(sequence)
        span = chain.span(start, stop)
        if span.stop == len(chain.cells):
            self.truncate(sequence, span.start)
        elif span:
            kept = [*range(span.start), *range(span.stop, len(chain.cells))]
            self._assign(chain, [chain.cells[index] for index in kept], list(map(chain.slot, kept)))

    def copy(self, source: int, destination: int, start: int, stop: int) -> None:
        """Give `destination` the source's cells from position `start` to `stop`, beside any of its own."""
        given, chain = self._chain(source), self._chain(destination)
        slots = {cell: chain.slot(index) for index, cell in enumerate(chain.cells)}
        slots |= {given.cells[index]: given.slot(index) for index in given.span(start, stop)}
        cells = sorted(slots)
        self._assign(chain, cells, [slots[cell] for cell in cells])

    def _assign(self, chain: _Chain, cells: list[Cell], slots: list[int], *, own_last_page: bool = False) -> None:
        """Make `chain` hold the cells now at `slots`. A page that starts with the right ones is shared, not copied."""
        pages: list[int] = []
        try:
            for at in range(0, len(slots), PAGE_CELLS):
                part = slots[at : at + PAGE_CELLS]
                page = part[0] // PAGE_CELLS
                shareable = not own_last_page or at + PAGE_CELLS < len(slots)
                if shareable and part == list(range(page * PAGE_CELLS, page * PAGE_CELLS + len(part))):
                    self._users[page] += 1
                    pages.append(page)
                else:
                    pages.append(self._take_page())
                    self._storage.fill_page(pages[-1], part)
            chain.cells, chain.pages, pages = cells, pages, chain.pages
        finally:
            self._release(pages)  # the old pages or, after a failure, the new

    def _take_page(self) -> int:
        if self._free:
            page = heapq.heappop(self._free)
        else:
            page = len(self._users)
            if page == self.n_pages:  # cells that move within their pages need copies, beyond what n_cells counts
                self._storage.resize(2 * page, page)
                self.n_pages = 2 * page
            self._users.append(0)
        self._users[page] = 1
        return page

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                heapq.heappush(self._free, page)

    def _chain(self, sequence: int) -> _Chain:
        if not 0 <= sequence < self.n_sequences:
            raise ArgumentError(f"there is no sequence {sequence}: n_seq_max is {self.n_sequences}")
        return self._chains[sequence]
