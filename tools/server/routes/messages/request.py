"""A request to Anthropic's Messages API, as a chat."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.images import ImageSource
from pyllama.common.chat.request import thinks
from pyllama.common.chat.tools import leave_out

from ...body import Fields, Integer
from ...errors import Json, invalid
from ...options import Count, GenerationFields, Share, Texts
from ...service import Service
from ..parts import unsealed
from ..transcript import Content, NotEmpty, TextOrImage, Transcript, Typed, prepared, typed
from .edits import ContextManagement
from .tools import MessagesTools

log = logging.getLogger("pyllama.server")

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


class _SearchResult(_ContentBlock):
    title: str = ""
    source: str = ""
    content: list[_TextBlock]
    citations: Any = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, *(block.text for block in self.content)]))


class _ToolReference(_ContentBlock):
    text: str = Field(alias="tool_name")


class _Thinking(_ContentBlock):
    thinking: str
    signature: str = ""


class _RedactedThinking(_ContentBlock):
    data: str


class _Use(_ContentBlock):
    caller: Any = None
    toolset_name: Any = None


class _ToolUse(_Use):
    id: NotEmpty
    name: NotEmpty  # as a model wrote it
    input: Json


class _HostedUse(_Use):
    """A call that Anthropic's servers ran, in a chat that began there."""

    id: str
    name: str
    input: Any = None
    server_name: Any = None


class _Result(_ContentBlock):
    tool_use_id: str
    status: Any = None
    toolset_name: Any = None


class _ToolResult(_Result):
    content: Content = ""
    is_error: bool = False


class _HostedResult(_Result):
    content: Any = ""
    caller: Any = None
    is_error: Any = None


class _Compaction(_ContentBlock):
    content: str = ""  # a summary of all that came before
    encrypted_content: Any = None
    signature: Any = None
    tool_changes: list[Json] = []


class _ChangedTool(Typed):
    name: str = ""
    definition: Json | None = None
    server_name: Any = None


class _ToolChange(_ContentBlock):
    tool: _ChangedTool

    def apply_to(self, tools: MessagesTools, place: str) -> None:
        if self.tool.definition:
            tools.load(self.tool.definition, f"{place}.tool.definition")
        elif self.tool.type == "tool_reference":
            tools.switch(self.tool.name, self.type == "tool_addition")


_Kinds = dict[str, type[_ContentBlock]]
_INPUTS: _Kinds = {"text": _TextBlock, "document": _Document, "image": _ImageBlock, "search_result": _SearchResult}
_THOUGHTS: _Kinds = {"thinking": _Thinking, "redacted_thinking": _RedactedThinking}
_CALLS: _Kinds = {"tool_use": _ToolUse, "server_tool_use": _HostedUse, "mcp_tool_use": _HostedUse}
_CHANGES = dict.fromkeys(("tool_addition", "tool_removal"), _ToolChange)
_BLOCKS: dict[str, _Kinds] = {
    "system": {"text": _TextBlock, **_CHANGES},
    "user": _INPUTS | {"tool_result": _ToolResult},
    "assistant": {"text": _TextBlock, **_CALLS, **_THOUGHTS, "compaction": _Compaction},
    "tool": _INPUTS | {"tool_reference": _ToolReference},
}
_UNREADABLE = ("browser_state", "container_upload", "fallback", "mcp_tool_listing")  # about what is not here


