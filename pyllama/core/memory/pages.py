"""Which cells of which pages each sequence has. This touches no tensor.

A sequence's cells fill its pages in order of position, with no gaps, so cell i is always in its
page `i // PAGE_CELLS`. Sequences share pages by reference count, and copy one before writing to it.
A cell id is a place in the KV pool, `page * PAGE_CELLS + i % PAGE_CELLS`.
"""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pyllama.errors import ArgumentError
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import ceil_div


class Cell(NamedTuple):
    """A token's entry in the cache."""

    position: int
    serial: int  # the same in every sequence that shares the cell, even once its page is copied


class Listing(NamedTuple):
    """A sequence, as indices into a list of cells."""

    sequence: int
    indices: list[int]
    unmoved: int


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of two lists' common prefix. Slices are compared in C, and each step halves what is left."""
    low, high = 0, min(len(one), len(other))
    if not high or one[0] != other[0]:
        return 0
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


@dataclass(slots=True)
class _PageChain:
    pages: list[int] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    moved_from: int | None = None  # the cells from here on are not what decoding their tokens afresh would give

    @property
    def unmoved(self) -> int:
        return len(self.cells) if self.moved_from is None else self.moved_from

    def cell_id(self, index: int) -> int:
        return self.pages[index // PAGE_CELLS] * PAGE_CELLS + index % PAGE_CELLS

    def cell_ids(self) -> list[int]:
        every = [cell_id for page in self.pages for cell_id in range(page * PAGE_CELLS, (page + 1) * PAGE_CELLS)]
        return every[: len(self.cells)]

    def vouches_for(self, cells: list[Cell]) -> int:
        """How many of `cells` are this chain's first, and have not moved."""
        return common_length(self.cells[: self.moved_from], cells)

    def span(self, start: int, stop: int) -> range:
        """The indices of positions `start` to `stop`. A negative bound is no bound."""
        return range(
            bisect_left(self.cells, (start,)), bisect_left(self.cells, (stop,)) if stop >= 0 else len(self.cells)
        )


class PageStorage(Protocol):
    def resize(self, n_pages: int, kept: int) -> None:
        """Grow to `n_pages`, of which the first `kept` stay as they are."""

    def fill_page(self, page: int, cell_ids: Sequence[int]) -> None:
        """Copy those cells, in order, to the start of `page`."""


class PageTable:
    """The paged KV cache's bookkeeping, which vLLM calls a block manager."""

    def __init__(self, n_cells: int, n_sequences: int, storage: PageStorage, n_pages: int | None = None) -> None:
        """`n_pages` is the size to start at, if not the one that is seldom outgrown."""
        self.n_cells, self.n_sequences, self._storage = n_cells, n_sequences, storage
        # Beyond the cells, each sequence may have a part-filled last page, and one copied where it branched off.
        self.n_pages = n_pages or ceil_div(n_cells, PAGE_CELLS) + 2 * n_sequences
        storage.resize(self.n_pages, 0)
        self._chains = [_PageChain() for _ in range(n_sequences)]
        self._users: list[int] = []  # for each page that was ever used
        self._free: list[int] = []  # a heap: reusing the lowest keeps the committed memory small
        self._holders: Counter[int] = Counter()  # how many sequences have each cell, by its serial
        self._serial = 0

    @property
    def n_touched(self) -> int:
        """How many pages have ever been used. They are the first ones."""
        return len(self._users)

    def length(self, sequence: int) -> int:
        return len(self._chain(sequence).cells)

    def pages(self, sequence: int) -> list[int]:
        return self._chain(sequence).pages

    def cells(self, sequence: int) -> list[Cell]:
        return self._chain(sequence).cells

    def cell_ids(self, sequence: int) -> list[int]:
        return self._chain(sequence).cell_ids()

    def unmoved_length(self, sequence: int) -> int:
        """How many cells come before the first that was shifted, or that follows a hole. Only those are a prefix."""
        return self._chain(sequence).unmoved

    def position_range(self, sequence: int) -> tuple[int, int]:
        """The first and last position, or -1 for both."""
        cells = self._chain(sequence).cells
        return (cells[0].position, cells[-1].position) if cells else (-1, -1)

    def span(self, sequence: int, start: int, stop: int) -> range:
        """The indices of positions `start` to `stop`. A negative bound is no bound."""
        return self._chain(sequence).span(start, stop)

    def common_length(self, one: int, other: int) -> int:
        return common_length(self.cells(one), self.cells(other))

    def same(self, one: int, other: int) -> bool:
        return self._chain(one).cells == self._chain(other).cells

    def has_free_cells(self, count: int) -> bool:
        """Whether `count` more tokens fit. A shared cell counts once."""
        return len(self._holders) + count <= self.n_cells

    def free_without(self, sequence: int) -> int:
        """The cells that would be free if the sequence were removed."""
        own = sum(self._holders[cell.serial] == 1 for cell in self._chain(sequence).cells)
        return max(self.n_cells - len(self._holders) + own, 0)

    def append(self, sequence: int, position: int) -> int:
        """Add a cell, and return the cell id that its key and value go to."""
        chain = self._chains[sequence]
        index = len(chain.cells)
        if index == len(chain.pages) * PAGE_CELLS:
            chain.pages.append(self._take_page())
        elif self._users[chain.pages[-1]] > 1:
            shared = chain.pages[-1]
            chain.pages[-1] = self._filled_page(range(shared * PAGE_CELLS, chain.cell_id(index)))
            self._release([shared])
        self._serial += 1
        chain.cells.append(Cell(position, self._serial))
        self._holders[self._serial] = 1
        return chain.cell_id(index)

    def truncate(self, sequence: int, length: int) -> None:
        chain = self._chain(sequence)
        if length >= len(chain.cells):
            return
        kept = ceil_div(length, PAGE_CELLS)
        cells, pages = chain.cells[length:], chain.pages[kept:]
        del chain.cells[length:], chain.pages[kept:]
        if chain.moved_from is not None and length <= chain.moved_from:
            chain.moved_from = None
        self._release(pages)
        self._forget(cells)

    def clear(self) -> None:
        self._chains = [_PageChain() for _ in self._chains]
        self._users, self._free = [0] * self.n_touched, list(range(self.n_touched))
        self._holders.clear()

    def remove(self, sequence: int, start: int, stop: int) -> None:
        """Remove positions `start` to `stop`. The cells after them move up, and keep their positions."""
        chain = self._chain(sequence)
        span = chain.span(start, stop)
        if span.stop == len(chain.cells):
            self.truncate(sequence, span.start)
        elif span:
            cells, cell_ids = chain.cells.copy(), chain.cell_ids()
            del cells[span.start : span.stop], cell_ids[span.start : span.stop]
            self._assign(chain, cells, self._gather(cell_ids), chain.vouches_for(cells))

    def copy(self, source: int, destination: int, start: int, stop: int) -> None:
        """Give `destination` the source's cells from position `start` to `stop`, beside any of its own."""
        given, chain = self._chain(source), self._chain(destination)
        span, length = given.span(start, stop), len(chain.cells)
        if span.start == 0 and length <= span.stop and chain.cells == given.cells[:length]:
            self._catch_up(chain, given, span.stop)
            return
        cell_ids = dict(zip(chain.cells, chain.cell_ids(), strict=True))
        cell_ids |= {given.cells[index]: given.cell_id(index) for index in span}
        cells = sorted(cell_ids)
        unmoved = max(given.vouches_for(cells), chain.vouches_for(cells))
        self._assign(chain, cells, self._gather([cell_ids[cell] for cell in cells]), unmoved)

    def _catch_up(self, chain: _PageChain, given: _PageChain, length: int) -> None:
        """A copy to a chain that is a prefix of the other, as after each shared token. It visits only the new cells."""
        unmoved = min(max(chain.unmoved, given.unmoved), length)
        old_pages, pages = chain.pages, given.pages[: ceil_div(length, PAGE_CELLS)]
        for page in pages:
            self._users[page] += 1
        new = given.cells[len(chain.cells) : length]
        self._holders.update([cell.serial for cell in new])
        chain.cells, chain.pages, chain.moved_from = chain.cells + new, pages, unmoved if unmoved < length else None
        self._release(old_pages)

    def move(
        self,
        sequence: int,
        bounds: tuple[int, int],
        new_position: Callable[[int], int],
        rewrite: Callable[[list[int], list[int]], None],
    ) -> None:
        """Give the cells within `bounds` new positions. Those that become negative are removed.

        A cell that moves is a new one, in a new page, so other sequences keep the old, even if n_cells is then passed.
        `rewrite(cell_ids, deltas)` updates the new cells before the sequence gets them.
        """
        chain = self._chain(sequence)
        cell_ids = dict(zip(chain.cells, chain.cell_ids(), strict=True))
        span, deltas = chain.span(*bounds), {}
        for old in chain.cells[span.start : span.stop]:
            if (position := new_position(old.position)) != old.position:
                cell_id = cell_ids.pop(old)
                if position >= 0:
                    self._serial += 1
                    cell_ids[Cell(position, self._serial)], deltas[cell_id] = cell_id, position - old.position
        cells = sorted(cell_ids)
        sources = [cell_ids[cell] for cell in cells]
        fresh = _PageChain(self._gather(sources, deltas.keys()), cells)
        try:
            moved = [index for index, cell_id in enumerate(sources) if cell_id in deltas]
            rewrite([fresh.cell_id(index) for index in moved], [deltas[sources[index]] for index in moved])
        except BaseException:
            self._release(fresh.pages)
            raise
        self._assign(chain, cells, fresh.pages, chain.vouches_for(cells))

    def restore(self, cells: Sequence[Cell], listings: Iterable[Listing]) -> list[tuple[int, int]]:
        """Give sequences new cells, whose serials count from 0. Gives each (index in `cells`, cell id) to fill."""
        first, self._serial = self._serial + 1, self._serial + len(cells)
        cells = [Cell(position, first + serial) for position, serial in cells]
        page_of: dict[tuple[int, ...], int] = {}
        for sequence, indices, unmoved in listings:
            self.truncate(sequence, 0)
            pages = []
            for at in range(0, len(indices), PAGE_CELLS):
                if (part := tuple(indices[at : at + PAGE_CELLS])) in page_of:
                    self._users[page_of[part]] += 1
                else:
                    page_of[part] = self._take_page()
                pages.append(page_of[part])
            self._assign(self._chain(sequence), [cells[index] for index in indices], pages, unmoved)
        return [(index, page * PAGE_CELLS + at) for part, page in page_of.items() for at, index in enumerate(part)]

    def _assign(self, chain: _PageChain, cells: list[Cell], pages: list[int], unmoved: int) -> None:
        old_cells, old_pages = chain.cells, chain.pages
        self._holders.update([cell.serial for cell in cells])
        chain.cells, chain.pages, chain.moved_from = cells, pages, unmoved if unmoved < len(cells) else None
        self._release(old_pages)
        self._forget(old_cells)

    def _gather(self, cell_ids: list[int], changing: Set[int] = frozenset()) -> list[int]:
        """Pages that hold the cells now at `cell_ids`. One that starts with them is shared, unless they change."""
        pages: list[int] = []
        try:
            for at in range(0, len(cell_ids), PAGE_CELLS):
                part = cell_ids[at : at + PAGE_CELLS]
                page = part[0] // PAGE_CELLS
                if part == list(range(page * PAGE_CELLS, page * PAGE_CELLS + len(part))) and changing.isdisjoint(part):
                    self._users[page] += 1
                    pages.append(page)
                else:
                    pages.append(self._filled_page(part))
        except BaseException:
            self._release(pages)
            raise
        return pages

    def _filled_page(self, cell_ids: Sequence[int]) -> int:
        page = self._take_page()
        try:
            self._storage.fill_page(page, cell_ids)
        except BaseException:
            self._release([page])
            raise
        return page

    def _forget(self, cells: list[Cell]) -> None:
        for _, serial in cells:
            if (others := self._holders.pop(serial, 1) - 1) > 0:  # an interrupted append has not counted its cell
                self._holders[serial] = others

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

    def _chain(self, sequence: int) -> _PageChain:
        if not 0 <= sequence < self.n_sequences:
            raise ArgumentError(f"there is no sequence {sequence}: n_seq_max is {self.n_sequences}")
        return self._chains[sequence]
