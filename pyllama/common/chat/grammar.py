"""The grammar of a whole reply: perhaps reasoning, and then an answer or tool calls."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import ref

from pyllama.common.chat.call_grammar import CallGrammar, arguments_rule, triggers, unmarked_heads
from pyllama.common.chat.fields import Json
from pyllama.common.chat.lark import SOME_SPACES, Lark, not_starting, spelled, without
from pyllama.common.chat.syntax.description import ANY_ARGUMENTS, FENCE, ReplyForm
from pyllama.common.chat.syntax.markup import atoms
from pyllama.common.chat.tools import ReplyConstraints
from pyllama.core.grammar import Constraint
from pyllama.core.grammar.lark_rules import ANYTHING, either, quoted
from pyllama.core.grammar.schema import json_rule, read_schema
from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors
from pyllama.owner import owned_cache

if TYPE_CHECKING:
    from pyllama.core.grammar.schema_cases import Cases

log = logging.getLogger(__name__)

# Before a call that is required. It is short, so that a model that would rather answer still comes to the call.
_PREAMBLE = rf"({SOME_SPACES} /[^\n]{{0,300}}/ {SOME_SPACES})"


def reply_constraint(
    vocab: Vocab, form: ReplyForm, constraints: ReplyConstraints, stops: Sequence[str]
) -> Constraint | None:
    """The constraint on a reply, if there are tools or a format. An agent's requests repeat it, so it is cached."""
    if form.syntax is None and constraints.schema is None:
        return None
    constraint, warnings = _written(ref(vocab), form, json.dumps(constraints, default=sorted), tuple(stops))
    for warning in warnings:
        log.warning("%s", warning)
    return constraint


@owned_cache(16)
def _written(
    vocab: "ref[Vocab]", form: ReplyForm, constraints: str, stops: tuple[str, ...]
) -> tuple[Constraint, list[str]]:
    alive = vocab()
    assert alive is not None
    starts = [*(form.layout.think_tags or ()), *form.layout.text_starts]
    lark = Lark(alive, [word for start in starts for word in [atom for atom in atoms(start) if atom.isalnum()][-1:]])
    grammar = _ReplyGrammar(lark, form, ReplyConstraints(*json.loads(constraints)))
    endings = list(map(lark.markup, dict.fromkeys([*stops, *form.endings])))
    reply = grammar.sections() if form.layout.has_sections else grammar.reply()
    return Constraint.lark(
        lark.source(f"{reply} ({either(endings)} {lark.gap})?" if endings else reply)
    ), grammar.warnings


