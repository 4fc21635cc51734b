"""The loaded model, and how a request's fields become its jobs."""

import asyncio
import copy
import itertools
import re
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyllama.api.context import core_context, llama_context
from pyllama.common.chat import ChatFormat, ChatPrompt, ChatRequest, choose_template
from pyllama.common.generation import Job, Limits, Request
from pyllama.common.generation.media import has_images
from pyllama.common.sampling import SamplingOptions
from pyllama.core.adapters import Adapters, Lora
from pyllama.core.grammar import ConstrainedSampler, Constraint, GrammarSampler
from pyllama.core.sampling.base import RANDOM_SEED, Sampler
from pyllama.errors import ArgumentError, ContextFullError

from .errors import HttpError, blaming, invalid
from .images import Gallery, RequestSight, image_parts, require_few
from .options import Generating, LoraScale
from .settings import Settings
from .worker import Worker

# For one request, over all its replies.
MAX_JOBS = 1024
_MAX_ODDS = 1_000_000
_MAX_BIASES = 1_000_000
_MAX_PROMPT_TOKENS = 10_000_000


@dataclass(frozen=True)
class Ask:
    """What a route wants generated, beyond the common fields."""

    prompts: Sequence[list[int]]
    field: str  # that holds them, for errors
    max_tokens: int | None = None  # None or negative for the server's limit
    stops: Sequence[str] = ()
    count: int = 1  # replies to each prompt
    constraint: Constraint | None = None
    shown: Container[int] = ()
    odds: int | None = None
    odds_field: str = "top_logprobs"
    prompt_odds: bool = False
    adjust: Callable[[Request], Request] | None = None  # given each reply's request, last of all

    @classmethod
    def of_chat(cls, prompt: ChatPrompt, field: str, max_tokens: int | None, stops: Sequence[str] = ()) -> "Ask":
        stops = [*stops, *prompt.stops]
        return cls([prompt.tokens], field, max_tokens, stops, constraint=prompt.constraint, shown=prompt.shown)


class Task(NamedTuple):
    """What is reported of a job, and its request does not say."""

    id: int
    sampling: SamplingOptions
    switches: dict[str, bool | int]


