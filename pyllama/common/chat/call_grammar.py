"""The grammar of calls to a request's functions, in any of the syntaxes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.lark import GAP, Lark
from pyllama.common.chat.request import Json, ReplyConstraints
from pyllama.common.chat.syntaxes import HARMONY, Syntax, as_json
from pyllama.core.grammar.lark_rules import either, quoted
from pyllama.core.grammar.schema import json_rule, read_schema
from pyllama.errors import field_errors

if TYPE_CHECKING:
    from pyllama.core.grammar.schema_cases import Cases

log = logging.getLogger(__name__)

_ID = "/[a-zA-Z0-9]{9}/"
_SPACE = r"/[ \t\r\n]{0,16}/"
_CONTENT_TYPES = ("", " json", f"{marks.CONSTRAIN}json", f" {marks.CONSTRAIN}json", f" {marks.CONSTRAIN} json")


@contextmanager
def using_schema(schema: Json, is_lenient: bool, field: str, subject: str) -> Iterator["Cases"]:
    """Read a request's schema. An error names `field`, and what is left out is logged as `subject`'s."""
    with field_errors(field):
        yield (cases := read_schema(schema, is_lenient))
    if problems := list(dict.fromkeys(cases.left_out.problems)):
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        log.warning("%s are held to only part of its schema: %s%s", subject, "; ".join(problems[:3]), more)


class CallGrammar:
    def __init__(self, lark: Lark, syntax: Syntax, constraints: ReplyConstraints) -> None:
        self._lark, self._syntax, self._constraints = lark, syntax, constraints
        self._arguments: dict[str, str] = {}  # the rule for each function's
        for name, schema in constraints.functions.items():
            field = f"tools[{constraints.names.index(name)}].function.parameters"
            with using_schema(schema, name in constraints.lenient, field, f"calls to {name}") as cases:
                self._arguments[name] = self._arguments_rule(cases)
        bodies = [self._body(name, arguments) for name, arguments in self._arguments.items()]
        self.body = lark.rule(either(bodies))  # a call, without its start and end

    def after_marker(self) -> str:
        """All the calls, from the end of the syntax's marker."""
        syntax, markup = self._syntax, self._lark.markup
        call = f"{self.body} {markup(syntax.end)}"
        later = f"({GAP} {markup(syntax.separator.lstrip() + syntax.start)} {call})*"
        rest = (syntax.opening + syntax.start).removeprefix(syntax.marker)
        first = '" "? ' * rest.startswith("[") + markup(rest)  # older Mistral models put a space before their list
        closing = markup(syntax.closing.lstrip())
        return self._lark.rule(f'{first} {call} {later if self._constraints.parallel else ""} "\\n"? {closing}')

    def as_json(self) -> str:
        """A bare call in JSON's own lexemes, so that an answer in JSON can begin as it does."""
        name, key = (f'{quoted(as_json(field))} ": "' for field in ("name", self._syntax.key))
        calls = self._arguments.items()
        return either(f'"{{" {name} {quoted(as_json(each))} ", " {key} {rule} "}}"' for each, rule in calls)

    def _arguments_rule(self, cases: "Cases") -> str:
        if self._syntax.body != "tags":
            return json_rule(self._lark, cases, may_be_compact=self._syntax.is_bare)
        from pyllama.common.chat.tags import tags_rule  # slow to import

        return tags_rule(self._lark, self._syntax.tags, cases)

    def _body(self, name: str, arguments: str) -> str:
        syntax, markup = self._syntax, self._lark.markup
        if syntax.body == "tags":
            return f"{markup(name + syntax.middle)} {arguments} {GAP}"
        if syntax is HARMONY:
            recipient = syntax.start + name
            header = either([markup(f" {recipient}{syntax.middle}"), markup(f"{syntax.middle} {recipient}")])
            return f"{header} {self._lark.rule(either(markup(t + marks.BODY) for t in _CONTENT_TYPES))} {arguments}"
        if syntax.body == "json" and syntax.id_mark:
            return f"{markup(name + syntax.id_mark)} {_ID} {markup(syntax.middle)} {arguments}"
        if syntax.body == "json":
            return f"{markup(name + syntax.middle)} {arguments}"
        head = quoted(f'{{"name": {as_json(name)}, "{syntax.key}": ')
        if syntax.is_bare:
            head = self._lark.terminal(
                f'{bare_head(name, _SPACE)} {_SPACE} "," {_SPACE} {quoted(as_json(syntax.key))} {_SPACE} ":" {_SPACE}'
            )
        call_id = f"""({quoted(f', "{syntax.id_mark}": "')} {_ID} {quoted('"')})?""" if syntax.id_mark else ""
        return f'{head} {arguments} {call_id} "}}"'


def bare_head(name: str, space: str) -> str:
    """A terminal's expression for how a call begins that has no marker, up to its name."""

    def spaced(*words: str) -> str:
        return " ".join(f"{space} {quoted(word)}" for word in words)

    kind = spaced('"type"', ":", '"function"', ",")
    return f'"{{" ({kind})? ' + spaced('"name"', ":", as_json(name))
