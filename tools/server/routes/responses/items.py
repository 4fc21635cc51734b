"""The input items of OpenAI's Responses API, as a chat's messages."""

import logging
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pyllama.common.chat.custom_tools import INPUT
from pyllama.common.chat.images import ImageSource
from pyllama.common.chat.request import Effort

from ...body import Fields, Integer
from ...errors import Json, invalid
from ..parts import unsealed
from ..transcript import Content, NotEmpty, TextOrImage, Transcript, Typed, as_arguments, typed
from .client_tools import CLIENT_TOOLS, ToolSearch
from .tools import ResponsesTools, qualified

log = logging.getLogger("pyllama.server")

_NO_ID = "call_hosted"  # a hosted search for tools and its output have no call_id


class History(Transcript):
    """A request's instructions and input items, read. Items may also add to `tools`, and change the effort."""

    def __init__(self, instructions: str | None, items: Iterable[tuple[str, Json]], tools: ResponsesTools) -> None:
        super().__init__()
        self.tools = tools
        self.effort: Effort | None = None
        if instructions:
            self.say("system", instructions)
        for place, item in items:
            if isinstance(kind := item.get("type"), str) and kind not in _ITEMS and not _is_part(kind):
                log.warning("an input item of type %r cannot be read here, and is left out", kind[:60])
            else:
                typed(item, place, _ITEMS, "message").add_to(self, place)


def _is_part(kind: str) -> bool:
    """Whether this is the type of a message's content, which must not be lost for standing in the wrong place."""
    return kind in _PARTS or kind.startswith("input_")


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
_PARTS |= {"refusal": _Refusal, "input_image": _ImagePart, "computer_screenshot": _ImagePart}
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
    created_by: Any = None
    metadata: Any = None  # Codex's own

    def add_to(self, history: History, place: str) -> None:
        raise NotImplementedError


class _MessageItem(InputItem):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content
    phase: Any = None

    def add_to(self, history: History, place: str) -> None:
        history.say(self.role.replace("developer", "system"), *_pieces(self.content, f"{place}.content"))


class _AgentMessage(InputItem):
    """What one of Codex's agents says to another."""

    content: list[Json]
    author: Any = None
    recipient: Any = None

    def add_to(self, history: History, place: str) -> None:
        # Codex passes on what the model wrote as `encrypted_content`, and here that is plain text.
        parts = [
            {"type": "text", "text": part.get("encrypted_content")} if part.get("type") == "encrypted_content" else part
            for part in self.content
        ]
        history.say("user", *_pieces(parts, f"{place}.content"))


class _ReasoningItem(InputItem):
    content: list[Json] = []
    summary: list[Json] = []
    encrypted_content: str = ""

    def add_to(self, history: History, place: str) -> None:
        whole = _thought(self.content, f"{place}.content") or unsealed(self.encrypted_content)
        history.think(whole or _thought(self.summary, f"{place}.summary"))


class _CallItem(InputItem):
    call_id: NotEmpty
    name: NotEmpty  # as a model wrote it
    namespace: str | None = None
    caller: Any = None


class _FunctionCall(_CallItem):
    arguments: str
    parsed_arguments: Any = None  # the SDK's own

    def add_to(self, history: History, place: str) -> None:
        history.call(self.call_id, qualified(self.namespace, self.name), self.arguments)


class _CustomCall(_CallItem):
    input: str

    def add_to(self, history: History, place: str) -> None:
        history.call(self.call_id, qualified(self.namespace, self.name), {INPUT: self.input})


class _OpenItem(InputItem):
    """An item whose other fields depend on its tool, and are in `rest`."""

    call_id: str = ""

    def model_post_init(self, _: Any) -> None:
        """No field is unknown."""

    @property
    def rest(self) -> Json:
        return self.model_extra or {}

    def key(self) -> str:
        """What pairs a call with its output."""
        return self.call_id or self.id or _NO_ID


class _ClientCall(_OpenItem):
    def add_to(self, history: History, place: str) -> None:
        kind = _CLIENT_CALLS[self.type or ""]
        key = (self.call_id or _NO_ID) if kind is ToolSearch else self.key()
        history.call(key, history.tools.name_of(kind), as_arguments(kind.arguments(self.rest)))


