"""The job: one request in the engine, which turns logits into tokens, logprobs and text until it finishes."""

import itertools
import time
from collections import deque

import numpy as np

from pyllama.common.generation.params import GenerationParams
from pyllama.common.generation.prompt import (
    MediaCell,
    Prompt,
    PromptItem,
    as_tokens,
    cut_before,
    has_media,
    saved_positions,
    text_only,
)
from pyllama.common.generation.reply import FinishReason, Reply, ReplyChunk, TokenLogprobs
from pyllama.common.generation.text_stream import TextStream
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Logits, whole_row
from pyllama.core.tokenizer import Vocab

_tickets = itertools.count()


class JobGroup:
    """Jobs that were submitted together. Groups take turns at the slots, in the order of their tickets."""

    def __init__(self) -> None:
        self.requeue()

    def requeue(self) -> None:
        self.ticket = next(_tickets)


class Job:
    """One request in the engine: its prompt, params and sampler, the tokens of its sequence, and its reply so far.

    `epoch` is the engine's when it was made. With `decoder_start`, the prompt is an encoder's input, and the sequence
    holds only that token and the reply.
    """

    def __init__(
        self,
        prompt: Prompt,
        params: GenerationParams,
        sampler: Sampler,
        vocab: Vocab,
        max_seq_len: int,
        epoch: int,
        decoder_start: int | None = None,
    ) -> None:
        self.prompt, self.params, self.sampler, self.reply, self.epoch = prompt, params, sampler, Reply(), epoch
        self.group = JobGroup()
        self.chunks: deque[ReplyChunk] = deque()  # not yet taken by the caller
        prompt = prompt if decoder_start is None else [decoder_start]
        # What its sequence should hold.
        self.tokens: list[PromptItem] = [cell if isinstance(cell, MediaCell) else int(cell) for cell in prompt]
        self.has_media = has_media(self.tokens)
        self._saved_positions = saved_positions(self.tokens) if self.has_media else {}
        last = len(self.tokens) - 1
        first = min(params.logits_from, last) if params.on_logits else last
        self.next_position = 0 if params.prompt_logprobs else first  # the first whose logits are still needed
        self.is_paused = False  # nobody is waiting for its next chunk
        self.is_cancelled = False
        self._vocab, self._max_seq_len = vocab, max_seq_len
        self._reuses = params.reuses_cache and decoder_start is None  # under another input, equal tokens differ
        self._stream = TextStream(params.stops)
        self._given = 0  # tokens that are in chunks
        self._since: float | None = None

    def cancel(self) -> None:
        """Cancel the job, from any thread. It ends within a micro-batch."""
        self.is_cancelled = True

    def reusable(self) -> list[PromptItem]:
        """The tokens that may come from the cache."""
        return self.tokens[: cut_before(self.tokens, self.next_position)] if self._reuses else []

    def text(self) -> list[int]:
        """Its tokens, without the cells of images."""
        return text_only(self.tokens) if self.has_media else as_tokens(self.tokens)

    def position(self, index: int) -> int:
        """The position of the token, or the chunk of an image, at `index`. Under M-RoPE the two can differ."""
        return index - sum(saved for at, saved in self._saved_positions.items() if at < index)

    def drop(self, start: int, count: int) -> None:
        """Remove tokens, for a context shift."""
        del self.tokens[start : start + count]
        self.next_position -= count
        self._saved_positions = saved_positions(self.tokens) if self._saved_positions else {}
        self.reply.was_shifted = True

    def max_draft_tokens(self) -> int:
        """How many tokens could still be of use beyond the next."""
        params, n_max = self.params, self._max_seq_len - len(self.tokens)
        if params.max_tokens >= 0:
            n_max = min(n_max, params.max_tokens - len(self.reply.tokens) - 1)
        return n_max if params.max_drafted is None else min(n_max, params.max_drafted)

    def start(self, slot: int, cached_tokens: int) -> None:
        self.reply.slot = slot
        if self._since is None:  # it starts again after a preemption
            self._since, self.reply.cached_tokens = time.perf_counter(), cached_tokens

    def sample(self, logits: Logits) -> None:
        """Sample the next token from the logits of `next_position`. Within the prompt, only note their logprobs."""
        params, reply, position = self.params, self.reply, self.next_position
        if params.on_logits and position >= params.logits_from:
            params.on_logits(position, whole_row(logits))
        self.next_position += 1
        if self.next_position < len(self.tokens):
            if params.prompt_logprobs:
                reply.prompt_logprobs.append(
                    TokenLogprobs.of(as_tokens(self.tokens)[self.next_position], logits, params.logprobs or 0)
                )
            return
        self._note_time()
        if params.max_tokens == 0:
            reply.logits = logits if params.returns_logits else None
            self.end("token limit")
        else:
            self._add(self.sampler.sample(logits), logits)

    def take(self, token: int) -> None:
        """Add a token that was chosen elsewhere, in a job that needs no logits."""
        self._note_time()
        self.sampler.accept(token)
        self._add(token, np.empty(0, np.float32))

    def _note_time(self) -> None:
        elapsed, reply = time.perf_counter() - (self._since or 0.0), self.reply
        if not reply.tokens:
            reply.prompt_seconds = elapsed
        reply.decoding_seconds = elapsed - reply.prompt_seconds

    def _add(self, token: int, logits: Logits) -> None:
        params, reply = self.params, self.reply
        self.tokens.append(token)
        reply.tokens.append(token)
        finish_reason = self._finish_reason(token, logits)
        if params.logprobs is not None and finish_reason == "end of generation":
            reply.eog_logprobs = TokenLogprobs.of(token, logits, params.logprobs)
        elif params.logprobs is not None:
            reply.logprobs.append(TokenLogprobs.of(token, logits, params.logprobs))
        text = self._stream.push(self._vocab.piece(token, token in params.shown), last=finish_reason is not None)
        if self._stream.stop is not None:
            finish_reason, reply.stop = "stop string", self._stream.stop
        self._give(text, finish_reason)

    def _finish_reason(self, token: int, logits: Logits) -> FinishReason | None:
        params = self.params
        if token in self._vocab.roles.eog:
            return "end of generation"
        if params.stop_rule and params.stop_rule(self.text(), whole_row(logits)):
            return "stop rule"
        if len(self.reply.tokens) >= params.max_tokens >= 0:
            return "token limit"
        return "context full" if len(self.tokens) > self._max_seq_len and params.n_keep is None else None

    def end(self, finish_reason: FinishReason, error: Exception | None = None) -> None:
        self.reply.error = error
        self._give(self._stream.push(b"", last=True), finish_reason)

    def _give(self, text: str, finish_reason: FinishReason | None) -> None:
        reply = self.reply
        if text or (finish_reason and self._given < len(reply.logprobs)):
            reply.text += text
            self.chunks.append(ReplyChunk(text, reply.logprobs[self._given :], reply.tokens[self._given :]))
            self._given = len(reply.tokens)
        reply.finish_reason = finish_reason  # last, so that a thread that sees it has every chunk