class Service:
    """The loaded model, as one client sees it. Nothing here decodes, so any thread may call it.

    `loras` has each adapter's path.
    """

    def __init__(self, ctx: llama_context, worker: Worker, settings: Settings, loras: list[tuple[str, Lora]]) -> None:
        self.ctx, self.context, self.worker, self.settings, self.loras = ctx, core_context(ctx), worker, settings, loras
        self.engine, self.model, self.vocab = worker.engine, self.context.model, worker.engine.vocab
        self.name, self.started = settings.names[0], int(time.time())
        self.adapters = self.context.adapters  # for requests from now on that name none
        self.tasks: WeakKeyDictionary[Job, Task] = WeakKeyDictionary()
        self._task_ids = itertools.count()
        self.gallery = Gallery(self.engine.vision, settings.media_folder) if self.engine.vision else None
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
        return choose_template(self.model, self.settings.chatting.template)

    def require_generation(self) -> None:
        if not self.model.architecture.generates:
            raise self.model.architecture.cannot_generate()

    @contextmanager
    def seeing(self, field: str, as_markers: bool = False) -> Iterator[RequestSight | None]:
        """For the images of one request, which `field` holds. None if the model does not see."""
        try:
            yield RequestSight(self.gallery, self.client, self.context.room, as_markers) if self.gallery else None
        except ContextFullError as error:
            raise self._too_long(field, str(error).replace("the prompt has", "it has")) from None

    def chat_prompt(self, request: ChatRequest, field: str = "messages", as_markers: bool = False) -> ChatPrompt:
        """With the server's defaults where the request is silent."""
        self.require_generation()
        require_few([place for place, _ in image_parts(request.messages)])
        chatting = self.settings.chatting
        arguments = {**chatting.arguments, **(request.arguments or {})}
        reasoning = request.reasoning
        if reasoning is None:
            asked = (request.arguments or {}).get("enable_thinking", chatting.reasoning)
            asked = arguments.get("enable_thinking") if asked is None else asked
            reasoning = asked if isinstance(asked, bool) else None
        parses = request.parse_reasoning and chatting.parse_reasoning
        has_own = (
            request.tools and chatting.template is None and "tokenizer.chat_template.tool_use" in self.model.metadata
        )
        template = choose_template(self.model, None, with_tools=True) if has_own else self.template
        request = replace(request, arguments=arguments, reasoning=reasoning, parse_reasoning=parses)
        try:
            with self.seeing(field, as_markers) as sight:
                return ChatFormat(self.vocab, template, chatting.special_in_messages, sight).prepare(request)
        except ArgumentError as error:
            raise ArgumentError(re.sub("^arguments", "chat_template_kwargs", str(error))) from None

    def adapters_for(self, scales: list[LoraScale] | None, field: str = "lora") -> Adapters:
        """An adapter that is not in `scales` is off."""
        if scales is None:
            return self.adapters
        for at, one in enumerate(scales):
            if one.id >= len(self.loras):
                raise invalid(f"{field}[{at}].id", f"there is no adapter {one.id}; the server has {len(self.loras)}")
            if abs(one.scale) > 1e6:
                raise invalid(f"{field}[{at}].scale", "must be from -1e6 to 1e6")
        by_id = {one.id: one.scale for one in scales}
        return replace(self.adapters, loras=tuple((self.loras[id][1], by_id[id]) for id in sorted(by_id) if by_id[id]))

    def jobs(self, fields: Generating, ask: Ask) -> list[Job]:
        """Each prompt's replies in turn. Of a prompt's, each has the seed after the last one's."""
        self.require_generation()
        defaults = self.settings.replying
        if not 1 <= len(ask.prompts) * ask.count <= MAX_JOBS:
            raise invalid(ask.field, f"a request is for 1 to {MAX_JOBS} replies, not {len(ask.prompts) * ask.count}")
        if fields.id_slot >= len(self.engine.slots.all):
            raise invalid("id_slot", f"the slots are 0 to {len(self.engine.slots.all) - 1}")
        sampling, grammar = fields.sampling(defaults.sampling, self.vocab), self._grammar(fields, ask)
        for prompt in ask.prompts:
            self.require_room(prompt, ask.field)
        _require_at_most(_MAX_PROMPT_TOKENS, sum(map(len, ask.prompts)) * ask.count, "prompt tokens", ask.field)
        _require_at_most(_MAX_BIASES, len(sampling.logit_bias) * len(ask.prompts) * ask.count, "biases", "logit_bias")
        adapters, most, jobs = self.adapters_for(fields.lora), self._max_tokens(ask), []
        for prompt in ask.prompts:
            for choice in range(ask.count):
                request = Request(
                    prompt,
                    self._sampler(sampling, choice, prompt, grammar),
                    Limits(most, [*ask.stops, *defaults.stops], keep=self._keep(fields, prompt)),
                    range(len(self.vocab)) if defaults.shows_special else ask.shown,
                    ask.odds,
                    ask.prompt_odds,
                    adapters=adapters,
                    slot=fields.id_slot if fields.id_slot >= 0 else None,
                    reuses_cache=defaults.cache_prompt if fields.cache_prompt is None else fields.cache_prompt,
                    max_drafted=fields.max_drafted,
                    owner=self.client,
                )
                with blaming(ask.field):
                    jobs.append(self.engine.job(ask.adjust(request) if ask.adjust else request))
                self.tasks[jobs[-1]] = Task(next(self._task_ids), sampling, fields.switches())
        if self.gallery and any(map(has_images, ask.prompts)):
            self.gallery.admit(jobs, ask.prompts)
        return jobs

    def require_room(self, tokens: Sequence[int], field: str) -> None:
        if len(tokens) > (room := self.context.room):
            counts = f"{len(tokens)} tokens > {room} maximum, the context size"
            raise self._too_long(field, counts, n_prompt_tokens=len(tokens))

    def _too_long(self, field: str, counts: str, **details: int) -> HttpError:
        message = f"{field}: the prompt is too long: {counts}"
        return HttpError(400, message, field, type="exceed_context_size_error", **details, n_ctx=self.context.room)

    def _grammar(self, fields: Generating, ask: Ask) -> GrammarSampler | None:
        own = fields.constraint()
        if own and ask.constraint:
            raise invalid("grammar" if fields.grammar else "json_schema", "cannot be combined with tools or a format")
        constraint = own or ask.constraint or self.settings.replying.constraint
        with blaming("grammar" if fields.grammar else "json_schema") if own else nullcontext():
            return GrammarSampler(self.vocab, constraint) if constraint else None

    def _sampler(
        self, options: SamplingOptions, choice: int, prompt: list[int], rule: GrammarSampler | None
    ) -> Sampler:
        if choice and options.seed != RANDOM_SEED:
            options = replace(options, seed=(options.seed + choice) % RANDOM_SEED)
        chain = options.chain(self.vocab)
        for token in self.engine.history(prompt):
            chain.accept(token)
        return ConstrainedSampler(chain, rule.clone()) if rule else chain

    def _max_tokens(self, ask: Ask) -> int:
        """Of each reply. One that asks for no limit still ends once it has its share of the probabilities."""
        defaults = self.settings.replying
        most = min((n for n in (ask.max_tokens, defaults.max_tokens) if n is not None and n >= 0), default=-1)
        if ask.odds is None:
            return most
        width = (min(ask.odds, len(self.vocab)) + 1) * ask.count
        echoed, each = width * sum(map(len, ask.prompts)) * ask.prompt_odds, width * len(ask.prompts)
        longest = most if most >= 0 else _MAX_ODDS
        if defaults.keep is None:
            longest = min(longest, self.context.room + 1 - min(len(self.engine.opening(one)) for one in ask.prompts))
        is_open = ask.max_tokens is None or ask.max_tokens < 0
        _require_at_most(_MAX_ODDS, echoed + each * (1 if is_open else longest), "probabilities", ask.odds_field)
        share = (_MAX_ODDS - echoed) // each
        return share if share < longest else most

    def _keep(self, fields: Generating, prompt: list[int]) -> int | None:
        defaults = self.settings.replying
        keep = defaults.keep if fields.n_keep is None or defaults.keep is None else fields.n_keep
        if keep is not None:
            keep = max(min(len(prompt) if keep < 0 else keep, self.context.room - 2), prompt[:1] == [self.vocab.bos])
        return keep


def _require_at_most(most: int, count: int, things: str, field: str) -> None:
    if count > most:
        raise invalid(field, f"the replies to one request can have {most} {things} in all, and these need {count}")
