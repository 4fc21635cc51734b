"""The grammar of a whole reply: perhaps reasoning, and then an answer, or calls in any of the syntaxes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.fields import Json
from pyllama.common.chat.lark import GAP, SPACES, Lark, without
from pyllama.common.chat.syntaxes import HARMONY, ReplyForm, Syntax, as_json
from pyllama.common.chat.tools import ReplyConstraints
from pyllama.core.grammar import Constraint
from pyllama.core.grammar.lark_rules import ANYTHING, either, quoted
from pyllama.core.grammar.schema import json_rule, read_schema
from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors

if TYPE_CHECKING:
    from pyllama.core.grammar.schema_cases import Cases

log = logging.getLogger(__name__)

_ID = "/[a-zA-Z0-9]{9}/"
_SPACE = r"/[ \t\r\n]{0,16}/"
_CONTENT_TYPES = ("", " json", f"{marks.CONSTRAIN}json", f" {marks.CONSTRAIN}json", f" {marks.CONSTRAIN} json")


def reply_constraint(
    vocab: Vocab, form: ReplyForm, constraints: ReplyConstraints, stops: Sequence[str]
) -> Constraint | None:
    if form.syntax is None and constraints.schema is None:
        return None
    lark = Lark(vocab)
    grammar = _ReplyGrammar(lark, form, constraints)
    ending = f"{either(map(lark.markup, stops))}?" if stops else ""
    return Constraint.lark(lark.source(f"{grammar.channels() if form.has_channels else grammar.reply()} {ending}"))


class _ReplyGrammar:
    def __init__(self, lark: Lark, form: ReplyForm, constraints: ReplyConstraints) -> None:
        self._lark, self._form, self._constraints = lark, form, constraints
        self._calls = (
            _CallGrammar(lark, form.syntax, constraints) if form.syntax and constraints.choice != "none" else None
        )
        self._json = None
        if constraints.schema is not None:
            with _using_schema(
                constraints.schema, not constraints.is_strict, "response_format", "answers to a request"
            ) as cases:
                self._json = json_rule(lark, cases)

    def reply(self) -> str:
        form, lark = self._form, self._lark
        if form.think_tags is None or not (form.is_thinking or form.may_think):
            return self._answer(ANYTHING, "")
        rest = f"{lark.until(without([form.think_tags.end]), form.think_tags.end)} {self._answer(ANYTHING, GAP)}"
        if form.is_thinking:
            return rest
        start = lark.until(r"/[ \n]{0,4}/", form.think_tags.start)
        return either([f"{start} {rest}", self._answer(_not_starting(ANYTHING, [quoted(form.think_tags.start)]), "")])

    def channels(self) -> str:
        lark, constraints = self._lark, self._constraints
        text = without([marks.END_OF_MESSAGE, marks.BODY])  # or it could hold a call that no schema governs
        body = lark.until(text, marks.END_OF_MESSAGE + marks.NEXT_MESSAGE)

        def message(channel: str) -> str:
            return f"({lark.markup(marks.CHANNEL + channel + marks.BODY)} {body})?"

        calls = [self._calls.body] if self._calls and self._form.syntax is HARMONY else []
        if self._form.continues == "answer":
            called = [f"{body} {call}" for call in calls]
            return either(called if calls and constraints.choice == "required" else [*called, self._answer(text, "")])
        preamble = message("commentary") if calls and constraints.choice == "auto" else ""
        options = calls
        if not calls or constraints.choice == "auto":
            headers = [f"{marks.CHANNEL}final{kind}{marks.BODY}" for kind in ("", f" {marks.CONSTRAIN}json")]
            options = [*calls, f"{either(map(lark.markup, headers))} {self._answer(text, '')}"]
        analysis = body if self._form.continues else message("analysis") if self._form.may_think else ""
        return f"{analysis} {preamble} {either(options)}"

    def _answer(self, text: str, gap: str) -> str:
        """`text` is what a free answer may be, and `gap` the white space before any other."""
        lark, syntax = self._lark, self._form.syntax
        calls = None if syntax is HARMONY else self._calls
        is_free = self._json is None and self._constraints.choice != "required"
        options = [f"{gap} {self._json}"] if self._json and self._constraints.choice != "required" else []
        if syntax and syntax is not HARMONY:
            text = without([syntax.marker], text)
            if self._form.has_bare_calls:
                text = _not_starting(text, [_bare_head(name, SPACES) for name in self._constraints.functions])
        if is_free:
            options.append(lark.terminal(text))
        if syntax and calls:
            lead = lark.until(text, syntax.marker) if is_free else f"{gap} {lark.markup(syntax.marker)}"
            options.append(f"{lead} {calls.after_marker()}")
            if self._form.has_bare_calls:
                options.append(f"{gap} {calls.as_json() if self._json else calls.body}")
        return either(options)


def _not_starting(text: str, starts: Sequence[str]) -> str:
    return f"({text} & ~({SPACES} {either(starts)} {ANYTHING}))" if starts else text


@contextmanager
def _using_schema(schema: Json, is_lenient: bool, field: str, subject: str) -> Iterator["Cases"]:
    """Read a request's schema. An error names `field`, and what is left out is logged as `subject`'s."""
    with field_errors(field):
        yield (cases := read_schema(schema, is_lenient))
    if problems := list(dict.fromkeys(cases.left_out.problems)):
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        log.warning("%s are held to only part of its schema: %s%s", subject, "; ".join(problems[:3]), more)


class _CallGrammar:
    def __init__(self, lark: Lark, syntax: Syntax, constraints: ReplyConstraints) -> None:
        self._lark, self._syntax, self._constraints = lark, syntax, constraints
        self._arguments: dict[str, str] = {}  # the rule for each function's
        for name, schema in constraints.functions.items():
            field = f"tools[{constraints.names.index(name)}].function.parameters"
            with _using_schema(schema, name in constraints.lenient, field, f"calls to {name}") as cases:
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
            return json_rule(self._lark, cases, generous=True)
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
                f'{_bare_head(name, _SPACE)} {_SPACE} "," {_SPACE} {quoted(as_json(syntax.key))} {_SPACE} ":" {_SPACE}'
            )
        call_id = f"""({quoted(f', "{syntax.id_mark}": "')} {_ID} {quoted('"')})?""" if syntax.id_mark else ""
        return f'{head} {arguments} {call_id} "}}"'


def _bare_head(name: str, space: str) -> str:
    """A terminal's expression for how a call begins that has no marker, up to its name."""

    def spaced(*words: str) -> str:
        return " ".join(f"{space} {quoted(word)}" for word in words)

    kind = spaced('"type"', ":", '"function"', ",")
    return f'"{{" ({kind})? ' + spaced('"name"', ":", as_json(name))
