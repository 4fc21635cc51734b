"""The loaded model, and how a request's fields become its jobs."""

import asyncio
import copy
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, choose_template
from pyllama.common.chat.request import with_defaults
from pyllama.common.generation import GenerationParams, Job
from pyllama.common.generation.params import StopRule
from pyllama.common.generation.prompt import Prompt, has_media
from pyllama.common.sampling import SamplingOptions
from pyllama.core.adapters import Adapters, Lora
from pyllama.core.sampling.base import RANDOM_SEED
from pyllama.errors import ArgumentError, ContextFullError, LlamaError

from .errors import HttpError, invalid
from .images import ImageGate, RequestImages, image_parts, require_few
from .options import GenerationFields, LoraScale, as_list
from .settings import Settings
from .worker import Worker

# For one request, over all its replies.
MAX_JOBS = 1024
_MAX_LOGPROBS = 1_000_000
_MAX_BIASES = 1_000_000
_MAX_PROMPT_TOKENS = 10_000_000


class Task(NamedTuple):
    """What is reported of a job, and its params do not say."""

    id: int
    switches: dict[str, bool | int]


class Service:
    """The loaded model, as one client sees it. Nothing here decodes, so any thread may call it.

    `loras` has each adapter's path.
    """

    def __init__(self, worker: Worker, settings: Settings, loras: list[tuple[str, Lora]]) -> None:
        self.context, self.worker, self.settings, self.loras = worker.engine.context, worker, settings, loras
        self.engine, self.model, self.vocab = worker.engine, self.context.model, worker.engine.vocab
        self.name, self.started = settings.names[0], int(time.time())
        self.sampling = settings.defaults.sampling or SamplingOptions()
        self.adapters = self.context.adapters  # for requests from now on that name none
        self.tasks: WeakKeyDictionary[Job, Task] = WeakKeyDictionary()
        self._task_ids = itertools.count()
        self.image_gate = ImageGate(self.engine.image_cache, settings.media_folder) if self.engine.image_cache else None
        self.long_input = asyncio.Lock()  # for embedding a text of several micro-batches, which has a cache to itself
        self.client = ""  # a digest of the API key, if the server has keys
        self._views = {self.client: self}

    def for_client(self, client: str) -> "Service":
        """The same model and engine, with that client's own cached prompts and default adapters."""
        if client not in self._views:
            view = self._views[client] = copy.copy(self)
            view.client = client
        return self._views[client]

    @cached_property
    def template(self) -> str:
        return choose_template(self.model, self.settings.chat.template)

    def require_generation(self) -> None:
        if not self.model.architecture.generates:
            raise self.model.architecture.cannot_generate()

    @contextmanager
    def request_images(self, field: str, as_markers: bool = False) -> Iterator[RequestImages | None]:
        """Give the image loader for one request, whose images `field` holds. None without a projector."""
        gate = self.image_gate
        try:
            yield RequestImages(gate, self.client, self.engine.max_seq_len, as_markers) if gate else None
        except ContextFullError as error:
            raise self._too_long(field, str(error)) from None

    def chat_prompt(self, request: ChatRequest, field: str = "messages", as_markers: bool = False) -> ChatPrompt:
        """Render and tokenize a chat, with the server's defaults where the request is silent."""
        self.require_generation()
        require_few([place for place, _ in image_parts(request.messages)])
        chat = self.settings.chat
        parses = request.parse_reasoning and chat.parse_reasoning
        has_own = request.tools and chat.template is None and "tokenizer.chat_template.tool_use" in self.model.metadata
        template = choose_template(self.model, None, with_tools=True) if has_own else self.template
        request = replace(with_defaults(request, chat.reasoning, chat.arguments), parse_reasoning=parses)
        try:
            with self.request_images(field, as_markers) as loader:
                return ChatFormat(self.vocab, template, chat.special_in_messages, loader).prepare(request)
        except ArgumentError as error:
            error.field = error.field and re.sub("^arguments", "chat_template_kwargs", error.field)
            raise

    def adapters_for(self, scales: list[LoraScale] | None, field: str = "lora") -> Adapters:
        """The adapters at a request's scales, or else the defaults. One that is not in `scales` is off."""
        if scales is None:
            return self.adapters
        for at, one in enumerate(scales):
            if one.id >= len(self.loras):
                raise invalid(f"{field}[{at}].id", f"there is no adapter {one.id}; the server has {len(self.loras)}")
            if abs(one.scale) > 1e6:
                raise invalid(f"{field}[{at}].scale", "must be from -1e6 to 1e6")
        by_id = {one.id: one.scale for one in scales}
        return replace(self.adapters, loras=tuple((self.loras[id][1], by_id[id]) for id in sorted(by_id) if by_id[id]))

    def params(
        self,
        fields: GenerationFields,
        max_tokens: int | None,
        stop: str | list[str] | None,
        chat: ChatPrompt | None = None,
    ) -> GenerationParams:
        """A request's params. A `max_tokens` that is None or negative stands for the server's limit."""
        self.require_generation()
        if fields.id_slot >= len(self.engine.slots.all):
            raise invalid("id_slot", f"the slots are 0 to {len(self.engine.slots.all) - 1}")
        params = fields.params(self.settings.defaults, self.vocab)
        if fields.constraint_field and chat and chat.constraint:
            raise invalid(fields.constraint_field, "cannot be combined with tools or a format")
        most, stops = -1 if max_tokens is None else max_tokens, [*as_list(stop), *params.stops]
        params = replace(
            params, max_tokens=most, stops=stops, adapters=self.adapters_for(fields.lora), owner=self.client
        )
        return chat.applied_to(params) if chat else params

    def jobs(
        self,
        fields: GenerationFields,
        prompts: Sequence[Prompt],
        params: GenerationParams,
        field: str,
        count: int = 1,
        logprobs_field: str = "top_logprobs",
        new_stop_rule: Callable[[], StopRule] | None = None,
    ) -> list[Job]:
        """`count` jobs for each prompt, with seeds in a row, within a request's limits. `field` has the prompts."""
        sampling, total = params.sampling or self.sampling, len(prompts) * count
        if not 1 <= total <= MAX_JOBS:
            raise invalid(field, f"a request is for 1 to {MAX_JOBS} replies, not {total}")
        for prompt in prompts:
            self.require_fit(prompt, field)
        _require_at_most(_MAX_PROMPT_TOKENS, sum(map(len, prompts)) * count, "prompt tokens", field)
        _require_at_most(_MAX_BIASES, len(sampling.logit_bias) * total, "biases", "logit_bias")
        most = self._max_tokens(prompts, params, count, logprobs_field)

        def own(prompt: Prompt, choice: int) -> GenerationParams:
            is_same = not choice or sampling.seed == RANDOM_SEED
            seeded = sampling if is_same else replace(sampling, seed=(sampling.seed + choice) % RANDOM_SEED)
            if (n_keep := params.n_keep) is not None:
                n_keep = min(len(prompt) if n_keep < 0 else n_keep, self.context.max_seq_len - 2)
                n_keep = max(n_keep, prompt[:1] == [self.vocab.bos])
            rule = new_stop_rule() if new_stop_rule else None
            logprobs = None if params.wrap_sampler else params.logprobs  # that sampler notes them instead
            return replace(params, sampling=seeded, max_tokens=most, n_keep=n_keep, stop_rule=rule, logprobs=logprobs)

        try:
            jobs = self.engine.jobs((prompt, own(prompt, choice)) for prompt in prompts for choice in range(count))
        except LlamaError as error:
            error.field = fields.constraint_field if error.field == "constraint" else error.field or field
            raise
        self.tasks.update({job: Task(next(self._task_ids), fields.switches()) for job in jobs})
        if self.image_gate and any(map(has_media, prompts)):
            self.image_gate.admit(jobs, prompts)
        return jobs

    def require_fit(self, tokens: Prompt, field: str) -> None:
        if len(tokens) > (max_seq_len := self.context.max_seq_len):
            counts = f"{len(tokens)} tokens > {max_seq_len} maximum, the context size"
            raise self._too_long(field, counts, n_prompt_tokens=len(tokens))

    def _too_long(self, field: str, counts: str, **details: int) -> HttpError:
        message = f"{field}: the prompt is too long: {counts}"
        return HttpError(
            400, message, field, type="exceed_context_size_error", **details, n_ctx=self.context.max_seq_len
        )

    def _max_tokens(self, prompts: Sequence[Prompt], params: GenerationParams, count: int, field: str) -> int:
        """Of each reply. One that asks for no limit still ends once it has its share of the logprobs."""
        most = min((n for n in (params.max_tokens, self.settings.defaults.max_tokens) if n >= 0), default=-1)
        if params.logprobs is None:
            return most
        width = (min(params.logprobs, len(self.vocab)) + 1) * count
        echoed, each = width * sum(map(len, prompts)) * params.prompt_logprobs, width * len(prompts)
        longest = most if most >= 0 else _MAX_LOGPROBS
        if params.n_keep is None:
            longest = min(longest, self.context.max_seq_len + 1 - min(len(self.engine.opening(one)) for one in prompts))
        _require_at_most(
            _MAX_LOGPROBS, echoed + each * (1 if params.max_tokens < 0 else longest), "probabilities", field
        )
        share = (_MAX_LOGPROBS - echoed) // each
        return share if share < longest else most


def _require_at_most(most: int, count: int, things: str, field: str) -> None:
    if count > most:
        raise invalid(field, f"the replies to one request can have {most} {things} in all, and these need {count}")
