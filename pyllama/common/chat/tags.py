"""What the texts of arguments in tags mean.

A string has no quotes there. Where no mark tells it from JSON, a text is JSON only if the schema allows that value.
"""

from collections.abc import Sequence

from pyllama.common.chat.literals import literal_as_json
from pyllama.common.chat.syntax.description import as_json
from pyllama.common.chat.syntax.markup import SPACE
from pyllama.core.grammar.lark_rules import ANYTHING
from pyllama.core.grammar.schema_cases import Case, Cases, decode_json

TagTree = str | list[tuple[str, "TagTree"]]  # a text, or the tags inside a tag, by name

_OPENINGS = {"array": "[", "object": "{"}


class TagValues:
    """Turns the texts of one call's tags into JSON. `item` names an array's tags, if arrays are in tags too."""

    def __init__(self, cases: Cases, item: str) -> None:
        self._cases, self._objects, self._item = cases, objects_of(cases), item

    def is_text(self, name: str) -> bool:
        """Whether the argument can only be a string."""
        return {case.type for options in self._options(name) for case in options} == {"string"}

    def json_openings(self, name: str) -> str:
        """The first characters that show the argument to be JSON."""
        found = [json_openings(options) for options in self._options(name)]
        return "".join(mark for mark in _OPENINGS.values() if found and all(mark in each for each in found))

    def depends_on_others(self, name: str) -> bool:
        """Whether its type may depend on which of the schema's choices the other arguments make."""
        options = self._options(name)
        return len(options) > 1 and any(case.type == "string" for each in options for case in each)

    def decoded_alone(self, name: str, text: str, is_json: bool = False) -> str:
        """The JSON for one argument's text. With `is_json`, its tag says that it is no string."""
        return self._json(text, [] if is_json else [case for options in self._options(name) for case in options])

    def nested(self, name: str, tree: TagTree) -> str:
        """The JSON for an argument that has tags inside it."""
        return self._tree(tree, [case for options in self._options(name) for case in options])

    def _tree(self, tree: TagTree, options: list[Case]) -> str:
        if isinstance(tree, str):
            return self._json(tree, options)
        cases, (arrays, objects) = self._cases, ([c for c in options if c.type == kind] for kind in _OPENINGS)
        cases.restart_deadline()
        if all(name == self._item for name, _ in tree) and (arrays or not objects):
            items = ([c for case in arrays for c in cases.of(case.item(at))] for at in range(len(tree)))
            return f"[{', '.join(self._tree(child, each) for (_, child), each in zip(tree, items, strict=True))}]"
        members = (
            f"{as_json(name)}: {self._tree(child, [c for case in objects for c in cases.of(cases.member(case, name))])}"
            for name, child in tree
        )
        return f"{{{', '.join(members)}}}"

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
        if self._item and not text.strip(SPACE) and options and not (strings and self._cases.fits(text, strings)):
            return next((e for e in ("[]", "{}", "null") if self._cases.fits_json(e, options)), as_json(text))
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


def objects_of(cases: Cases) -> list[Case]:
    return [case for case in cases.of(cases.root) if case.type == "object"]


def json_openings(options: list[Case]) -> list[str]:
    """The characters that begin its arrays and objects, which its strings then do not begin with."""
    if any(case.type == "string" and case.text() == ANYTHING for case in options):
        return []
    marks = {_OPENINGS[case.type] for case in options if case.type in _OPENINGS}
    return sorted(marks - {v[:1] for case in options if case.type == "string" for v in case.constants or ()})


def _bare(text: str) -> str:
    """The text as JSON, if it is a literal. A string in quotes is left, as those are then part of it."""
    text = text.strip(SPACE)
    return text if text[:1] in "\"'" else literal_as_json(text)
