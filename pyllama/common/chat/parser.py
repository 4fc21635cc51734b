"""Divides a reply into reasoning, content and tool calls, as it streams. A call's arguments come as JSON text."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.deltas import MessageBuilder, Prose
from pyllama.common.chat.fields import FUNCTION_NAME, Json
from pyllama.common.chat.reader import ParseStep, Reader, Sink
from pyllama.common.chat.syntaxes import HARMONY, ReplyForm, Syntax, as_json, words
from pyllama.common.generation.reasoning_budget import ReasoningTags
from pyllama.core.grammar.schema import read_schema
from pyllama.errors import ArgumentError

_BODY_ENDS = (marks.END_OF_MESSAGE, marks.END_OF_CALL, marks.END_OF_ANSWER)
_HEADER_STARTS = (marks.NEXT_MESSAGE, marks.CHANNEL, "to=", marks.BODY)
_HEADER_PART = re.compile(
    rf"{re.escape(marks.CHANNEL)}(?P<channel>analysis|commentary|final)"
    rf"|{re.escape(HARMONY.start)}(?P<name>{FUNCTION_NAME.pattern})"
    rf"|{re.escape(marks.CONSTRAIN)}|json|code|(?P<other>\S)"
)
_NAME = re.compile(r"[\w.:/-]*")
_BARE_HEAD = r'\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*'
_BARE_CALL = re.compile(_BARE_HEAD + r'"(?P<name>[^"]*)", "(arguments|parameters)": (?P<arguments>.*)\}')
_TAG_NAME = re.compile(r'[^<>"\n]*')


class ReplyParser:
    """A streaming parser of a reply into reasoning, calls to `functions`, and content, which is all the rest.

    Once a reply is sure to have calls, their markup is dropped even if the reply ends in the middle of it.
    If `is_json`, an answer is one JSON value, and markup in its strings is only text.
    """

    def __init__(
        self, form: ReplyForm, functions: Mapping[str, Json], must_call: bool = False, is_json: bool = False
    ) -> None:
        self._form, self._functions, self._must_call = form, functions, must_call
        self._is_json = is_json and not must_call
        self._reader, self._message = Reader(), MessageBuilder()
        self._content, self._reasoning = Prose(self._message, "content"), Prose(self._message, "reasoning_content")
        if not form.continues:
            self._reasoning.trim_start()
        self._syntax = form.syntax if functions else None
        self._steps = self._reply()

    def push(self, text: str, last: bool = False) -> list[Json]:
        """Parse more text, and return the deltas that are now certain. With `last`, nothing is held back."""
        if self._reader.has_ended and text:
            raise ArgumentError("the reply has already had its last text")
        self._reader.feed(text, last or self._reader.has_ended)
        next(self._steps, None)
        return self._message.deltas()

    def message(self) -> Json:
        """The deltas so far, joined."""
        return self._message.whole()

    def _reply(self) -> ParseStep[None]:
        if self._form.has_channels:
            yield from self._channels()
        elif self._form.think_tags:
            yield from self._tagged_reasoning(self._form.think_tags)
        if self._is_json:
            yield from self._json_answer()
        yield from self._answer(())
        if not self._message.calls:
            self._content.keep_end()

    def _tagged_reasoning(self, think_tags: ReasoningTags) -> ParseStep[None]:
        reader = self._reader
        lead = start = ""
        if not self._form.continues:
            lead = (yield from reader.spaces()) + (start := (yield from reader.skips(think_tags.start)))
        if not start and not self._form.is_thinking:
            self._content(lead)
        elif self._form.parse_reasoning:
            reader.take(len((yield from reader.until([think_tags.end], self._reasoning))))
            self._content.trim_start()
        else:
            self._content(lead if start or self._form.continues else think_tags.start + lead)
            self._content(reader.take(len((yield from reader.until([think_tags.end], self._content)))))

    def _json_answer(self) -> ParseStep[None]:
        """Reads nothing but white space if a call's marker comes first."""
        reader, syntax = self._reader, self._syntax
        self._content((yield from reader.spaces()))
        if syntax and syntax is not HARMONY and (yield from reader.sees(syntax.marker)):
            return
        heads = ['{"type": "function"', *(f'{{"name": {as_json(name)}' for name in self._functions)]
        if not (syntax and self._form.has_bare_calls and (yield from reader.sees(*heads))):
            yield from reader.json_value(self._verbatim)
            return
        parts: list[str] = []  # only the whole of it tells a call without a marker from an answer
        yield from reader.json_value(parts.append)
        if call := _bare_call("".join(parts), self._functions):
            self._content.trim_start()
            self._message.begin_call(call[0])
            self._message.add_arguments(call[1])
        else:
            self._content("".join(parts))

    def _answer(self, ends: Sequence[str]) -> ParseStep[None]:
        """Stops before any of `ends`."""
        reader, syntax = self._reader, self._syntax
        if syntax is None or syntax is HARMONY:
            yield from reader.until(ends, self._verbatim)
            return
        self._content((yield from reader.spaces()))
        if self._must_call and (yield from reader.ends_within(syntax.marker, *(self._form.think_tags or ()))):
            self._content.trim_start()
            return
        pieces = [piece for markup in syntax.markup for piece in (markup, *marks.words(markup))]
        is_at_call = self._form.has_bare_calls and (yield from reader.peek()) == "{"
        while is_at_call or (yield from reader.until([syntax.marker, *ends], self._content)) == syntax.marker:
            is_at_call = False
            reader.tape.clear()
            with suppress(Malformed):
                yield from _CallParser(reader, self._message, syntax, self._functions).calls()
            if self._message.calls or self._must_call:
                self._content.trim_start()
                if (yield from reader.ends_within(*pieces)):
                    return
            self._content("".join(reader.tape))

    def _verbatim(self, text: str) -> None:
        self._content(text)
        self._content.keep_end()

    def _channels(self) -> ParseStep[None]:
        reader = self._reader
        if self._form.continues:
            yield from self._body({"channel": "analysis" if self._form.is_thinking else "final"})
        while True:
            reader.tape.clear()
            yield from reader.skips(marks.NEXT_MESSAGE)
            yield from reader.spaces()
            header: list[str] = []
            if (yield from reader.sees(marks.CHANNEL, "to=", marks.BODY)):
                yield from reader.until([marks.BODY], header.append)
            if not (yield from reader.skips(marks.BODY)):
                if not (self._must_call and (yield from reader.ends_within(*_HEADER_STARTS))):
                    self._content("".join(reader.tape))
                return
            parts = _HEADER_PART.finditer("".join(header))
            yield from self._body({part.lastgroup: part[part.lastindex or 0] for part in parts})

    def _body(self, header: Mapping[str | None, str]) -> ParseStep[None]:
        reader, is_reasoning = self._reader, header.get("channel") == "analysis"
        if "other" not in header and header.get("name") in self._functions:
            self._message.begin_call(header["name"])
            if (yield from reader.peek()) == "{":  # its strings may spell out an end
                yield from reader.json_value(self._message.add_arguments)
            yield from reader.until(_BODY_ENDS, self._message.add_arguments)
        elif header.keys() & {"other", "name"} or (is_reasoning and not self._form.parse_reasoning):
            self._content("".join(reader.tape))
            yield from reader.until(_BODY_ENDS, self._content)
            self._content((yield from reader.skips(marks.END_OF_MESSAGE)))
        elif is_reasoning:
            yield from reader.until(_BODY_ENDS, self._reasoning)
            self._reasoning("\n")  # between this message and any other
        else:
            if self._is_json and header.get("channel") == "final":
                yield from self._json_answer()
            yield from self._answer(_BODY_ENDS)
        yield from reader.skips(*_BODY_ENDS)


