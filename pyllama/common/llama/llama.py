"""The Llama class: its model and context, its completions, its own sequence of tokens, and its embeddings."""

import logging
import math
import os
import random
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from pyllama.api.context import context_handle, llama_context, llama_free
from pyllama.api.model import llama_model, llama_model_free, model_handle
from pyllama.common import embedding
from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, Sight, choose_template, openai
from pyllama.common.chat.fields import Json
from pyllama.common.chat.tools import not_strict, with_functions
from pyllama.common.generation import Engine, GenerationParams, Job, ReplyChunk, Speculation
from pyllama.common.generation.params import build_sampler
from pyllama.common.generation.prompt import MediaCell, Prompt, PromptItem, has_media, require_text, text_only
from pyllama.common.hub.locate import hub_files, local_model
from pyllama.common.llama.calls import ChatCall, CompletionCall, GenerateCall, ReplyCall, SampleCall, TextOrTokens
from pyllama.common.llama.drafting import LlamaMultiTokenPrediction, speculation_by
from pyllama.common.llama.extras import LlamaState, TokenArray
from pyllama.common.llama.handlers import MTMDChatHandler
from pyllama.common.llama.keywords import takes
from pyllama.common.llama.loading import LlamaOptions, hub_options
from pyllama.common.llama.projecting import load_projector, offloads, projector_on_hub, projector_path
from pyllama.common.llama.results import LlamaCompletion, LlamaTextChoice
from pyllama.common.prompts import infill_prompt, raw_prompt
from pyllama.core.devices.context_size import Neighbours, file_bytes
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.memory.pages import common_length
from pyllama.core.model import Model
from pyllama.core.sampling.base import RANDOM_SEED, Sampler, finite, integer
from pyllama.core.sampling.candidates import Logits, whole_row
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, CancelledError, ContextFullError, HandleError
from pyllama.files import StrPath
from pyllama.ggml.buffer import reserve
from pyllama.ggml.types import Floats
from pyllama.runtime import constants as c
from pyllama.runtime.adapters import open_lora, set_loras
from pyllama.runtime.context import default_n_ctx, draft_params, open_context, open_draft_context
from pyllama.runtime.model import chat_template, open_model, open_mtp_layer, scalar_metadata
from pyllama.runtime.offload import budget_of
from pyllama.runtime.params import check_params, checked_path, llama_context_params
from pyllama.runtime.state import get_state, set_state

log = logging.getLogger(__name__)

_COMPLETION_ORDER = """prompt suffix max_tokens temperature top_p min_p typical_p logprobs echo stop frequency_penalty
    presence_penalty repeat_penalty top_k stream seed tfs_z mirostat_mode mirostat_tau mirostat_eta model
    stopping_criteria logits_processor grammar logit_bias"""
_CHAT_ORDER = """messages functions function_call tools tool_choice temperature top_p top_k min_p typical_p stream stop
    seed response_format max_tokens presence_penalty frequency_penalty repeat_penalty tfs_z mirostat_mode mirostat_tau
    mirostat_eta model logits_processor grammar logit_bias logprobs top_logprobs"""
_SAMPLE_ORDER = """top_k top_p min_p typical_p temp repeat_penalty frequency_penalty presence_penalty tfs_z
    mirostat_mode mirostat_eta mirostat_tau penalize_nl logits_processor grammar idx"""
_GENERATE_ORDER = """tokens top_k top_p min_p typical_p temp repeat_penalty reset frequency_penalty presence_penalty
    tfs_z mirostat_mode mirostat_tau mirostat_eta penalize_nl logits_processor stopping_criteria grammar"""
# llama-cpp-python's names for the formats that llama.cpp names otherwise.
_FORMAT_NAMES = {
    "llama-2": "llama2-sys",
    "llama-3": "llama3",
    "qwen": "chatml",
    "chatml-function-calling": "chatml",
    "mistral-instruct": "mistral-v1",
}


