"""What the encoders of all kinds of vocabulary have in common."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from typing import AnyStr, Generic, NamedTuple, Protocol

from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array

KEY = "tokenizer.ggml"
SPACE = "▁"  # as SentencePiece spells it
_REMEMBERED_LETTERS = 1 << 19
_DEPTH = 64  # all the prefixes of a huge token would take quadratic memory


class Tokens(NamedTuple):
    texts: list[str]
    ids: Mapping[str, int]
    scores: Array
    attrs: Array
    unknown: int

    def having(self, attrs: int) -> list[int]:
        """The tokens with any of these attributes."""
        found: list[int] = (self.attrs & attrs).nonzero()[0].tolist()
        return found


class Encoder(Protocol):
    def encode(self, text: str) -> list[int]:
        """Text that has no special tokens. Bytes that are not UTF-8 come as surrogate escapes."""

    def piece(self, text: str) -> bytes:
        """The bytes of an ordinary token, from its spelling in the file."""


class Lexicon(Generic[AnyStr]):
    """Finds the tokens that start at a place in a text.

    It is a trie, flattened to one dict that has every prefix. Longer tokens are listed by their start.
    """

    def __init__(self, ids: Mapping[AnyStr, int]) -> None:
        self._prefixes: dict[AnyStr, int] = dict(ids)
        self._long: dict[AnyStr, list[AnyStr]] = {}
        for text in sorted((text for text in ids if len(text) > _DEPTH), key=len):
            self._long.setdefault(text[:_DEPTH], []).append(text)
        for text in ids:
            text = text[: _DEPTH + 1]
            while (text := text[:-1]) and text not in self._prefixes:
                self._prefixes[text] = NO_TOKEN

    def matches(self, text: AnyStr, start: int) -> Iterator[tuple[int, int]]:
        """Where each token stops, and its id. The shortest comes first."""
        find, deepest = self._prefixes.get, start + _DEPTH
        for stop in range(start + 1, (deepest if deepest < len(text) else len(text)) + 1):
            if (token := find(text[start:stop])) is None:
                return
            if token != NO_TOKEN:
                yield stop, token
        for long in self._long.get(text[start:deepest], ()):
            if text.startswith(long, start):
                yield start + len(long), self._prefixes[long]


class WordCache:
    """Most words of a text have been seen before. The others are encoded together."""

    def __init__(self, encode_all: Callable[[list[str]], Iterable[list[int]]], max_letters: int | None = None) -> None:
        self._encode_all, self._max_letters = encode_all, max_letters
        self._known: dict[str, list[int]] = {}
        self._letters = 0

    def find(self, words: Iterable[str]) -> Mapping[str, list[int]]:
        """The tokens of these words, among others."""
        known = self._known  # it is replaced when full, and never emptied, so threads can share it
        if new := list(set(words).difference(known)):
            known.update(list(zip(new, self._encode_all(new), strict=True)))
            self._letters += sum(map(len, new))
            if self._letters > (self._max_letters or _REMEMBERED_LETTERS):
                self._known, self._letters = {}, 0
        return known

    def encode(self, words: list[str]) -> list[int]:
        return joined(words, self.find(words))


def joined(words: list[str], tokens: Mapping[str, list[int]]) -> list[int]:
    return reduce(operator.iadd, map(tokens.__getitem__, words), [])


def prefixes_first_only(metadata: Metadata) -> bool:
    """Whether a space goes before the start of a text that has none, and not after each special token.

    As in llama.cpp, a BPE vocabulary obeys the key. A SentencePiece one does only beside `pre_exact`.
    """
    scheme = metadata.string(key := f"{KEY}.metaspace.prepend_scheme", "never")
    kind = metadata.string(f"{KEY}.model")
    is_bpe = kind in ("gpt2", "gemma4", "whitespace", "hybriddna")
    if scheme not in ("never", "first", "always") or (is_bpe and scheme == "always"):
        raise UnsupportedError(f"{key} is {scheme!r:.40}, which a {kind} vocabulary does not support")
    return scheme == "first" and (is_bpe or (kind == "llama" and metadata.flag(f"{KEY}.pre_exact", False)))


def raw_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def with_spaces(text: str) -> bytes:
    return raw_bytes(text.replace(SPACE, " "))


def all_known(tokens: list[int]) -> list[int]:
    if NO_TOKEN in tokens:
        raise ArgumentError("the text has a character that this vocabulary can neither spell nor mark as unknown")
    return tokens


def word_starts(pieces: Iterable[str]) -> re.Pattern[str]:
    """Finds each "▁" that no piece can have inside it. Text is cut there at no cost to the result, for the cache."""
    inner = {
        piece[at - 1] for piece in pieces if SPACE in piece[1:] for at in range(1, len(piece)) if piece[at] == SPACE
    }
    return re.compile(f"(?={SPACE})(?<![{re.escape(''.join(inner))}])" if inner else f"(?={SPACE})")
