"""The engine: continuous batching of any number of requests on one context."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from pyllama.common.generation.encoder_decoder import EncoderDecoder
from pyllama.common.generation.image_cache import ImageCache
from pyllama.common.generation.job import Job, JobGroup
from pyllama.common.generation.params import GenerationParams, build_sampler
from pyllama.common.generation.prefix_cache import Slots
from pyllama.common.generation.prompt import (
    MediaStart,
    Prompt,
    as_tokens,
    has_media,
    require_text,
    require_whole_chunks,
    text_only,
)
from pyllama.common.generation.reply import Reply, ReplyChunk
from pyllama.common.generation.scheduler import ScheduledChunk, Scheduler
from pyllama.common.generation.speculative.speculation import Speculation, Speculator
from pyllama.core.batch import BatchRequest
from pyllama.core.grammar import GrammarSampler
from pyllama.core.running.context import Context, Outcome
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.errors import ArgumentError, LlamaError, UnsupportedError, field_errors

if TYPE_CHECKING:
    from pyllama.common.generation.diffusion import Unmasker
    from pyllama.core.vision.model import VisionModel

T = TypeVar("T")


class Engine:
    """The generation loop, with continuous batching: each step decodes one batch, and samples for the jobs in it.

    It owns every sequence of a context, and serves any number of threads. No job's numbers depend on the others.
    Unless `is_continuous`, no job starts while others are replying. With `vision`, prompts may hold images.
    """

    def __init__(
        self,
        context: Context,
        speculation: Speculation | None = None,
        is_continuous: bool = True,
        vision: "VisionModel | None" = None,
    ) -> None:
        self.context = context
        self.vocab, self.max_seq_len = self.context.model.vocab, self.context.max_seq_len
        self.epoch = 0  # jobs of an earlier one are cancelled
        self.slots = Slots(context)
        self.scheduler = Scheduler(self.context, self.slots, is_continuous)
        self.speculation = speculation or Speculation()
        self._speculator = Speculator(self.speculation, self.context, self.slots)
        self.encoder_decoder = EncoderDecoder(context) if isinstance(context, EncoderDecoderContext) else None
        self.unmasker: Unmasker | None = None
        if context.model.architecture.is_diffusion:
            from pyllama.common.generation import diffusion

            self.unmasker = diffusion.Unmasker(context)
            if self.speculation.draft or self.speculation.mtp_layer:
                raise self.unmasker.refusal("speculative decoding")
        self.other_decoding = (
            self.encoder_decoder or self.unmasker
        )  # serves a model that does not simply continue a text
        self.vision = vision
        self.image_cache = ImageCache(vision) if vision else None
        if vision and self.other_decoding:
            raise self.other_decoding.refusal("a vision projector")

    def job(self, prompt: Prompt, params: GenerationParams) -> Job:
        """Make a job, or raise if it could never run. Nothing happens until it is streamed, finished or submitted."""
        return self.jobs([(prompt, params)])[0]

    def jobs(self, requests: Iterable[tuple[Prompt, GenerationParams]]) -> list[Job]:
        """Make a job, with its sampler, for each prompt. Neighbours with the same constraint compile it once."""
        jobs, constraint, grammar = [], None, None
        start = self.encoder_decoder.start if self.encoder_decoder else None
        for prompt, params in requests:
            self._check(prompt, params)
            if params.constraint is not constraint:
                constraint = params.constraint
                with field_errors("constraint"):
                    grammar = GrammarSampler(self.vocab, constraint) if constraint else None
            history = text_only(self.opening(prompt)) if params.sampling or params.reasoning_budget >= 0 else ()
            sampler = build_sampler(params, self.vocab, history, grammar and grammar.clone())
            jobs.append(Job(prompt, params, sampler, self.vocab, self.max_seq_len, self.epoch, start))
        return jobs

    def _check(self, prompt: Prompt, params: GenerationParams) -> None:
        n_keep = params.n_keep
        if not self.context.model.architecture.generates:
            raise self.context.model.architecture.cannot_generate()
        if self.other_decoding:
            self.other_decoding.check(params)
        if len(prompt) == 0:
            lack = ", and this model has no BOS token to start from" if self.vocab.bos < 0 else ""
            raise ArgumentError(f"the prompt is empty{lack}")
        self.context.require_fit(len(prompt), "the prompt")
        tokens = as_tokens(prompt)
        if set(map(type, prompt)) != {int} or min(tokens) < 0 or max(tokens) >= len(self.vocab.texts):
            for token in text_only(prompt):
                self.vocab.checked(token)
            if has_media(prompt):
                self._check_images(prompt, params)
        if n_keep is not None and not self.context.has_relative_positions:
            raise UnsupportedError("this model's cache cannot be shifted")
        if n_keep is not None and not 0 <= n_keep <= self.max_seq_len - 2:
            raise ArgumentError(f"a context of {self.max_seq_len} tokens cannot be shifted while it keeps {n_keep}")
        if params.logprobs is not None and params.logprobs < 0:
            raise ArgumentError(f"the number of top logprobs cannot be {params.logprobs}")
        if params.slot is not None and not 0 <= params.slot < len(self.slots.all):
            raise ArgumentError(f"there is no slot {params.slot}: they are 0 to {len(self.slots.all) - 1}")

    def _check_images(self, prompt: Prompt, params: GenerationParams) -> None:
        require_whole_chunks(prompt)
        if not self.vision:
            raise ArgumentError("the prompt holds an image, but this model has no vision projector (mmproj)")
        if params.prompt_logprobs or params.on_logits:
            first = 0 if params.prompt_logprobs else params.logits_from + 1
            require_text(prompt[first:], "asking for the logits or probabilities of each token")

    def opening(self, prompt: Prompt) -> Prompt:
        """The tokens that a reply to the prompt follows."""
        return [self.encoder_decoder.start] if self.encoder_decoder else prompt

    def submit(self, *jobs: Job) -> None:
        """Queue the jobs as one group, for a caller that then calls `step` itself."""
        group = JobGroup()
        for job in jobs:
            job.group = group
        self.scheduler.waiting.extend(jobs)  # without the lock, so that they join the next batch

    def stream(self, job: Job) -> Generator[ReplyChunk, None, None]:
        """Run until the job ends. It pauses while the caller is away, and is cancelled if the caller leaves."""
        try:
            self.submit(job)
            while not job.reply.finish_reason or job.chunks:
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
                while not job.reply.finish_reason:
                    self.step()
                if job.reply.error:
                    raise job.reply.error
        finally:
            for job in jobs:
                job.cancel()

    def run(self, requests: Iterable[tuple[Prompt, GenerationParams]]) -> list[Reply]:
        self.finish(jobs := self.jobs(requests))
        return [job.reply for job in jobs]

    def cancel_all(self) -> None:
        """Cancel every job made so far, from any thread, without waiting."""
        self.epoch += 1

    def step(self) -> int:
        """Decode one batch, if any job is ready. The result is how many jobs it served."""
        with self.context.lock.held():
            self._settle()
            if self.scheduler.waiting:
                self.scheduler.admit()
            if self.unmasker:
                return self.unmasker.step(self.scheduler.running)
            chunks = self.scheduler.schedule()
            ready = self.encoder_decoder.prepare(chunks) if self.encoder_decoder else chunks
            if self.vision and (image := next((chunk for chunk in ready if chunk.is_image), None)):
                ready = [chunk for chunk in ready if chunk is not image]
                self._decode_image(image)
            if ready:
                self._decode(ready)
            return len(chunks)

    def _settle(self) -> None:
        self.scheduler.retire(self.epoch)
        self.slots.follow_adapters()

    def _decode_image(self, chunk: ScheduledChunk) -> None:
        """Encode one chunk of an image, unless the image cache has it, and decode it into the job's sequence."""
        from pyllama.core.vision.decoding import decode_chunk  # which text alone does not need

        job, slot, start, stop = chunk
        first, params, outcome = job.tokens[start], job.params, Outcome.ABORTED
        assert self.image_cache
        assert isinstance(first, MediaStart)
        try:
            if params.on_image:
                starts = [at for at, cell in enumerate(job.tokens) if isinstance(cell, MediaStart)]
                unread = [at for at in starts if at >= min(job.reply.cached_tokens, start)]
                params.on_image(unread.index(start), len(unread))
            embeddings = self.image_cache.embeddings(first.chunk, params.owner, params.reuses_cache)
            if not job.is_cancelled:
                place = slot.sequence, job.position(start)
                outcome = decode_chunk(self.context, first.chunk, embeddings, *place, stop > job.next_position)
        except LlamaError as error:
            job.end("failed", error)
            return
        finally:
            self.slots.catch_up(slot, job.tokens)
        if outcome != Outcome.DONE:
            job.end("cancelled")
        elif stop > job.next_position:
            self._sample(job, range(-1, 0), [])

    def _drafts(self, chunks: list[ScheduledChunk]) -> dict[int, list[int]]:
        jobs = {chunk.slot.sequence: chunk.job for chunk in chunks}
        drafts = self._speculator.drafts(jobs, self.slots.max_draft_tokens(len(chunks)))
        return drafts if drafts and self.slots.make_room(len(chunks) + sum(map(len, drafts.values()))) else {}

    def _decode(self, chunks: list[ScheduledChunk]) -> None:
        only_replies = all(start == job.next_position == len(job.tokens) - 1 for job, _, start, _ in chunks)
        drafts = self._drafts(chunks) if only_replies else {}
        tokens: list[int] = []
        sequences: list[tuple[int, ...]] = []
        outputs: list[bool] = []
        positions: list[int] = []
        for job, slot, start, stop in chunks:
            own = as_tokens(job.tokens[start:stop]) + drafts.get(slot.sequence, [])
            tokens += own
            positions += range(first := job.position(start), first + len(own))
            sequences += [(slot.sequence,)] * len(own)
            outputs += [position >= job.next_position for position in range(start, start + len(own))]
        snapshots = None
        if self.context.cache.snapshots:
            undo = {slot.sequence: len(drafts.get(slot.sequence, ())) for _, slot, _, _ in chunks}
            snapshots = self.slots.snapshot_requests(undo)
        defers_logits = not only_replies and outputs.count(True) > len(chunks)  # a prompt's, which can take gigabytes
        started, reused = time.perf_counter(), self.context.timings.programs_reused
        try:
            outcome = self.context.decode(BatchRequest(tokens, positions, sequences, outputs), snapshots, defers_logits)
        except LlamaError as error:
            for chunk in chunks:
                chunk.job.end("failed", error)
            return
        finally:
            for job, slot, _, _ in chunks:
                draft = drafts.get(slot.sequence, [])
                self.slots.catch_up(slot, [*job.tokens, *draft] if draft else job.tokens)
        if only_replies and self.context.timings.programs_reused > reused:  # else it was also compiled
            self._speculator.costs.note(len(tokens), time.perf_counter() - started)
        row, first = -outputs.count(True), 0
        for job, slot, start, stop in chunks:
            draft = drafts.get(slot.sequence, [])
            count = max(stop - job.next_position, 0) + len(draft)
            if outcome == Outcome.DONE:
                self._sample(job, range(row, row + count), draft)
            else:  # the context's abort callback
                job.end("cancelled")
            if only_replies:
                self._speculator.learn(slot.sequence, as_tokens(job.tokens[stop:]))
            if draft:
                self.slots.truncate(slot, job.next_position)
            if outcome == Outcome.DONE:
                self._speculator.follow(slot, start, first)
            row, first = row + count, first + stop - start + len(draft)

    def _sample(self, job: Job, rows: range, draft: list[int]) -> None:
        """Sample from these rows, and verify `draft`: the row after a draft token counts only if that was picked."""
        sure = len(rows) - len(draft)
        try:
            for row in rows[:sure]:
                job.sample(self.context.outputs.row(row))
            job.reply.drafted += len(draft)
            for row, draft_token in zip(rows[sure:], draft, strict=True):
                if job.tokens[-1] != draft_token:
                    break
                job.reply.accepted += 1
                if job.reply.finish_reason:
                    break
                job.sample(self.context.outputs.row(row))
        except Exception as error:  # noqa: BLE001 - a caller's sampler or rule can fail in any way, and fails only its job
            job.end("failed", error)
        except KeyboardInterrupt:
            job.end("cancelled")
            raise

    def export(self, prompt: Prompt, save: Callable[[int, list[int]], T]) -> T:
        """Save a prompt's cache: call `save` with a sequence that holds just its cached prefix, and that prefix."""
        if self.other_decoding:
            raise self.other_decoding.refusal("saving a prompt's cache")
        tokens = require_text(prompt, "saving the cache")
        with self.context.lock.held():
            self._settle()
            slot, length = self.slots.longest_prefix(tokens)
            if slot.job:
                self.scheduler.preempt(slot.job)
            self.slots.truncate(slot, length)
            return save(slot.sequence, tokens[:length])

    def restore(self, count: int, load: Callable[[int], list[int]]) -> None:
        """Restore a cache: `load` fills an empty sequence with about `count` tokens, and returns those it has."""
        if self.other_decoding:
            raise self.other_decoding.refusal("restoring a prompt's cache")
        with self.context.lock.held():
            self._settle()
            for job in list(self.scheduler.running):
                self.scheduler.preempt(job)
            slot = self.slots.oldest_free()
            assert slot
            self.slots.truncate(slot, 0)
            self.slots.make_room(count)
            self.slots.adopt(slot, load(slot.sequence))
