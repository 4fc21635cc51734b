"""The merge loop of BPE: join the best-ranked pair, leftmost first, until none is left."""

import heapq
import sys
from itertools import pairwise, repeat

_NEVER = sys.maxsize
_SHORT_WORD = 48


class Merges:
    def __init__(self, merges: list[str]) -> None:
        # By "left right". Reversed, so that the first of two equal merges wins.
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))

    def apply(self, word: str) -> list[str]:
        return self._by_scanning(word) if len(word) <= _SHORT_WORD else self._with_heap(word)

    def _by_scanning(self, word: str) -> list[str]:
        """Quadratic, but the scans run in C."""
        rank_of, pieces = self._ranks.get, [*word, "\ud800"]  # no merge has the last, which saves a test for the end
        ranks = list(map(rank_of, map(" ".join, pairwise(pieces)), repeat(_NEVER)))
        while (best := min(ranks)) != _NEVER:
            at = ranks.index(best)
            pieces[at] = piece = pieces[at] + pieces.pop(at + 1)
            del ranks[at]
            ranks[at] = rank_of(f"{piece} {pieces[at + 1]}", _NEVER)
            if at:
                ranks[at - 1] = rank_of(f"{pieces[at - 1]} {piece}", _NEVER)
        pieces.pop()
        return pieces

    def _with_heap(self, word: str) -> list[str]:
        ranks, size = self._ranks, len(word)
        pieces = list(word)  # by where each starts; "" inside a piece
        before = list(range(-1, size))  # where the previous piece starts
        queue: list[tuple[int, int, int]] = []  # rank, start, stop

        def offer(start: int, middle: int) -> None:
            if start >= 0 and middle < size and (rank := ranks.get(f"{pieces[start]} {pieces[middle]}")) is not None:
                heapq.heappush(queue, (rank, start, middle + len(pieces[middle])))

        for start in range(size - 1):
            offer(start, start + 1)
        while queue:
            _, start, stop = heapq.heappop(queue)
            middle = start + len(pieces[start])
            if start < middle < stop and middle + len(pieces[middle]) == stop:  # neither side has changed since
                pieces[start], pieces[middle], before[stop] = word[start:stop], "", start
                offer(before[start], start)
                offer(start, stop)
        return [piece for piece in pieces if piece]
