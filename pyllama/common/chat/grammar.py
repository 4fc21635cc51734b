"""The grammar of a whole reply: perhaps reasoning, and then an answer or calls."""

from collections.abc import Sequence

from pyllama.common.chat import syntaxes as marks
from pyllama.common.chat.call_grammar import CallGrammar, bare_head, using_schema
from pyllama.common.chat.lark import GAP, SPACES, Lark, without
from pyllama.common.chat.request import ReplyConstraints
from pyllama.common.chat.syntaxes import HARMONY, ReplyForm
from pyllama.core.grammar import Constraint
from pyllama.core.grammar.lark_rules import ANYTHING, either, quoted
from pyllama.core.grammar.schema import json_rule
from pyllama.core.tokenizer import Vocab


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
            CallGrammar(lark, form.syntax, constraints) if form.syntax and constraints.choice != "none" else None
        )
        self._json = None
        if constraints.schema is not None:
            with using_schema(
                constraints.schema, not constraints.is_strict, "response_format", "answers to a request"
            ) as cases:
                self._json = json_rule(lark, cases)

    def reply(self) -> str:
        form, lark = self._form, self._lark
        if form.thought is None or not (form.is_thinking or form.may_think):
            return self._answer(ANYTHING, "")
        rest = f"{lark.until(without([form.thought.end]), form.thought.end)} {self._answer(ANYTHING, GAP)}"
        if form.is_thinking:
            return rest
        start = lark.until(r"/[ \n]{0,4}/", form.thought.start)
        return either([f"{start} {rest}", self._answer(_not_starting(ANYTHING, [quoted(form.thought.start)]), "")])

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
                text = _not_starting(text, [bare_head(name, SPACES) for name in self._constraints.functions])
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
