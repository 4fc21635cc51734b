"""Builds a grammar in llguidance's Lark from named rules and terminals."""

import json
from collections.abc import Iterable, Mapping

Production = list[str]  # the symbols of one alternative of a rule

ANYTHING = "/(?s:.*)/"

_RULE, _TERMINAL = "r", "T"  # how names begin; they are most of a large grammar's text, which has a limit


def quoted(text: str) -> str:
    """The literal for a text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def one_line_mark(mark: str, may_be_compact: bool) -> str:
    """The terminal for one of JSON's brackets, or for a comma or a colon and its space."""
    return f"/{mark} ?/" if may_be_compact and mark in ",:" else quoted(mark + " " * (mark in ",:"))


def json_term(schema: Mapping[str, object]) -> str:
    """The term in which llguidance compiles the schema of a string or a number."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})


class Rules:
    """The definitions of one grammar. Each method returns a name, and equal bodies share one."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._bodies: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items() if body)])

    def rule(self, body: str) -> str:
        return self._named(_RULE, body)

    def terminal(self, body: str) -> str:
        return self._named(_TERMINAL, body)

    def reserve(self, kind: str = _RULE) -> str:
        """A name to `define` later, so that rules can be recursive."""
        self._bodies[name := f"{kind}{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str, is_parametric: bool = False) -> None:
        self._bodies[name + "::_" * is_parametric] = body.strip() or '""'

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = self.reserve(kind)
            self.define(self._names[kind, body], body)
        return self._names[kind, body]
