"""Divides a reply into reasoning, content and tool calls, as it streams."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.call_parser import CallParser, Malformed, bare_call
from pyllama.common.chat.deltas import Draft, Prose
from pyllama.common.chat.reader import Reader, Step
from pyllama.common.chat.request import FUNCTION_NAME, Json
from pyllama.common.chat.syntaxes import HARMONY, ReplyForm, as_json
from pyllama.common.generation.reasoning_budget import ReasoningTags
from pyllama.errors import ArgumentError

_BODY_ENDS = (marks.END_OF_MESSAGE, marks.END_OF_CALL, marks.END_OF_ANSWER)
_HEADER_STARTS = (marks.NEXT_MESSAGE, marks.CHANNEL, "to=", marks.BODY)
_HEADER_PART = re.compile(
    rf"{re.escape(marks.CHANNEL)}(?P<channel>analysis|commentary|final)"
    rf"|{re.escape(HARMONY.start)}(?P<name>{FUNCTION_NAME.pattern})"
    rf"|{re.escape(marks.CONSTRAIN)}|json|code|(?P<other>\S)"
)


class ReplyParser:
    """Whatever is not a call to one of `functions`, or reasoning, is content.

    Once a reply is sure to have calls, their markup is dropped even if the reply ends in the middle of it.
    If `is_json`, an answer is one JSON value, and markup in its strings is only text.
    """

    def __init__(
        self, form: ReplyForm, functions: Mapping[str, Json], must_call: bool = False, is_json: bool = False
    ) -> None:
        self._form, self._functions, self._must_call = form, functions, must_call
        self._is_json = is_json and not must_call
        self._reader, self._draft = Reader(), Draft()
        self._content, self._reasoning = Prose(self._draft, "content"), Prose(self._draft, "reasoning_content")
        if not form.continues:
            self._reasoning.trim_start()
        self._syntax = form.syntax if functions else None
        self._steps = self._reply()

    def push(self, text: str, last: bool = False) -> list[Json]:
        """The deltas that are now certain. With `last`, text that was held back comes out too."""
        if self._reader.has_ended and text:
            raise ArgumentError("the reply has already had its last text")
        self._reader.feed(text, last or self._reader.has_ended)
        next(self._steps, None)
        return self._draft.deltas()

    def message(self) -> Json:
        """The deltas so far, joined."""
        return self._draft.message()

    def _reply(self) -> Step[None]:
        if self._form.has_channels:
            yield from self._channels()
        elif self._form.thought:
            yield from self._thought(self._form.thought)
        if self._is_json:
            yield from self._json_answer()
        yield from self._answer(())
        if not self._draft.calls:
            self._content.keep_end()

    def _thought(self, thought: ReasoningTags) -> Step[None]:
        reader = self._reader
        lead = start = ""
        if not self._form.continues:
            lead = (yield from reader.spaces()) + (start := (yield from reader.skips(thought.start)))
        if not start and not self._form.is_thinking:
            self._content(lead)
        elif self._form.parse_reasoning:
            reader.take(len((yield from reader.until([thought.end], self._reasoning))))
            self._content.trim_start()
        else:
            self._content(lead if start or self._form.continues else thought.start + lead)
            self._content(reader.take(len((yield from reader.until([thought.end], self._content)))))

    def _json_answer(self) -> Step[None]:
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
        if call := bare_call("".join(parts), self._functions):
            self._content.trim_start()
            self._draft.begin_call(call[0])
            self._draft.add_arguments(call[1])
        else:
            self._content("".join(parts))

    def _answer(self, ends: Sequence[str]) -> Step[None]:
        """Stops before any of `ends`."""
        reader, syntax = self._reader, self._syntax
        if syntax is None or syntax is HARMONY:
            yield from reader.until(ends, self._verbatim)
            return
        self._content((yield from reader.spaces()))
        if self._must_call and (yield from reader.ends_within(syntax.marker, *(self._form.thought or ()))):
            self._content.trim_start()
            return
        pieces = [piece for markup in syntax.markup for piece in (markup, *marks.words(markup))]
        is_at_call = self._form.has_bare_calls and (yield from reader.peek()) == "{"
        while is_at_call or (yield from reader.until([syntax.marker, *ends], self._content)) == syntax.marker:
            is_at_call = False
            reader.tape.clear()
            with suppress(Malformed):
                yield from CallParser(reader, self._draft, syntax, self._functions).calls()
            if self._draft.calls or self._must_call:
                self._content.trim_start()
                if (yield from reader.ends_within(*pieces)):
                    return
            self._content("".join(reader.tape))

    def _verbatim(self, text: str) -> None:
        self._content(text)
        self._content.keep_end()

    def _channels(self) -> Step[None]:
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

    def _body(self, header: Mapping[str | None, str]) -> Step[None]:
        reader, is_reasoning = self._reader, header.get("channel") == "analysis"
        if "other" not in header and header.get("name") in self._functions:
            self._draft.begin_call(header["name"])
            if (yield from reader.peek()) == "{":  # its strings may spell out an end
                yield from reader.json_value(self._draft.add_arguments)
            yield from reader.until(_BODY_ENDS, self._draft.add_arguments)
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
