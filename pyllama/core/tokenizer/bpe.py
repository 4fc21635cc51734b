"""Byte-level BPE, as in GPT-2. Tokens spell each byte as one printable character."""

import heapq
import logging
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING

from pyllama.core.tokenizer.pretokenizers import PreTokenizer

if TYPE_CHECKING:
    import regex

log = logging.getLogger(__name__)

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPELLING = {byte: 0x100 + rank for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
_BYTES = {chr(_SPELLING.get(byte, byte)): bytes([byte]) for byte in range(256)}
_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 1 << 16, 64


def _cut(pieces: list[str], pattern: "regex.Pattern[str]") -> Iterator[str]:
    for piece in pieces:
        yield from filter(None, pattern.split(piece))


class Bpe:
    def __init__(self, ids: Mapping[str, int], merges: list[str], pre: PreTokenizer) -> None:
        self._ids, self._merges, self._pre = ids, merges, pre
        self._words: dict[str, list[int]] = {}

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """By "left right". Reversed, so that the first of two equal merges wins."""
        return dict(zip(reversed(self._merges), reversed(range(len(self._merges))), strict=True))

    @cached_property
    def _patterns(self) -> "list[regex.Pattern[str]]":
        import regex

        return [regex.compile(f"({pattern})") for pattern in self._pre.patterns]

    def encode(self, text: str) -> list[int]:
        words = [text]
        for pattern in self._patterns:
            words = list(_cut(words, pattern))
        tokens: list[int] = []
        for word in words:
            tokens += self._words.get(word) or self._encode_word(word)
        return tokens

    def _encode_word(self, word: str) -> list[int]:
        spelled = word.encode(errors="surrogateescape").decode("latin-1").translate(_SPELLING)
        tokens = []
        for piece in [spelled] if self._pre.whole_words and spelled in self._ids else self._merge(spelled):
            for part in [piece] if piece in self._ids else piece:
                if part in self._ids:
                    tokens.append(self._ids[part])
                else:
                    _warn_missing(_BYTES[part][0])
        if len(word) <= _LONGEST_REMEMBERED:
            if len(self._words) >= _REMEMBERED_WORDS:
                self._words.clear()
            self._words[word] = tokens
        return tokens

    def _merge(self, word: str) -> list[str]:
        """Join the best-ranked pair, leftmost first, until none is left. A heap keeps this at n log n."""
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

    @staticmethod
    def piece(text: str) -> bytes:
        return b"".join([_BYTES.get(letter) or letter.encode(errors="surrogateescape") for letter in text])


@cache
def _warn_missing(byte: int) -> None:
    log.warning("the vocabulary has no token for the byte 0x%02X, so it is left out", byte)
