"""What the output must look like, whatever the model."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from pyllama.core.grammar.guidance import (
    MAX_CACHED,
    MAX_LARK,
    MAX_PATTERN,
    MAX_SOURCE,
    complaint,
    require_few_optional,
    require_short,
)
from pyllama.core.grammar.schema import Schema, lark_json, load_schema
from pyllama.core.grammar.triggers import compile_trigger
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import GrammarError
from pyllama.owner import owned_cache

if TYPE_CHECKING:
    from pyllama.core.grammar.gbnf import Grammar


@dataclass(frozen=True)
class Constraint:
    """A grammar that output must follow.

    Made by its class methods, which raise GrammarError for what does not parse.
    """

    source: str  # Lark, unless there is a root
    root: str | None = None
    grammar: Grammar | None = field(default=None, compare=False, repr=False)
    trigger_patterns: tuple[str, ...] = ()
    trigger_tokens: tuple[int, ...] = ()
    is_lazy: bool = False

    @classmethod
    def gbnf(cls, text: str, root: str = "root") -> Self:
        return cls(
            text, root, _parsed(_text(text, "the grammar").removeprefix("\ufeff"), _text(root, "the root's name"))
        )

    @classmethod
    def json_schema(cls, schema: Schema) -> Self:
        """A JSON Schema. As in llama.cpp, `{}` asks for any object. True allows any value."""
        document = {"type": "object"} if (document := load_schema(schema)) == {} else document
        return cls(_schema_source(json.dumps(document, ensure_ascii=False, separators=(",", ":"))))

    @classmethod
    def regex(cls, pattern: str) -> Self:
        """A regular expression, which the whole output must match."""
        from llguidance import regex_to_lark

        if (len(_text(pattern, "the regular expression", MAX_PATTERN)) - len(pattern.rstrip("\\"))) % 2:
            raise GrammarError("the regular expression is invalid: it ends with a backslash")
        require_few_optional(pattern)
        source = f"start: /{regex_to_lark(pattern, 'dws') or '()'}/"  # \d, \w and \s are ASCII
        if found := _complaint(source):
            raise GrammarError(f"the regular expression is invalid: {found[1]}")
        return cls(source)

    @classmethod
    def lark(cls, text: str) -> Self:
        """A grammar in llguidance's dialect of Lark."""
        if found := _complaint(_text(text, "the grammar", MAX_LARK)):
            raise GrammarError(f"the grammar is invalid{found[0]}: {found[1]}")
        return cls(text)

    def lazy(self, patterns: Iterable[str | bytes] = (), tokens: Iterable[int] = ()) -> Self:
        """Leave the output free until a trigger: one of `tokens`, or a match of one of `patterns` anywhere in it.

        The grammar starts at that token, or at the match's first group that is not empty, or else at the match.
        """
        if isinstance(patterns, str | bytes):
            raise GrammarError("the trigger patterns must be a list, not one string")
        texts = tuple(_text(as_text(one) if isinstance(one, bytes) else one, "a trigger pattern") for one in patterns)
        for pattern in texts:
            compile_trigger(pattern)
        return replace(self, trigger_patterns=texts, trigger_tokens=tuple(map(operator.index, tokens)), is_lazy=True)


# A server is sent the same grammar again and again.
_complaint = owned_cache(MAX_CACHED)(complaint)


@owned_cache(MAX_CACHED)
def _schema_source(schema: str) -> str:
    return f"start: {lark_json(schema)}"


@owned_cache(MAX_CACHED)
def _parsed(text: str, root: str) -> Grammar:
    from pyllama.core.grammar.gbnf import parse_gbnf  # slow to import, and every chat imports this module

    return parse_gbnf(text, root)


def _text(text: str, what: str, most: int = MAX_SOURCE) -> str:
    if not isinstance(text, str):
        raise GrammarError(f"{what} must be a str, not {type(text).__name__}")
    require_short(text, what, most)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"{what} has a lone surrogate at character {error.start + 1}") from None
    return text