class _HostedCall(_OpenItem):
    def add_to(self, history: History, place: str) -> None:
        asked, found = _HOSTED_CALLS[kind := self.type or ""]
        arguments = self.rest.get(asked) if asked in ("action", "arguments") else {asked: self.rest.get(asked)}
        result = self.rest.get(found) or self.rest.get("error") or self.status or ""
        history.hosted_call(self.key(), self.rest.get("name", kind.removesuffix("_call")), arguments, result)


class _Output(InputItem):
    call_id: NotEmpty | None = None
    output: Content
    name: Any = None
    namespace: Any = None
    caller: Any = None

    def pieces(self, place: str) -> list[TextOrImage]:
        return _pieces(self.output, f"{place}.output")

    def add_to(self, history: History, place: str) -> None:
        if self.call_id:
            history.answer(self.call_id, self.pieces(place), f"{place}.call_id")
        elif self.name:  # a tool's notice, which answers no call
            history.say("user", *self.pieces(place))
        else:
            raise invalid(f"{place}.call_id", "is required")


class _LocalShellOutput(_Output):
    def add_to(self, history: History, place: str) -> None:
        """The specification has the call's id in `id`, and the Agents SDK puts it in `call_id`."""
        history.answer(self.call_id or self.id or "", self.pieces(place), f"{place}.call_id")


class _PatchOutput(_Output):
    output: str = ""

    def pieces(self, place: str) -> list[TextOrImage]:
        return [f"Error: {self.output}" if self.status == "failed" else self.output or "Done"]


class _Outcome(Typed):
    exit_code: Integer | None = None


class _CommandOutput(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome
    created_by: Any = None

    @property
    def text(self) -> str:
        end = "Timed out" if self.outcome.type == "timeout" else f"Exit code: {self.outcome.exit_code}"
        return "\n".join(filter(None, [self.stdout.removesuffix("\n"), self.stderr.removesuffix("\n"), end]))


class _ShellOutput(InputItem):
    call_id: NotEmpty
    output: list[_CommandOutput]
    caller: Any = None
    max_output_length: Any = None

    def add_to(self, history: History, place: str) -> None:
        history.answer(self.call_id, [one.text for one in self.output], f"{place}.call_id")


class _Screenshot(InputItem):
    call_id: NotEmpty
    output: _ImagePart
    acknowledged_safety_checks: Any = None

    def add_to(self, history: History, place: str) -> None:
        history.answer(self.call_id, [ImageSource(self.output.image_url, f"{place}.output")], f"{place}.call_id")


class _AdditionalTools(InputItem):
    tools: list[Json]
    role: Any = None

    def add_to(self, history: History, place: str) -> None:
        history.tools.load(self.tools, f"{place}.tools")


class _FoundTools(InputItem):
    call_id: str = ""
    tools: list[Json]
    execution: Any = None

    def add_to(self, history: History, place: str) -> None:
        names = history.tools.load(self.tools, f"{place}.tools")
        text = f"These tools can now be called: {', '.join(names)}" if names else "No tools were found"
        history.answer(self.call_id or _NO_ID, [text], f"{place}.call_id")


class _ReasoningUpdate(Fields):
    effort: Effort | None = None


class _ConfigurationUpdate(InputItem):
    reasoning: _ReasoningUpdate | None = None
    text: Any = None
    tools: Any = None

    def add_to(self, history: History, place: str) -> None:
        for name in ("text", "tools"):
            if getattr(self, name):
                raise invalid(f"{place}.{name}", f"this is not supported; set the request's {name} instead")
        history.effort = self.reasoning.effort if self.reasoning else history.effort


_CLIENT_CALLS = {tool.item_type: tool for tool in CLIENT_TOOLS.values()}
# The keys of what was asked of each hosted tool, and of what it found.
_HOSTED_CALLS = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
    "mcp_call": ("arguments", "output"),
}
_ITEMS: dict[str, type[InputItem]] = {
    "message": _MessageItem,
    "agent_message": _AgentMessage,
    "reasoning": _ReasoningItem,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
    **dict.fromkeys(_CLIENT_CALLS, _ClientCall),
    "shell_call_output": _ShellOutput,
    "local_shell_call_output": _LocalShellOutput,
    "apply_patch_call_output": _PatchOutput,
    "computer_call_output": _Screenshot,
    "tool_search_output": _FoundTools,
    "additional_tools": _AdditionalTools,
    "configuration_update": _ConfigurationUpdate,
    **dict.fromkeys(_HOSTED_CALLS, _HostedCall),
}
