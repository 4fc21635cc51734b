"""The patterns that wake a lazy grammar. They are ECMAScript's, and are searched for in bytes, as in llama.cpp."""

import math
import re
from collections.abc import Iterable

import regex

from pyllama.errors import PATTERN_FAULTS, GrammarError

_PART = re.compile(rb"\\.|\[(?:\\.|[^]\\])*\]|.", re.DOTALL)
_IN_PYTHON = {b"$": rb"\Z", b".": rb"[^\n\r]", b"[^]": rb"[\s\S]", b"[]": b"(?!)"}
_LONGEST = 4096  # characters
_LONGEST_UNROLLED = 1 << 20
_MAX_REPEATS = 10_000  # the product of a pattern's least counts, which compiling unrolls
_MAX_SECONDS = 0.5  # for one search, since backtracking can take exponential time


def compile_trigger(pattern: str) -> "regex.Pattern[bytes]":
    if len(pattern) > _LONGEST:
        raise GrammarError(f"a trigger pattern has {len(pattern)} characters, of {_LONGEST} allowed")
    most = min(_MAX_REPEATS, _LONGEST_UNROLLED // max(len(pattern), 1))
    if math.prod(int(count) or 1 for count in re.findall(r"\{0*([0-9]{1,9})", pattern)) > most:
        raise GrammarError(f"the counts in the trigger pattern {pattern!r:.200} multiply to more than {most}")
    try:
        source = _PART.sub(lambda part: _IN_PYTHON.get(part[0], part[0]), pattern.encode())
        # What starts with any text matches from the start or not at all, and a search would take quadratic time.
        return regex.compile(rb"\A" * source.startswith(rb"[\s\S]*") + source)
    except (regex.error, *PATTERN_FAULTS) as error:
        raise GrammarError(f"the trigger pattern {pattern!r:.200} is invalid: {error}") from None


def find_trigger(patterns: Iterable["regex.Pattern[bytes]"], text: bytes) -> tuple[int, int] | None:
    """The span of the first pattern that matches: of its first group that is not empty, or else of the whole."""
    for pattern in patterns:
        try:
            match = pattern.search(text, concurrent=True, timeout=_MAX_SECONDS)
        except (TimeoutError, MemoryError):  # endless recursion, as in (?R)a, may meet either limit first
            raise GrammarError(f"the trigger pattern {pattern.pattern!r:.200} takes too long to match") from None
        if match:
            return match.span(next((number for number, group in enumerate(match.groups(), 1) if group), 0))
    return None
