"""Reads tool calls in the syntax that a description gives, as they stream. A call's arguments come as JSON text."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from html import unescape
from typing import TYPE_CHECKING

from pyllama.common.chat.deltas import MessageBuilder
from pyllama.common.chat.fields import FUNCTION_NAME, MAX_DEPTH, Json
from pyllama.common.chat.literals import Literals
from pyllama.common.chat.reader import ParseStep, Reader, Sink
from pyllama.common.chat.syntax.description import ANY_ARGUMENTS, ARGUMENTS_KEYS, CallKeys, Members, Syntax, as_json
from pyllama.common.chat.syntax.markup import KEY, NAME, SPACE, atoms, is_tag, units
from pyllama.core.grammar.schema import read_schema

if TYPE_CHECKING:
    from pyllama.common.chat.tags import TagTree, TagValues

_IGNORED_KEYS = ("id", "type")


class AnyFunctions(dict[str, Json]):
    """The schemas of functions by name, where any other name is a function too, which takes anything."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and FUNCTION_NAME.fullmatch(name) is not None

    def __missing__(self, name: str) -> Json:
        return ANY_ARGUMENTS


class Malformed(Exception):
    """A tool call that does not parse. The reader's tape holds the text that is not yet in the message."""


class CallParser:
    """Adds to a message the calls that stand together at a reader's place."""

    def __init__(self, reader: Reader, message: MessageBuilder, syntax: Syntax, functions: Mapping[str, Json]) -> None:
        self._reader, self._message, self._syntax, self._functions = reader, message, syntax, functions

    def calls(self, is_section: bool = False) -> ParseStep[None]:
        """Raises Malformed if there are none, or one is not whole."""
        reader, syntax = self._reader, self._syntax
        is_tagged = not syntax.is_bare and bool(syntax.entries) and is_tag("".join(atoms(syntax.entries[0])[:1]))
        is_unmarked = not ((yield from reader.passes([syntax.marker])) or is_tagged or is_section)
        if not (yield from self._call([syntax.opening], syntax.entries[1:], is_unmarked)):
            raise Malformed
        while (yield from self._call([syntax.separator, ""], syntax.entries[1:], is_unmarked)):
            pass
        yield from self._optional(units(syntax.closing))

    def _call(self, leads: Sequence[str], others: Sequence[str], is_unmarked: bool) -> ParseStep[bool]:
        """Read a call whose start follows one of `leads`, or is one of `others`. False if none comes next."""
        reader, syntax = self._reader, self._syntax
        starts = [(lead + start, middles) for lead in leads for start, middles in syntax.heads]
        starts += [(other, (syntax.middle,)) for other in others]
        heads = [start + ("{" if syntax.keys else NAME + middle) for start, middles in starts for middle in middles]
        for head in heads:
            if (found := (yield from reader.finds(head, self._functions))) and not found.is_cut:
                break
        else:
            yield from reader.drops_cut(heads, self._functions)
            return False
        reader.take(found.length)
        if is_unmarked and syntax.is_bare and syntax.middle.isspace() and not (yield from reader.sees(syntax.middle)):
            raise Malformed
        if syntax.keys:
            yield from self._object(syntax.keys, is_unmarked)
        else:
            self._begin(found.name)
            yield from (self._members(syntax.members, found.name) if syntax.members else self._arguments())
        needed, optional = syntax.ends
        yield from self._expect(needed)
        reader.tape.clear()
        yield from self._optional(optional)
        return True

    def _expect(self, markup: str) -> ParseStep[None]:
        if markup and not (yield from self._reader.passes([markup])):
            yield from self._reader.drops_cut([markup])
            raise Malformed

    def _optional(self, markups: Sequence[str]) -> ParseStep[None]:
        for markup in markups:
            if not (yield from self._reader.passes([markup])):
                yield from self._reader.drops_cut([markup])
            self._reader.tape.clear()

    def _begin(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._functions:
            raise Malformed
        self._message.begin_call(name)
        self._reader.tape.clear()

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

    def _object(self, keys: CallKeys, is_unmarked: bool) -> ParseStep[None]:
        """Read the rest of a call that is one object. Arguments that come before the name have to wait for it.

        The grammar knows an unmarked call by its head. One that begins otherwise was free text to it, and counts only
        if its arguments came first and fit.
        """
        early, is_named, has_arguments, has_type, is_usual = "", False, False, False, True
        while True:
            written = yield from self._value()
            key = _unquoted(written)
            yield from self._expect(":")
            if key == keys.name and not is_named:
                name = _unquoted(written_name := (yield from self._value()))
                is_usual &= (written, written_name) == (as_json(key), as_json(name))
                if is_unmarked and not is_usual and name in self._functions and not fits(early, self._functions[name]):
                    raise Malformed
                self._begin(name)
                self._message.add_arguments(early)
                is_named = True
            elif key in (keys.arguments, *ARGUMENTS_KEYS) and not has_arguments:
                has_arguments, is_usual = True, False
                if is_named:
                    yield from self._arguments()
                else:
                    early = _unquoted((yield from self._value()))
            elif key in (*keys.order, *_IGNORED_KEYS) and key not in (keys.name, keys.arguments):
                is_usual &= (written, (yield from self._value())) == ('"type"', '"function"') and not has_type
                has_type = True
            else:
                raise Malformed
            yield from self._reader.spaces()
            if not (yield from self._reader.skips(",")):
                break
        if not is_named:
            raise Malformed
        yield from self._expect("}")
        self._message.add_arguments("" if has_arguments else "{}")

    def _members(self, members: Members, name: str) -> ParseStep[None]:
        reader, add, end = self._reader, self._message.add_arguments, self._syntax.ends[0]
        values = _MemberReader(reader, members, self._functions[name], add)
        add("{")
        try:
            while not ((found := (yield from reader.finds(end))) and end):
                if not (yield from values.member()):
                    break
                reader.tape.clear()
        except Malformed:
            values.flush()
            raise
        values.flush()
        add("}" if found and not found.is_cut else "")


class _MemberReader:
    """Reads one call's arguments where they are written one by one."""

    def __init__(self, reader: Reader, members: Members, schema: Json, add: Sink) -> None:
        self._reader, self._members, self._schema, self._add = reader, members, schema, add
        self._literals = Literals(reader, members.raw_quotes)
        self._key = re.compile(f"[^{re.escape(members.name_ends)}]*")
        self._known: list[tuple[str, str]] = []  # names, and their JSON
        self._held: list[tuple[str, str]] = []  # names, and texts whose types wait for the other arguments

    def member(self) -> ParseStep[bool]:
        """Read an argument. False if none comes next."""
        reader, members = self._reader, self._members
        if members.separator.strip(SPACE) and (yield from reader.passes([members.separator])) and not members.start:
            return True  # it may be the last thing before the end
        if members.start and not (yield from reader.passes([members.start])):
            yield from reader.drops_cut([members.separator + members.start, members.start])
            return False
        key, middle = yield from self._head()
        head = f"{', ' * bool(self._known)}{as_json(key)}: "
        yield from self._literal(key, head) if members.quotes else self._tag(key, head, middle)
        return True

    def flush(self) -> None:
        """Add the arguments that were held."""
        texts = self._values.decoded(self._known, self._held) if self._held else ()
        for at, ((key, _), value) in enumerate(zip(self._held, texts, strict=True)):
            self._add(f"{', ' * bool(self._known or at)}{as_json(key)}: {value}")

    @cached_property
    def _values(self) -> "TagValues":
        from pyllama.common.chat.tags import TagValues  # slow to import

        return TagValues(read_schema(self._schema, lenient=True), self._members.item)

    def _head(self) -> ParseStep[tuple[str, str]]:
        """An argument's name, and the middle that follows it."""
        reader, members, parts = self._reader, self._members, list[str]()
        if not members.start:
            yield from reader.spaces()
        if members.quotes and not members.start:
            if not (yield from self._literals.key(parts.append)):
                raise Malformed
            key = _unquoted("".join(parts))
        else:
            key = yield from reader.span(self._key)
        middles = members.before_text, *members.before_json
        if not (middle := (yield from reader.passes(middles))):
            yield from reader.drops_cut(middles)
            raise Malformed
        yield from reader.skips(middle[len(middle.rstrip(SPACE)) :])
        return key, middle

    def _literal(self, key: str, head: str) -> ParseStep[None]:
        reader, members = self._reader, self._members
        self._add(head)
        self._known.append((key, ""))
        yield from reader.spaces()
        is_loose = members.followers and members.quotes and (yield from reader.sees(members.quotes[0]))
        value = self._literals.string(self._add, members.followers) if is_loose else self._literals.value(self._add)
        is_whole = yield from value
        reader.tape.clear()
        if not is_whole or (members.end.strip(SPACE) and not (yield from reader.passes([members.end], key))):
            yield from reader.drops_cut([members.end, *(members.raw_quotes or ())])
            raise Malformed

    def _tag(self, key: str, head: str, middle: str) -> ParseStep[None]:
        members, values, add, parts = self._members, self._values, self._add, list[str]()
        is_text = middle == members.before_text if members.is_marked else values.is_text(key)
        if is_text and not self._held and members.escapes != "xml":
            add(f'{head}"')

            def stream(part: str) -> None:
                parts.append(part)
                add(as_json(part)[1:-1])

            add('"' if (yield from self._text(key, stream, "")) else "")
            self._known.append((key, as_json("".join(parts))))
            return
        if members.item and (yield from self._has_children(key)):
            self._reader.tape.clear()
            try:
                value = values.nested(key, (yield from self._children(key, 0)))
            except Malformed:
                yield from self._reader.drops_cut([members.end, members.start], key=key)
                add(head + "".join(self._reader.tape))
                self._reader.tape.clear()
                raise
        else:
            is_held = bool(self._held) or (not members.is_marked and values.depends_on_others(key))
            openings = "" if is_text or members.item else "[{" if members.is_marked else values.json_openings(key)
            is_whole = yield from self._text(key, parts.append, openings)
            value = unescape("".join(parts)) if members.escapes == "xml" else "".join(parts)
            if is_held:
                self._held.append((key, value))
                return
            if is_whole:
                value = as_json(value) if is_text else values.decoded_alone(key, value, members.is_marked)
        add(head + value)
        self._known.append((key, value))

    def _text(self, key: str, sink: Sink, json_openings: str) -> ParseStep[bool]:
        """Pass on an argument's text, and tell if it has its closing tag, which strings inside JSON may also hold."""
        reader, wrapper, end = self._reader, self._members.wrapper, self._members.end.replace(KEY, key)
        if wrapper and (yield from reader.skips(wrapper[0])):
            end = wrapper[1] + end
        elif (first := (yield from reader.peek())) and first in json_openings:
            yield from self._literals.value(sink)
        if self._members.any_end:
            yield from reader.until([self._members.any_end], sink)
            return (yield from self._passes_end(key))
        ends = (end, end.lstrip(SPACE)) if end.strip(SPACE) else (end,)
        return bool(reader.take(len((yield from reader.until(ends, sink)))))

    def _passes_end(self, key: str) -> ParseStep[bool]:
        """No grammar can match two names that are not listed, so where it is safe any name ends an argument."""
        reader, members = self._reader, self._members
        if not members.any_end:
            return bool((yield from reader.passes([members.end], key)))
        if not (yield from reader.passes([members.any_end])):
            return False
        yield from reader.span(self._key)
        return bool((yield from reader.skips(members.end.partition(KEY)[2])))

    def _has_children(self, key: str) -> ParseStep[bool]:
        if (yield from self._reader.finds(self._members.any_end or self._members.end, key=key)):
            return False
        return bool((found := (yield from self._reader.finds(self._members.start))) and not found.is_cut)

    def _children(self, parent: str, depth: int) -> ParseStep["TagTree"]:
        reader, members, children = self._reader, self._members, list[tuple[str, "TagTree"]]()
        while not (yield from self._passes_end(parent)):
            if depth > MAX_DEPTH or not (yield from reader.passes([members.start, members.separator + members.start])):
                raise Malformed
            (key, _), parts = (yield from self._head()), list[str]()
            if (yield from self._has_children(key)):
                children.append((key, (yield from self._children(key, depth + 1))))
            elif (yield from self._text(key, parts.append, "")):
                children.append((key, "".join(parts)))
        return children


def fits(arguments: str, schema: Json) -> bool:
    """Whether a function's schema allows the JSON text."""
    cases = read_schema(schema, lenient=True)
    return cases.fits_json(arguments, cases.of(cases.root))


def _unquoted(value: str) -> str:
    try:
        text: str = json.loads(value, strict=False) if value.startswith('"') else value
        text.encode()
    except ValueError:
        raise Malformed from None
    return text
