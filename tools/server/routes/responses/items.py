"""The input items and the tools of OpenAI's Responses API, as a chat's messages and functions."""

import json
import logging
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pyllama.common.chat.images import ImageSource

from ...body import Fields
from ...errors import Json, invalid
from ..parts import unsealed
from ..transcript import Content, Name, TextOrImage, Toolbox, Transcript, Typed, typed

log = logging.getLogger("pyllama.server")

CUSTOM_INPUT = "input"  # a custom tool is shown to the model as a function with this one argument

CallId = Annotated[str, Field(min_length=1)]


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _TextPart(Typed):
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the SDK's own
    prompt_cache_breakpoint: Any = None


class _Refusal(_TextPart):
    text: str = Field(alias="refusal")


def _no_files(_: Any) -> None:
    raise ValueError("this server keeps no files; give image_url, with a data URL")


class _ImagePart(Typed):
    file_id: Annotated[None, BeforeValidator(_no_files)] = None
    image_url: str
    detail: Literal["low", "high", "auto", "original"] = "auto"  # the projector decides
    prompt_cache_breakpoint: Any = None


_PARTS: dict[str, type[_TextPart | _ImagePart]] = dict.fromkeys(("input_text", "output_text", "text"), _TextPart)
_PARTS |= {"refusal": _Refusal, "input_image": _ImagePart}
_THOUGHTS = dict.fromkeys(("reasoning_text", "summary_text", "text"), _TextPart)


def _pieces(content: Content, place: str) -> list[TextOrImage]:
    if isinstance(content, str):
        return [content]
    parts = {f"{place}[{at}]": typed(part, f"{place}[{at}]", _PARTS) for at, part in enumerate(content)}
    return [one.text if isinstance(one, _TextPart) else ImageSource(one.image_url, at) for at, one in parts.items()]


def _thought(parts: list[Json], place: str) -> str:
    return "\n".join(typed(part, f"{place}[{at}]", _THOUGHTS).text for at, part in enumerate(parts))


class InputItem(Fields):
    type: str | None = None
    id: str | None = None
    status: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        raise NotImplementedError


class _MessageItem(InputItem):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.say(self.role.replace("developer", "system"), *_pieces(self.content, f"{place}.content"))


class _ReasoningItem(InputItem):
    content: list[Json] = []
    summary: list[Json] = []
    encrypted_content: str = ""

    def add_to(self, transcript: Transcript, place: str) -> None:
        whole = _thought(self.content, f"{place}.content") or unsealed(self.encrypted_content)
        transcript.think(whole or _thought(self.summary, f"{place}.summary"))


class _CallItem(InputItem):
    call_id: CallId
    name: Name
    namespace: Name | None = None
    caller: Any = None


class _FunctionCall(_CallItem):
    arguments: str
    parsed_arguments: Any = None  # the SDK's own

    def add_to(self, transcript: Transcript, place: str) -> None:
        """Clients send back a call that was cut short too, and templates need an object."""
        try:
            arguments = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
        arguments = arguments if isinstance(arguments, dict) else {"arguments": self.arguments}
        transcript.call(self.call_id, _qualified(self.namespace, self.name), arguments)


class _CustomCall(_CallItem):
    input: str

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.call(self.call_id, _qualified(self.namespace, self.name), {CUSTOM_INPUT: self.input})


class _Output(InputItem):
    call_id: CallId
    output: Content
    name: Any = None
    namespace: Any = None
    caller: Any = None

    def add_to(self, transcript: Transcript, place: str) -> None:
        transcript.answer(self.call_id, _pieces(self.output, f"{place}.output"), f"{place}.call_id")


_ITEMS: dict[str, type[InputItem]] = {
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
}


def as_messages(instructions: str | None, items: Iterable[tuple[str, Json]]) -> list[Json]:
    """Turn input items, each given with its field's path, into a chat's messages."""
    transcript = Transcript()
    if instructions:
        transcript.say("system", instructions)
    for place, item in items:
        typed(item, place, _ITEMS, "message").add_to(transcript, place)
    return transcript.messages()


