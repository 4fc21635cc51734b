"""OpenAI's chat completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from pyllama.common.chat import ChatPrompt, ChatRequest
from pyllama.common.chat.openai import ChatChoice, LogprobsFormat
from pyllama.common.chat.request import Effort
from pyllama.common.chat.tools import leave_out, not_strict, with_functions

from ..body import Integer
from ..call import Call, PreparedReply, generating, in_thread
from ..errors import Json, invalid
from ..options import Count
from ..service import Service
from .openai import OpenAiFields, prepared_reply
from .reports import input_tokens, spelled


class ChatFields(OpenAiFields):
    """The body of a request to /v1/chat/completions."""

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
        self.refuse("audio", "moderation")
        if self.web_search_options is not None:
            leave_out("web_search")
        tools = with_functions(self.tools, self.functions)
        request = ChatRequest(
            self.messages,
            tools,
            self.tool_choice or self.function_call,
            self.parallel_tool_calls and not self.functions,
            self.response_format,
            self.chat_template_kwargs,
            self.add_generation_prompt,
            reasoning_effort=self.reasoning_effort,
            parse_reasoning=self.reasoning_format != "none",
            continue_final_message=self._continues(service),
            lenient_tools=not_strict(tools),
        )
        return service.chat_prompt(request, as_markers=as_markers)

    def _continues(self, service: Service) -> bool:
        """Unasked, only where it can be done: OpenAI takes any last message, and begins a new turn."""
        if self.continue_final_message is not None:
            return self.continue_final_message
        last = self.messages[-1] if len(self.messages) > 1 else {}
        is_open = last.get("role") == "assistant" and not (last.get("tool_calls") or last.get("function_call"))
        is_free = (self.response_format or {}).get("type", "text") == "text"
        return service.settings.chat.prefill and self.add_generation_prompt and is_open and is_free


@generating
def complete(call: Call) -> PreparedReply:
    service, fields = call.service, ChatFields.parse(call.data)
    if fields.top_logprobs and not fields.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    prompt = fields.prompt(service)
    limits = (fields.max_completion_tokens, fields.max_tokens, fields.n_predict)
    params = service.params(fields, next((n for n in limits if n is not None), None), fields.stop, prompt)
    params = replace(params, logprobs=(fields.top_logprobs or 0) if fields.logprobs else None)
    jobs = service.jobs(fields, [prompt.tokens], params, "messages", fields.n)
    format, legacy = LogprobsFormat(service.vocab, spelled), fields.functions and not fields.tools
    choices = [ChatChoice(*one, format, prompt, "instead" if legacy else None) for one in enumerate(jobs)]
    return prepared_reply(call, fields, choices)


@in_thread
def count_tokens(call: Call) -> Json:
    return input_tokens(ChatFields.parse(call.data).prompt(call.service))


@in_thread
def apply_template(call: Call) -> Json:
    return {"prompt": ChatFields.parse(call.data).prompt(call.service, as_markers=True).text}
