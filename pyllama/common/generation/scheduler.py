"""The scheduler: admission, preemption, chunked prefill and the context shift. It touches no tensor."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from pyllama.common.generation.job import Job, JobGroup
from pyllama.common.generation.prefix_cache import Slot, Slots
from pyllama.common.generation.prompt import MediaCell, cut_after, cut_before, text_end
from pyllama.core.memory.pages import common_length
from pyllama.core.running.context import Context
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

_BATCH_BESIDE_REPLIES = 64  # tokens: enough for full speed, and few enough that replies keep flowing


class ScheduledChunk(NamedTuple):
    """A job's part of a batch: its tokens from `start` to `stop`. They are text, or one chunk of an image."""

    job: Job
    slot: Slot
    start: int
    stop: int

    @property
    def is_image(self) -> bool:
        return isinstance(self.job.tokens[self.start], MediaCell)


class Scheduler:
    """Admits jobs to slots, and chooses each batch (chunked prefill). Jobs that do not fit wait; groups take turns.

    A job is preempted, and recomputed later, if the cache fills or its group has more than a fair share of the slots.
    """

    def __init__(self, context: Context, slots: Slots, is_continuous: bool) -> None:
        self._context, self._slots, self._is_continuous = context, slots, is_continuous
        self.waiting: list[Job] = []
        self.running: dict[Job, Slot] = {}  # oldest first
        self._is_crowded = False  # a job was preempted, so none starts until another ends
        self.is_held = False  # by the caller, and then none starts at all
        self._favours_oldest = False  # in every other batch, or short prompts could keep a long one waiting for ever

    def retire(self, epoch: int) -> None:
        jobs = (*self.running, *self.waiting)
        for job in [job for job in jobs if job.is_cancelled or job.reply.finish_reason or job.epoch < epoch]:
            if not job.reply.finish_reason:
                job.end("cancelled")
            if job in self.running:
                self._slots.release(self.running.pop(job))
                self._is_crowded = False
                job.group.requeue()
            else:
                self.waiting.remove(job)

    def preempt(self, job: Job) -> None:
        """Free a running job's slot. It waits at the front, and later recomputes whatever the cache has lost."""
        self.waiting.insert(0, job)
        self._slots.release(self.running.pop(job))

    def admit(self) -> None:
        if self.is_held:
            return
        if not self._is_continuous and any(not job.is_paused and job.reply.tokens for job in self.running):
            return
        for job in self._in_turn():
            active = self._active()
            is_full = bool(active) and (self._is_crowded or len(active) == len(self._slots.all))
            if is_full and not self._victim(job):
                return
            if (adapters := job.params.adapters) and adapters.fingerprint != self._context.adapter_fingerprint:
                if active:  # a batch has one set of adapters
                    return
                self._context.adapt(adapters)
                self._slots.follow_adapters()
            asked = None if job.params.slot is None else self._slots.all[job.params.slot]
            if asked and asked.job in active:
                continue
            source, cached = self._slots.longest_prefix(job.reusable(), job.params.owner)
            if any(self._will_share(other, job, cached) for other in active):
                continue
            while is_full or not self._fits(job, source, cached):
                if not (victim := self._victim(job)):
                    return
                self.preempt(victim)
                is_full = False
            self._start(job, asked)

    def _active(self) -> list[Job]:
        return [job for job in self.running if not job.is_paused]

    def _in_turn(self) -> Iterator[Job]:
        """The waiting jobs. Each is the next of the group that now runs the fewest, and has waited longest."""
        queues: dict[JobGroup, deque[Job]] = defaultdict(deque)
        for job in self.waiting:
            if not job.is_paused:
                queues[job.group].append(job)
        while queues:
            shares = Counter(job.group for job in self._active())
            group = min(queues, key=lambda group: (shares[group], group.ticket))
            yield queues[group].popleft()
            if not queues[group]:
                del queues[group]

    def _victim(self, job: Job) -> Job | None:
        """The youngest job of the group that runs the most, if that would still run as many as this job's."""
        active = self._active()
        shares = Counter(other.group for other in active)
        victim = max(reversed(active), key=lambda other: shares[other.group])
        return victim if shares[victim.group] >= shares[job.group] + 2 else None

    def _fits(self, job: Job, source: Slot, cached: int) -> bool:
        active = self._active()
        shared = cached if source.job in active else 0
        held = sum(len(other.tokens) - other.reply.cached_tokens for other in active)
        return not active or held + len(job.tokens) - shared <= self._context.options.n_ctx

    def _start(self, job: Job, asked: Slot | None) -> None:
        if asked and asked.job:
            self.preempt(asked.job)
        if self._slots.oldest_free() is None:
            self.preempt(next(other for other in self.running if other.is_paused))
        self.running[job] = slot = self._slots.assign(job, asked)
        self.waiting.remove(job)
        job.group.requeue()
        job.start(slot.sequence, len(slot.tokens))

    def _will_share(self, reader: Job, job: Job, cached: int) -> bool:
        """Whether `reader` will soon prefill much more of the job's prompt. If so, ask for a snapshot there."""
        common = common_length(reader.tokens, job.reusable()) if reader.params.owner == job.params.owner else 0
        if will_share := common >= cached + PAGE_CELLS and len(self.running[reader].tokens) < common:
            self.running[reader].snapshot_at.add(common)
        return will_share

    def schedule(self) -> list[ScheduledChunk]:
        """Choose the next batch, and preempt jobs until the KV cache has free cells for it."""
        while True:
            chunks = self._next_chunks()
            if self._slots.make_room(sum([chunk.stop - chunk.start for chunk in chunks])):
                return chunks
            paused = [job for job in self.running if job.is_paused]
            self._is_crowded = not paused
            self.preempt((paused or list(self.running))[-1])

    def _next_chunks(self) -> list[ScheduledChunk]:
        """Chunked prefill. The shortest jobs go first, so that replies keep flowing beside a long prompt."""
        ready = [(job, slot) for job, slot in self.running.items() if not job.is_paused]
        chunks: list[ScheduledChunk] = []
        budget = self._context.options.n_ubatch
        if len(ready) > 1:
            self._favours_oldest = not self._favours_oldest
            longest = 2 if self._favours_oldest else self._context.max_seq_len  # prompts that tie stay in order of age
            ready.sort(key=lambda pair: min(len(pair[0].tokens) - len(pair[1].tokens), longest))
            if n_decoding := sum(bool(job.reply.tokens) for job, _ in ready):
                budget = min(budget, max(_BATCH_BESIDE_REPLIES, 2 * n_decoding))
        for job, slot in ready:
            if len(slot.tokens) > job.next_position:  # an interrupt came between decoding and sampling
                self._slots.truncate(slot, job.next_position)
            if len(job.tokens) > self._context.max_seq_len:
                self._shift_context(job, slot)
            start = len(slot.tokens)
            stop = min(len(job.tokens), start + budget)
            if job.has_media and isinstance(job.tokens[start], MediaCell):
                if not any(chunk.is_image for chunk in chunks):  # encoding one takes long enough
                    chunks.append(ScheduledChunk(job, slot, start, cut_after(job.tokens, start + 1)))
            elif stop > start:
                stop = text_end(job.tokens, start, stop) if job.has_media else stop
                chunks.append(ScheduledChunk(job, slot, start, stop))
                budget -= stop - start
        return chunks

    def _shift_context(self, job: Job, slot: Slot) -> None:
        """The context shift: drop the older half of what follows the tokens to keep."""
        n_keep = cut_before(job.tokens, job.params.n_keep or 0)
        count = cut_after(job.tokens, n_keep + (self._context.max_seq_len - n_keep) // 2) - n_keep
        if len(slot.tokens) > n_keep:
            self._slots.k_shift(slot, n_keep, count)
        job.drop(n_keep, count)
