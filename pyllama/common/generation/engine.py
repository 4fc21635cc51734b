"""Runs any number of requests on one context, a batch at a time."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from pyllama.api.context import core_context, llama_context, llama_get_memory
from pyllama.api.memory import llama_memory_can_shift
from pyllama.common.generation.job import Job
from pyllama.common.generation.request import Chunk, Reply, Request
from pyllama.common.generation.slots import Slot, Slots, common_length
from pyllama.core.batch import BatchRequest
from pyllama.core.context import Outcome
from pyllama.errors import ArgumentError, ContextFullError, LlamaError, UnsupportedError
from pyllama.ggml.ops import PAGE_CELLS

T = TypeVar("T")

_MOST_OUTPUTS = 64  # rows of logits that one job gets from a batch, each as wide as the vocabulary


class _Turn(NamedTuple):
    """A job's part of a batch: its tokens from `start` to `stop`."""

    job: Job
    slot: Slot
    start: int
    stop: int


class Engine:
    """Owns every sequence of a context, and serves any number of threads.

    Jobs that do not fit wait their turn. If the cache fills, the youngest makes way and is read again later, which
    changes none of its numbers.
    """

    def __init__(self, ctx: llama_context) -> None:
        self._ctx, self._context = ctx, core_context(ctx)
        self.vocab = self._context.model.vocab
        self.room = min(self._context.options.n_ctx, self._context.model.architecture.n_positions)  # for one job
        self.era = 0  # jobs of an earlier one are cancelled
        self._slots = Slots(ctx)
        self._waiting: list[Job] = []
        self._running: dict[Job, Slot] = {}  # oldest first
        self._is_crowded = False  # a job made way, so none starts until another ends

    def job(self, request: Request) -> Job:
        """Raises if the request could never run. Nothing happens until the job is streamed, finished or submitted."""
        prompt, n_ctx, keep = request.prompt, self._context.options.n_ctx, request.limits.keep
        if len(prompt) == 0:
            raise ArgumentError("the prompt is empty, and this model has no BOS token to start from")
        if len(prompt) > self.room:
            limit = f"the context holds {n_ctx}" if self.room == n_ctx else f"the model has {self.room} positions"
            raise ContextFullError(f"the prompt has {len(prompt)} tokens, but {limit}")
        if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) >= len(self.vocab.texts):
            for token in prompt:
                self.vocab.checked(token)
        if keep is not None and not llama_memory_can_shift(llama_get_memory(self._ctx)):
            raise UnsupportedError("this model's cache cannot be shifted")
        if keep is not None and not 0 <= keep <= self.room - 2:
            raise ArgumentError(f"a context of {self.room} tokens cannot be shifted while it keeps {keep}")
        if request.odds is not None and request.odds < 0:
            raise ArgumentError(f"the number of likeliest tokens cannot be {request.odds}")
        return Job(request, self.vocab, self.room, self.era)

    def submit(self, job: Job) -> None:
        """For a caller that then calls `step` itself."""
        self._waiting.append(job)  # without the lock, so that it joins the next batch

    def stream(self, job: Job) -> Generator[Chunk, None, None]:
        """Run until the job ends. It pauses while the caller is away, and is cancelled if the caller leaves."""
        try:
            self.submit(job)
            while not job.reply.ending or job.chunks:
                job.is_paused = bool(job.chunks)
                if job.is_paused:
                    yield job.chunks.popleft()
                else:
                    self.step()
        finally:
            job.cancel()
        if job.reply.error:
            raise job.reply.error

    def finish(self, jobs: Sequence[Job]) -> None:
        """Run the jobs together, to their ends. If one fails, the others are cancelled."""
        try:
            for job in jobs:
                self.submit(job)
            for job in jobs:
                while not job.reply.ending:
                    self.step()
                if job.reply.error:
                    raise job.reply.error
        finally:
            for job in jobs:
                job.cancel()

    def run(self, requests: Sequence[Request]) -> list[Reply]:
        jobs = [self.job(request) for request in requests]
        self.finish(jobs)
        return [job.reply for job in jobs]

    def cancel_all(self) -> None:
        """Every job made so far, from any thread, without waiting."""
        self.era += 1

    def step(self) -> None:
        """Decode one batch, if any job is ready."""
        with self._context.lock.held():
            self._retire()
            if self._waiting:
                self._admit()
            if turns := self._turns_that_fit():
                self._decode(turns)

    def _retire(self) -> None:
        jobs = (*self._running, *self._waiting)
        for job in [job for job in jobs if job.is_cancelled or job.reply.ending or job.era < self.era]:
            if not job.reply.ending:
                job.end("cancelled")
            if job in self._running:
                self._slots.release(self._running.pop(job))
                self._is_crowded = False
            else:
                self._waiting.remove(job)

    def _admit(self) -> None:
        for job in [job for job in self._waiting if not job.is_paused]:
            active = [other for other in self._running if not other.is_paused]
            if active and (self._is_crowded or len(active) == len(self._slots.all)):
                return
            source, cached = self._slots.longest(job.tokens[: job.wanted])
            if any(self._will_share(other, job, cached) for other in active):
                continue
            shared = cached if source.job in active else 0
            held = sum(len(other.tokens) - other.reply.cached_tokens for other in active)
            if active and held + len(job.tokens) - shared > self._context.options.n_ctx:
                return
            if self._slots.oldest_free() is None:
                self._suspend(next(other for other in self._running if other.is_paused))
            self._running[job] = slot = self._slots.assign(job)
            self._waiting.remove(job)
            job.start(len(slot.tokens))

    def _will_share(self, reader: Job, job: Job, cached: int) -> bool:
        """Whether `reader` is about to put much more of the job's prompt in the cache."""
        common = common_length(reader.tokens, job.tokens[: job.wanted])
        return common >= cached + PAGE_CELLS and len(self._running[reader].tokens) < common

    def _suspend(self, job: Job) -> None:
        self._waiting.insert(0, job)
        self._slots.release(self._running.pop(job))

    def _turns_that_fit(self) -> list[_Turn]:
        while True:
            turns = self._turns()
            if self._slots.make_room(sum([turn.stop - turn.start for turn in turns])):
                return turns
            paused = [job for job in self._running if job.is_paused]
            self._is_crowded = not paused
            self._suspend((paused or list(self._running))[-1])

    def _turns(self) -> list[_Turn]:
        """Jobs with the least to read go first, so that replies keep flowing while a long prompt is read."""
        ready = [(job, slot) for job, slot in self._running.items() if not job.is_paused]
        if len(ready) > 1:
            ready.sort(key=lambda pair: len(pair[0].tokens) - len(pair[1].tokens))
        turns, budget = [], self._context.options.n_ubatch
        for job, slot in ready:
            if len(slot.tokens) > job.wanted:  # an interrupt came between decoding and sampling
                self._slots.truncate(slot, job.wanted)
            if len(job.tokens) > self.room:
                self._shift(job, slot)
            start = len(slot.tokens)
            stop = min(len(job.tokens), start + budget, job.wanted + _MOST_OUTPUTS)
            if stop > start:
                turns.append(_Turn(job, slot, start, stop))
                budget -= stop - start
        return turns

    def _shift(self, job: Job, slot: Slot) -> None:
        keep = job.request.limits.keep or 0
        count = (self.room - keep) // 2
        if len(slot.tokens) > keep:
            self._slots.shift(slot, keep, count)
        del job.tokens[keep : keep + count]
        job.wanted -= count

    def _decode(self, turns: list[_Turn]) -> None:
        tokens: list[int] = []
        sequences: list[tuple[int, ...]] = []
        outputs: list[bool] = []
        for job, slot, start, stop in turns:
            tokens += job.tokens[start:stop]
            sequences += [(slot.sequence,)] * (stop - start)
            outputs += [position >= job.wanted for position in range(start, stop)]
        try:
            outcome = self._context.decode(BatchRequest(tokens, None, sequences, outputs))
        except LlamaError as error:
            for turn in turns:
                turn.job.end("failed", error)
            return
        finally:
            for turn in turns:
                self._slots.catch_up(turn.slot, turn.job.tokens)
        row = -outputs.count(True)
        for job, _, _, stop in turns:
            count = max(stop - job.wanted, 0)
            if outcome == Outcome.DONE:
                self._hand_over(job, range(row, row + count))
            else:  # the context's abort callback
                job.end("cancelled")
            row += count

    def _hand_over(self, job: Job, rows: range) -> None:
        try:
            for row in rows:
                job.take(self._context.logits(row))
        except Exception as error:  # noqa: BLE001 - a caller's sampler or rule can fail in any way, and fails only its job
            job.end("failed", error)
        except KeyboardInterrupt:
            job.end("cancelled")
            raise

    def forget(self) -> None:
        """Drop all that is cached, as is needed once the model computes differently. Jobs read their tokens again."""
        with self._context.lock.held():
            for slot in self._slots.all:
                self._slots.truncate(slot, 0)

    def export(self, tokens: list[int], save: Callable[[int, list[int]], T]) -> T:
        """Call `save` with the sequence that holds the most of `tokens` and nothing else, and with those."""
        with self._context.lock.held():
            self._retire()
            slot, length = self._slots.longest(tokens)
            if slot.job:
                self._suspend(slot.job)
            self._slots.truncate(slot, length)
            return save(slot.sequence, tokens[:length])

    def restore(self, count: int, load: Callable[[int], list[int]]) -> None:
        """`load` fills an empty sequence with about `count` tokens, and returns those that it now starts with."""
        with self._context.lock.held():
            self._retire()
            for job in list(self._running):
                self._suspend(job)
            slot = self._slots.oldest_free()
            assert slot
            self._slots.truncate(slot, 0)
            self._slots.make_room(count)
            self._slots.adopt(slot, load(slot.sequence))
