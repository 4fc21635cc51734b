"""The input items of OpenAI's Responses API, as a chat's messages."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...body import Fields
from ...errors import Json
from ..parts import unsealed
from ..transcript import Content, ImageUrl, Name, Piece, Transcript, typed

CUSTOM_INPUT = "input"  # a custom tool is shown to the model as a function with this one argument

CallId = Annotated[str, Field(min_length=1)]


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Text(Fields):
    type: str
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the SDK's own
    prompt_cache_breakpoint: Any = None


class _Refusal(_Text):
    text: str = Field(alias="refusal")


def _no_files(_: Any) -> None:
    raise ValueError("this server keeps no files; give image_url, with a data URL")


class _Image(Fields):
    type: str
    file_id: Annotated[None, BeforeValidator(_no_files)] = None
    image_url: str
    detail: Literal["low", "high", "auto", "original"] = "auto"  # the projector decides
    prompt_cache_breakpoint: Any = None


_PARTS: dict[str, type[_Text | _Image]] = dict.fromkeys(("input_text", "output_text", "text"), _Text)
_PARTS |= {"refusal": _Refusal, "input_image": _Image}
_THOUGHTS = dict.fromkeys(("reasoning_text", "summary_text", "text"), _Text)


def _pieces(content: Content, place: str) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    parts = {f"{place}[{at}]": typed(part, f"{place}[{at}]", _PARTS) for at, part in enumerate(content)}
    return [part.text if isinstance(part, _Text) else ImageUrl(part.image_url, own) for own, part in parts.items()]


def _thought(parts: list[Json], place: str) -> str:
    return "\n".join(typed(part, f"{place}[{at}]", _THOUGHTS).text for at, part in enumerate(parts))


class Item(Fields):
    type: str | None = None
    id: str | None = None
    status: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        raise NotImplementedError


class _Message(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.say(self.role.replace("developer", "system"), *_pieces(self.content, f"{place}.content"))


class _Reasoning(Item):
    content: list[Json] = []
    summary: list[Json] = []
    encrypted_content: str = ""

    def add_to(self, transcript: Transcript, place: str) -> None:
        whole = _thought(self.content, f"{place}.content") or unsealed(self.encrypted_content)
        transcript.think(whole or _thought(self.summary, f"{place}.summary"))


class _Call(Item):
    call_id: CallId
    name: Name
    namespace: Name | None = None
    caller: Any = None


class _FunctionCall(_Call):
    arguments: str
    parsed_arguments: Any = None  # the SDK's own

    def add_to(self, transcript: Transcript, place: str) -> None:
        """Clients send back a call that was cut short too, and templates need an object."""
        try:
            arguments = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
        arguments = arguments if isinstance(arguments, dict) else {"arguments": self.arguments}
        transcript.call(self.call_id, qualified(self.namespace, self.name), arguments)


class _CustomCall(_Call):
    input: str

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.call(self.call_id, qualified(self.namespace, self.name), {CUSTOM_INPUT: self.input})


class _Output(Item):
    call_id: CallId
    output: Content
    name: Any = None
    namespace: Any = None
    caller: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.answer(self.call_id, _pieces(self.output, f"{place}.output"), f"{place}.call_id")


_ITEMS: dict[str, type[Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
}


def as_messages(instructions: str | None, items: Iterable[tuple[str, Json]]) -> list[Json]:
    """Each item comes after its place."""
    transcript = Transcript()
    if instructions:
        transcript.say("system", instructions)
    for place, item in items:
        typed(item, place, _ITEMS, "message").add_to(transcript, place)
    return transcript.messages()
