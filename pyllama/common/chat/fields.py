"""Checks the fields of a chat request, with errors that name the field."""

import re
from collections.abc import Mapping
from typing import Any

from pyllama.common.chat.images import has_marks
from pyllama.core.tokenizer.vocab import as_text
from pyllama.errors import ArgumentError, FieldError

Json = dict[str, Any]

MAX_DEPTH = 100
FUNCTION_NAME = re.compile(r"[\w.:/-]{1,128}")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy that is made only of JSON's types."""
    if depth > MAX_DEPTH:
        raise FieldError(f"{where[:60]}...", f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        if has_marks(value):  # it can only have been copied from a template's error
            raise FieldError(where, "holds the private-use characters that stand for an image")
        try:
            return as_text(value)
        except ArgumentError as error:
            error.field = where
            raise
    if isinstance(value, Mapping):
        keys = [plain(typed(key, str, f"each key of {where}"), where) for key in value]
        return {key: plain(value[key], f"{where}.{key:.60}", depth + 1) for key in keys}
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    if value is None or isinstance(value, int | float):
        return value
    raise FieldError(where, f"must be JSON data, not {type(value).__name__}")


def typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise FieldError(where, f"must be {_KINDS[kind]}, not {value!r:.40}")
    return value


def function_name(function: Json, where: str) -> str:
    name: str = typed(function.get("name"), str, f"{where}.function.name")
    if not FUNCTION_NAME.fullmatch(name):
        raise FieldError(f"{where}.function.name", f"must be 1 to 128 letters, digits or _-.:/, not {name!r:.40}")
    return name


def function_of(entry: Any, where: str) -> Json:
    if typed(entry, dict, where).get("type", "function") != "function":
        raise FieldError(f"{where}.type", f"must be 'function', not {entry['type']!r:.40}")
    function: Json = typed(entry.get("function"), dict, f"{where}.function")
    return function
