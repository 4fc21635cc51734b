"""Learns from a template how its model writes tool calls, by rendering calls that differ in one thing at a time."""

import json
import re
from contextlib import suppress
from html import unescape
from typing import Any, NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.syntax.description import CallKeys, Layout, Members, Syntax
from pyllama.common.chat.syntax.learn_layout import answer_start, reply_start
from pyllama.common.chat.syntax.markup import (
    ECHO,
    KEY,
    SPACE,
    WORD,
    after,
    atoms,
    before,
    common_prefix,
    common_suffix,
    is_tag,
    units,
    without_prefixes,
)
from pyllama.common.chat.syntax.probes import CALL, CONTENT, EOS, FUNCTIONS, IDS, KEYS, VALUES, Prober
from pyllama.common.chat.syntax.written import BARE_MARKERS, PYTHON_ARGUMENTS

_NUMBERS = (73197, 86429)
_AWKWARD = "Zva\"'<&\\\nZvb"
_VARIES = re.compile(rf"{'|'.join(IDS)}|(?<![\w|])\d(?![\w|])")  # an id, or a call's index
_ECHOES = re.compile("|".join(FUNCTIONS))


class Unlearnable(Exception):
    """The template's calls are missing, or are in no form that a Syntax can describe."""


class _Body(NamedTuple):
    """Where a call's body is in a turn."""

    start: int
    end: int


def learn_calls(prober: Prober, layout: Layout) -> Syntax:
    """Derive the syntax of a template's calls. Raises Unlearnable."""
    text = prober.turn(CALL, CALL)
    if FUNCTIONS[1] not in text:
        text = prober.turn(CALL)
    syntax = _body_syntax(prober, text)
    first, *second = (_body(text, name, syntax) for name in FUNCTIONS if name in text)
    lead = reply_start(prober.prompt(), text[: first.start], layout)
    lead = _with_holes(without_prefixes(lead, answer_start(prober, layout), layout.answer_end, layout.header))
    tail, ending = _before_ending(prober, text[(second[0] if second else first).end :], layout)
    tail, syntax = _with_holes(tail), syntax._replace(ending=ending)
    if second:
        between = _with_holes(text[first.end : second[0].start])
        end = common_prefix(between, tail)
        start = common_suffix(lead, between[len(end) :])
        opening, separator = lead[: len(lead) - len(start)], before(between[len(end) :], start) or ""
        syntax = syntax._replace(start=start, end=end, opening=opening.lstrip(SPACE), separator=separator)
        syntax = syntax._replace(closing=without_prefixes(tail, end).rstrip(SPACE))
    else:
        syntax = syntax._replace(start=lead.lstrip(SPACE), end=tail.rstrip(SPACE))
    return _with_context(prober, syntax, layout)


def _with_holes(markup: str) -> str:
    return _ECHOES.sub(ECHO, _VARIES.sub(WORD, markup))


def _before_ending(prober: Prober, tail: str, layout: Layout) -> tuple[str, str]:
    """Take off the end of the turn. Also return that, if it is a tag that only follows calls."""
    postscript = prober.turn(content=CONTENT).partition(CONTENT)[2].partition("".join(layout.endings) or EOS)[2]
    if postscript.strip(SPACE) and not any(ending in tail.removesuffix(postscript) for ending in layout.endings):
        return tail.removesuffix(postscript), ""  # which the template adds to any chat
    if EOS in tail and not layout.endings:
        return tail.partition(EOS)[0], ""
    parts = units(tail.partition(EOS)[0])
    for at, part in enumerate(parts):
        if any(after(part, ending) is not None for ending in layout.endings):
            return "".join(parts[:at]), ""
    is_other = bool(layout.endings and parts) and is_tag(parts[-1].strip(SPACE)) and "</" not in parts[-1]
    return ("".join(parts[:-1]), parts[-1].strip(SPACE)) if is_other else ("".join(parts), "")


def _with_context(prober: Prober, syntax: Syntax, layout: Layout) -> Syntax:
    """Add where in a reply the calls can be."""
    text = prober.turn(CALL, content=CONTENT)
    trailing = text.partition(VALUES[0])[2].partition(CONTENT)
    is_same_turn = not any(ending in trailing[0] for ending in (*layout.endings, EOS))
    syntax = syntax._replace(has_text_after=bool(trailing[1]) and is_same_turn and not layout.has_sections)
    if layout.has_sections:
        return syntax
    lead, _, rest = text.partition(CONTENT)
    wrapper = (syntax.opening or syntax.start).strip(SPACE)
    is_inside = after(wrapper, reply_start(prober.prompt(), lead, layout)) not in (None, wrapper)
    if syntax.keys and FUNCTIONS[0] in rest and is_inside:
        # As in Llama 4, it surrounds the text beside the calls, and the model may well leave it out.
        return syntax._replace(is_bare=True, marker=wrapper, opening="", start=syntax.start if syntax.opening else "")
    if any(len(atom) > 1 for atom in atoms(syntax.opening + syntax.start)):
        return syntax
    marker = next((marker for sign, marker in BARE_MARKERS.items() if sign in prober.template), "")
    return syntax._replace(is_bare=True, marker=marker)


def _body_syntax(prober: Prober, text: str) -> Syntax:
    """The syntax, but for what is around and between the bodies."""
    if FUNCTIONS[0] not in text or VALUES[0] not in text:
        raise Unlearnable
    if found := _call_object(text, FUNCTIONS[0]):
        call = found[1]
        name, arguments = (next(key for key in call if call[key] == value) for value in (FUNCTIONS[0], CALL))
        return Syntax(keys=CallKeys(name, arguments, tuple(call)))
    rest = text[_name_at(text, FUNCTIONS[0]) + len(FUNCTIONS[0]) :]
    for body, value in _objects(rest):
        if value == CALL and body.start < rest.index(VALUES[0]):
            return Syntax(middle=_with_holes(rest[: body.start]))
    return _with_members(prober)