class Llama:
    """A GGUF model, with the arguments and results of llama-cpp-python's class. Threads may share one."""

    @takes(LlamaOptions, "model_path")
    def __init__(self, options: LlamaOptions) -> None:
        self._options = options
        self.model_path, self.verbose = checked_path(options.model_path), options.verbose
        self.chat_format, self.chat_handler = options.chat_format, options.chat_handler
        self.last_n_tokens_size = options.last_n_tokens_size
        self.model_params, self.context_params = options.model_params(), options.context_params()
        self._model: Model | None = None
        self._engine: Engine | None = None
        self.n_threads, self.n_threads_batch = self.context_params.n_threads, self.context_params.n_threads_batch
        self.cache: object = None
        self.set_seed(options.seed)
        path, self._projector = local_model(self.model_path), projector_path(options)
        self._model = open_model(path, self.model_params, self._budget())
        self._model_handle = model_handle(self._model)
        self.metadata = dict(scalar_metadata(self._loaded.metadata))
        if not options.vocab_only:
            self._open_context()
        self._tokens: list[PromptItem] = []
        self._scored: list[PromptItem] = []  # the tokens that the rows of `scores` are for
        self._last: tuple[list[PromptItem], Logits] | None = None  # some tokens, and the logits of their last
        self._adapters = b""  # the fingerprint of those that the logits above were computed with
        self._sampling: tuple[str, list[PromptItem], Sampler] | None = None  # its arguments, and the tokens it has seen

    def _budget(self) -> ContextBudget:
        check_params(self.context_params, llama_context_params, {}, ())
        path = self._projector if offloads(self._options) else None
        return budget_of(self.context_params)._replace(
            has_mtp_layer=isinstance(self._options.draft_model, LlamaMultiTokenPrediction),
            reserved=os.path.getsize(path) * 3 // 2 if path and os.path.isfile(path) else 0,  # with a tile's program
        )

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: StrPath | None = None,
        **options: Any,
    ) -> Self:
        """`filename` may be a glob. Without one, the file is chosen or converted as by llama-cli's -hf.

        The repository's projector comes too, unless another is named or `mmproj_auto` is false.
        """
        if additional_files and not filename:
            raise ArgumentError("additional_files needs a filename")
        patterns = [filename, *(additional_files or ())] if filename else []
        known = {field.name: options[field.name] for field in fields(LlamaOptions) if field.name in options}
        path = hub_files(repo_id, patterns, local_dir, cache_dir, hub_options(LlamaOptions("", **known)))
        if found := projector_on_hub(LlamaOptions(path, **known), repo_id, bool(filename), local_dir, cache_dir):
            options["mmproj_path"] = found
        return cls(model_path=os.fspath(path), **options)

    def _default_n_ctx(self, draft_path: Path | None) -> int:
        options = self._options
        logits = 4 * self._loaded.hparams.n_vocab if options.logits_all else 0
        is_shared = options.embedding or isinstance(options.draft_model, str | os.PathLike | Llama)
        weights = file_bytes([self._projector, draft_path])
        if isinstance(options.draft_model, Llama):
            weights += options.draft_model._loaded.nbytes
        return default_n_ctx(self._loaded, self._budget(), Neighbours(weights, logits, bool(is_shared)))

    def _open_context(self) -> None:
        draft_path = self._draft_path()
        self.context_params.n_ctx = self.context_params.n_ctx or self._default_n_ctx(draft_path)
        ctx = open_context(self._loaded, self.context_params)
        self._context_handle = context_handle(ctx, self._model_handle)
        if self._options.lora_path:
            adapter = open_lora(self._loaded, self._options.lora_path)
            set_loras(ctx, [adapter], [self._options.lora_scale])
        path = self._projector
        vision = load_projector(self._options, path, self._loaded, self.n_threads_batch) if path else None
        self._engine = Engine(ctx, self._speculation(draft_path), vision=vision)
        self.n_batch = ctx.options.n_batch

    def _draft_path(self) -> Path | None:
        given = self._options.draft_model
        if isinstance(given, LlamaMultiTokenPrediction):
            return local_model(checked_path(given.path)) if given.path else None
        return local_model(checked_path(given)) if isinstance(given, str | os.PathLike) else None

    def _speculation(self, path: Path | None) -> Speculation:
        given, params = self._options.draft_model, self.context_params
        if isinstance(given, LlamaMultiTokenPrediction):
            return Speculation(given.num_pred_tokens, mtp_layer=open_mtp_layer(self._loaded, self.model_params, path))
        if isinstance(given, Llama):
            draft = given._loaded
        elif path:
            own = replace(self.model_params, kv_overrides=None)
            draft = open_model(path, own, budget_of(draft_params(params)), beside=self._loaded)
        else:
            return speculation_by(given, self._vocab)
        return Speculation(draft=open_draft_context(draft, self._loaded, params, self._options.n_ctx))

    def close(self) -> None:
        """Free the model. Replies that are under way are cancelled. It can be called again."""
        self.cancel()
        model, engine, self._model, self._engine = self._model, self._engine, None, None
        if engine:
            llama_free(self._context_handle)
        if model:
            llama_model_free(self._model_handle)

    def cancel(self) -> None:
        """From any thread: end every reply that is under way, within a micro-batch, even during its prompt."""
        if self._engine:
            self._engine.cancel_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the same file anew, with the settings that were changed since, and goes on from this seed."""
        changeable = ("chat_format", "chat_handler", "last_n_tokens_size")
        return vars(self._options) | {name: getattr(self, name) for name in changeable} | {"seed": self._seed}

    def __setstate__(self, options: dict[str, Any]) -> None:
        Llama.__init__(self, **options)

    @property
    def model(self) -> llama_model:
        """The handle, for the flat functions."""
        self._loaded  # noqa: B018 - raises if closed
        return self._model_handle

    @property
    def ctx(self) -> llama_context:
        """The handle, for the flat functions. Its sequences belong to this object."""
        self.engine  # noqa: B018 - raises if there is none
        return self._context_handle

    @property
    def engine(self) -> Engine:
        self._loaded.architecture  # noqa: B018 - raises if closed, or if only the vocabulary was loaded
        assert self._engine
        return self._engine

    @property
    def _loaded(self) -> Model:
        if self._model is None:
            raise HandleError("this Llama has been closed")
        return self._model

    @property
    def _vocab(self) -> Vocab:
        return self._loaded.vocab

    def n_ctx(self) -> int:
        return self._options.n_ctx if self._options.vocab_only else self.engine.context.options.n_ctx

    def n_embd(self) -> int:
        return self._loaded.hparams.n_embd

    def n_vocab(self) -> int:
        return len(self._vocab.texts)

    def token_bos(self) -> int:
        return self._vocab.bos

    def token_eos(self) -> int:
        return self._vocab.eos

    def token_nl(self) -> int:
        return self._vocab.newline

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = False) -> list[int]:
        return self._vocab.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """The tokens' pieces, joined. They do not depend on `prev_tokens`."""
        listed = list(tokens)
        text = b"".join([self._vocab.piece(token, special) for token in listed])
        return text.removeprefix(b" ") if listed[:1] == [self._vocab.bos] else text

    def tokenizer(self) -> "LlamaTokenizer":
        return LlamaTokenizer(self)

    tokenizer_ = property(tokenizer)

    def _prompt_tokens(self, prompt: TextOrTokens) -> list[int]:
        """Text gets BOS once, if the model wants it. Tokens are taken as they are."""
        vocab = self._vocab
        if not isinstance(prompt, str | bytes):
            if not hasattr(prompt, "__iter__"):
                raise ArgumentError(f"a prompt is text or a list of tokens, not {prompt!r:.60}")
            return [int(vocab.checked(token)) for token in prompt]
        return raw_prompt(self._loaded, prompt)

    def set_cache(self, cache: object) -> None:
        self.cache = cache
        log.info("set_cache has no effect: the context keeps recent prompts")

    def set_seed(self, seed: int | None) -> None:
        """Fix the series of replies from here on. None or -1 makes them random."""
        self._seed = _checked_seed(seed)

    def _next_seed(self, given: int | None) -> int:
        """A call's own seed is for that call alone. Otherwise each follows from the last, if this object has one."""
        if given is not None:
            return _checked_seed(given)
        if (seed := self._seed) != RANDOM_SEED:
            self._seed = seed = random.Random(seed).randint(0, 2**32) % RANDOM_SEED
        return seed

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

    def _answer(self, result: LlamaCompletion, is_streamed: bool) -> Any:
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
        left = self.engine.max_seq_len - len(self.engine.opening(tokens))
        if left < 1:
            advice = "; a larger n_ctx gives more room" if self.n_ctx() < self._loaded.hparams.n_ctx_train else ""
            raise ContextFullError(
                f"Requested tokens ({len(tokens)}) exceed context window of {self.engine.max_seq_len}{advice}"
            )
        asked = math.ceil(finite("max_tokens", call.max_tokens or 0))
        max_tokens = min(asked, left) if asked > 0 else left
        if chat and chat.constraint and call.grammar:
            raise ArgumentError("a grammar cannot be combined with tools or a response_format")
        budget = self._options.reasoning_budget if call.reasoning_budget is None else call.reasoning_budget
        seed, last_n = self._next_seed(call.seed), self.last_n_tokens_size
        params = replace(
            call.params(call.temperature, seed, last_n, lambda: text_only(self._follow(job))),
            max_tokens=max_tokens,
            stops=call.stops(),
            reasoning_budget=integer("reasoning_budget", budget),
            **more,
        )
        job: Job = self.engine.job(tokens, chat.applied_to(params) if chat else params)
        return job

    def _start_text(self, call: CompletionCall) -> LlamaCompletion:
        tokens = self._prompt_tokens(call.prompt)
        given = call.prompt if isinstance(call.prompt, str | bytes) else self.detokenize(tokens, special=True)
        text = given if isinstance(given, str) else given.decode(errors="replace")
        if call.suffix:
            tokens = infill_prompt(self._vocab, text, call.suffix, suffix_first=self._options.spm_infill)
        has_logprobs = call.logprobs is not None
        job = self._job(call, tokens, logprobs=call.logprobs, prompt_logprobs=has_logprobs and call.echo)
        choice = LlamaTextChoice(0, job, self._logprobs_format(), text, call.echo)
        return LlamaCompletion(call.model or self.model_path, choice)

    def _start_chat(self, call: ChatCall) -> LlamaCompletion:
        tools, choice = with_functions(call.tools, call.functions), call.tool_choice or call.function_call or "auto"
        request = ChatRequest(
            call.messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=call.parallel_tool_calls,
            response_format=call.response_format,
            arguments=call.chat_template_kwargs or {},
            reasoning_effort=call.reasoning_effort,
            lenient_tools=not_strict(tools),
        )
        template, images = self._template(with_tools=bool(tools)), self.engine.image_cache
        sight = Sight(images.vision, self.engine.max_seq_len, reads_files=True, cache=images) if images else None
        prompt = ChatFormat(self._vocab, template, sight=sight).prepare(request)
        logprobs = (call.top_logprobs or 0) if call.logprobs else None
        job = self._job(call, prompt.tokens, prompt, logprobs=logprobs)
        is_legacy = call.functions or (isinstance(choice, Mapping) and choice.get("type", "function") == "function")
        reply = openai.ChatChoice(0, job, self._logprobs_format(), prompt, "beside" if is_legacy else None)
        return LlamaCompletion(call.model or self.model_path, reply)

    def _logprobs_format(self) -> openai.LogprobsFormat:
        return openai.LogprobsFormat(self._vocab, lambda piece: piece.decode(errors="ignore"))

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

    def _finish(self, results: Sequence[LlamaCompletion]) -> list[Json]:
        self.engine.finish([result.job for result in results])
        if results:
            self._follow(results[-1].job)
        return [result.whole() for result in results]

    def _follow(self, job: Job) -> list[PromptItem]:
        """Make the job's evaluated tokens this object's own sequence."""
        self._tokens = job.tokens[: job.next_position]
        return self._tokens

    @property
    def n_tokens(self) -> int:
        """Setting it lower rewinds."""
        return len(self._tokens)

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        if not 0 <= count <= len(self._tokens):
            raise ArgumentError(f"n_tokens can be set from 0 to {len(self._tokens)}, not to {count}")
        self._tokens = self._tokens[:count]

    @property
    def input_ids(self) -> TokenArray:
        """With -1 for each token of an image."""
        return np.array(self.eval_tokens, np.int32)

    _input_ids = input_ids

    @cached_property
    def _table(self) -> Floats:
        return reserve(4 * self.n_ctx() * self.n_vocab()).view(np.float32).reshape(self.n_ctx(), -1)

    @property
    def scores(self) -> Floats:
        """(n_ctx, n_vocab). Under `logits_all` each evaluated token has its row, and otherwise the last."""
        if self._tokens:
            self._table[self.n_tokens - 1] = whole_row(self._evaluate(self._tokens))
        return self._table

    @property
    def _scores(self) -> Floats:
        return self.scores[: self.n_tokens]

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(-1 if isinstance(cell, MediaCell) else cell for cell in self._tokens)

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque(self._scores[0 if self._options.logits_all else -1 :].tolist())

    def reset(self) -> None:
        """Start a new sequence. What is cached stays, for any prompt that starts the same way."""
        self._tokens, self._sampling = [], None

    def eval(self, tokens: Sequence[int]) -> None:
        """Add tokens to the sequence."""
        if len(tokens):
            extended = [*self._tokens, *self._prompt_tokens(tokens)]
            self._evaluate(extended)
            self._tokens = extended

    def _history(self) -> list[int]:
        return text_only(self._tokens)

    def _sampler(self, call: SampleCall) -> Sampler:
        return build_sampler(call.params(call.temp, self._seed, self.last_n_tokens_size, self._history), self._vocab)

    def _evaluate(self, tokens: list[PromptItem]) -> Logits:
        """The logits that follow `tokens`."""
        if (adapters := self.engine.context.adapter_fingerprint) != self._adapters:
            self._adapters, self._scored, self._last = adapters, [], None
        keeps_all = self._options.logits_all
        first = common_length(self._scored, tokens) if keeps_all else len(tokens)
        if self._last and self._last[0] == tokens and first == len(tokens):
            return self._last[1]
        del self._scored[first:]
        if has_media(tokens[first + 1 :]):  # only an image's last token has logits, so the rows start there
            last = max(at for at, token in enumerate(tokens) if isinstance(token, MediaCell))
            self._table[first:last], self._scored, first = 0, tokens[:last], last
        self._last = None  # or logits that are on a device would be downloaded before the next overwrite them

        def on_logits(position: int, logits: Floats) -> None:
            if position == len(self._scored):
                self._table[position] = logits
                self._scored.append(tokens[position])

        start = min(first, len(tokens) - 1)
        params = GenerationParams(
            max_tokens=0, on_logits=on_logits if keeps_all else None, logits_from=start, returns_logits=True
        )
        [reply] = self.engine.run([(tokens, params)])
        if reply.logits is None:
            raise CancelledError("the evaluation was cancelled")
        self._last, reply.logits = (tokens, reply.logits), None
        return self._last[1]

    @takes(SampleCall, _SAMPLE_ORDER)
    def sample(self, call: SampleCall) -> int:
        """A token to follow the sequence, or its token `idx`. A sampler lasts while its own picks are evaluated."""
        tokens = self._tokens if call.idx is None else self._tokens[: call.idx + 1 or None]
        if not tokens:
            raise ArgumentError("there is nothing to sample from: call eval first")
        key = repr((vars(call) | {"idx": None}, self._seed))
        last = self._sampling
        sampler = last[2] if last and last[:2] == (key, tokens) else self._sampler(call)
        token = sampler.sample(self._evaluate(tokens))
        self._sampling = key, [*tokens, token], sampler
        return token

    @takes(GenerateCall, _GENERATE_ORDER)
    def generate(self, call: GenerateCall) -> Generator[int, Sequence[int] | None, None]:
        """Tokens without end, past any that ends generation. Tokens that are sent in follow the last one given."""
        sampler, should_stop = self._sampler(call), call.stop_rule()
        if call.reset:
            self.reset()
        added, epoch = list(call.tokens), self.engine.epoch
        while True:
            if self.engine.epoch != epoch:
                raise CancelledError("the generation was cancelled")
            self.eval(added)
            token = sampler.sample(self._evaluate(self._tokens))
            if should_stop and should_stop(self._history(), whole_row(self._evaluate(self._tokens))):
                return
            sent = yield token
            added = [token, *(() if sent is None else sent)]

    def save_state(self) -> LlamaState:
        """The sequence, with its cache."""
        tokens = self._tokens
        require_text(tokens, "save_state")
        if tokens:
            self._last = None  # so that the cache is sure to hold them
            self._evaluate(tokens)
        data = self.engine.export(tokens, lambda sequence, _: get_state(self.engine.context, sequence))
        scores = self._scores.copy() if self._options.logits_all else np.empty((0, self.n_vocab()), np.float32)
        return LlamaState(self.input_ids, scores, len(tokens), data, len(data), self._seed)

    def load_state(self, state: LlamaState) -> None:
        """State that is damaged, or from another model, raises and leaves the sequence as it was."""
        if not isinstance(state, LlamaState):
            raise ArgumentError(f"expected a LlamaState, but got {state!r:.60}")
        tokens = self._prompt_tokens(state.input_ids[: state.n_tokens].tolist())

        def load(sequence: int) -> list[int]:
            set_state(self.engine.context, state.llama_state, sequence)
            return tokens

        self.engine.restore(len(tokens), load)
        self._tokens, self._sampling = list(tokens), None
        if state.seed != RANDOM_SEED:  # a state with no seed leaves this object's
            self.set_seed(state.seed)

    @staticmethod
    def logits_to_logprobs(logits: Any, axis: int = -1) -> Floats:
        shifted = np.asarray(logits, np.float32) - np.max(logits, axis, keepdims=True).astype(np.float32)
        result: Floats = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        return result

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_length(list(a), list(b))

    def pooling_type(self) -> int:
        return int(self.engine.context.options.pooling)

    def _vectors(self, inputs: list[list[int]]) -> list[Floats]:
        vectors, options = embedding.embed(self.engine.context, inputs), self._options
        if options.embedding or options.pooling_type != c.LLAMA_POOLING_TYPE_UNSPECIFIED:
            return vectors
        return [vector.mean(axis=0) if vector.ndim > 1 else vector for vector in vectors]

    def _input_tokens(self, given: TextOrTokens, truncate: bool) -> list[int]:
        is_text = isinstance(given, str | bytes)
        tokens = self._vocab.tokenize(given, True, True) if is_text else self._prompt_tokens(given)  # type: ignore[arg-type]
        kept = embedding.truncated(self.engine.context, tokens) if truncate else tokens
        if len(kept) < len(tokens):
            log.warning("an input of %d tokens is cut to %d; truncate=False refuses it instead", len(tokens), len(kept))
        return kept

    def embed(
        self,
        input: TextOrTokens | Sequence[TextOrTokens],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """A list of floats for each input or, with no pooling, for each of its tokens. One input gives one result."""
        is_single = _is_single(input)
        inputs = [self._input_tokens(one, truncate) for one in ([input] if is_single else input)]  # type: ignore[arg-type]
        vectors = self._vectors(inputs)
        results = [(embedding.normalize(vector, 2) if normalize else vector).tolist() for vector in vectors]
        result = results[0] if is_single else results
        return (result, sum(map(len, inputs))) if return_count else result

    def create_embedding(
        self, input: TextOrTokens | Sequence[TextOrTokens], model: str | None = None, truncate: bool = False
    ) -> Json:
        """A generative model that was opened without `embedding` gives the mean over each input's tokens."""
        inputs = [input] if _is_single(input) else input
        vectors, count = self.embed(inputs, truncate=truncate, return_count=True)  # type: ignore[arg-type]
        return openai.embeddings(self.model_path if model is None else model, vectors, count)

    def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        """A reranking model's score for each document. Higher is more relevant."""
        return embedding.rerank(self.engine.context, query, documents)

    def hidden_states(self, prompt: TextOrTokens, layer: int = -1) -> Floats:
        """(tokens, n_embd). As in transformers, 0 is the embedding, i follows block i, and the last is normalized."""
        tokens = self._input_tokens(prompt, truncate=False)
        return embedding.hidden_states(self.engine.context, tokens, [layer])[0]


class LlamaTokenizer:
    def __init__(self, llama: Llama) -> None:
        self.tokenize, self.detokenize = llama.tokenize, llama.detokenize

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text, add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


def _is_single(given: object) -> bool:
    if isinstance(given, str | bytes):
        return True
    if not isinstance(given, Sequence | np.ndarray):
        raise ArgumentError(f"the input must be text or a list, not {given!r:.60}")
    return len(given) > 0 and isinstance(given[0], int | np.integer)


def _several(items: Any, options: Json) -> list[Any]:
    if isinstance(items, str | bytes) or options.get("stream"):
        raise ArgumentError("a batch takes a list, and cannot be streamed")
    return list(items)


def _checked_seed(seed: int | None) -> int:
    return RANDOM_SEED if seed is None else integer("the seed", seed) & 0xFFFFFFFF
