"""BPE with a list of merges. Most are byte-level, like GPT-2: tokens spell each byte as one printable character."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING

from pyllama.core.tokenizer.encoder import KEY, SPACE, Tokens, WordCache, raw_bytes, with_spaces, word_starts
from pyllama.core.tokenizer.merges import Merges
from pyllama.core.tokenizer.pretokenizers import FROM_THE_RIGHT, PreTokenizer
from pyllama.ggml.metadata import Metadata

if TYPE_CHECKING:
    import regex

log = logging.getLogger(__name__)

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = {byte: 0x100 + rank for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
_SPELLING = "".join(chr(_STAND_INS.get(byte, byte)) for byte in range(256))
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(_SPELLING)}


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex

    direction = regex.REVERSE if pattern.startswith(FROM_THE_RIGHT) else 0
    return regex.compile(f"({pattern.removeprefix(FROM_THE_RIGHT)})", regex.VERSION1 | direction)


def _cut(pieces: Iterable[str], pattern: str) -> Iterator[str]:
    parts = map(_compiled(pattern).split, pieces)
    return filter(None, chain.from_iterable(map(reversed, parts) if pattern.startswith(FROM_THE_RIGHT) else parts))


def _composed(text: str) -> str:
    """NFC. Python's takes quadratic time on a pile of accents, so one higher than any language has is cut up."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFC", part) for part in _cut([text], r"\p{M}{64}"))


class Bpe:
    def __init__(self, metadata: Metadata, tokens: Tokens, pre: PreTokenizer) -> None:
        self._ids, self._pre = tokens.ids, pre
        self._whole_words = metadata.flag(f"{KEY}.ignore_merges", pre.whole_words)
        is_exact = metadata.flag(f"{KEY}.pre_exact", False)
        self._patterns = pre.original if is_exact and pre.original else pre.patterns
        self._composes = is_exact and metadata.flag(f"{KEY}.normalizer.nfc", False)
        lacks_merges = metadata.get(f"{KEY}.pre") == "kimi-k2" and f"{KEY}.merges" not in metadata
        self._merge_list = [] if lacks_merges else metadata.strings(f"{KEY}.merges")
        self._words = WordCache(self._encode_bytes if pre.byte_level else self._encode_letters)

    @cached_property
    def _merges(self) -> Merges:
        return Merges(self._merge_list)

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        return word_starts(merge.replace(" ", "") for merge in self._merge_list if SPACE in merge[1:])

    def encode(self, text: str) -> list[int]:
        words: Iterable[str] = [_composed(text) if self._composes else text]
        for pattern in self._patterns:
            words = _cut(words, pattern)
        if not self._pre.byte_level:
            lines = (line.replace(" ", SPACE) for line in words)
            words = filter(None, chain.from_iterable(map(self._word_starts.split, lines)))
        return self._words.encode(words)

    def _encode_bytes(self, word: str) -> list[int]:
        ids, spelled = self._ids, raw_bytes(word).decode("latin-1").translate(_SPELLING)
        if self._whole_words and spelled in ids:
            return [ids[spelled]]
        tokens = []
        for piece in self._merges.apply(spelled):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += self._byte_by_byte((letter, _BYTES[letter][0]) for letter in piece)
        return tokens

    def _encode_letters(self, word: str) -> list[int]:
        ids = self._ids
        if self._pre.whole_line_ends and word[0] == "\n" and word in ids:
            return [ids[word]]
        tokens = []
        for piece in self._merges.apply(word):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += self._byte_by_byte((f"<0x{byte:02X}>", byte) for byte in raw_bytes(piece))
        return tokens

    def _byte_by_byte(self, spellings: Iterable[tuple[str, int]]) -> Iterator[int]:
        for text, byte in spellings:
            if text in self._ids:
                yield self._ids[text]
            else:
                _warn_missing(byte)

    def piece(self, text: str) -> bytes:
        if not self._pre.byte_level:
            return with_spaces(text)
        return b"".join([_BYTES.get(letter) or raw_bytes(letter) for letter in text])


@cache
def _warn_missing(byte: int) -> None:
    log.warning("the vocabulary has no token for the byte 0x%02X, so it is left out", byte)
