"""OpenAI's chat completions."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest, ReplyParser
from pyllama.common.chat.request import not_strict
from pyllama.common.generation import Job, Odds
from pyllama.common.logprobs import Logprobs

from ..body import Integer
from ..call import Call, Events, Outcome, Route, aside
from ..errors import Json, invalid
from ..options import Count, as_list
from ..reports import openai_error_event, spelled, was_cut
from ..service import Ask, Service
from .openai import Completing, Envelope

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatFields(Completing):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    functions: list[Json] = []
    function_call: str | Json | None = None
    response_format: Json | None = None
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    reasoning_effort: Effort | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    modalities: list[Literal["text"]] = []
    audio: Any = None
    moderation: Any = None
    web_search_options: Any = None
    # These change no result here.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    verbosity: Any = None

    def prompt(self, service: Service, as_markers: bool = False) -> ChatPrompt:
        self.refuse("audio", "moderation", "web_search_options")
        tools = self.tools or [{"type": "function", "function": function} for function in self.functions]
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, dict) and not self.tool_choice:
            choice = {"type": "function", "function": choice}
        request = ChatRequest(
            self.messages,
            tools,
            choice,
            self.parallel_tool_calls and not self.functions,
            self.response_format,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            parse_reasoning=self.reasoning_format != "none",
            continue_final_message=self._continues(service),
            lenient_tools=not_strict(tools),
        )
        return service.chat_prompt(with_effort(request, self.reasoning_effort), as_markers=as_markers)

    def _continues(self, service: Service) -> bool:
        """Unasked, only where it can be done: OpenAI takes any last message, and begins a new turn."""
        if self.continue_final_message is not None:
            return self.continue_final_message
        last = self.messages[-1] if len(self.messages) > 1 else {}
        is_open = last.get("role") == "assistant" and not (last.get("tool_calls") or last.get("function_call"))
        is_free = (self.response_format or {}).get("type", "text") == "text"
        return service.settings.chatting.prefill and self.add_generation_prompt and is_open and is_free


def with_effort(request: ChatRequest, effort: Effort | None) -> ChatRequest:
    if effort is None:
        return request
    if effort == "none":
        return replace(request, reasoning=False)
    return replace(request, arguments={"reasoning_effort": effort, **(request.arguments or {})})


class _Choice:
    def __init__(self, index: int, job: Job, parser: ReplyParser, odds: Logprobs, is_legacy: bool) -> None:
        self._index, self._job, self._parser, self._odds, self._is_legacy = index, job, parser, odds, is_legacy

    def part(self, odds: Sequence[Odds] | None = None, is_last: bool = False, **content: Json) -> Json:
        """`content` is a message or a delta."""
        logprobs = None if odds is None else {"content": self._odds.entries(odds), "refusal": None}
        shaped = {name: self._shaped(message) for name, message in content.items()}
        return {
            "index": self._index,
            **shaped,
            "logprobs": logprobs,
            "finish_reason": self._reason() if is_last else None,
        }

    def _shaped(self, message: Json) -> Json:
        if not self._is_legacy or "tool_calls" not in message:
            return message
        call = message.pop("tool_calls")[0]
        return message | {"function_call": call["function"]}

    def _reason(self) -> str:
        if was_cut(self._job):
            return "length"
        if "tool_calls" not in self._parser.message():
            return "stop"
        return "function_call" if self._is_legacy else "tool_calls"

    def whole(self) -> Json:
        job = self._job
        self._parser.push(job.reply.text, last=True)
        message = self._parser.message() | {"refusal": None}
        return self.part(None if job.request.odds is None else job.reply.odds, is_last=True, message=message)

    def deltas(self, text: str, odds: list[Odds], is_last: bool) -> list[Json]:
        """The odds go with the first."""
        deltas = self._parser.push(text, is_last) or [{"content": ""}] * bool(odds)
        parts = [self.part(None if at or not odds else odds, delta=delta) for at, delta in enumerate(deltas)]
        return [*parts, self.part(is_last=True, delta={})] if is_last else parts


def _prepare(call: Call) -> tuple[ChatFields, list[Job], list[_Choice]]:
    service, fields = call.service, ChatFields.parse(call.data)
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    prompt = fields.prompt(service)
    limits = (fields.max_completion_tokens, fields.max_tokens, fields.n_predict)
    ask = Ask.of_chat(prompt, "messages", next((n for n in limits if n is not None), None), as_list(fields.stop))
    jobs = service.jobs(
        fields, replace(ask, count=fields.n, odds=(fields.top_logprobs or 0) if fields.logprobs else None)
    )
    odds, is_legacy = Logprobs(service.vocab, spelled), bool(fields.functions) and not fields.tools
    return fields, jobs, [_Choice(index, job, prompt.parser(), odds, is_legacy) for index, job in enumerate(jobs)]


async def _events(call: Call, envelope: Envelope, jobs: list[Job], choices: list[_Choice]) -> AsyncIterator[bytes]:
    kind, begun = "chat.completion.chunk", set()
    async for index, chunk in call.stream(jobs):
        choice = choices[index]
        parts = [] if index in begun else [choice.part(delta={"role": "assistant", "content": ""})]
        parts += choice.deltas(chunk.text, chunk.odds, False) if chunk else choice.deltas("", [], True)
        begun.add(index)
        yield b"".join([envelope.chunk(kind, part) for part in parts])
    yield envelope.last(kind)


async def chat_completions(call: Call) -> Outcome:
    fields, jobs, choices = await aside(lambda: _prepare(call))
    envelope = Envelope("chatcmpl-", call.service.name, fields, jobs)
    if fields.stream:
        return Events(_events(call, envelope, jobs, choices), openai_error_event)
    await call.finish(jobs)
    return await aside(lambda: envelope.whole("chat.completion", [choice.whole() for choice in choices]))


async def apply_template(call: Call) -> Outcome:
    return await aside(lambda: {"prompt": ChatFields.parse(call.data).prompt(call.service, as_markers=True).text})


ROUTES = [
    Route("POST", "/v1/chat/completions /chat/completions", chat_completions),
    Route("POST", "/apply-template", apply_template),
]
