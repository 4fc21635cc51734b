"""Splits a regular expression in Rust's syntax into its parts, each with the flags that apply to it."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

from pyllama.errors import GrammarError

Kind = Literal["flags", "open", "close", "bar", "repeat", "anchor", "character"]

_PART = re.compile(
    r"(?P<flags>\(\?[a-zA-Z-]*\))|(?P<open>\((?:\?P?<\w+>|\?[a-zA-Z-]*:)?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<repeat>(?:[*+?]|\{[\d, ]+\})\??)|(?P<anchor>[$^]|\\[Az])"
    r"|(?P<character>\\(?:[xuUpP]\{[^}]*\}|x\w\w|u\w{4}|U\w{8}|[pP]\w|.)|.)",
    re.DOTALL,
)
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)[:)]")
_CLASS_PART = re.compile(r"\\.|\[:\^?\w+:\]|\[\^?\]?|.", re.DOTALL)


class Part(NamedTuple):
    kind: Kind  # a class, too, is a "character"
    text: str
    flags: frozenset[str]


def regex_parts(regex: str) -> Iterator[Part]:
    flags, at = [frozenset[str]()], 0  # of each open group
    while found := _PART.match(regex, at):
        end = _end_of_class(regex, at) if found[0] == "[" else found.end()
        kind, text, at = cast(Kind, found.lastgroup), regex[at:end], end
        if kind == "open":
            flags.append(flags[-1])
        elif kind == "close":
            if len(flags) == 1:
                raise GrammarError("a regular expression closes a group that is not open")
            flags.pop()
        if change := _FLAGS.fullmatch(text):
            if "x" in change[1] or "u" in change[2]:
                raise GrammarError("the flags x and -u are not supported")
            flags[-1] = flags[-1].union(change[1]).difference(change[2])
        yield Part(kind, text, flags[-1])
    if len(flags) > 1:
        raise GrammarError("a regular expression leaves a group open")


def literal(character: str) -> str:
    """The regular expression for a character."""
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"


def _end_of_class(regex: str, start: int) -> int:
    depth = 0
    for part in _CLASS_PART.finditer(regex, start):
        depth += (part[0][0] == "[" and part[0][1:2] != ":") - (part[0] == "]")
        if not depth:
            return part.end()
    raise GrammarError("a regular expression leaves a character class open")
