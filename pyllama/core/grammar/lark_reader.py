"""Reads a client's grammar, in Lark or as a regular expression, into rules whose terminals are single characters."""

import re
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from pyllama.core.grammar.regex_parts import literal, regex_parts
from pyllama.errors import GrammarError


class Item(NamedTuple):
    """A rule, or a regular expression for one character, and how often it comes."""

    symbol: str
    is_rule: bool
    low: int = 1
    high: int | None = 1


Branches = list[list[Item]]
CharacterRules = dict[str, Branches]  # a group is a rule whose name is a number

START = "0"

_NAME = r"_*[a-zA-Z][\w-]*(?<!-)"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"(?P<space>[ \t\r]+|(?://|#)[^\n]*|\\\r?\n|->[ \t]*{_NAME})|(?P<newline>\n)"
    rf"|(?P<head>[?!]{{0,2}}(?P<defined>{_NAME})(?:\.-?\d+)?[ \t]*:)|(?P<name>{_NAME})"
    rf"|(?P<range>(?P<first>{_STRING})[ \t]*\.\.[ \t]*(?P<last>{_STRING}))|(?P<string>{_STRING}i?)"
    r"|(?P<regex>/(?:\\.|[^/\\])+/[imslux]*)|(?P<repeat>[*+?]|~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{[\d, ]+\})"
    r"|(?P<import>%import[ \t]+common[ \t]*(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|\((?P<many>[\w, \t]+)\)))"
    r"|(?P<ignore>%ignore\b)|(?P<open>[(\[])|(?P<close>[)\]])|(?P<bar>\|)",
    re.ASCII,
)
_STRING_PART = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[nrtfb\"\\/])|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "b": "\b"}
_COUNTS = re.compile(r"(\d{0,9})(?:(,|\.\.)(\d{0,9}))?")
_IGNORED = "%ignore"

_DECIMAL, _EXP = r"([0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": f"({_DECIMAL}({_EXP})?|[0-9]+{_EXP})", "NUMBER": f"({_DECIMAL}|[0-9]+)({_EXP})?"}
_COMMON = {  # the terminals that Lark has for import
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{regex}" for name, regex in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXP,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}


def read_regex(regex: str) -> CharacterRules:
    """The whole text must match, so anchors have no effect."""
    from llguidance import regex_to_lark

    reader = _Reader()
    reader.begin(START)
    reader.regex(regex_to_lark(regex, ""))
    return reader.rules


def read_lark(text: str) -> CharacterRules:
    """Any way of dividing a text into terminals counts, and not only a greedy lexer's."""
    reader = _Reader()
    reader.begin(START)
    reader.add(Item(_IGNORED, True, 0, None), Item("start", True))
    reader.end()
    for token in _tokens(text):
        try:
            reader.take(token)
        except GrammarError as error:
            _fail(text, token.start(), str(error))
    reader.end()
    rules = reader.rules
    if _IGNORED not in rules:
        for branches in rules.values():
            branches[:] = [[item for item in branch if item.symbol != _IGNORED] for branch in branches]
    return rules


def _tokens(text: str) -> Iterator[re.Match[str]]:
    at = 0
    while at < len(text):
        if not (token := _TOKEN.match(text, at)):
            _fail(text, at, f"{text[at : at + 20]!r} is not supported")
        at = token.end()
        if token.lastgroup not in ("space", "newline"):
            yield token


def _fail(text: str, at: int, problem: str) -> NoReturn:
    line = text.count("\n", 0, at) + 1
    raise GrammarError(f"at line {line}, {problem}")


class _Reader:
    def __init__(self) -> None:
        self.rules: CharacterRules = {}
        self._open: list[tuple[Branches, str]] = []  # the definition and its open groups, each with its closing mark
        self._is_terminal = False

    def take(self, token: re.Match[str]) -> None:
        kind, text = token.lastgroup, token[0]
        if kind in ("head", "ignore"):
            self.begin(token["defined"] or _IGNORED)
        elif kind == "import":
            for name in re.findall(r"\w+", token["one"] or token["many"]):
                if name not in _COMMON:
                    raise GrammarError(f"common.{name:.80} does not exist")
                self.begin(token["alias"] or name)
                self.regex(_COMMON[name])
            self.end()
        elif not self._open:
            raise GrammarError("a definition must begin with a name and a colon")
        elif kind == "open":
            self._open_group("]" if text == "[" else ")")
        elif kind == "close":
            self._close_group(text)
        elif kind == "bar":
            self._open[-1][0].append([])
        elif kind == "repeat":
            self._repeat(text)
        elif kind == "name" and not _is_terminal(text):
            self.add(Item(text, True))
        else:
            self._terminal(token)

    def begin(self, name: str) -> None:
        self.end()
        if name in self.rules and name != _IGNORED:
            raise GrammarError(f"{name:.80} is defined twice")
        self.rules.setdefault(name, []).append([])
        self._open, self._is_terminal = [(self.rules[name], "")], name == _IGNORED or _is_terminal(name)

    def end(self) -> None:
        if len(self._open) > 1:
            raise GrammarError("a group is not closed")
        self._open = []

    def add(self, *items: Item) -> None:
        self._open[-1][0][-1].extend(items)

    def regex(self, regex: str) -> None:
        self._open_group()
        for kind, text, flags in regex_parts(regex):
            if kind == "open":
                self._open_group()
            elif kind == "close":
                self._close_group()
            elif kind == "bar":
                self._open[-1][0].append([])
            elif kind == "repeat":
                self._repeat(text[:1] + text[1:].removesuffix("?"))  # a lazy one matches the same texts
            elif kind == "character":
                self._character(literal(text) if len(text) == 1 and text != "." else text, flags)
        self._close_group()

    def _terminal(self, token: re.Match[str]) -> None:
        self._open_group()
        if token.lastgroup == "name":
            self.add(Item(token[0], True))
        elif token.lastgroup == "range":
            first, last = _characters(token["first"]), _characters(token["last"])
            if len(first) != 1 or len(last) != 1:
                raise GrammarError("each end of a range must be one character")
            self._character(f"[{literal(first)}-{literal(last)}]", frozenset())
        elif token.lastgroup == "string":
            for character in _characters(token[0].removesuffix("i")):
                self._character(literal(character), frozenset(token[0][-1]))
        else:
            body, _, flags = token[0][1:].rpartition("/")
            self.regex(f"(?{flags}){body}")
        if not self._is_terminal:
            self.add(Item(_IGNORED, True, 0, None))
        self._close_group()

    def _character(self, regex: str, flags: frozenset[str]) -> None:
        kept = "".join(sorted(flags & {"s" if regex == "." else "i"}))
        self.add(Item(f"(?{kept}:{regex})" if kept else regex, False))

    def _open_group(self, closing: str = ")") -> None:
        self.add(Item(name := str(len(self.rules)), True))
        self.rules[name] = [[]]
        self._open.append((self.rules[name], closing))

    def _close_group(self, closing: str = ")") -> None:
        if self._open.pop()[1] != closing:
            raise GrammarError(f"{closing} closes no group")
        if closing == "]":
            self._repeat("?")

    def _repeat(self, mark: str) -> None:
        counts = _COUNTS.fullmatch({"*": "0,", "+": "1,", "?": "0,1"}.get(mark) or re.sub(r"[\s~{}]", "", mark))
        if not (branch := self._open[-1][0][-1]) or not counts or not (counts[1] or counts[3]):
            raise GrammarError(f"{mark:.40} is no repeat of anything")
        low = int(counts[1] or 0)
        high = int(counts[3]) if counts[3] else None if counts[2] else low
        if high is not None and high < low:
            raise GrammarError(f"the counts of {mark:.40} are in the wrong order")
        if (item := branch.pop())[2:] != (1, 1):
            self.rules[name := str(len(self.rules))] = [[item]]
            item = Item(name, True)
        branch.append(item._replace(low=low, high=high))


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _characters(string: str) -> str:
    """The text of a literal. As in Lark, a backslash that begins no escape stands for itself."""

    def decoded(part: re.Match[str]) -> str:
        escape = part[1] or ""
        return chr(int(escape[1:], 16)) if len(escape) > 1 else _CONTROLS.get(escape, escape or part[0])

    return _STRING_PART.sub(decoded, string[1:-1])
