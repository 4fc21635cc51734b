"""The merge loop of BPE: join the best-ranked pair, leftmost first, until none is left."""

import heapq
from itertools import pairwise, repeat

import numpy as np

from pyllama.ggml.types import Array

_NEVER = 2**31 - 1  # the rank of a pair that does not merge
_EDGE = "\ud800"  # is in no text and no merge, so it can stand beyond a word's end
_SHORT_WORD, _MANY_WORDS = 48, 200
_LETTERS = 0x110000


class Merges:
    def __init__(self, merges: list[str]) -> None:
        # By "left right". Reversed, so that the first of two equal merges wins.
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))

    def apply(self, words: list[str]) -> dict[str, list[str]]:
        """The pieces of each word. The three ways give the same, each fastest for some input."""
        short = [word for word in words if len(word) <= _SHORT_WORD]
        pieces = self._in_step(short) if len(short) >= _MANY_WORDS else map(self._by_scanning, short)
        long = {word: self._with_heap(word) for word in words if len(word) > _SHORT_WORD}
        return dict(zip(short, pieces, strict=True)) | long

    def _in_step(self, words: list[str]) -> list[list[str]]:
        """Each round makes one merge in every word. A pair that many of them have is looked up once."""
        text = _EDGE.join(["", *words, ""])
        letters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        edges = np.flatnonzero(letters == ord(_EDGE))
        # By where a piece starts: what it is (a letter, or the merge that made it), where its neighbours start,
        # and its rank with the next above its own place, so that a word's least is its best and leftmost pair.
        symbols, after, before = letters.astype(np.int64), np.arange(1, len(text) + 1), np.arange(-1, len(text) - 1)
        keys, changed = np.full(len(text), _NEVER << 32), np.arange(len(text) - 1)
        while len(changed):
            keys[changed] = self._pair_ranks(text, symbols, after, changed) << 32 | changed
            best = np.minimum.reduceat(keys, edges)
            best = best[best < _NEVER << 32]
            left = best & 0xFFFFFFFF
            right = after[left]
            symbols[left], symbols[right], keys[right] = _LETTERS + (best >> 32), -1, _NEVER << 32
            after[left], before[after[right]] = after[right], left
            changed = np.concatenate([before[left], left])
        spaced = (
            np.insert(letters, np.flatnonzero(symbols >= 0), ord(" ")).tobytes().decode("utf-32-le", "surrogatepass")
        )
        return [word.split(" ")[1:-1] for word in spaced.split(_EDGE)[1:-1]]

    def _pair_ranks(self, text: str, symbols: Array, after: Array, starts: Array) -> Array:
        _, first, which = np.unique(
            symbols[starts] << 32 | symbols[after[starts]], return_index=True, return_inverse=True
        )
        left, rank_of = starts[first], self._ranks.get
        pairs = zip(left.tolist(), after[left].tolist(), after[after[left]].tolist(), strict=True)
        ranks: Array = np.array([rank_of(f"{text[a:b]} {text[b:c]}", _NEVER) for a, b, c in pairs], np.int64)[which]
        return ranks

    def _by_scanning(self, word: str) -> list[str]:
        """Quadratic, but the scans run in C."""
        rank_of, pieces = self._ranks.get, [*word, _EDGE]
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
