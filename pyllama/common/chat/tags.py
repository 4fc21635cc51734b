"""Arguments that are written in tags, one each: their grammar, and what their texts mean.

A string has no quotes there. Where no mark tells it from JSON, a text is JSON only if the schema allows that value.
"""

import json
from collections.abc import Sequence

from pyllama.common.chat.lark import ANY_BYTES, Lark, without
from pyllama.common.chat.reader import SPACE
from pyllama.common.chat.syntaxes import PYTHON_WORDS, Tags, as_json
from pyllama.core.grammar.lark_rules import ANYTHING, either, quoted
from pyllama.core.grammar.schema_cases import Case, Cases, Nodes, decode_json
from pyllama.core.grammar.schema_writer import MemberSyntax, Production, SchemaWriter

_NOT_IN_A_NAME = '<>"\n'
_NAME = r'/[^<>"\x00-\x1f\x85\u2028\u2029\ufeff]+/'
_OPENINGS = {"array": "[", "object": "{"}


def tags_rule(lark: Lark, tags: Tags, cases: Cases) -> str:
    """The rule for all the arguments of a function."""
    writer, is_marked = SchemaWriter(lark, cases, generous=True), tags.before_text != tags.before_json

    def spelled(name: str) -> str:
        if name and not set(name) & set(_NOT_IN_A_NAME):
            return name
        cases.left_out.add("#", f"the name {name!r:.80} cannot be written in a tag")
        return ""

    def member(name: str, nodes: Nodes) -> list[Production]:
        if name == quoted(""):
            return []
        options = cases.of(nodes)
        texts = [case.text() for case in writer.strings(options)]
        others = [case for case in options if case.type != "string"]
        forms = []
        if texts:
            text = without([tags.end.strip()], either(texts))
            if not is_marked and (openings := _json_openings(options)):
                text = f"({text} & ~({either(map(quoted, openings))} {ANY_BYTES}))"
            if either(texts) == either([ANYTHING]) or not cases.terminal(text).is_empty():
                forms.append([lark.terminal(f"{name} {quoted(tags.before_text)}"), lark.until(text, tags.end)])
        if others and (is_marked or ANYTHING not in texts):  # or else any text may be JSON already
            words = [[quoted(word)] for word, value in PYTHON_WORDS.items() if cases.fits(json.loads(value), others)]
            value = writer.rule(writer.alternatives(others) + words)
            forms.append([lark.terminal(f"{name} {quoted(tags.before_json)}"), value, lark.markup(tags.end)])
        return [[lark.markup(tags.start), *form, '"\\n"'] for form in forms]

    syntax = MemberSyntax("", _NAME, _NAME, spelled, member)
    return writer.finish(writer.rule([[writer.members(case, syntax)] for case in _objects(cases)]))


class TagValues:
    """Turns the texts of one call's tags into JSON."""

    def __init__(self, cases: Cases) -> None:
        self._cases, self._objects = cases, _objects(cases)

    def is_text(self, name: str) -> bool:
        """Whether the argument can only be a string."""
        return {case.type for options in self._options(name) for case in options} == {"string"}

    def json_openings(self, name: str) -> str:
        """The first characters that show the argument to be JSON."""
        found = [_json_openings(options) for options in self._options(name)]
        return "".join(mark for mark in _OPENINGS.values() if found and all(mark in each for each in found))

    def depends_on_others(self, name: str) -> bool:
        """Whether its type may depend on which of the schema's choices the other arguments make."""
        options = self._options(name)
        return len(options) > 1 and any(case.type == "string" for each in options for case in each)

    def decoded_alone(self, name: str, text: str) -> str:
        """The JSON for one argument's text."""
        return self._json(text, [case for options in self._options(name) for case in options])

    def decoded(self, known: Sequence[tuple[str, str]], texts: Sequence[tuple[str, str]]) -> list[str]:
        """The JSON for the texts of a call's last arguments. `known` has the names and JSON of those before them."""
        self._cases.restart_deadline()
        for case in self._objects if texts else ():
            last = [(name, self._json(text, self._cases.of(self._cases.member(case, name)))) for name, text in texts]
            members = ", ".join(f"{as_json(name)}: {value}" for name, value in [*known, *last])
            if self._cases.fits_json(f"{{{members}}}", [case]):
                return [value for _, value in last]
        return [self.decoded_alone(name, text) for name, text in texts]

    def _options(self, name: str) -> list[list[Case]]:
        """The argument's cases, for each of the schema's choices that allows it."""
        self._cases.restart_deadline()
        return [found for case in self._objects if (found := self._cases.of(self._cases.member(case, name)))]

    def _json(self, text: str, options: list[Case]) -> str:
        strings = [case for case in options if case.type == "string"]
        if not strings:
            return json_or_string(text)
        if any(text in (case.constants or ()) for case in strings):
            return as_json(text)
        others = [case for case in options if case.type != "string"]
        return _bare(text) if self._cases.fits_json(_bare(text), others) else as_json(text)


def json_or_string(text: str) -> str:
    """The text if it is JSON, and otherwise the JSON of that string."""
    try:
        decode_json(_bare(text))
    except ValueError:
        return as_json(text)
    return _bare(text)


def _objects(cases: Cases) -> list[Case]:
    return [case for case in cases.of(cases.root) if case.type == "object"]


def _json_openings(options: list[Case]) -> list[str]:
    """The characters that begin its arrays and objects, which its strings then do not begin with."""
    if any(case.type == "string" and case.text() == ANYTHING for case in options):
        return []
    marks = {_OPENINGS[case.type] for case in options if case.type in _OPENINGS}
    return sorted(marks - {v[:1] for case in options if case.type == "string" for v in case.constants or ()})


def _bare(text: str) -> str:
    return PYTHON_WORDS.get(text.strip(SPACE), text.strip(SPACE))
