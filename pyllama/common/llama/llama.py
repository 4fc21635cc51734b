"""The Llama class, and its completions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, choose_template
from pyllama.common.chat.request import not_strict
from pyllama.common.generation import GenerationParams, Job, ReplyChunk
from pyllama.common.generation.prompt import Cell, Prompt, text_only
from pyllama.common.llama.calls import ChatCall, CompletionCall, Json, ReplyCall, TextOrTokens
from pyllama.common.llama.embedding import Embedding
from pyllama.common.llama.handlers import MTMDChatHandler
from pyllama.common.llama.keywords import takes
from pyllama.common.llama.results import ChatResult, TextResult
from pyllama.common.llama.stepping import Stepping
from pyllama.common.prompts import infill_prompt
from pyllama.core.sampling.base import finite, integer
from pyllama.errors import ArgumentError, CancelledError, ContextFullError
from pyllama.ggml.types import Floats
from pyllama.runtime.model import chat_template

_COMPLETION_ORDER = """prompt suffix max_tokens temperature top_p min_p typical_p logprobs echo stop frequency_penalty
    presence_penalty repeat_penalty top_k stream seed tfs_z mirostat_mode mirostat_tau mirostat_eta model
    stopping_criteria logits_processor grammar logit_bias"""
_CHAT_ORDER = """messages functions function_call tools tool_choice temperature top_p top_k min_p typical_p stream stop
    seed response_format max_tokens presence_penalty frequency_penalty repeat_penalty tfs_z mirostat_mode mirostat_tau
    mirostat_eta model logits_processor grammar logit_bias logprobs top_logprobs"""
# llama-cpp-python's names for the formats that llama.cpp names otherwise.
_FORMAT_NAMES = {
    "llama-2": "llama2-sys",
    "llama-3": "llama3",
    "qwen": "chatml",
    "chatml-function-calling": "chatml",
    "mistral-instruct": "mistral-v1",
}


class Llama(Stepping, Embedding):
    """A GGUF model, with the arguments and results of llama-cpp-python's class. Threads may share one."""

    @takes(CompletionCall, _COMPLETION_ORDER)
    def create_completion(self, call: CompletionCall) -> Any:
        """A dict or, with `stream`, an iterator of them."""
        return self._answer(self._start_text(call), call.stream)

    @takes(CompletionCall, _COMPLETION_ORDER)
    def __call__(self, call: CompletionCall) -> Any:
        """As `create_completion`, which a subclass may have replaced."""
        return self.create_completion(**call.keywords())

    @takes(ChatCall, _CHAT_ORDER)
    def create_chat_completion(self, call: ChatCall) -> Any:
        """A dict or, with `stream`, an iterator of them."""
        if self.chat_handler:
            return self.chat_handler(llama=self, **call.keywords())
        return self._answer_for(None, call)

    def _answer_for(self, handler: MTMDChatHandler | None, call: ChatCall) -> Any:
        if handler and handler.clip_model_path != getattr(self._options.chat_handler, "clip_model_path", None):
            raise ArgumentError("a handler's projector is loaded with the model: give it to Llama() as chat_handler")
        return self._answer(self._start_chat(call), call.stream)

    def _answer(self, result: TextResult | ChatResult, is_streamed: bool) -> Any:
        return result.streamed(self._chunks(result.job)) if is_streamed else self._finish([result])[0]

    def create_chat_completion_openai_v1(self, *args: Any, **options: Any) -> Any:
        """As `create_chat_completion`, but in the classes of the openai package, which must be installed."""
        from openai.types.chat import ChatCompletion, ChatCompletionChunk

        result = self.create_chat_completion(*args, **options)
        # Not validated, as they know of no "cancelled".
        if isinstance(result, Mapping):
            return ChatCompletion.model_construct(**result)
        return (ChatCompletionChunk.model_construct(**chunk) for chunk in result)

    def create_completions(self, prompts: Sequence[TextOrTokens], **options: Any) -> list[Json]:
        """Generate for many prompts as one batch. Each result is what `create_completion` would give."""
        calls = [self._completion_call(prompt, **options) for prompt in _several(prompts, options)]
        return self._finish([self._start_text(call) for call in calls])

    def create_chat_completions(self, chats: Sequence[Sequence[Mapping[str, Any]]], **options: Any) -> list[Json]:
        """Answer many conversations as one batch."""
        calls = [self._chat_call(messages, **options) for messages in _several(chats, options)]
        return self._finish([self._start_chat(call) for call in calls])

    def prompt_logprobs(self, prompt: TextOrTokens) -> Floats:
        """The natural logarithm of each token's probability given those before it. The first token has none."""
        [reply] = self.engine.run([(self._prompt_tokens(prompt), GenerationParams(max_tokens=0, prompt_logprobs=True))])
        if reply.finish_reason == "cancelled":
            raise CancelledError("reading the prompt was cancelled")
        return np.array([one.logprob for one in reply.prompt_logprobs], np.float32)

    @takes(CompletionCall, "prompt")
    def _completion_call(self, call: CompletionCall) -> CompletionCall:
        return call

    @takes(ChatCall, "messages")
    def _chat_call(self, call: ChatCall) -> ChatCall:
        return call

    def _job(self, call: ReplyCall, tokens: Prompt, chat: ChatPrompt | None = None, **more: Any) -> Job:
        room = self.engine.max_seq_len - len(self.engine.opening(tokens))
        if room < 1:
            advice = "; a larger n_ctx gives more room" if self.n_ctx() < self._loaded.hparams.n_ctx_train else ""
            raise ContextFullError(
                f"Requested tokens ({len(tokens)}) exceed context window of {self.engine.max_seq_len}{advice}"
            )
        asked = math.ceil(finite("max_tokens", call.max_tokens or 0))
        most = min(asked, room) if asked > 0 else room
        if chat and chat.constraint and call.grammar:
            raise ArgumentError("a grammar cannot be combined with tools or a response_format")
        budget = self._options.reasoning_budget if call.reasoning_budget is None else call.reasoning_budget
        seed, last_n = self._next_seed(call.seed), self.last_n_tokens_size
        params = replace(
            call.params(call.temperature, seed, last_n, lambda: text_only(self._follow(job))),
            max_tokens=most,
            stops=call.stops(),
            reasoning_budget=integer("reasoning_budget", budget),
            **more,
        )
        job: Job = self.engine.job(tokens, chat.applied_to(params) if chat else params)
        return job

    def _start_text(self, call: CompletionCall) -> TextResult:
        tokens = self._prompt_tokens(call.prompt)
        given = call.prompt if isinstance(call.prompt, str | bytes) else self.detokenize(tokens, special=True)
        text = given if isinstance(given, str) else given.decode(errors="replace")
        if call.suffix:
            tokens = infill_prompt(self._vocab, text, call.suffix, suffix_first=self._options.spm_infill)
        has_logprobs = call.logprobs is not None
        job = self._job(call, tokens, logprobs=call.logprobs, prompt_logprobs=has_logprobs and call.echo)
        return TextResult(call.model or self.model_path, self._vocab, job, text, call.echo)

    def _start_chat(self, call: ChatCall) -> ChatResult:
        tools = [*(call.tools or ()), *({"type": "function", "function": one} for one in call.functions or ())]
        choice = call.tool_choice or call.function_call or "auto"
        if isinstance(choice, Mapping) and "function" not in choice:
            choice = {"type": "function", "function": choice}
        request = ChatRequest(
            call.messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=call.parallel_tool_calls,
            response_format=call.response_format,
            arguments=call.chat_template_kwargs or {},
            lenient_tools=not_strict(tools),
        )
        prompt = ChatFormat(self._vocab, self._template(with_tools=bool(tools)), sight=self._sight).prepare(request)
        logprobs = (call.top_logprobs or 0) if call.logprobs else None
        job = self._job(call, prompt.tokens, prompt, logprobs=logprobs)
        is_legacy = bool(call.functions) or isinstance(choice, Mapping)
        return ChatResult(call.model or self.model_path, self._vocab, job, prompt.parser(), is_legacy)

    def _template(self, with_tools: bool) -> str:
        given = self.chat_format or None
        if isinstance(handler := self.chat_handler, MTMDChatHandler):  # as in llama-cpp-python, it outranks chat_format
            given = None if chat_template(self._loaded, None) else handler.template
        if given == "chat_template.default":
            given = None
        elif given and given.startswith("chat_template."):  # another of the model's own
            given = chat_template(self._loaded, given.partition(".")[2]) or given
        return choose_template(self._loaded, given and _FORMAT_NAMES.get(given, given), with_tools)

    def _chunks(self, job: Job) -> Iterator[ReplyChunk]:
        try:
            with closing(self.engine.stream(job)) as chunks:
                for chunk in chunks:
                    self._follow(job)
                    yield chunk
        finally:
            self._follow(job)

    def _finish(self, results: Sequence[TextResult | ChatResult]) -> list[Json]:
        self.engine.finish([result.job for result in results])
        if results:
            self._follow(results[-1].job)
        return [result.whole() for result in results]

    def _follow(self, job: Job) -> list[Cell]:
        """Make the job's evaluated tokens this object's own sequence."""
        self._tokens = job.tokens[: job.next_position]
        return self._tokens


def _several(items: Any, options: Json) -> list[Any]:
    if isinstance(items, str | bytes) or options.get("stream"):
        raise ArgumentError("a batch takes a list, and cannot be streamed")
    return list(items)
