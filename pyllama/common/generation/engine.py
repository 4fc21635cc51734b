"""Runs any number of requests on one context, a batch at a time."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, TypeVar

from pyllama.api.context import core_context, llama_context
from pyllama.common.generation.encoding import Encoding
from pyllama.common.generation.job import Job, JobGroup
from pyllama.common.generation.media import require_text, text_only, without_chunks
from pyllama.common.generation.request import Chunk, Reply, Request
from pyllama.common.generation.scheduler import Schedule, Turn
from pyllama.common.generation.slots import Slots
from pyllama.common.generation.speculative.speculation import Speculation, Speculator
from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Outcome
from pyllama.errors import ArgumentError, LlamaError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.vision.model import VisionModel

T = TypeVar("T")


class Engine:
    """Owns every sequence of a context, and serves any number of threads. No job's numbers depend on the others.

    Unless `is_continuous`, no job starts while others are replying. With `vision`, prompts may hold images.
    """

    def __init__(
        self,
        ctx: llama_context,
        speculation: Speculation | None = None,
        is_continuous: bool = True,
        vision: "VisionModel | None" = None,
    ) -> None:
        self._context = core_context(ctx)
        self.vocab, self.room = self._context.model.vocab, self._context.room
        self.era = 0  # jobs of an earlier one are cancelled
        self.slots = Slots(ctx)
        self.schedule = Schedule(self._context, self.slots, is_continuous)
        self.speculation = speculation or Speculation()
        self._speculator = Speculator(self.speculation, self._context, self.slots)
        self.encoding = Encoding.of(self._context)
        self.vision = vision
        if vision:
            if self.encoding:
                raise self.encoding.refusal("a vision projector")
            from pyllama.common.generation.image_encoder import Seeing

            self._seeing = Seeing(self._context, vision)

    def job(self, request: Request) -> Job:
        """Raises if the request could never run. Nothing happens until the job is streamed, finished or submitted."""
        prompt, keep = request.prompt, request.limits.keep
        if not self._context.model.architecture.generates:
            raise self._context.model.architecture.cannot_generate()
        if self.encoding:
            self.encoding.check(request)
        if len(prompt) == 0:
            lack = ", and this model has no BOS token to start from" if self.vocab.bos < 0 else ""
            raise ArgumentError(f"the prompt is empty{lack}")
        self._context.require_room(len(prompt), "the prompt")
        if set(map(type, prompt)) != {int} or min(prompt) < 0 or max(prompt) >= len(self.vocab.texts):
            for token in (text := without_chunks(prompt)):
                self.vocab.checked(token)
            if len(text) < len(prompt):
                self._check_images(request)
        if keep is not None and not self._context.has_relative_positions:
            raise UnsupportedError("this model's cache cannot be shifted")
        if keep is not None and not 0 <= keep <= self.room - 2:
            raise ArgumentError(f"a context of {self.room} tokens cannot be shifted while it keeps {keep}")
        if request.odds is not None and request.odds < 0:
            raise ArgumentError(f"the number of likeliest tokens cannot be {request.odds}")
        if request.slot is not None and not 0 <= request.slot < len(self.slots.all):
            raise ArgumentError(f"there is no slot {request.slot}: they are 0 to {len(self.slots.all) - 1}")
        return Job(request, self.vocab, self.room, self.era, self.encoding.start if self.encoding else None)

    def _check_images(self, request: Request) -> None:
        if not self.vision:
            raise ArgumentError("the prompt holds an image, but this model has no vision projector (mmproj)")
        if request.prompt_odds or request.watch:
            first = 0 if request.prompt_odds else request.watch_from + 1
            require_text(request.prompt[first:], "asking for the logits or probabilities of each token")

    def history(self, prompt: list[int]) -> list[int]:
        """What a sampler is told of the prompt."""
        return text_only(self.opening(prompt))

    def opening(self, prompt: list[int]) -> list[int]:
        """The tokens that a reply to the prompt follows."""
        return [self.encoding.start] if self.encoding else prompt

    def submit(self, *jobs: Job) -> None:
        """Queue the jobs as one group, for a caller that then calls `step` itself."""
        group = JobGroup()
        for job in jobs:
            job.group = group
        self.schedule.waiting.extend(jobs)  # without the lock, so that they join the next batch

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
            self.submit(*jobs)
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

    def step(self) -> int:
        """Decode one batch, if any job is ready. The result is how many jobs it served."""
        with self._context.lock.held():
            self._settle()
            if self.schedule.waiting:
                self.schedule.admit()
            turns = self.schedule.turns()
            ready = self.encoding.prepare(turns) if self.encoding else turns
            if self.vision and (image := next((turn for turn in ready if turn.is_image), None)):
                ready = [turn for turn in ready if turn is not image]
                self._see(image)
            if ready:
                self._decode(ready)
            return len(turns)

    def _settle(self) -> None:
        self.schedule.retire(self.era)
        self.slots.follow_adapters()

    def _see(self, turn: Turn) -> None:
        job = turn.job
        try:
            outcome = self._seeing.read(turn)
        except LlamaError as error:
            job.end("failed", error)
            return
        finally:
            self.slots.catch_up(turn.slot, job.tokens)
        if outcome != Outcome.DONE:
            job.end("cancelled")
        elif turn.stop > job.wanted:
            self._hand_over(job, range(-1, 0), [])

    def _drafts(self, turns: list[Turn]) -> dict[int, list[int]]:
        jobs = {turn.slot.sequence: turn.job for turn in turns}
        drafts = self._speculator.drafts(jobs, self.slots.max_draft_tokens(len(turns)))
        return drafts if drafts and self.slots.make_room(len(turns) + sum(map(len, drafts.values()))) else {}

    def _decode(self, turns: list[Turn]) -> None:
        only_replies = all(start == job.wanted == len(job.tokens) - 1 for job, _, start, _ in turns)
        drafts = self._drafts(turns) if only_replies else {}
        tokens: list[int] = []
        sequences: list[tuple[int, ...]] = []
        outputs: list[bool] = []
        positions: list[int] = []
        for job, slot, start, stop in turns:
            own = job.tokens[start:stop] + drafts.get(slot.sequence, [])
            tokens += own
            positions += range(first := job.position(start), first + len(own))
            sequences += [(slot.sequence,)] * len(own)
            outputs += [position >= job.wanted for position in range(start, start + len(own))]
        keep = None
        if self._context.cache.snapshots:
            keep = self.slots.keep({slot.sequence: len(drafts.get(slot.sequence, ())) for _, slot, _, _ in turns})
        defers_logits = not only_replies and outputs.count(True) > len(turns)  # a prompt's, which can take gigabytes
        started, reused = time.perf_counter(), self._context.timings.programs_reused
        try:
            outcome = self._context.decode(BatchRequest(tokens, positions, sequences, outputs), keep, defers_logits)
        except LlamaError as error:
            for turn in turns:
                turn.job.end("failed", error)
            return
        finally:
            for job, slot, _, _ in turns:
                self.slots.catch_up(slot, job.tokens + drafts[slot.sequence] if slot.sequence in drafts else job.tokens)
        if only_replies and self._context.timings.programs_reused > reused:  # else it was also compiled
            self._speculator.costs.note(len(tokens), time.perf_counter() - started)
        row, first = -outputs.count(True), 0
        for job, slot, start, stop in turns:
            draft = drafts.get(slot.sequence, [])
            count = max(stop - job.wanted, 0) + len(draft)
            if outcome == Outcome.DONE:
                self._hand_over(job, range(row, row + count), draft)
            else:  # the context's abort callback
                job.end("cancelled")
            if only_replies:
                self._speculator.learn(slot.sequence, job.tokens[stop:])
            if draft:
                self.slots.truncate(slot, job.wanted)
            if outcome == Outcome.DONE:
                self._speculator.follow(slot, start, first)
            row, first = row + count, first + stop - start + len(draft)

    def _hand_over(self, job: Job, rows: range, draft: list[int]) -> None:
        """The last rows follow the tokens of `draft`, and count only while the job picks those."""
        sure = len(rows) - len(draft)
        try:
            for row in rows[:sure]:
                job.take(self._context.outputs.row(row))
            job.reply.drafted += len(draft)
            for row, guess in zip(rows[sure:], draft, strict=True):
                if job.tokens[-1] != guess:
                    break
                job.reply.accepted += 1
                if job.reply.ending:
                    break
                job.take(self._context.outputs.row(row))
        except Exception as error:  # noqa: BLE001 - a caller's sampler or rule can fail in any way, and fails only its job
            job.end("failed", error)
        except KeyboardInterrupt:
            job.end("cancelled")
            raise

    def export(self, tokens: list[int], save: Callable[[int, list[int]], T]) -> T:
        """Call `save` with the sequence that holds the most of `tokens` and nothing else, and with those."""
        if self.encoding:
            raise self.encoding.refusal("saving a prompt's cache")
        require_text(tokens, "saving the cache")
        with self._context.lock.held():
            self._settle()
            slot, length = self.slots.longest(tokens)
            if slot.job:
                self.schedule.suspend(slot.job)
            self.slots.truncate(slot, length)
            return save(slot.sequence, tokens[:length])

    def restore(self, count: int, load: Callable[[int], list[int]]) -> None:
        """`load` fills an empty sequence with about `count` tokens, and returns those that it now starts with."""
        if self.encoding:
            raise self.encoding.refusal("restoring a prompt's cache")
        with self._context.lock.held():
            self._settle()
            for job in list(self.schedule.running):
                self.schedule.suspend(job)
            slot = self.slots.oldest_free()
            assert slot
            self.slots.truncate(slot, 0)
            self.slots.make_room(count)
            self.slots.adopt(slot, load(slot.sequence))