class Malformed(Exception):
    """A tool call that does not parse. The reader's tape holds the text that is not yet in the message."""


class _CallParser:
    """Reads tool calls in any of the syntaxes."""

    def __init__(self, reader: Reader, message: MessageBuilder, syntax: Syntax, functions: Mapping[str, Json]) -> None:
        self._reader, self._message, self._syntax, self._functions = reader, message, syntax, functions

    def calls(self) -> ParseStep[None]:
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

    def _expect(self, markup: str) -> ParseStep[None]:
        for word in words(markup):
            yield from self._reader.spaces()
            if not (yield from self._reader.skips(word)):
                raise Malformed

    def _close(self, markup: str) -> ParseStep[None]:
        for word in words(markup):
            yield from self._expect(word)
            self._reader.tape.clear()

    def _begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self._message.begin_call(name)
        self._reader.tape.clear()

    def _named(self) -> ParseStep[None]:
        reader, syntax = self._reader, self._syntax
        name = yield from reader.span(_NAME)
        if syntax.id_mark and (yield from reader.skips(syntax.id_mark)):
            yield from reader.span(_NAME)
        yield from self._expect(syntax.middle)
        self._begin(name)
        yield from self._arguments() if syntax.body == "json" else self._tags(self._functions[name])

    def _arguments(self) -> ParseStep[None]:
        yield from self._reader.spaces()
        if (yield from self._reader.peek()) == '"':  # some models quote them, as OpenAI does
            self._message.add_arguments(_unquoted((yield from self._value())))
            is_whole = True
        else:
            is_whole = yield from self._reader.json_value(self._message.add_arguments)
        self._reader.tape.clear()
        if not is_whole:
            raise Malformed

    def _value(self) -> ParseStep[str]:
        parts: list[str] = []
        yield from self._reader.spaces()
        if not (yield from self._reader.json_value(parts.append)):
            raise Malformed
        return "".join(parts)

    def _object(self, is_bare: bool) -> ParseStep[None]:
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
                self._message.add_arguments(early)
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
        self._message.add_arguments("" if has_arguments else "{}")

    def _is_vouched_for(self, name: str, arguments: str) -> bool:
        if re.fullmatch(_BARE_HEAD + re.escape(as_json(name)), "".join(self._reader.tape)):
            return True
        return _fits(arguments, self._functions[name])

    def _tags(self, schema: Json) -> ParseStep[None]:
        from pyllama.common.chat.tags import TagValues, json_or_string  # slow to import

        reader, tags, add = self._reader, self._syntax.tags, self._message.add_arguments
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

    def _tag_head(self) -> ParseStep[tuple[str, str]]:
        """An argument's name, and the middle that follows it."""
        reader, tags = self._reader, self._syntax.tags
        yield from self._expect(tags.start)
        key = yield from reader.span(_TAG_NAME)
        if not (middle := (yield from reader.skips(tags.before_text, tags.before_json, tags.before_text.strip()))):
            raise Malformed
        return key, middle

    def _tag_text(self, sink: Sink, json_openings: str) -> ParseStep[str]:
        """Pass on an argument's text, and return its closing tag, which the strings inside JSON may also hold."""
        reader, end = self._reader, self._syntax.tags.end
        if (first := (yield from reader.peek())) and first in json_openings:
            yield from reader.json_value(sink)
        return reader.take(len((yield from reader.until((end, end.lstrip()), sink))))


def _bare_call(text: str, functions: Mapping[str, Json]) -> tuple[str, str] | None:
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
