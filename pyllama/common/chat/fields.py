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
_OBJECTS, _LISTS, _NUMBERS = (dict, Mapping), (list, tuple), (int, float)  # a union would be built at each test
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def plain(value: Any, where: str) -> Any:
    """A copy that is made only of JSON's types."""
    return _plain(value, (where,))


def _plain(value: Any, path: tuple[Any, ...]) -> Any:
    if len(path) > MAX_DEPTH + 1:
        raise FieldError(f"{_place(path)[:60]}...", f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        return value if value.isascii() else _text(value, path)
    if isinstance(value, _OBJECTS):
        return {
            key if type(key) is str and key.isascii() else _key(key, path): _plain(item, (*path, key))
            for key, item in value.items()
        }
    if isinstance(value, _LISTS):
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if value is None or isinstance(value, _NUMBERS):
        return value
    raise FieldError(_place(path), f"must be JSON data, not {type(value).__name__}")


def _key(key: Any, path: tuple[Any, ...]) -> str:
    return _text(typed(key, str, f"each key of {_place(path)}"), path)


def _text(text: str, path: tuple[Any, ...]) -> str:
    if has_marks(text):  # it can only have been copied from a template's error
        raise FieldError(_place(path), "holds the private-use characters that stand for an image")
    try:
        return as_text(text)
    except ArgumentError as error:
        error.field = _place(path)
        raise


def _place(path: tuple[Any, ...]) -> str:
    return str(path[0]) + "".join(f".{step:.60}" if isinstance(step, str) else f"[{step}]" for step in path[1:])


def typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        raise FieldError(where, f"must be {_KINDS[kind]}, not {value!r:.40}")
    return value


def function_name(function: Json, where: str) -> str:
    name: str = typed(function.get("name"), str, f"{where}.name")
    if not FUNCTION_NAME.fullmatch(name):
        raise FieldError(f"{where}.name", f"must be 1 to 128 letters, digits or _-.:/, not {name!r:.40}")
    return name


def function_of(entry: Any, where: str) -> Json:
    if typed(entry, dict, where).get("type", "function") != "function":
        raise FieldError(f"{where}.type", f"must be 'function', not {entry['type']!r:.40}")
    function: Json = typed(entry.get("function"), dict, f"{where}.function")
    return function
