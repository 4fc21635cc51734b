"""Reads tool calls in any of the syntaxes, and gives each one's arguments as JSON text while they arrive."""

import json
import re
from collections.abc import Mapping
from typing import NoReturn

from pyllama.common.chat import schemas
from pyllama.common.chat.deltas import Draft
from pyllama.common.chat.reader import SPACE, Reader, Step
from pyllama.common.chat.request import Json
from pyllama.common.chat.syntaxes import PYTHON_WORDS, Syntax, as_json, words

_NAME = re.compile(r"[\w.:/-]*")
_TAG_NAME = re.compile(r'[^<>"\n]*')


class Malformed(Exception):
    """The reader's tape holds the text that is not yet in the draft."""


class CallParser:
    def __init__(self, reader: Reader, draft: Draft, syntax: Syntax, functions: Mapping[str, Json]) -> None:
        self._reader, self._draft, self._syntax, self._functions = reader, draft, syntax, functions

    def calls(self) -> Step[None]:
        """All that stand together."""
        reader, syntax = self._reader, self._syntax
        if not syntax.is_bare or (yield from reader.peek()) != "{":
            yield from self._expect(syntax.opening)
        while True:
            yield from self._expect(syntax.start)
            yield from reader.spaces()
            yield from self._object() if syntax.body == "object" else self._named()
            yield from self._close(syntax.end)
            yield from reader.spaces()
            if syntax.separator.strip() and (yield from reader.skips(syntax.separator.strip())):
                yield from reader.spaces()
            if not (yield from reader.sees(words(syntax.start or "{")[0])):
                break
        yield from self._close(syntax.closing)

    def _expect(self, markup: str) -> Step[None]:
        for word in words(markup):
            yield from self._reader.spaces()
            if not (yield from self._reader.skips(word)):
                raise Malformed

    def _close(self, markup: str) -> Step[None]:
        for word in words(markup):
            yield from self._expect(word)
            self._reader.tape.clear()

    def _begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self._draft.begin_call(name)
        self._reader.tape.clear()

    def _named(self) -> Step[None]:
        reader, syntax = self._reader, self._syntax
        name = yield from reader.span(_NAME)
        if syntax.id_mark and (yield from reader.skips(syntax.id_mark)):
            yield from reader.span(_NAME)
        yield from self._expect(syntax.middle)
        self._begin(name)
        yield from self._arguments() if syntax.body == "json" else self._tags(self._functions[name])

    def _arguments(self) -> Step[None]:
        yield from self._reader.spaces()
        if (yield from self._reader.peek()) == '"':  # some models quote them, as OpenAI does
            self._draft.add_arguments(_unquoted((yield from self._value())))
            is_whole = True
        else:
            is_whole = yield from self._reader.json_value(self._draft.add_arguments)
        self._reader.tape.clear()
        if not is_whole:
            raise Malformed

    def _value(self) -> Step[str]:
        parts: list[str] = []
        yield from self._reader.spaces()
        if not (yield from self._reader.json_value(parts.append)):
            raise Malformed
        return "".join(parts)

    def _object(self) -> Step[None]:
        """Arguments that come before the name have to wait for it."""
        early, is_named, has_arguments = "", False, False
        yield from self._expect("{")
        while True:
            key = _unquoted((yield from self._value()))
            yield from self._expect(":")
            if key == "name" and not is_named:
                self._begin(_unquoted((yield from self._value())))
                self._draft.add_arguments(early)
                is_named = True
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                if is_named:
                    yield from self._arguments()
                else:
                    early = _unquoted((yield from self._value()))
            elif key in ("id", "type"):
                yield from self._value()
            else:
                raise Malformed
            yield from self._reader.spaces()
            if not (yield from self._reader.skips(",")):
                break
        if not is_named:
            raise Malformed
        yield from self._close("}")
        self._draft.add_arguments("" if has_arguments else "{}")

    def _tags(self, schema: Json) -> Step[None]:
        reader, tags, add = self._reader, self._syntax.tags, self._draft.add_arguments
        properties, ends, comma = schemas.properties_of(schema), (tags.end, tags.end.lstrip()), ""
        add("{")
        yield from reader.spaces()
        while (yield from reader.sees(words(tags.start)[0])):
            yield from self._expect(tags.start)
            key = yield from reader.span(_TAG_NAME)
            if not (middle := (yield from reader.skips(tags.before_text, tags.before_json, tags.before_text.strip()))):
                raise Malformed
            if tags.before_text == tags.before_json:
                types = schemas.types_of(properties.get(key), schema)
            else:
                types = schemas.ANY_TYPE if middle == tags.before_json else frozenset({"string"})
            add(f"{comma}{as_json(key)}: ")
            if types == {"string"}:
                add('"')
                end = yield from reader.until(ends, lambda part: add(as_json(part)[1:-1]))
                add('"' if end else "")
            else:
                parts: list[str] = []
                end = yield from reader.until(ends, parts.append)
                text = "".join(parts)
                if {"type": "string", "const": text} in schemas.alternatives(properties.get(key), schema):
                    types = frozenset({"string"})
                add(_typed_json(text, types) if end else text)
            reader.take(len(end))
            reader.tape.clear()
            comma = ", "
            yield from reader.spaces()
        add("}" if (yield from reader.sees(*words(self._syntax.end))) else "")


def _refuse(_: str) -> NoReturn:
    raise ValueError


def _unquoted(value: str) -> str:
    try:
        text: str = json.loads(value, strict=False) if value.startswith('"') else value
        text.encode()
    except ValueError:
        raise Malformed from None
    return text


def _typed_json(text: str, types: frozenset[str]) -> str:
    """A tag's text is a string, unless it is JSON of another type that the schema allows."""
    bare = text.strip(SPACE)
    bare = PYTHON_WORDS.get(bare, bare)
    try:
        kind = schemas.type_of(json.loads(bare, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return as_json(text)
    return bare if "string" not in types or kind in types - {"string"} else as_json(text)
