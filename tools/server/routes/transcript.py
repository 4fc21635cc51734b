"""What the Responses and Messages routes share in turning their requests into chats."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.fields import FUNCTION_NAME
from pyllama.common.chat.images import ImageSource
from pyllama.common.chat.syntax.description import as_json
from pyllama.errors import ArgumentError, GrammarError, TemplateError

from ..body import Fields
from ..errors import Json, invalid
from ..images import image_parts
from ..service import Service

F = TypeVar("F", bound=Fields)

Name = Annotated[str, Field(pattern=f"^{FUNCTION_NAME.pattern}$")]
NotEmpty = Annotated[str, Field(min_length=1)]
Content = str | list[Json]

# Parts of the schemas of the tools that an API defines, and its clients run.
STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
STRINGS: Json = {"type": "array", "items": STRING}


class Typed(Fields):
    """The base of objects whose `type` has been checked by `typed`."""

    type: str


def typed(data: Json, place: str, kinds: Mapping[str, type[F]], default: str | None = None) -> F:
    """The fields of an object whose `type` says what it is."""
    kind = default if data.get("type") is None else data["type"]
    if not isinstance(kind, str) or kind not in kinds:
        problem = "is required" if kind is None else f"{kind!r:.60} is not supported here"
        raise invalid(f"{place}.type", f"{problem}; it can be {', '.join(kinds)}")
    return kinds[kind].parse(data, place)


TextOrImage = str | ImageSource


def _parts(pieces: Iterable[TextOrImage]) -> list[Json]:
    """A line end parts texts in a row."""
    parts: list[Json] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if text := "\n".join(one for one in run if isinstance(one, str)):
            parts.append({"type": "text", "text": text})
        parts += [
            {"type": "image_url", "image_url": p.url, "place": p.where} for p in run if isinstance(p, ImageSource)
        ]
    return parts


class Transcript:
    """Builds a ChatRequest's messages. A role's messages in a row become one, since many templates insist on that."""

    def __init__(self) -> None:
        self._turns: list[Json] = []  # with their reasoning as a list of "thoughts"
        self._called: dict[str, str] = {}  # the function of each call's id

    def messages(self) -> list[Json]:
        messages = [turn.copy() for turn in self._turns]
        for message in messages:
            if thoughts := message.pop("thoughts", None):
                message["reasoning_content"] = "\n\n".join(thoughts)
        return messages

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]

    def say(self, role: str, *pieces: TextOrImage) -> None:
        parts, more = self._turn(role)["content"], _parts(pieces)
        if parts and more and parts[-1]["type"] == more[0]["type"] == "text":
            more[0]["text"] = "\n" + more[0]["text"]  # so a blank line parts them
        parts += more

    def summarize(self, summary: str) -> None:
        """Put a summary in place of everything so far but the system prompt."""
        self._turns = [turn for turn in self._turns[:1] if turn["role"] == "system"]
        self.say("user", summary)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("thoughts", []).append(text)

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._called[call_id] = name
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, pieces: Iterable[TextOrImage], place: str) -> None:
        if call_id not in self._called:
            raise invalid(place, f"no earlier tool call has the id {call_id!r:.80}")
        head = {"role": "tool", "tool_call_id": call_id, "name": self._called[call_id]}
        self._turns.append(head | {"content": _parts(pieces)})

    def hosted_call(self, call_id: str, name: object, arguments: Any, result: Any) -> None:
        """Add a call that another service ran itself, with its result, so that the model knows what was found."""
        name = name if name and isinstance(name, str) else "tool"
        self.call(call_id, name, as_arguments(arguments))
        self.answer(call_id, [result if isinstance(result, str) else as_json(_readable(result))], "")


def as_arguments(given: Any) -> Json | str:
    """A call's arguments for a ChatRequest, which takes an object or any text."""
    return given if isinstance(given, dict | str) else "" if given is None else as_json(given)


def _readable(value: Any) -> Any:
    """A hosted tool's result without what only its provider can read, or what is no text."""
    if isinstance(value, dict):
        hidden = ("encrypted_", "data") if value.get("type") == "base64" else ("encrypted_",)
        return {key: _readable(one) for key, one in value.items() if one is not None and not key.startswith(hidden)}
    return list(map(_readable, value)) if isinstance(value, list) else value


def without_reasoning(messages: list[Json], kept_turns: int) -> tuple[list[Json], int]:
    """Drop the reasoning of all but the last turns that have any. Also returns how many turns lost theirs.

    A turn runs from one message of the user's to the next, through any calls of tools.
    """
    turns = list(accumulate(message["role"] == "user" for message in messages))
    thinking = sorted({turn for turn, message in zip(turns, messages, strict=True) if "reasoning_content" in message})
    cleared = set(thinking[: max(len(thinking) - kept_turns, 0)])
    return [
        {key: value for key, value in message.items() if key != "reasoning_content" or turn not in cleared}
        for turn, message in zip(turns, messages, strict=True)
    ], len(cleared)


def object_schema(required: Json, **optional: Json) -> Json:
    """The schema of an object that has only these properties."""
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


class OfferedTool(NamedTuple):
    """A tool for a ChatRequest, and where the client wrote it."""

    kind: Literal["function", "custom"]
    fields: Json  # as Chat Completions has them
    place: str
    schema_key: str = "type"
    is_strict: bool = False


class Toolbox:
    """Builds a ChatRequest's tools."""

    def __init__(self) -> None:
        self.offered: dict[str, OfferedTool] = {}

    def add(self, tool: OfferedTool, may_replace: bool = False) -> None:
        if (name := tool.fields["name"]) in self.offered and not may_replace:
            raise invalid(f"{tool.place}.name", f"there are two tools named {name!r}")
        if not FUNCTION_NAME.fullmatch(name):
            raise invalid(f"{tool.place}.name", "is too long")
        self.offered[name] = tool._replace(fields={key: one for key, one in tool.fields.items() if one is not None})

    def chosen(self, name: str, place: str) -> Json:
        """The `tool_choice` of a ChatRequest that must call this tool."""
        if name not in self.offered:
            raise invalid(place, f"{name!r:.80} is not among the tools that can be called here")
        return {"type": "function", "function": {"name": name}}


def prepared(service: Service, request: ChatRequest, tools: Toolbox, field: str, format_field: str) -> ChatPrompt:
    """Make the prompt. Refusals name the client's fields: `field` has the messages, and `format_field` the schema."""
    offered = [{"type": tool.kind, tool.kind: tool.fields} for tool in tools.offered.values()]
    lenient = {name for name, tool in tools.offered.items() if not tool.is_strict}
    try:
        return service.chat_prompt(replace(request, tools=offered, lenient_tools=lenient), field)
    except (ArgumentError, GrammarError, TemplateError) as error:
        places = {"response_format.json_schema": format_field, "response_format": format_field}
        places |= {ours: part["place"] for ours, part in image_parts(request.messages)}
        for at, tool in enumerate(tools.offered.values()):
            places[f"tools[{at}].function.parameters"] = f"{tool.place}.{tool.schema_key}"
            places[f"tools[{at}].{tool.kind}"] = tool.place
        places |= {same: same for same in ("chat_template_kwargs", "tool_choice")}
        ours = error.field or ""
        if start := next((start for start in places if ours.startswith(start)), None):
            error.field = places[start] + ours.removeprefix(start)
            raise
        raise invalid(field, str(error)) from None
