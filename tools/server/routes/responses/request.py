"""A request to OpenAI's Responses API, as a chat."""

import logging
from bisect import bisect_left
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.request import Effort

from ...body import Fields, Integer
from ...errors import HttpError, Json, invalid
from ...options import GenerationFields, Stop
from ...service import Service
from ..openai import PenaltyRange, StreamOptions, TemperatureRange
from ..transcript import Typed, prepared, typed, without_reasoning
from .items import History
from .store import ResponseStore
from .tools import ResponsesTools

log = logging.getLogger("pyllama.server")

Detail = Literal["auto", "concise", "detailed"]
_ClientMetadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    # Of things that no reply has here.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class _SchemaFormat(Typed):
    name: str = ""
    value: Any = Field(alias="schema")
    description: str | None = None
    strict: bool = False


class _TextOptions(Fields):
    format: Json = {"type": "text"}
    verbosity: Literal["low", "medium", "high"] | None = None

    def response_format(self) -> Json:
        kinds = dict.fromkeys(("text", "json_object"), Typed) | {"json_schema": _SchemaFormat}
        format = typed(self.format, "text.format", kinds)
        if isinstance(format, _SchemaFormat):
            return {"type": "json_schema", "json_schema": {"schema": format.value, "strict": format.strict}}
        return {"type": format.type}


class _ReasoningOptions(Fields):
    effort: Effort | None = None
    summary: Detail | None = None
    generate_summary: Detail | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class _PromptCacheOptions(Fields):
    prewarm: bool = False
    comparison_response_id: Any = None
    mode: Any = None
    ttl: Any = None


class ResponsesFields(GenerationFields):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: Annotated[Integer, Field(ge=1, lt=2**31)] | None = None
    temperature: TemperatureRange | None = None
    presence_penalty: PenaltyRange | None = None
    frequency_penalty: PenaltyRange | None = None
    stop: Stop | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = Field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    include: list[Includable] = []
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    prompt_cache_options: _PromptCacheOptions = Field(default_factory=_PromptCacheOptions)
    chat_template_kwargs: Json = {}
    return_progress: bool = False
    background: bool = False
    context_management: Any = None
    conversation: Any = None
    moderation: Any = None
    prompt: Any = None
    # These change no result here.
    client_metadata: Any = None
    max_tool_calls: Integer | None = None  # it limits only hosted tools
    metadata: Annotated[_ClientMetadata, Field(max_length=16)] = {}
    prompt_cache_key: str | None = None
    prompt_cache_retention: Any = None
    safety_identifier: str | None = None
    service_tier: Any = None
    stream_options: StreamOptions | None = None
    user: str | None = None

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def items(self, store: ResponseStore) -> list[tuple[str, Json]]:
        """The whole conversation, each item after its place."""
        earlier = [] if self.previous_response_id is None else store.conversation(self.previous_response_id)
        if earlier is None:
            raise invalid("previous_response_id", f"the response {self.previous_response_id!r:.80} was not found")
        items = [("previous_response_id", item) for item in earlier]
        if isinstance(self.input, str):
            return [*items, ("input", {"role": "user", "content": self.input})]
        return items + [(f"input[{at}]", _resolved(one, f"input[{at}]", store)) for at, one in enumerate(self.input)]

    def chat_prompt(self, service: Service, items: list[tuple[str, Json]], tools: ResponsesTools) -> ChatPrompt:
        self.refuse("background", "conversation", "moderation", "prompt")
        if self.context_management:
            log.warning("context_management is ignored: a conversation is never compacted here")
        history = History(self.instructions, items, tools)
        if not (messages := history.messages()):
            raise invalid("input", "is required, and cannot be empty")
        if self.reasoning.context == "current_turn":
            start = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
            messages[:start], _ = without_reasoning(messages[:start], 0)
        request = ChatRequest(
            messages,
            tool_choice=tools.choose(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.response_format(),
            arguments=self.chat_template_kwargs,
            reasoning_effort=history.effort or self.reasoning.effort,
        )

        def starting_at(start: int) -> ChatPrompt:
            kept = [message for at, message in enumerate(messages) if at >= start or message["role"] == "system"]
            return prepared(service, replace(request, messages=kept), tools, "input", "text.format")

        def within(limit: int, start: int) -> ChatPrompt | None:
            try:
                return prompt if len((prompt := starting_at(start)).tokens) <= limit else None
            except HttpError as error:
                if "n_ctx" in error.details:  # its images alone are too long
                    return None
                raise

        limit = service.context.max_seq_len
        if self.truncation == "disabled":
            return starting_at(0)
        if whole := within(limit, 0):
            return whole
        limit -= min(self.max_output_tokens or limit, limit // 4)  # for the reply
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
        first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: bool(within(limit, at)))
        return starting_at(starts[first])

    def echo(self, service: Service) -> Json:
        """What a response repeats of its request."""
        same = """background instructions max_output_tokens max_tool_calls metadata parallel_tool_calls
            previous_response_id prompt_cache_key safety_identifier store tool_choice tools
            top_logprobs truncation user"""
        defaults = service.sampling
        return {name: getattr(self, name) for name in same.split()} | {
            "temperature": defaults.temp if self.temperature is None else self.temperature,
            "top_p": defaults.top_p if self.top_p is None else self.top_p,
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "text": {"format": self.text.format, "verbosity": self.text.verbosity or "medium"},
        }


def _resolved(item: Json, place: str, store: ResponseStore) -> Json:
    if item.get("type") != "item_reference" and (item.get("type") or "role" in item or "id" not in item):
        return item
    if not isinstance(item_id := item.get("id"), str) or (found := store.item(item_id)) is None:
        raise invalid(f"{place}.id", f"the item {item_id!r:.80} was not found")
    return found
