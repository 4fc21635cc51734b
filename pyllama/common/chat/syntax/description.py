"""The description of a reply's syntax. The parser and the grammar are both made from it."""

import json
from collections.abc import Sequence
from html import escape
from typing import Any, Literal, NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.syntax.markup import ECHO, KEY, NAME, SPACE, WORD, atoms, is_tag, pattern, units
from pyllama.common.generation.reasoning_budget import Reasoning, ReasoningTags

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
PYTHON_QUOTES = ("'", '"')
ANY_ARGUMENTS: Json = {"type": "object", "additionalProperties": True}
ARGUMENTS_KEYS = ("arguments", "parameters")  # either of which models write for the template's own
CALL_TYPE = '"type": "function",'  # which models put first in a call's object at times
FENCE = "```"  # which models put around an answer in JSON


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Members(NamedTuple):
    """Arguments that are written one by one: `start`, the name, a middle, the value, `end`.

    With `quotes`, each value is a literal, as in `city='Oslo', days=2`. Without, they are tags, and a string is bare.
    """

    start: str
    before_text: str  # the middle for a string
    before_json: tuple[str, ...]  # and for other values; some templates name the type there
    end: str  # it may repeat the KEY
    separator: str = ""
    quotes: tuple[str, str] | None = None  # around a string
    wrapper: tuple[str, str] | None = None  # that a bare string may have, such as CDATA
    escapes: Literal["none", "backslash", "xml"] = "none"  # of the template's strings
    followers: str = ""  # if quotes in a string are not escaped, the characters before which one ends it
    prints_repr: bool = False  # arrays and objects may be Python's, and not JSON
    item: str = ""  # if arrays and objects are tags too, the name of an array's

    @property
    def is_marked(self) -> bool:
        """Whether the middle tells a string from JSON."""
        return self.before_text not in self.before_json

    @property
    def name_ends(self) -> str:
        """The characters that a name in a tag cannot hold."""
        return '<>"\n' + self.before_text[0]

    @property
    def any_end(self) -> str:
        """The start of an end that repeats the KEY, if no text would hold it. Any name may then follow."""
        head, has_key, _ = self.end.partition(KEY)
        return head if has_key and head.strip(SPACE) != "</" else ""

    @property
    def raw_quotes(self) -> tuple[str, str] | None:
        """Quotes of the model's own, between which nothing is escaped."""
        return self.quotes if self.quotes and self.quotes[0] not in PYTHON_QUOTES else None

    @property
    def markup(self) -> list[str]:
        around = [*(self.quotes or ()), *(self.wrapper or ())]
        return [self.start, self.before_text, *self.before_json, self.end, self.separator, *around]

    def write(self, arguments: Json) -> str:
        return self.separator.join(self._member(key, value) for key, value in arguments.items())

    def _member(self, key: str, value: Any) -> str:
        middle = self.before_text if isinstance(value, str) else self.before_json[0]
        name = as_json(key) if self.quotes and not self.start and not key.isidentifier() else key
        return self.start + name + middle + self._value(value) + self.end.replace(KEY, key)

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and (around := self.raw_quotes or self.wrapper):
            return value.join(around)
        if isinstance(value, str) and not self.quotes:
            return escape(value) if self.escapes == "xml" else value
        if self.item and isinstance(value, list):
            return self.separator.join(self._member(self.item, item) for item in value)
        return self.write(value) if self.item and isinstance(value, dict) else as_json(value)


