"""What the Responses and Messages routes share in turning their requests into chats."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, TypeVar

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.fields import FUNCTION_NAME
from pyllama.common.chat.images import ImageSource
from pyllama.errors import ArgumentError, GrammarError, TemplateError

from ..body import Fields
from ..errors import Json, invalid
from ..images import image_parts
from ..service import Service

F = TypeVar("F", bound=Fields)

Name = Annotated[str, Field(pattern=f"^{FUNCTION_NAME.pattern}$")]
Content = str | list[Json]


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

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("thoughts", []).append(text)

    def call(self, call_id: str, name: str, arguments: Json) -> None:
        self._called[call_id] = name
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, pieces: Iterable[TextOrImage], place: str) -> None:
        if call_id not in self._called:
            raise invalid(place, f"no earlier tool call has the id {call_id!r:.80}")
        head = {"role": "tool", "tool_call_id": call_id, "name": self._called[call_id]}
        self._turns.append(head | {"content": _parts(pieces)})


class Toolbox:
    """Builds a ChatRequest's tools, and notes where the client wrote each one's schema."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.lenient: set[str] = set()
        self.schema_places: dict[str, str] = {}

    def add(self, function: Json, is_strict: bool, place: str, schema_key: str) -> None:
        if (name := function["name"]) in self.functions:
            raise invalid(f"{place}.name", f"there are two tools named {name!r}")
        if not FUNCTION_NAME.fullmatch(name):
            raise invalid(f"{place}.name", "is too long")
        self.functions[name] = {key: value for key, value in function.items() if value is not None}
        self.schema_places[name] = f"{place}.{schema_key}"
        if not is_strict:
            self.lenient.add(name)

    def chosen(self, name: str, place: str) -> Json:
        """The `tool_choice` of a ChatRequest that must call this function."""
        if name not in self.functions:
            raise invalid(place, f"{name!r:.80} is not among the tools")
        return {"type": "function", "function": {"name": name}}


def prepared(service: Service, request: ChatRequest, tools: Toolbox, field: str, format_field: str) -> ChatPrompt:
    """Make the prompt. Refusals name the client's fields: `field` has the messages, and `format_field` the schema."""
    if request.tool_choice == "required" and not tools.functions:
        raise invalid("tool_choice", "it asks for a call, but there are no tools")
    functions = [{"type": "function", "function": function} for function in tools.functions.values()]
    try:
        return service.chat_prompt(replace(request, tools=functions, lenient_tools=tools.lenient), field)
    except (ArgumentError, GrammarError, TemplateError) as error:
        places = {"response_format": format_field} | {
            ours: part["place"] for ours, part in image_parts(request.messages)
        }
        places |= {
            f"tools[{at}].function.parameters": tools.schema_places[name] for at, name in enumerate(tools.functions)
        }
        places["chat_template_kwargs"], ours = "chat_template_kwargs", error.field or ""
        if start := next((start for start in places if ours.startswith(start)), None):
            error.field = places[start] + ours.removeprefix(start)
            raise
        raise invalid(field, str(error)) from None
