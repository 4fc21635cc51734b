"""The flags that constrain the output."""

import argparse

from pyllama.core.grammar import Constraint
from pyllama.errors import ArgumentError, GrammarError
from pyllama.files import read_text

from .text import argument_text

_FLAGS = ("--grammar", "--grammar-file", "--json-schema", "--json-schema-file", "--regex")


def add_grammar_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--grammar", metavar="GBNF", help="a grammar that the output must match")
    group.add_argument("--grammar-file", metavar="FILE", help="the same, from a file")
    group.add_argument("-j", "--json-schema", metavar="SCHEMA", help="a JSON Schema for the output; {} for any object")
    group.add_argument("-jf", "--json-schema-file", metavar="FILE", help="the same, from a file")
    group.add_argument("--regex", metavar="PATTERN", help="a regular expression that the whole output must match")


def given_constraint(args: argparse.Namespace) -> Constraint | None:
    given = {flag: value for flag in _FLAGS if (value := getattr(args, flag[2:].replace("-", "_"))) is not None}
    if len(given) > 1:
        raise ArgumentError(f"give only one of {' and '.join(given)}")
    if not given:
        return None
    ((flag, value),) = given.items()
    is_file = flag.endswith("-file")
    text = read_text(value) if is_file else argument_text(value, flag, escape=False)
    try:
        if flag == "--regex":
            return Constraint.regex(text)
        return Constraint.gbnf(text) if flag.startswith("--grammar") else Constraint.json_schema(text)
    except GrammarError as error:
        raise GrammarError(f"{value if is_file else flag}: {error}") from None