class _MessageParam(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[Integer, Field(ge=1024)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: Any = None


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    value: Any = Field(alias="schema")


class _OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None
    task_budget: None = None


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
    context_management: ContextManagement | None = None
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

    def prompt(self, service: Service) -> tuple[ChatPrompt, list[Json]]:
        """The prompt, and the context-management edits that were applied to it."""
        self.refuse("compaction", "resumption", "thread")
        for name in filter(lambda name: getattr(self, name), ("container", "mcp_servers")):
            leave_out(name)
        tools, format = MessagesTools(self.tools), self.output_config.format or self.output_format
        messages = self._as_chat(tools)
        request = ChatRequest(
            messages,
            tool_choice=self._choice(tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format={"type": "json_schema", "json_schema": {"schema": format.value}} if format else None,
            arguments=self.chat_template_kwargs,
            reasoning=self._thinks(service),
            reasoning_effort=self.output_config.effort,
            continue_final_message=messages[-1]["role"] == "assistant",
        )
        format_field = "output_config.format" if self.output_config.format else "output_format"

        def prepare(messages: list[Json]) -> ChatPrompt:
            return prepared(service, replace(request, messages=messages), tools, "messages", format_field)

        return (self.context_management or ContextManagement()).prompt(messages, prepare)

    def _thinks(self, service: Service) -> bool:
        """Off unless someone asks, because a client that did not ask expects the first block to be text."""
        if self.thinking:
            if self.thinking.type == "enabled" and self.thinking.budget_tokens is None:
                raise invalid("thinking.budget_tokens", "is required")
            return self.thinking.type != "disabled"
        chat = service.settings.chat
        return bool(thinks(ChatRequest((), arguments=self.chat_template_kwargs), chat.reasoning, chat.arguments))

    def _choice(self, tools: MessagesTools) -> str | Json:
        choice = self.tool_choice
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return tools.chosen(choice.name, "tool_choice.name")

    def _as_chat(self, tools: MessagesTools) -> list[Json]:
        transcript = Transcript()
        blocks = _blocks(self.system, "system", "system").values()
        texts = [block.text for block in blocks if isinstance(block, _TextBlock)]
        if system := _BILLING.sub("", "\n".join(texts)):
            transcript.say("system", system)
        contents = [_blocks(one.content, f"messages[{at}].content", one.role) for at, one in enumerate(self.messages)]
        uses: dict[str, _HostedUse | None] = {
            block.tool_use_id: None for one in contents for block in one.values() if isinstance(block, _HostedResult)
        }
        for message, content in zip(self.messages, contents, strict=True):
            _add(transcript, tools, message.role, content, uses)
        if not (messages := transcript.messages()):
            raise invalid("messages", "has nothing that can be shown to the model")
        last, place = messages[-1], f"messages[{len(self.messages) - 1}]"
        if "tool_calls" in last:
            raise invalid(place, "a tool_use block needs a tool_result block in the next message")
        if last["role"] == "assistant" and len(messages) == 1:
            raise invalid(place, "the assistant's message cannot be continued, because no other comes before it")
        return messages


def _blocks(content: Content, place: str, role: str) -> dict[str, _ContentBlock]:
    """By their places."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    found: dict[str, _ContentBlock] = {}
    for at, block in enumerate(blocks):
        kind, where = block.get("type"), f"{place}[{at}]"
        if kind in _UNREADABLE:
            log.warning("a block of type %r cannot be read here, and is left out", kind)
        elif role != "system" and isinstance(kind, str) and kind.endswith("_tool_result"):
            found[where] = _HostedResult.parse(block, where)
        else:
            found[where] = typed(block, where, _BLOCKS[role])
    return found


def _pieces(blocks: Mapping[str, _ContentBlock]) -> list[TextOrImage]:
    return [
        block.image(place) if isinstance(block, _ImageBlock) else block.text
        for place, block in blocks.items()
        if isinstance(block, _TextBlock | _Document | _SearchResult | _ToolReference | _ImageBlock)
    ]


def _add(
    transcript: Transcript,
    tools: MessagesTools,
    role: str,
    blocks: Mapping[str, _ContentBlock],
    uses: dict[str, _HostedUse | None],
) -> None:
    """Add a message. A hosted tool's call, or a summary, divides it in two.

    `uses` has the id of each hosted result in the chat. Its call is kept there, and is shown where the result stands.
    """
    unsaid: dict[str, _ContentBlock] = {}
    is_divided = False
    for place, block in blocks.items():
        unsaid[place] = block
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
        elif isinstance(block, _ToolChange):
            block.apply_to(tools, place)
        elif isinstance(block, _HostedUse) and block.id in uses:
            uses[block.id] = block
        elif isinstance(block, _HostedUse | _HostedResult):
            if any(pieces := _pieces(unsaid)):
                transcript.say(role, *pieces)
            transcript.hosted_call(*_hosted_call(block, uses))
            unsaid, is_divided = {}, True
        elif isinstance(block, _Compaction) and block.content:
            transcript.summarize(block.content)
            for at, change in enumerate(block.tool_changes):
                typed(change, where := f"{place}.tool_changes[{at}]", _CHANGES).apply_to(tools, where)
            unsaid, is_divided = {}, True
    has_other = any(isinstance(one, _ToolResult | _HostedUse | _ToolChange | _Compaction) for one in unsaid.values())
    if any(pieces := _pieces(unsaid)) or not (is_divided or has_other):
        transcript.say(role, *pieces)


def _hosted_call(block: _HostedUse | _HostedResult, uses: Mapping[str, _HostedUse | None]) -> tuple[str, str, Any, Any]:
    """The id, name, arguments and result of a hosted call, of which the chat may lack either half."""
    if isinstance(block, _HostedUse):
        return block.id, block.name, block.input, ""
    if use := uses[block.tool_use_id]:
        return use.id, use.name, use.input, block.content
    return block.tool_use_id, str(block.type).removesuffix("_tool_result"), None, block.content


class MessagesFields(PromptFields):
    max_tokens: Count
    temperature: Share | None = None
    stop_sequences: Texts = []
