"""The patterns that wake a lazy grammar. They are ECMAScript's, and are searched for in bytes, as in llama.cpp."""

import re
from collections.abc import Iterable

from pyllama.errors import GrammarError

_PART = re.compile(rb"\\.|\[(?:\\.|[^]\\])*\]|.", re.DOTALL)
_IN_PYTHON = {b"$": rb"\Z", b".": rb"[^\n\r]", b"[^]": rb"[\s\S]", b"[]": b"(?!)"}


def compile_trigger(pattern: str) -> re.Pattern[bytes]:
    try:
        source = _PART.sub(lambda part: _IN_PYTHON.get(part[0], part[0]), pattern.encode())
        # What starts with any text matches from the start or not at all, and a search would take quadratic time.
        return re.compile(rb"\A" * source.startswith(rb"[\s\S]*") + source)
    except (re.error, UnicodeEncodeError, OverflowError, RecursionError) as error:
        raise GrammarError(f"the trigger pattern {pattern!r:.200} is invalid: {error}") from None


def find_trigger(patterns: Iterable[re.Pattern[bytes]], text: bytes) -> tuple[int, int] | None:
    """The span of the first pattern that matches: of its first group that is not empty, or else of the whole."""
    for pattern in patterns:
        if match := pattern.search(text):
            return match.span(next((number for number, group in enumerate(match.groups(), 1) if group), 0))
    return None
