"""Finds the tokens that start at a place in a text."""

from collections.abc import Iterator, Mapping
from typing import AnyStr, Generic

from pyllama.core.tokenizer.special import NO_TOKEN


class Lexicon(Generic[AnyStr]):
    """A trie, flattened to one dict that has every prefix."""

    def __init__(self, ids: Mapping[AnyStr, int]) -> None:
        self._prefixes: dict[AnyStr, int] = dict(ids)
        for text in ids:
            while (text := text[:-1]) and text not in self._prefixes:
                self._prefixes[text] = NO_TOKEN

    def matches(self, text: AnyStr, start: int) -> Iterator[tuple[int, int]]:
        """Where each token stops, and its id. The shortest comes first."""
        find = self._prefixes.get
        for stop in range(start + 1, len(text) + 1):
            if (token := find(text[start:stop])) is None:
                return
            if token != NO_TOKEN:
                yield stop, token
