"""A request to Anthropic's Messages API, as a chat."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.images import ImageSource
from pyllama.common.chat.request import thinks

from ...body import Fields, Integer
from ...errors import Json, invalid
from ...options import Count, GenerationFields, Share, Texts
from ...service import Service
from ..parts import unsealed
from ..transcript import Content, Name, TextOrImage, Toolbox, Transcript, Typed, prepared, typed

# Claude Code's note to Anthropic's servers. It can differ in each request, and nothing after it would stay cached.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class _ContentBlock(Fields):
    type: str | None = None
    cache_control: Any = None  # every prompt is cached


class _TextBlock(_ContentBlock):
    text: str
    citations: Any = None
    parsed_output: Any = None  # the SDK's own


class _PlainSource(Fields):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class _NoCitations(Fields):
    enabled: Literal[False] = False


class _Document(_ContentBlock):
    source: _PlainSource
    title: str = ""
    context: str = ""
    citations: _NoCitations | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class _Base64Source(Typed):
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(Typed):
    url: str


class _Transformations(Fields):
    oversized_image: Literal["downsize"] = "downsize"


class _ImageBlock(_ContentBlock):
    source: Json
    transformations: _Transformations | None = None

    def image(self, place: str) -> ImageSource:
        kinds: dict[str, type[_Base64Source | _UrlSource]] = {"base64": _Base64Source, "url": _UrlSource}
        return ImageSource(typed(self.source, f"{place}.source", kinds).url, place)


class _ToolReference(_ContentBlock):
    text: str = Field(alias="tool_name")


class _Thinking(_ContentBlock):
    thinking: str
    signature: str = ""


class _RedactedThinking(_ContentBlock):
    data: str


class _ToolUse(_ContentBlock):
    id: Annotated[str, Field(min_length=1)]
    name: Name
    input: Json
    caller: Any = None


class _ToolResult(_ContentBlock):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


_INPUTS: dict[str, type[_ContentBlock]] = {"text": _TextBlock, "document": _Document, "image": _ImageBlock}
_THOUGHTS: dict[str, type[_ContentBlock]] = {"thinking": _Thinking, "redacted_thinking": _RedactedThinking}
_BLOCKS: dict[str, dict[str, type[_ContentBlock]]] = {
    "system": {"text": _TextBlock},
    "user": _INPUTS | {"tool_result": _ToolResult},
    "assistant": {"text": _TextBlock, "tool_use": _ToolUse, **_THOUGHTS},
    "tool": _INPUTS | {"tool_reference": _ToolReference},
}


class _MessageParam(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Tool(_ContentBlock):
    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = []
    strict: bool = False
    allowed_callers: list[Literal["direct"]] = []
    defer_loading: Any = None
    eager_input_streaming: Any = None

    @property
    def function(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return {"name": self.name, "description": description, "parameters": self.input_schema}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[Integer, Field(ge=1024)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None
    task_budget: None = None


class _KeepThinking(Fields):
    """The one edit that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class _ContextManagement(Fields):
    edits: list[_KeepThinking] = []


class PromptFields(GenerationFields):
    """The fields of a Messages request that decide its prompt, which are all that counting tokens needs."""

    messages: Annotated[list[_MessageParam], Field(min_length=1, max_length=100_000)]
    system: Content = ""
    tools: list[Json] = []
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None  # the older name of output_config.format
    chat_template_kwargs: Json = {}
    context_management: _ContextManagement | None = None
    compaction: Any = None
    container: Any = None
    mcp_servers: Any = None
    resumption: Any = None
    thread: Any = None
    # These change no result here.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    metadata: Json | None = None
    service_tier: Any = None
    speed: Any = None

    def prompt(self, service: Service) -> ChatPrompt:
        self.refuse("compaction", "container", "mcp_servers", "resumption", "thread")
        tools, format = self._toolbox(), self.output_config.format or self.output_format
        request = ChatRequest(
            self._as_chat(),
            tool_choice=self._choice(tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format={"type": "json_schema", "json_schema": {"schema": format.value}} if format else None,
            arguments=self.chat_template_kwargs,
            reasoning=self._thinks(service),
            reasoning_effort=self.output_config.effort,
            continue_final_message=self.messages[-1].role == "assistant",
        )
        format_field = "output_config.format" if self.output_config.format else "output_format"
        return prepared(service, request, tools, "messages", format_field)

    def _thinks(self, service: Service) -> bool:
        """Off unless someone asks, because a client that did not ask expects the first block to be text."""
        if self.thinking:
            if self.thinking.type == "enabled" and self.thinking.budget_tokens is None:
                raise invalid("thinking.budget_tokens", "is required")
            return self.thinking.type != "disabled"
        chat, asked = service.settings.chat, thinks(None, self.chat_template_kwargs)
        return bool(thinks(chat.reasoning, chat.arguments) if asked is None else asked)

    def _toolbox(self) -> Toolbox:
        tools = Toolbox()
        for at, data in enumerate(self.tools):
            tool = typed(data, f"tools[{at}]", {"custom": _Tool}, "custom")
            tools.add(tool.function, tool.strict, f"tools[{at}]", "input_schema")
        return tools

    def _choice(self, tools: Toolbox) -> str | Json:
        choice = self.tool_choice
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return tools.chosen(choice.name, "tool_choice.name")

    def _as_chat(self) -> list[Json]:
        transcript = Transcript()
        blocks = _blocks(self.system, "system", "system").values()
        texts = [block.text for block in blocks if isinstance(block, _TextBlock)]
        if system := _BILLING.sub("", "\n".join(texts)):
            transcript.say("system", system)
        for at, message in enumerate(self.messages):
            _add(transcript, message.role, _blocks(message.content, f"messages[{at}].content", message.role))
        messages = transcript.messages()
        last, place = messages[-1], f"messages[{len(self.messages) - 1}]"
        if "tool_calls" in last:
            raise invalid(place, "a tool_use block needs a tool_result block in the next message")
        if last["role"] == "assistant" and len(messages) == 1:
            raise invalid(place, "the assistant's message cannot be continued, because no other comes before it")
        return messages


def _blocks(content: Content, place: str, role: str) -> dict[str, _ContentBlock]:
    """By their places."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {f"{place}[{at}]": typed(block, f"{place}[{at}]", _BLOCKS[role]) for at, block in enumerate(blocks)}


def _pieces(blocks: Mapping[str, _ContentBlock]) -> list[TextOrImage]:
    return [
        block.image(place) if isinstance(block, _ImageBlock) else block.text
        for place, block in blocks.items()
        if isinstance(block, _TextBlock | _Document | _ToolReference | _ImageBlock)
    ]


def _add(transcript: Transcript, role: str, blocks: Mapping[str, _ContentBlock]) -> None:
    for place, block in blocks.items():
        if isinstance(block, _Thinking):
            transcript.think(block.thinking or unsealed(block.signature))
        elif isinstance(block, _ToolUse):
            transcript.call(block.id, block.name, block.input)
        elif isinstance(block, _ToolResult):
            result = _pieces(_blocks(block.content, f"{place}.content", "tool"))
            if block.is_error:
                first = result.pop(0) if result and isinstance(result[0], str) else ""
                result.insert(0, f"Error: {first}")
            transcript.answer(block.tool_use_id, result, f"{place}.tool_use_id")
    if any(pieces := _pieces(blocks)) or not any(isinstance(block, _ToolResult) for block in blocks.values()):
        transcript.say(role, *pieces)


class MessagesFields(PromptFields):
    max_tokens: Count
    temperature: Share | None = None
    stop_sequences: Texts = []
