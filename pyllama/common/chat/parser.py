"""Divides a reply into reasoning, content and tool calls, as it streams."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pyllama.common.chat.call_parser import AnyFunctions, CallParser, Malformed, fits
from pyllama.common.chat.deltas import MessageBuilder, Prose
from pyllama.common.chat.fields import Json
from pyllama.common.chat.reader import ParseStep, Reader, Sink
from pyllama.common.chat.syntax.description import CALL_TYPE, FENCE, CallKeys, ReplyForm, Syntax, as_json
from pyllama.common.chat.syntax.markup import HOLES, NAME
from pyllama.errors import ArgumentError


class ReplyParser:
    """A streaming parser of a reply into reasoning, calls to `functions`, and content, which is all the rest.

    Once a reply is sure to have calls, their markup is dropped even if the reply ends in the middle of it.
    If `is_json`, an answer is one JSON value, and markup in its strings is only text.
    """

    def __init__(
        self, form: ReplyForm, functions: Mapping[str, Json], must_call: bool = False, is_json: bool = False
    ) -> None:
        self._form, self._layout, self._functions, self._must_call = form, form.layout, functions, must_call
        self._is_json = is_json and not must_call
        self._reader, self._message = Reader(), MessageBuilder()
        self._content, self._reasoning = Prose(self._message, "content"), Prose(self._message, "reasoning_content")
        if not form.continues:
            self._reasoning.trim_start()
        self._syntax = form.syntax if functions else None
        if self._syntax and self._syntax.takes_any_name:
            self._functions = AnyFunctions(functions)
        self._entries = self._syntax.entries if self._syntax and not form.has_call_sections else []
        self._endings = form.endings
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

    @property
    def _has_calls(self) -> bool:
        return self._must_call or bool(self._message.calls)

    def _reply(self) -> ParseStep[None]:
        if not (self._form.begins_in == "answer" and self._form.continues):
            yield from self._first_reasoning()
        yield from self._sections() if self._layout.has_sections else self._answer((), self._is_json)
        if not self._message.calls:
            self._content.keep_end()

    def _first_reasoning(self) -> ParseStep[None]:
        """Read the reasoning that the prompt has opened, or that a reply with no sections begins with."""
        reader, form, layout = self._reader, self._form, self._layout
        is_open = form.begins_in == "reasoning"
        if not layout.think_tags or (layout.has_sections and not is_open):
            return
        start = ""
        if not form.continues:
            yield from reader.spaces()
            while not (start := (yield from reader.passes([layout.think_tags.start]))) and not is_open:
                if not (form.parse_reasoning and (yield from reader.passes([*layout.strays, *layout.think_ends]))):
                    self._content("".join(reader.tape))
                    return
                self._content.trim_start()
                reader.tape.clear()
        yield from self._thought(("" if start or form.continues else layout.think_tags.start) + "".join(reader.tape))

    def _thought(self, opening: str) -> ParseStep[None]:
        """Read reasoning, whose markup so far is `opening`, and its end."""
        reader, layout, is_parsed = self._reader, self._layout, self._form.parse_reasoning
        sink = self._reasoning if is_parsed else self._content
        self._content("" if is_parsed else opening)
        entries = self._syntax.entries if self._syntax and self._form.has_calls_in_reasoning else []
        markups = [*layout.think_ends, *layout.answer_starts[: not layout.header], *entries]
        while (found := (yield from reader.until_markup(markups, sink))) in entries:
            if self._syntax and (yield from self._last_calls(self._syntax, sink)):
                return
        reader.tape.clear()
        yield from reader.passes([found] * (found in layout.think_ends))
        if not is_parsed:
            self._content("".join(reader.tape))
        elif not layout.has_sections:
            self._content.trim_start()

    def _last_calls(self, syntax: Syntax, sink: Sink) -> ParseStep[bool]:
        """Read calls inside reasoning. Whole ones that end the reply are made, and any others were only thought of."""
        reader, held = self._reader, MessageBuilder()
        for head in (head + syntax.middle for entry in syntax.entries for head in syntax.named_heads(entry)):
            if (yield from reader.finds(head, self._functions)):
                break
        else:  # the grammar has left it as text, so its quotes need not even be closed
            sink(reader.take(1))
            return False
        reader.copy = copy = list[str]()
        is_last = False
        with suppress(Malformed):
            yield from CallParser(reader, held, syntax, self._functions).calls(self._form.has_call_sections)
            is_last = (yield from self._passes_ending()) or (yield from reader.is_last(0))
        reader.copy = None
        if is_last:
            yield from reader.spaces()
            self._message.add_calls(held)
            self._content.trim_start()
        else:
            sink("".join(copy) or reader.take(1))
        return is_last

    def _passes_ending(self) -> ParseStep[bool]:
        """Take the end of the turn, if it is the last thing in the reply."""
        for ending in self._endings:
            found = yield from self._reader.finds(ending)
            if found and not found.is_cut and (yield from self._reader.is_last(found.length)):
                self._reader.take(found.length)
                yield from self._reader.spaces()
                return True
        return False

    def _sections(self) -> ParseStep[None]:
        reader, layout, syntax = self._reader, self._layout, self._syntax
        think_starts, text_starts = layout.think_tags[:1] if layout.think_tags else (), layout.text_starts
        ends = [end for end in (layout.answer_end, layout.header) if end]
        if self._form.begins_in == "answer":
            yield from self._answer(ends, self._is_json)
        is_first = not self._form.begins_in
        while (yield from reader.peek()):
            yield from reader.passes([layout.answer_end] * (not is_first))
            reader.tape.clear()
            yield from reader.passes([layout.header])
            yield from reader.passes(layout.strays)
            if (yield from self._passes_ending()):
                return
            if (yield from reader.passes(think_starts)):
                yield from reader.skips(" " * layout.pads)
                yield from self._thought("".join(reader.tape))
                self._reasoning("\n")  # between this section and any other
            elif start := (yield from reader.passes(text_starts)):
                yield from reader.skips(" " * layout.pads)
                yield from self._answer(ends, self._is_json and start in layout.answer_starts)
            elif not (syntax and self._form.has_call_sections and (yield from self._calls(syntax))):
                starts = [*think_starts, *text_starts, layout.header, *self._endings]
                if (self._has_calls or not is_first) and (yield from reader.drops_cut(starts)):
                    return
                # With no start, text lasts until anything that can be told from it.
                others = [*think_starts, *text_starts, *(syntax.entries[:1] if syntax else ())]
                self._content("".join(reader.tape) or reader.take(1))
                yield from self._answer(ends + [o for o in others if o and o[0] not in HOLES and not layout.header])
            is_first = False

    def _answer(self, ends: Sequence[str], is_json: bool = False) -> ParseStep[None]:
        """Read text and the calls in it. Stops before any of `ends`."""
        reader, syntax, layout = self._reader, self._syntax, self._layout
        if is_json:
            yield from self._json_answer()
        has_calls_in_text = syntax is not None and not self._form.has_call_sections
        sink = self._content if has_calls_in_text or (syntax and (self._must_call or is_json)) else self._verbatim
        if syntax and has_calls_in_text:
            self._content((yield from reader.spaces()))
            if self._must_call and (yield from reader.drops_cut(layout.think_tags or ())):
                self._content.trim_start()
            reader.tape.clear()
            if self._form.has_bare_calls and not (yield from self._calls(syntax)):
                self._content("".join(reader.tape))
        strays = layout.strays if self._form.parse_reasoning and not layout.has_sections else ()
        start = layout.think_tags.start if layout.think_tags else ""
        strays = tuple(stray for stray in strays if not start.startswith(stray))
        markups = [*ends, *self._entries, *strays, *self._endings]
        while (found := (yield from reader.until_markup(markups, sink, self._has_calls))) and found not in ends:
            reader.tape.clear()
            if syntax and found in self._entries:
                is_markup = yield from self._calls(syntax)
            else:
                is_markup = bool((yield from reader.passes(strays))) or (yield from self._passes_ending())
            if not is_markup:
                sink("".join(reader.tape) or reader.take(1))
        if self._must_call:
            self._content.trim_start()

    def _calls(self, syntax: Syntax) -> ParseStep[bool]:
        """Read calls. False if they are malformed, and the tape then has what is left of them as text."""
        is_whole = False
        with suppress(Malformed):
            yield from CallParser(self._reader, self._message, syntax, self._functions).calls(
                self._form.has_call_sections
            )
            is_whole = True
        if self._has_calls:
            self._content.trim_start()
        return is_whole or (self._has_calls and not (yield from self._reader.peek()))

    def _json_answer(self) -> ParseStep[None]:
        """Reads nothing but white space if a call comes first."""
        reader, syntax = self._reader, self._syntax if self._form.has_bare_calls else None
        self._content((yield from reader.spaces()))
        heads = [syntax.opening + syntax.start + NAME + syntax.middle] if syntax and not syntax.keys else []
        for head in [*self._entries, *heads]:
            if (yield from reader.finds(head, self._functions)):
                return
        if is_fenced := (yield from reader.passes([f"{FENCE}json", FENCE])):
            yield from reader.spaces()
            self._content.trim_start()
        if syntax and syntax.keys and not is_fenced and (yield from self._may_be_call(syntax, syntax.keys)):
            parts: list[str] = []  # only the whole of it tells an unmarked call from an answer
            yield from reader.json_value(parts.append)
            self._call_or_answer("".join(parts), syntax.keys)
        else:
            yield from reader.json_value(self._verbatim)
        if not (is_fenced and (yield from reader.passes([FENCE]))):
            yield from reader.drops_cut([FENCE] if is_fenced else [])
        if (yield from reader.is_last(0)):
            yield from reader.spaces()

    def _may_be_call(self, syntax: Syntax, keys: CallKeys) -> ParseStep[bool]:
        for head in ("{" + CALL_TYPE, f'{{{as_json(keys.name)}: "{NAME}"'):
            if (yield from self._reader.finds(syntax.opening + head, self._functions)):
                return True
        return False

    def _call_or_answer(self, text: str, keys: CallKeys) -> None:
        """JSON is made of calls if it has nothing else, and their functions' schemas allow the arguments."""
        calls = []
        with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
            objects = value if isinstance(value := json.loads(text), list) else [value]
            if all(each.keys() <= {*keys.order, "type"} for each in objects):
                found = [(each[keys.name], as_json(each[keys.arguments])) for each in objects]
                calls = found if all(fits(arguments, self._functions[name]) for name, arguments in found) else []
        if not calls:
            self._content(text)
        for name, arguments in calls:
            self._content.trim_start()
            self._message.begin_call(name)
            self._message.add_arguments(arguments)

    def _verbatim(self, text: str) -> None:
        self._content(text)
        self._content.keep_end()
