"""What the encoders of all kinds of vocabulary have in common."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Array

KEY = "tokenizer.ggml"
SPACE = "▁"  # as SentencePiece spells it
_REMEMBERED_WORDS, _LONGEST_REMEMBERED = 1 << 16, 64


@dataclass(frozen=True)
class Tokens:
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


class WordCache(dict[str, list[int]]):
    """Most words of a text have been seen before."""

    def __init__(self, encode_word: Callable[[str], list[int]]) -> None:
        self._encode_word = encode_word

    def __missing__(self, word: str) -> list[int]:
        tokens = self._encode_word(word)
        if len(word) <= _LONGEST_REMEMBERED:
            if len(self) >= _REMEMBERED_WORDS:
                self.clear()
            self[word] = tokens
        return tokens

    def encode(self, words: Iterable[str]) -> list[int]:
        return list(chain.from_iterable(map(self.__getitem__, words)))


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
