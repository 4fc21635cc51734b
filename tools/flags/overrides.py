"""--override-kv, which replaces keys of a model's file."""

import argparse
import re
from typing import Any

from pyllama.errors import ArgumentError

_KEY_TYPES: dict[str, Any] = {
    "int": int,
    "float": float,
    "str": str,
    "bool": {"true": True, "false": False}.__getitem__,
}


def add_override_flag(group: argparse._ActionsContainer) -> None:
    help = "replace a key of the model; TYPE is int, float, bool or str"
    group.add_argument("--override-kv", action="append", default=[], metavar="KEY=TYPE:VALUE,...", help=help)


def _override(text: str) -> tuple[str, Any]:
    key, _, typed = text.partition("=")
    kind, colon, value = typed.partition(":")
    try:
        if key and colon:
            return key, _KEY_TYPES[kind](value)
    except (KeyError, ValueError):
        pass
    raise ArgumentError(f"an override is written KEY=int:1, float:1.5, bool:true or str:text, not {text!r:.80}")


def given_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """A comma separates two overrides only where the next is whole, so that a string can hold one."""
    between = rf",(?=[^,=]+=(?:{'|'.join(_KEY_TYPES)}):)"
    return dict(_override(one) for text in args.override_kv for one in re.split(between, text))
