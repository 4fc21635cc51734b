"""Reads tool calls in any of the syntaxes, and gives each one's arguments as JSON text while they arrive."""

import json
import re
from collections.abc import Mapping
from functools import partial

from pyllama.common.chat.deltas import Draft
from pyllama.common.chat.reader import Reader, Sink, Step
from pyllama.common.chat.request import Json
from pyllama.common.chat.syntaxes import Syntax, as_json, words
from pyllama.core.grammar.schema import read_schema

_NAME = re.compile(r"[\w.:/-]*")
_BARE_HEAD = r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
_BARE_CALL = re.compile(_BARE_HEAD + r'"(?P<name>[^"]*)", "(arguments|parameters)": (?P<arguments>.*)\}')
_TAG_NAME = re.compile(r'[^<>"\n]*')


class Malformed(Exception):
    """The reader's tape holds the text that is not yet in the draft."""


class CallParser:
    def __init__(self, reader: Reader, draft: Draft, syntax: Syntax, functions: Mapping[str, Json]) -> None:
        self._reader, self._draft, self._syntax, self._functions = reader, draft, syntax, functions

    def calls(self) -> Step[None]:
        """All that stand together."""
        reader, syntax = self._reader, self._syntax
        if not (is_bare := syntax.is_bare and (yield from reader.peek()) == "{"):
            yield from self._expect(syntax.opening)
        while True:
            yield from self._expect(syntax.start)
            yield from reader.spaces()
            yield from self._object(is_bare) if syntax.body == "object" else self._named()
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

    def _object(self, is_bare: bool) -> Step[None]:
        """Arguments that come before the name have to wait for it.

        The grammar knows a call without a marker by its head. One that begins otherwise was free text to it, and counts
        only if its arguments came first and fit.
        """
        early, is_named, has_arguments = "", False, False
        yield from self._expect("{")
        while True:
            key = _unquoted((yield from self._value()))
            yield from self._expect(":")
            if key == "name" and not is_named:
                name = _unquoted((yield from self._value()))
                if is_bare and name in self._functions and not self._is_vouched_for(name, early):
                    raise Malformed
                self._begin(name)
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

    def _is_vouched_for(self, name: str, arguments: str) -> bool:
        if re.fullmatch(_BARE_HEAD + re.escape(as_json(name)), "".join(self._reader.tape)):
            return True
        return _fits(arguments, self._functions[name])

    def _tags(self, schema: Json) -> Step[None]:
        from pyllama.common.chat.tags import TagValues, json_or_string  # slow to import

        reader, tags, add = self._reader, self._syntax.tags, self._draft.add_arguments
        values, is_marked = TagValues(read_schema(schema, lenient=True)), tags.before_text != tags.before_json
        known: list[tuple[str, str]] = []  # names, and their JSON
        held: list[tuple[str, str]] = []  # names, and texts whose types wait for the other arguments
        is_malformed = False
        add("{")
        yield from reader.spaces()
        while (yield from reader.sees(words(tags.start)[0])):
            try:
                key, middle = yield from self._tag_head()
            except Malformed:
                is_malformed = True
                break
            is_text = middle != tags.before_json if is_marked else values.is_text(key)
            head, parts = f"{', ' * bool(known)}{as_json(key)}: ", list[str]()
            if is_text and not held:
                add(f'{head}"')
                end = yield from self._tag_text(partial(_stream_string, parts, add), "")
                add('"' if end else "")
                known.append((key, as_json("".join(parts))))
            else:
                is_held = bool(held) or (not is_marked and values.depends_on_others(key))
                add("" if is_held else head)
                end = yield from self._tag_text(parts.append, "[{" if is_marked else values.json_openings(key))
                text = "".join(parts)
                if is_held:
                    held.append((key, text))
                else:
                    value = json_or_string(text) if is_marked else values.decoded_alone(key, text)
                    add(value if end else text)
                    known.append((key, value))
            reader.tape.clear()
            yield from reader.spaces()
        for at, ((key, _), value) in enumerate(zip(held, values.decoded(known, held), strict=True)):
            add(f"{', ' * bool(known or at)}{as_json(key)}: {value}")
        if is_malformed:
            raise Malformed
        add("}" if (yield from reader.sees(*words(self._syntax.end))) else "")

    def _tag_head(self) -> Step[tuple[str, str]]:
        """An argument's name, and the middle that follows it."""
        reader, tags = self._reader, self._syntax.tags
        yield from self._expect(tags.start)
        key = yield from reader.span(_TAG_NAME)
        if not (middle := (yield from reader.skips(tags.before_text, tags.before_json, tags.before_text.strip()))):
            raise Malformed
        return key, middle

    def _tag_text(self, sink: Sink, json_openings: str) -> Step[str]:
        """Pass on an argument's text, and return its closing tag, which the strings inside JSON may also hold."""
        reader, end = self._reader, self._syntax.tags.end
        if (first := (yield from reader.peek())) and first in json_openings:
            yield from reader.json_value(sink)
        return reader.take(len((yield from reader.until((end, end.lstrip()), sink))))


def bare_call(text: str, functions: Mapping[str, Json]) -> tuple[str, str] | None:
    """The name and arguments, if an answer in JSON is also a call that its function's schema allows."""
    call = _BARE_CALL.fullmatch(text)
    if call and call["name"] in functions and _fits(call["arguments"], functions[call["name"]]):
        return call["name"], call["arguments"]
    return None


def _fits(arguments: str, schema: Json) -> bool:
    cases = read_schema(schema, lenient=True)
    return cases.fits_json(arguments, cases.of(cases.root))


def _stream_string(parts: list[str], add: Sink, part: str) -> None:
    parts.append(part)
    add(as_json(part)[1:-1])


def _unquoted(value: str) -> str:
    try:
        text: str = json.loads(value, strict=False) if value.startswith('"') else value
        text.encode()
    except ValueError:
        raise Malformed from None
    return text