class _NamedTool(Typed):
    name: Name
    description: str | None = None
    allowed_callers: list[Literal["direct"]] = []
    defer_loading: bool = False


class _FunctionTool(_NamedTool):
    parameters: Json | None = None
    strict: bool = False
    output_schema: Json | None = None


class _RegexFormat(Typed):
    syntax: Literal["regex"]
    definition: str


class _CustomTool(_NamedTool):
    format: Json = {"type": "text"}

    def parameters(self, place: str) -> Json:
        kinds: dict[str, type[Typed]] = {"text": Typed, "grammar": _RegexFormat}
        format = typed(self.format, f"{place}.format", kinds)
        pattern = {"pattern": f"^(?:{format.definition})$"} if isinstance(format, _RegexFormat) else {}
        return {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", **pattern}},
            "required": [CUSTOM_INPUT],
        }


class _Namespace(_NamedTool):
    description: str
    tools: list[Json]


class _OneTool(Typed):
    name: str
    namespace: str | None = None


class _AllowedTools(Typed):
    mode: Literal["auto", "required"]
    tools: list[Json]


_CALLABLE: dict[str, type[_NamedTool]] = {"function": _FunctionTool, "custom": _CustomTool}
_CHOOSABLE = dict.fromkeys(_CALLABLE, _OneTool)


class ResponsesTools(Toolbox):
    def __init__(self, given: list[Json]) -> None:
        super().__init__()
        self.names: dict[str, Json] = {}  # each function's, as a call's item gives it
        self.custom: set[str] = set()
        for at, data in enumerate(given):
            place = f"tools[{at}]"
            # Codex offers this by default. It searches only the provider's own index, and here there is none.
            if data.get("type") == "web_search" and data.get("external_web_access") is False:
                log.warning("%s is an offline web search, which is left out", place)
            elif isinstance(tool := typed(data, place, _CALLABLE | {"namespace": _Namespace}), _Namespace):
                for index, member in enumerate(tool.tools):
                    self._add(typed(member, where := f"{place}.tools[{index}]", _CALLABLE), where, tool)
            else:
                self._add(tool, place, None)

    def _add(self, tool: _NamedTool, place: str, group: _Namespace | None) -> None:
        name = _qualified(group.name if group else None, tool.name)
        description = "\n".join(filter(None, [group.description if group else None, tool.description])) or None
        function: Json = {"name": name, "description": description}
        if isinstance(tool, _CustomTool):
            self.add(function | {"parameters": tool.parameters(place)}, True, place, "format")
            self.custom.add(name)
        elif isinstance(tool, _FunctionTool):
            self.add(function | {"parameters": tool.parameters}, tool.strict, place, "parameters")
        self.names[name] = {"name": tool.name} | ({"namespace": group.name} if group else {})

    def choose(self, choice: str | Json) -> str | Json:
        """Translate `tool_choice` for a ChatRequest. Tools that it does not allow are removed."""
        if isinstance(choice, str):
            return choice
        kinds: dict[str, type[Fields]] = {**_CHOOSABLE, "allowed_tools": _AllowedTools}
        if not isinstance(allowed := typed(choice, "tool_choice", kinds), _AllowedTools):
            return self._one(choice, "tool_choice")
        if not allowed.tools:
            raise invalid("tool_choice.tools", "is empty")
        chosen = [self._one(one, f"tool_choice.tools[{at}]") for at, one in enumerate(allowed.tools)]
        names = {one["function"]["name"] for one in chosen}
        self.functions = {name: function for name, function in self.functions.items() if name in names}
        return allowed.mode

    def _one(self, data: Json, place: str) -> Json:
        one = typed(data, place, _CHOOSABLE)
        return self.chosen(_qualified(one.namespace, one.name), f"{place}.name")
