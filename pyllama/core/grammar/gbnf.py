"""The parser of GBNF, llama.cpp's grammar format. It does not recurse, and gives each group a rule of its own."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NoReturn

from pyllama.core.grammar.guidance import MAX_PARTS
from pyllama.errors import GrammarError

MAX_REPETITIONS = 100_000
LAST_CHARACTER = 0x10FFFF

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile("[a-zA-Z0-9-]+")
_PLAIN = re.compile(r'[^"\\]+')
_NUMBER = re.compile("[0-9]+")
_HEX = re.compile("x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {same: same for same in '\\"[]-'}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

Ranges = tuple[tuple[int, int], ...]  # each with both of its ends


@dataclass(frozen=True)
class Characters:
    """One character."""

    ranges: Ranges
    negated: bool = False


@dataclass(frozen=True)
class TokenTerminal:
    """One token, given by `ranges` of ids or by its `text`."""

    ranges: Ranges
    text: str
    negated: bool


@dataclass(frozen=True)
class Repeat:
    rule: int
    min: int
    max: int | None


Item = Characters | TokenTerminal | Repeat | int  # a number is a rule's index
Rule = list[list[Item]]  # alternatives


@dataclass(frozen=True)
class Grammar:
    rules: list[Rule]
    root: int


def parse_gbnf(text: str, root: str) -> Grammar:
    return _GbnfParser(text).grammar(root)


@lru_cache(maxsize=1024)
def _letter(code: int) -> Characters:
    return Characters(((code, code),))


class _GbnfParser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: list[Rule] = []
        self._indices: dict[str, int] = {}
        self._open: list[tuple[Rule, int]] = []  # for each open bracket, what encloses it and its place
        self._mentions: dict[str, int] = {}  # where each rule is first referred to

    def grammar(self, root: str) -> Grammar:
        self._skip(lines=True)
        while self._at < len(self._text):
            self._definition()
        for name, place in self._mentions.items():
            if not self._rules[self._indices[name]]:
                self._fail(f"the rule {name!r} is not defined", place)
        if root not in self._indices:
            raise GrammarError(f"the grammar has no rule named {root!r} to start from")
        return Grammar(self._rules, self._indices[root])

    def _definition(self) -> None:
        name = self._expect(_NAME, "a rule's name")
        self._skip()
        if not self._take("::="):
            self._fail_expecting("'::='" + (" (a name cannot hold '_')" if self._next == "_" else ""))
        self._skip(lines=True)
        self._rules[self._index(name)] = self._body()  # a later definition replaces an earlier one
        if self._next not in ("", "\r", "\n"):
            self._fail_expecting("the end of the line")
        self._skip(lines=True)

    def _body(self) -> Rule:
        rule: Rule = [[]]
        last: list[Item] = []  # what an operator would repeat, which ends the current alternative
        while True:
            place = self._at
            if self._take("|"):
                rule.append([])
                last = []
                self._skip(lines=True)
                continue
            if self._take("("):
                if len(self._open) == MAX_PARTS:
                    self._fail(f"it is too large, with more than {MAX_PARTS} brackets open", place)
                self._open.append((rule, place))
                rule, last = [[]], []
            elif self._open and self._take(")"):
                last = rule[0] if len(rule) == len(rule[0]) == 1 else [self._add(rule)]
                rule = self._open.pop()[0]
                rule[-1] += last
            elif counts := self._counts():
                if not last:
                    self._fail("there is nothing here to repeat", place)
                rule[-1][-len(last) :] = last = [self._repeat(last, *counts)]
            elif (items := self._term()) is not None:
                last = items
                rule[-1] += last
            elif self._open:
                self._fail_expecting(f"')' to close the '(' at {self._place(self._open[-1][1])}")
            else:
                return rule
            self._skip()

    def _term(self) -> list[Item] | None:
        place = self._at
        if self._take('"'):
            return list(map(_letter, self._string(place)))
        if self._take("["):
            return self._class(place)
        if self._take("."):
            return [Characters((), negated=True)]
        if self._next in ("<", "!"):
            return [self._tokens()]
        if name := self._match(_NAME):
            self._mentions.setdefault(name, place)
            return [self._index(name)]
        return None

    def _string(self, place: int) -> list[int]:
        codes: list[int] = []
        while not self._take('"'):
            codes += map(ord, plain) if (plain := self._match(_PLAIN)) else [self._character(place)]
        return codes

    def _class(self, place: int) -> list[Item]:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            first = last = self._character(place)
            if not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._character(place)
            ranges.append((first, last))
        return [Characters(tuple(ranges), negated)] if ranges else []  # both [] and [^] match the empty text

    def _character(self, opened_at: int) -> int:
        if not self._next:
            self._fail(f"this {self._text[opened_at]} is never closed", opened_at)
        escaped = self._take("\\")
        if escaped and (digits := self._match(_HEX)):
            return int(digits[1:], 16)
        if escaped and self._next not in _ESCAPES:
            problem = "has too few hexadecimal digits" if self._next in ("x", "u", "U") else "is unknown"
            self._fail(f"the escape \\{self._next.strip()} {problem}", self._at - 1)
        character = _ESCAPES[self._next] if escaped else self._next
        self._at += 1
        return ord(character)

    def _tokens(self) -> TokenTerminal:
        negated, place = self._take("!"), self._at
        if not self._take("<"):
            self._fail_expecting("'<'")
        if not self._take("["):
            self._at = self._text.find(">", place) + 1
            if not self._at:
                self._fail("this < is never closed", place)
            return TokenTerminal((), self._text[place : self._at], negated)
        ranges: list[tuple[int, int]] = []
        while not ranges or self._take(","):
            first = self._number("a token's id", 0, 2**31 - 1)
            ranges.append((first, self._number("a token's id", first, 2**31 - 1) if self._take("-") else first))
        if not self._take("]>"):
            self._fail_expecting("']>'")
        return TokenTerminal(tuple(ranges), "", negated)

    def _counts(self) -> tuple[int, int | None] | None:
        if counts := _OPERATORS.get(self._next):
            self._at += 1
            return counts
        if not self._take("{"):
            return None
        self._skip()
        least = self._number("a count", 0, MAX_REPETITIONS)
        most: int | None = least
        self._skip()
        if self._take(","):
            self._skip()
            most = self._number("a count", least, MAX_REPETITIONS) if _NUMBER.match(self._next) else None
            self._skip()
        if not self._take("}"):
            self._fail_expecting("'}'")
        return least, most

    def _repeat(self, items: list[Item], least: int, most: int | None) -> Repeat:
        """A repeat of a repeat is made one, where that skips no count, as it has far fewer ways to match."""
        inner = items[0]
        if len(items) == 1 and isinstance(inner, Repeat) and inner.min <= 1 and 0 not in (most, inner.max):
            product = None if most is None or inner.max is None else most * inner.max
            if (product or 0) <= MAX_REPETITIONS:
                return Repeat(inner.rule, inner.min * least, product)
        return Repeat(self._add([items]), least, most)

    def _number(self, what: str, lowest: int, highest: int) -> int:
        place = self._at
        digits = self._expect(_NUMBER, what).lstrip("0") or "0"
        if len(digits) > len(str(highest)) or not lowest <= int(digits) <= highest:
            self._fail(f"{what} here must be from {lowest} to {highest}", place)
        return int(digits)

    def _add(self, rule: Rule) -> int:
        if len(self._rules) == MAX_PARTS:
            self._fail(f"it is too large, with more than {MAX_PARTS} rules, groups and repeats", self._at)
        self._rules.append(rule)
        return len(self._rules) - 1

    def _index(self, name: str) -> int:
        if name not in self._indices:
            self._indices[name] = self._add([])
        return self._indices[name]

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = match[0] if (match := pattern.match(self._text, self._at)) else ""
        self._at += len(found)
        return found

    def _expect(self, pattern: re.Pattern[str], what: str) -> str:
        if not (found := self._match(pattern)):
            self._fail_expecting(what)
        return found

    def _skip(self, lines: bool = False) -> None:
        """A line end closes a rule, except inside brackets."""
        self._match(_SPACE_AND_LINES if lines or self._open else _SPACE)

    def _place(self, at: int) -> str:
        lines = re.split(r"\r\n?|\n", self._text[:at])
        return f"line {len(lines)}, column {len(lines[-1]) + 1}"

    def _fail_expecting(self, what: str) -> NoReturn:
        found = self._text[self._at : self._at + 20]
        self._fail(f"expected {what}, but found {repr(found) if found else 'the end'}", self._at)

    def _fail(self, problem: str, at: int) -> NoReturn:
        raise GrammarError(f"the grammar is invalid at {self._place(at)}: {problem}")