class CallKeys(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str = "name"
    arguments: str = "arguments"
    order: tuple[str, ...] = ("name", "arguments")  # with any others, such as an id's


class Syntax(NamedTuple):
    """A tool-call syntax: `opening`, calls with `separator` between, `closing`. A call is `start`, a body, `end`.

    The body is a JSON object with `keys`. Or it is the name, `middle`, and the arguments as `members` or in JSON.
    """

    start: str = ""
    middle: str = ""
    end: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    keys: CallKeys | None = None
    members: Members | None = None
    variants: tuple[tuple[str, tuple[str, ...]], ...] = ()  # other starts, each with the middles that may follow it
    is_bare: bool = False  # nothing marks a call, so it counts only at the start of an answer, or after `marker`
    marker: str = ""
    ending: str = ""  # of a turn with calls, if an answer's differs
    has_text_after: bool = False  # the answer may go on after the calls
    takes_any_name: bool = False  # a call to a function that was not offered is still a call

    @property
    def has_ids(self) -> bool:
        return WORD in self.start + self.middle + self.end or bool(self.keys and len(self.keys.order) > 2)

    @property
    def heads(self) -> tuple[tuple[str, tuple[str, ...]], ...]:
        return ((self.start, (self.middle,)), *self.variants)

    @property
    def entries(self) -> list[str]:
        """The markup that begins calls in the midst of text. Models leave out the outer wrapper at times."""
        if self.is_bare:
            return [self.marker + self.opening + self.start] if self.marker else []
        if self.opening.strip(SPACE):
            inner = self.start
        else:
            outer, *rest = units(self.start) or [""]
            inner = "".join(rest) if is_tag(outer.strip(SPACE)) else ""
        return [self.opening + self.start, *([inner] if "<" in "".join(atoms(inner)[:1]) else [])]

    def named_heads(self, entry: str) -> list[str]:
        """The markup from an entry to the function's name. If a call does not begin with that, to its first brace."""
        if not self.keys:
            return [entry + NAME]
        if self.keys.order[0] != self.keys.name:
            return [entry + "{"]
        return [f'{entry}{{{first}{as_json(self.keys.name)}: "{NAME}"' for first in ("", CALL_TYPE)]

    @property
    def ends(self) -> tuple[str, tuple[str, ...]]:
        """The part of `end` that a whole call needs, and the units after it, which models leave out at times."""
        parts = units(self.end)
        is_needed = bool(parts) and (self.members is not None or parts[0].strip(SPACE) in "})")
        return "".join(parts[:is_needed]), parts[is_needed:]

    @property
    def markup(self) -> list[str]:
        heads = [part for start, middles in self.heads for part in (start, *middles)]
        members = self.members.markup if self.members else []
        return [self.marker, self.opening, *heads, self.end, self.separator, self.closing, *members]

    def write(self, calls: Sequence[Json]) -> str:
        """Write calls, whose arguments are objects, as the model would."""
        return self.opening + self.separator.join(map(self._call, calls)) + self.closing

    def _call(self, call: Json) -> str:
        name, arguments, call_id = str(call["function"]["name"]), call["function"]["arguments"], str(call["id"])
        holes = str.maketrans({NAME: name, ECHO: name, WORD: call_id})
        if keys := self.keys:
            body = as_json(dict.fromkeys(keys.order, call_id) | {keys.name: name, keys.arguments: arguments})
        else:
            body = name + self.middle.translate(holes) + (self.members.write if self.members else as_json)(arguments)
        return self.start.translate(holes) + body + self.end.translate(holes)


class Layout(NamedTuple):
    """The markup around a reply's reasoning and its answer.

    If an answer has a start, the reply is in sections: reasoning, text and calls, each of which may have the `header`.
    """

    think_tags: ReasoningTags | None = None
    other_think_ends: tuple[str, ...] = ()
    answer_starts: tuple[str, ...] = ()
    preamble_starts: tuple[str, ...] = ()  # of text beside calls, if that differs
    answer_end: str = ""
    header: str = ""
    endings: tuple[str, ...] = ()  # of a turn
    strays: tuple[str, ...] = ()  # markup that the model writes to no purpose
    pads: bool = False  # the model writes a space after each mark

    @property
    def has_sections(self) -> bool:
        return bool(self.answer_starts)

    @property
    def text_starts(self) -> tuple[str, ...]:
        return self.answer_starts + self.preamble_starts

    @property
    def think_ends(self) -> tuple[str, ...]:
        return (self.think_tags.end, *self.other_think_ends) if self.think_tags else ()

    @property
    def markup(self) -> list[str]:
        """All but the endings."""
        starts = [*(self.think_tags or ()), *self.answer_starts, *self.preamble_starts]
        return [*starts, *self.other_think_ends, self.answer_end, self.header, *self.strays]


class ReplyForm(NamedTuple):
    """How the reply to one prompt is written."""

    syntax: Syntax | None = None  # None if there are no tools
    layout: Layout = Layout()
    begins_in: Literal["reasoning", "answer"] | None = None  # the prompt has opened it
    continues: bool = False  # and has written part of it
    may_think: bool = True  # under a constraint
    parse_reasoning: bool = True
    calls_in_text: bool = False  # the syntax is not the template's, so calls are inside any section for text
    functions: tuple[str, ...] = ()  # that may be called

    @property
    def reasoning(self) -> Reasoning:
        tags = self.layout.think_tags if self.begins_in != "answer" else None
        reasoning, syntax = Reasoning((tags,) if tags else (), self.begins_in == "reasoning"), self.syntax
        if not (tags and syntax and self.functions and self.has_calls_in_reasoning):
            return reasoning
        heads = [pattern(head, self.functions) for entry in syntax.entries for head in syntax.named_heads(entry)]
        ends = units(syntax.end + syntax.closing)
        return reasoning._replace(call_start="|".join(heads), call_end="".join(ends[-1:]).strip(SPACE))

    @property
    def endings(self) -> tuple[str, ...]:
        """Those that are markup if they end a reply. A reply that can have no other markup is passed on as it is."""
        if self.syntax and self.syntax.ending:
            return (*self.layout.endings, self.syntax.ending)
        return self.layout.endings if self.syntax or self.layout.think_tags or self.layout.has_sections else ()

    @property
    def has_call_sections(self) -> bool:
        return self.syntax is not None and self.layout.has_sections and not self.calls_in_text

    @property
    def has_calls_in_reasoning(self) -> bool:
        """Whether a call can be told from reasoning that is still open. One that needs a header cannot."""
        return self.syntax is not None and bool(self.syntax.entries) and not self.layout.header

    @property
    def has_bare_calls(self) -> bool:
        is_begun = self.continues and self.begins_in == "answer"
        return self.syntax is not None and self.syntax.is_bare and not is_begun

    @property
    def markup(self) -> list[str]:
        """All that the parser has to see. Only a reply in sections may go on after an ending."""
        endings = self.layout.endings if self.layout.has_sections else ()
        return [part for part in (*(self.syntax.markup if self.syntax else ()), *self.layout.markup, *endings) if part]
