"""One request on its way: turns logits into tokens and text, until a rule stops it."""

import itertools
import time
from collections import deque

from pyllama.common.generation.media import ImageCell, cut_before, has_images, savings, text_only
from pyllama.common.generation.request import Chunk, Ending, Odds, Reply, Request
from pyllama.common.generation.text_stream import TextStream
from pyllama.core.sampling.logits import Logits, whole_row
from pyllama.core.tokenizer import Vocab

_tickets = itertools.count()


class JobGroup:
    """Jobs that were submitted together. Groups take turns at the slots, in the order of their tickets."""

    def __init__(self) -> None:
        self.requeue()

    def requeue(self) -> None:
        self.ticket = next(_tickets)


class Job:
    """`room` is the most tokens that its sequence can hold, and `era` the engine's when it was made.

    With a `start` token, the prompt is an encoder's input, and the sequence holds only that token and the reply.
    """

    def __init__(self, request: Request, vocab: Vocab, room: int, era: int, start: int | None = None) -> None:
        self.request, self.reply, self.era = request, Reply(), era
        self.group = JobGroup()
        self.chunks: deque[Chunk] = deque()  # not yet taken by the caller
        prompt = request.prompt if start is None else [start]
        # What its sequence should hold.
        self.tokens = [token if isinstance(token, ImageCell) else int(token) for token in prompt]
        self.has_images = has_images(self.tokens)
        self._savings = savings(self.tokens) if self.has_images else {}
        last = len(self.tokens) - 1
        # The first position whose logits are still needed.
        self.wanted = 0 if request.prompt_odds else min(request.watch_from, last) if request.watch else last
        self.is_paused = False  # nobody is waiting for its next chunk
        self.is_cancelled = False
        self._vocab, self._room = vocab, room
        self._reuses = request.reuses_cache and start is None  # equal tokens under another input give other cells
        self._stream = TextStream(request.limits.stops)
        self._given = 0  # tokens that are in chunks
        self._since: float | None = None

    def cancel(self) -> None:
        """From any thread. The job ends within a micro-batch."""
        self.is_cancelled = True

    def reusable(self) -> list[int]:
        """The tokens that may come from the cache."""
        return self.tokens[: cut_before(self.tokens, self.wanted)] if self._reuses else []

    def text(self) -> list[int]:
        """Its tokens, without the cells of images."""
        return text_only(self.tokens) if self.has_images else self.tokens

    def position(self, index: int) -> int:
        """Of a token, or of the first cell of a chunk."""
        return index - sum(saved for at, saved in self._savings.items() if at < index)

    def drop(self, start: int, count: int) -> None:
        """For a shift of the context."""
        del self.tokens[start : start + count]
        self.wanted -= count
        self._savings = savings(self.tokens) if self._savings else {}
        self.reply.was_shifted = True

    def max_draft_tokens(self) -> int:
        """How many tokens could still be of use beyond the next."""
        request, most = self.request, self._room - len(self.tokens)
        if request.limits.max_tokens >= 0:
            most = min(most, request.limits.max_tokens - len(self.reply.tokens) - 1)
        return most if request.max_drafted is None else min(most, request.max_drafted)

    def start(self, slot: int, cached_tokens: int) -> None:
        self.reply.slot = slot
        if self._since is None:  # it starts again if it had to make way for another
            self._since, self.reply.cached_tokens = time.perf_counter(), cached_tokens

    def take(self, logits: Logits) -> None:
        """Take the logits of position `wanted` and, unless more of the prompt follows, sample the next token."""
        request, reply, position = self.request, self.reply, self.wanted
        if request.watch and position >= request.watch_from:
            request.watch(position, whole_row(logits))
        self.wanted += 1
        if self.wanted < len(self.tokens):
            if request.prompt_odds:
                reply.prompt_odds.append(Odds.of(self.tokens[self.wanted], logits, request.odds or 0))
            return
        elapsed = time.perf_counter() - (self._since or 0.0)
        if not reply.tokens:
            reply.prompt_seconds = elapsed
        reply.decoding_seconds = elapsed - reply.prompt_seconds
        if request.limits.max_tokens == 0:
            reply.logits = logits if request.returns_logits else None
            self.end("token limit")
        else:
            self._add(request.sampler.sample(logits), logits)

    def _add(self, token: int, logits: Logits) -> None:
        request, reply = self.request, self.reply
        self.tokens.append(token)
        reply.tokens.append(token)
        ending = self._ending(token, logits)
        if request.odds is not None and ending == "end of generation":
            reply.ending_odds = Odds.of(token, logits, request.odds)
        elif request.odds is not None:
            reply.odds.append(Odds.of(token, logits, request.odds))
        text = self._stream.push(self._vocab.piece(token, token in request.shown), last=ending is not None)
        if self._stream.stop is not None:
            ending, reply.stop = "stop string", self._stream.stop
        self._give(text, ending)

    def _ending(self, token: int, logits: Logits) -> Ending | None:
        limits = self.request.limits
        if token in self._vocab.roles.endings:
            return "end of generation"
        if limits.stop_rule and limits.stop_rule(self.text(), whole_row(logits)):
            return "stop rule"
        if len(self.reply.tokens) >= limits.max_tokens >= 0:
            return "token limit"
        return "context full" if len(self.tokens) > self._room and limits.keep is None else None

    def end(self, ending: Ending, error: Exception | None = None) -> None:
        self.reply.error = error
        self._give(self._stream.push(b"", last=True), ending)

    def _give(self, text: str, ending: Ending | None) -> None:
        reply = self.reply
        if text or (ending and self._given < len(reply.odds)):
            reply.text += text
            self.chunks.append(Chunk(text, reply.odds[self._given :], reply.tokens[self._given :]))
            self._given = len(reply.tokens)
        reply.ending = ending  # last, so that a thread that sees it has every chunk
