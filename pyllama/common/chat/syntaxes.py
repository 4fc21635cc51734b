"""How models write tool calls and reasoning. The parser, the grammar and the fallback are all made from this."""

import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.generation.reasoning_budget import ANALYSIS, Reasoning, ReasoningTags

_WORD = re.compile(r"[^\s>\]]*[>\]]|[^\s>\]]+")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates print them in tags


def words(markup: str) -> list[str]:
    """The pieces between which models and templates differ over white space."""
    return _WORD.findall(markup)


class Tags(NamedTuple):
    """One argument: `start`, its name, a middle, its value, `end`."""

    start: str
    before_text: str  # the middle for a string
    before_json: str  # and for any other value
    end: str


_NO_TAGS = Tags("", "", "", "")


class Syntax(NamedTuple):
    """A tool-call syntax: `opening`, calls with `separator` between, `closing`. A call is `start`, a body, `end`.

    The body is an "object" with the name and the arguments; or the name, `middle`, and arguments in "json" or "tags".
    """

    name: str
    body: Literal["object", "json", "tags"]
    start: str = ""
    middle: str = ""
    end: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    key: str = "arguments"  # in an object
    id_mark: str = ""  # if the call has an id: its key in an object, or what comes between it and the name
    tags: Tags = _NO_TAGS
    is_bare: bool = False  # the opening may be left out at the start of an answer
    hint: str = ""  # must be in the template's output too, where a call alone could be another syntax's

    @property
    def marker(self) -> str:
        """The first sign of a call."""
        return words(self.opening + self.start)[0]

    @property
    def markup(self) -> list[str]:
        return [self.opening + self.start, self.middle, self.end, self.closing, self.id_mark, *self.tags]

    def write(self, calls: Sequence[Json]) -> str:
        written = self.separator.join(self.start + self._body(call) + self.end for call in calls)
        return ("" if self.is_bare else self.opening) + written + self.closing

    def _body(self, call: Json) -> str:
        name, arguments, call_id = str(call["function"]["name"]), call["function"]["arguments"], str(call["id"])
        if self.body == "object":
            return as_json({"name": name, self.key: arguments} | ({self.id_mark: call_id} if self.id_mark else {}))
        if self.body == "json":
            return name + (self.id_mark and self.id_mark + call_id) + self.middle + as_json(arguments)
        start, before_text, before_json, end = self.tags
        values = {k: before_text + v if isinstance(v, str) else before_json + as_json(v) for k, v in arguments.items()}
        return name + self.middle + "".join(f"{start}{key}{value}{end}\n" for key, value in values.items())


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = Syntax("Hermes", "object", start="<tool_call>\n", end="\n</tool_call>", separator="\n")
HARMONY = Syntax("Harmony", "json", start="to=functions.", middle="<|channel|>commentary")
_MISTRAL = Syntax("Mistral", "json", start="[TOOL_CALLS]", middle="[ARGS]")
_DEEPSEEK = Syntax(
    "DeepSeek",
    "json",
    opening="<｜tool▁calls▁begin｜>",
    start="<｜tool▁call▁begin｜>",
    middle="<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DSML = Syntax(
    "DeepSeek",
    "tags",
    start='<｜DSML｜invoke name="',
    middle='">\n',
    end="</｜DSML｜invoke>",
    separator="\n",
    tags=Tags('<｜DSML｜parameter name="', '" string="true">', '" string="false">', "</｜DSML｜parameter>"),
)
SYNTAXES = (
    HERMES,
    Syntax(
        "Qwen-XML",
        "tags",
        start="<tool_call>\n<function=",
        middle=">\n",
        end="</function>\n</tool_call>",
        separator="\n",
        tags=Tags("<parameter=", ">\n", ">\n", "\n</parameter>"),
    ),
    Syntax("Llama 3", "object", opening="<|python_tag|>", key="parameters", is_bare=True, hint="<|end_header_id|>"),
    Syntax("Llama 3", "json", start="<function=", middle=">", end="</function>"),
    Syntax("Mistral", "object", opening="[TOOL_CALLS][", separator=", ", closing="]", id_mark="id"),
    _MISTRAL,
    _MISTRAL._replace(id_mark="[CALL_ID]"),
    _DEEPSEEK,
    _DEEPSEEK._replace(
        start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        middle="\n```json\n",
        end="\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    _DSML._replace(opening="<｜DSML｜function_calls>\n", closing="\n</｜DSML｜function_calls>"),
    _DSML._replace(opening="<｜DSML｜tool_calls>\n", closing="\n</｜DSML｜tool_calls>"),
)


# A Harmony reply is a series of messages, each a header and a body. The prompt ends within the first header.
NEXT_MESSAGE, CHANNEL, CONSTRAIN, BODY = "<|start|>assistant", "<|channel|>", "<|constrain|>", "<|message|>"
END_OF_MESSAGE, END_OF_CALL, END_OF_ANSWER = "<|end|>", "<|call|>", "<|return|>"


class ReplyForm(NamedTuple):
    """How the reply to one prompt is written."""

    syntax: Syntax | None = None  # None if there are no tools
    think_tags: ReasoningTags | None = None
    is_thinking: bool = False  # the prompt has begun the reasoning
    may_think: bool = True  # under a constraint
    has_channels: bool = False  # Harmony
    parse_reasoning: bool = True
    continues: Literal["reasoning", "answer"] | None = None  # the prompt ends in the middle of it

    @property
    def reasoning(self) -> Reasoning:
        tags = ANALYSIS if self.has_channels else self.think_tags
        return Reasoning((tags,) if tags else (), self.is_thinking)

    @property
    def has_bare_calls(self) -> bool:
        return self.syntax is not None and self.syntax.is_bare and self.continues != "answer"

    @property
    def markup(self) -> list[str]:
        channels = [NEXT_MESSAGE, CHANNEL, CONSTRAIN, BODY, END_OF_MESSAGE] if self.has_channels else []
        return [*(self.syntax.markup if self.syntax else ()), *(self.think_tags or ()), *channels]
