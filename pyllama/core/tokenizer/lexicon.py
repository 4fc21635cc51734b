"""Finds the tokens that start at a place in a text."""

from collections.abc import Iterator, Mapping
from typing import AnyStr, Generic

from pyllama.core.tokenizer.special import NO_TOKEN

_DEPTH = 64  # all the prefixes of a huge token would take quadratic memory


class Lexicon(Generic[AnyStr]):
    """A trie, flattened to one dict that has every prefix. Longer tokens are listed by their start."""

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