def _objects(text: str) -> list[tuple[_Body, Any]]:
    """Each JSON object in the text, outer ones first."""
    found, decoder = [], json.JSONDecoder()
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = decoder.raw_decode(text, brace.start())
            found.append((_Body(brace.start(), end), value))
    return found


def _call_object(text: str, name: str) -> tuple[_Body, Json] | None:
    return next((found for found in _objects(text) if name in found[1].values() and CALL in found[1].values()), None)


def _name_at(text: str, name: str) -> int:
    """The name that counts is the last before the arguments."""
    if name not in text or (key := text.find(KEYS[0], text.index(name))) < 0:
        raise Unlearnable
    return text.rindex(name, 0, key)


def _body(text: str, name: str, syntax: Syntax) -> _Body:
    if syntax.keys:
        if not (found := _call_object(text, name)):
            raise Unlearnable
        return found[0]
    start = _name_at(text, name)
    if not (members := syntax.members):
        return _Body(start, next(body.end for body, value in _objects(text) if body.start > start and value == CALL))
    rest = text[text.index(VALUES[0], start) + len(VALUES[0]) :]
    closers = members.quotes[1] if members.quotes else "", members.end.replace(KEY, KEYS[0])
    return _Body(start, len(text) - len(without_prefixes(rest, *closers)))


def _around(prober: Prober, *values: object) -> list[str]:
    """The texts after a call's name, and after each key and value, of which there are one or two."""
    text = prober.turn(dict(zip(KEYS, values, strict=False)))
    rest, parts = text[_name_at(text, FUNCTIONS[0]) + len(FUNCTIONS[0]) :], []
    for mark in (str(mark) for pair in zip(KEYS, values, strict=False) for mark in pair):
        part, found, rest = rest.partition(mark)
        if not found:
            raise Unlearnable
        parts.append(part)
    return [re.sub("|".join(KEYS), KEY, part) for part in [*parts, rest]]


def _with_members(prober: Prober) -> Syntax:
    head, before_text, text_between, _, _ = _around(prober, *VALUES)
    _, before_json, between, _, tail = _around(prober, *_NUMBERS)
    opening = before_text.removeprefix(before_json) if before_text.startswith(before_json) else ""
    closing = text_between.removesuffix(between) if text_between.endswith(between) else ""
    end = common_prefix(between, tail)
    is_python = head.strip(SPACE) == "(" and before_json.startswith("=") and tail.lstrip("\"'").startswith(")")
    if is_python and not (opening and closing):  # its template quotes every value or none, but the model knows better
        return Syntax(middle=head, members=PYTHON_ARGUMENTS)
    start = common_suffix(head, between[len(end) :])
    separator = between[len(end) :].rstrip(SPACE)
    separator = (before(separator, start) or "") if start else between[len(end) :]
    members = Members(start, before_text, (before_json,), end, separator)
    if not before_json:
        raise Unlearnable
    if opening and closing:
        members = members._replace(before_text=before_json, quotes=(opening, closing))
    elif not end or not before_text.strip(SPACE):
        raise Unlearnable
    elif before_text != before_json:
        members = members._replace(before_json=_type_labels(prober, before_json))
    members = _with_nesting(prober, _with_escapes(prober, members))
    if members.quotes and not members.raw_quotes and members.escapes == "none":
        members = members._replace(followers=between.lstrip(SPACE)[:1] + tail.lstrip(SPACE)[:1])
    return Syntax(middle=_with_holes(head[: len(head) - len(start)]), members=members)


def _value_text(prober: Prober, value: object) -> str:
    """What follows the key, in a call with this one argument."""
    text = prober.turn({KEYS[0]: value})
    return text[_name_at(text, FUNCTIONS[0]) :].partition(KEYS[0])[2]


def _type_labels(prober: Prober, for_integers: str) -> tuple[str, ...]:
    """The middle for each type of value, in a template that tells strings from the rest."""
    found, last = [for_integers], atoms(for_integers)[-1]
    for value, sign in ((0.5, r"0\.5"), (True, "[Tt]rue"), (None, "null|None|"), ([""], r"\["), ({"a": ""}, r"\{")):
        if match := re.match(rf"(?s)(.*?{re.escape(last)}\s*)(?:{sign})", _value_text(prober, value)):
            found += [match[1]] * (len(units(match[1])) == len(units(for_integers)))
    return tuple(dict.fromkeys(found))


def _with_escapes(prober: Prober, members: Members) -> Members:
    text = _value_text(prober, _AWKWARD).removeprefix(members.before_text)
    opening, found, rest = text.partition(VALUES[0])
    inner, _, rest = rest.partition(VALUES[1])
    written = VALUES[0] + inner + VALUES[1]
    if found and written != _AWKWARD:
        return members._replace(escapes="xml" if unescape(written) == _AWKWARD else "backslash")
    if found and opening and not members.quotes:
        return members._replace(wrapper=(opening, rest.partition(members.end.replace(KEY, KEYS[0]))[0]))
    return members


def _with_nesting(prober: Prober, members: Members) -> Members:
    """Add how arrays are written, which objects are taken to follow."""
    text = _value_text(prober, [VALUES[0]]).partition(VALUES[0])[0]
    if members.quotes or not members.start or (item := after(text, members.before_text + members.start)) is None:
        return members._replace(prints_repr=text.endswith("'"))
    return members._replace(item=(before(item, members.before_text) or "").strip(SPACE))
