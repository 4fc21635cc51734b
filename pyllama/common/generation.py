"""The generation loop: reads a prompt, reusing what the cache has of it, and samples until a rule stops it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pyllama.common.text_stream import TextStream
from pyllama.core.batch import BatchRequest
from pyllama.core.context import Context, Outcome
from pyllama.core.sampling.base import Sampler
from pyllama.errors import ArgumentError, ContextFullError, LlamaError

Ending = Literal["end of generation", "stop string", "token limit", "context full"]


@dataclass(frozen=True)
class Limits:
    max_tokens: int = -1  # negative for no limit
    stops: Sequence[str] = ()


@dataclass
class Reply:
    """Filled in as generation goes, so it is also true of one that was interrupted."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    ending: Ending | None = None
    stop: str | None = None
    prompt_tokens: int = 0  # those that were not in the cache
    prompt_seconds: float = 0.0
    decoded_tokens: int = 0
    decoding_seconds: float = 0.0  # sampling and output included


class Generator:
    """Owns sequence 0 of a context. With `show_special`, control tokens are spelled out in the text."""

    def __init__(self, context: Context, sampler: Sampler, *, show_special: bool = False) -> None:
        self._context, self._sampler, self._show_special = context, sampler, show_special
        self._cached: list[int] = []

    def generate(self, prompt: Sequence[int], limits: Limits, reply: Reply) -> Iterator[str]:
        """Yield the reply in chunks, and record it in `reply`. A prompt that cannot fit raises at once."""
        n_ctx = self._context.options.n_ctx
        if not prompt:
            raise ArgumentError("the prompt is empty, and this model has no BOS token to start from")
        if len(prompt) > self._room:
            limit = f"the context holds {n_ctx}" if self._room == n_ctx else f"the model has {self._room} positions"
            raise ContextFullError(f"the prompt has {len(prompt)} tokens, but {limit}")
        return self._chunks(list(prompt), limits, reply)

    @property
    def _room(self) -> int:
        return min(self._context.options.n_ctx, self._context.model.architecture.n_positions)

    def _chunks(self, prompt: list[int], limits: Limits, reply: Reply) -> Iterator[str]:
        vocab, stream = self._context.model.vocab, TextStream(limits.stops)
        started = time.perf_counter()
        reply.prompt_tokens = self._read(prompt)
        reply.prompt_seconds = time.perf_counter() - started
        started = time.perf_counter()
        reply.ending = "token limit" if limits.max_tokens == 0 else None
        while reply.ending is None:
            if reply.tokens:
                self._decode(reply.tokens[-1:], want_logits=True)
                reply.decoded_tokens += 1
            token = self._sampler.sample(self._context.logits(-1))
            reply.tokens.append(token)
            if token in vocab.roles.endings:
                reply.ending = "end of generation"
            elif len(reply.tokens) == limits.max_tokens:
                reply.ending = "token limit"
            elif len(self._cached) == self._room:
                reply.ending = "context full"
            chunk = stream.push(vocab.piece(token, self._show_special), last=reply.ending is not None)
            if stream.stop is not None:
                reply.ending, reply.stop = "stop string", stream.stop
            reply.text += chunk
            reply.decoding_seconds = time.perf_counter() - started
            if chunk:
                yield chunk

    def _read(self, prompt: list[int]) -> int:
        """Make the cache hold `prompt`, and count the tokens read. The last always is, for its logits."""
        pages, n_batch = self._context.cache.pages, self._context.options.n_batch
        with self._context.lock.held():
            reusable = min(len(self._cached), pages.length(0), len(prompt) - 1)  # an interrupt can part the first two
            kept = next((at for at in range(reusable) if self._cached[at] != prompt[at]), reusable)
            del self._cached[kept:]
            pages.truncate(0, kept)
        for start in range(kept, len(prompt), n_batch):
            self._decode(prompt[start : start + n_batch], want_logits=start + n_batch >= len(prompt))
        self._sampler.reset()  # so that a reply depends on its prompt and seed alone
        for token in prompt:
            self._sampler.accept(token)
        return len(prompt) - kept

    def _decode(self, tokens: list[int], *, want_logits: bool) -> None:
        self._cached += tokens
        with self._context.lock.held():
            outcome = self._context.decode(BatchRequest(tokens, outputs=None if want_logits else [False] * len(tokens)))
        if outcome != Outcome.DONE:
            raise LlamaError(f"decoding stopped: {outcome.name.lower().replace('_', ' ')}")