class _ReplyGrammar:
    def __init__(self, lark: Lark, form: ReplyForm, constraints: ReplyConstraints) -> None:
        self._lark, self._form, self._layout, self._constraints = lark, form, form.layout, constraints
        self.warnings: list[str] = []
        self._calls, self._json = None, None
        if form.syntax and constraints.choice != "none":
            arguments = {}
            for name, schema in constraints.functions.items():
                field = f"tools[{constraints.names.index(name)}].function.parameters"
                with self._using(schema, name in constraints.lenient, field, f"calls to {name}") as cases:
                    arguments[name] = arguments_rule(lark, form.syntax, cases)
            others = arguments_rule(lark, form.syntax, read_schema(ANY_ARGUMENTS)) if form.syntax.takes_any_name else ""
            self._calls = CallGrammar(lark, form.syntax, arguments, others, constraints.parallel)
        if (answer := constraints.schema) is not None:
            with self._using(answer, not constraints.is_strict, "response_format", "answers to a request") as cases:
                self._json = json_rule(lark, cases, may_be_compact=True)  # indenting would cost a third more tokens
        self._must_call = constraints.choice == "required"
        self._is_free = self._json is None and not self._must_call

    def reply(self) -> str:
        """A reply with no sections."""
        form, lark, layout = self._form, self._lark, self._layout
        if not layout.think_tags or form.begins_in == "answer" or not (form.begins_in or form.may_think):
            return self._answer(ANYTHING)
        thought = self._thought(dict.fromkeys(layout.think_ends, lark.rule(self._answer(ANYTHING, True))))
        start = layout.think_tags.start
        if form.begins_in:
            return either([thought, f"{lark.markup(start)} {thought}"]) if lark.is_token(start) else thought
        # A stray that is part of the start can only come before one, or text could not be told from the rest of it.
        strays = [stray for stray in (*layout.think_ends, *layout.strays) if not stray.startswith(start)]
        answer, again = self._answer(not_starting(ANYTHING, map(spelled, [start, *strays]))), lark.reserve()
        begun = f"{lark.until(SOME_SPACES, start)} {thought}"
        mended = [f"{lark.until(SOME_SPACES, stray)} {begun if start.startswith(stray) else again}" for stray in strays]
        lark.define(again, either([begun, answer, *mended]))
        return again

    def _thought(self, exits: Mapping[str, str]) -> str:
        """The rest of the reasoning, and all that follows it. `exits` has the rule after each markup that ends it.

        A call may end it too, or be only thought of.
        """
        lark, syntax, calls, anything = self._lark, self._form.syntax, self._calls, without(map(spelled, exits))

        def closed(text: str) -> str:
            return either(f"{lark.until(lark.terminal(text), end)} {rest}" for end, rest in exits.items())

        if not (syntax and calls and self._form.has_calls_in_reasoning):
            return lark.rule(closed(anything))
        ways = triggers(syntax, None)
        text, is_parallel = self._before(ways, anything), self._constraints.parallel
        called = calls.after_text(
            text, ways, lambda again: either([closed(text), again]) if is_parallel else closed(anything)
        )
        return lark.rule(either([closed(text), called]))

    def _answer(self, text: str, has_thought: bool = False) -> str:
        """An answer or calls. `text` is what a free answer may be."""
        lark, form, calls = self._lark, self._form, self._calls
        gap = lark.gap * (has_thought or form.layout.has_sections)
        options = [f"{gap} {self._json_answer()}"] if self._json and not self._must_call else []
        if not (syntax := form.syntax) or form.has_call_sections:
            return either([lark.terminal(text)] if self._is_free else options)
        ways, names = triggers(syntax, form.layout.endings), self._constraints.functions
        text = self._before(ways, text)
        heads = unmarked_heads(syntax, names) if form.has_bare_calls else []
        first = lark.terminal(not_starting(text, heads))
        if self._is_free:
            options.append(first)
        if calls and heads:
            options.append(f"{gap} {calls.as_json()}" if options and self._json else calls.unmarked())
        if calls and syntax.entries:
            if self._is_free:
                goes_on, is_parallel = syntax.has_text_after, self._constraints.parallel
                then = (lambda again: either([text, again][: 1 + is_parallel])) if goes_on else None
                options.append(calls.after_text(first, ways, then))
            elif self._must_call and has_thought:
                options.append(calls.after_text(lark.terminal(f"{_PREAMBLE} & {first}"), ways))
            else:
                options.append(calls.after_marker())
        return either(options)

    def _before(self, ways: Sequence[tuple[str, str]], text: str) -> str:
        """The terminal for a text that holds none of the triggers."""
        return self._lark.terminal(without((spelled(way[0], names=self._constraints.functions) for way in ways), text))

    def _json_answer(self) -> str:
        lark, line_end = self._lark, f"{quoted(chr(10))}?"
        fenced = f"{lark.exact(FENCE)} {quoted('json')}? {line_end} {self._json} {line_end} {lark.exact(FENCE)}"
        return f"{either([str(self._json), fenced])} {line_end}"

    def sections(self) -> str:
        """A reply in sections: reasoning, then text, then calls."""
        lark, form, layout = self._lark, self._form, self._layout
        lead = " ".join(f"({lark.markup(markup)})?" for markup in (layout.header, *layout.strays) if markup)
        rest = lark.reserve()
        answer, options = self._text_sections(lead, rest)
        lark.define(rest, f"{lead} {either(options)}")
        if form.begins_in == "answer":
            return answer
        if not layout.think_tags or not (form.begins_in or form.may_think):
            return rest
        thought = lark.reserve()
        again = f"{lead} {lark.markup(layout.think_tags.start)} {thought}"
        exits = dict.fromkeys(layout.think_ends, either([rest, again]) if self._is_free else rest)
        lark.define(thought, self._thought(exits | dict.fromkeys(layout.answer_starts[: not layout.header], answer)))
        return thought if form.begins_in else either([rest, again])

    def _text_sections(self, lead: str, rest: str) -> tuple[str, list[str]]:
        """The rule for an answer from after its start, and the sections that may follow reasoning and `lead`."""
        lark, form, layout = self._lark, self._form, self._layout
        end, starts = layout.answer_end or layout.header, layout.answer_starts
        text = lark.terminal(without(map(spelled, filter(None, [layout.answer_end, layout.header]))))
        calls = [self._calls.at_start()] if self._calls and form.has_call_sections else []
        # Some templates write an empty text before calls.
        preamble = f"({_PREAMBLE} & {text})" if self._must_call and form.may_think else SOME_SPACES
        called = [f"{lark.until(preamble, end)} {lead} {each}" for each in calls if end]
        if self._is_free:
            options, starts = (
                [self._answer(text), *([f"{lark.until(text, end)} {rest}?"] if end else [])],
                layout.text_starts,
            )
        elif self._must_call and calls:
            options, starts = called or calls, (layout.preamble_starts or starts) * bool(called)
        else:
            options = [f"{self._answer(text)} ({lark.markup(layout.answer_end) or lark.gap})?", *called]
        answer = lark.rule(either(options))
        return answer, [*calls, *(f"{lark.markup(start)} {answer}" for start in starts)]

    @contextmanager
    def _using(self, schema: Json, is_lenient: bool, field: str, subject: str) -> Iterator["Cases"]:
        """Read a request's schema. An error names `field`, and what is left out is logged as `subject`'s."""
        with field_errors(field):
            yield (cases := read_schema(schema, is_lenient))
        if problems := list(dict.fromkeys(cases.left_out.problems)):
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            self.warnings.append(f"{subject} are held to only part of its schema: {'; '.join(problems[:3])}{more}")
