"""Which tokens each sequence of a context holds, so that a prompt can start from the longest of them."""

import itertools
from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from pyllama.api.context import core_context, llama_context, llama_get_memory
from pyllama.api.memory import llama_memory_seq_add
from pyllama.common.generation.job import Job
from pyllama.ggml.ops import PAGE_CELLS


def common_length(one: list[int], other: list[int]) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda at: one[: at + 1] != other[: at + 1])


@dataclass(eq=False)
class Slot:
    sequence: int
    tokens: list[int] = field(default_factory=list)
    job: Job | None = None
    used: int = 0  # when, by a counter


class Slots:
    """Hold the context's lock for each use."""

    def __init__(self, ctx: llama_context) -> None:
        self._memory, self._context = llama_get_memory(ctx), core_context(ctx)
        self._pages, self._adapters = self._context.cache.pages, self._context.adapter_fingerprint
        self.all = [Slot(sequence) for sequence in range(self._pages.n_sequences)]
        self._clock = itertools.count(1)

    def follow_adapters(self) -> None:
        """Drop all that is cached if the model now computes differently. Jobs then read their tokens again."""
        if self._adapters != self._context.adapter_fingerprint:
            self._adapters = self._context.adapter_fingerprint
            for slot in self.all:
                self.truncate(slot, 0)

    def longest(self, tokens: list[int]) -> tuple[Slot, int]:
        """The slot that holds the most of `tokens`, a free one if there is a choice, and how many it holds."""
        matches = [(slot, min(common_length(slot.tokens, tokens), self._unmoved(slot))) for slot in self.all]
        return max(matches, key=lambda match: (match[1], match[0].job is None))

    def _unmoved(self, slot: Slot) -> int:
        """The cells before any that a shift moved, which a fresh reading would not reproduce."""
        return self._pages.unmoved_length(slot.sequence)

    def oldest_free(self) -> Slot | None:
        free = (slot for slot in self.all if slot.job is None)
        return min(free, key=lambda slot: (bool(slot.tokens), slot.used), default=None)

    def assign(self, job: Job, asked: Slot | None) -> Slot:
        """The free slot that was asked for, or else any, with as much of the job's tokens as any slot has."""
        source, length = self.longest(job.reusable())
        # What another conversation has in the source is worth a slot of its own.
        takes_over = source.job is None and len(source.tokens) - length < PAGE_CELLS
        slot = asked or (source if takes_over else self.oldest_free())
        assert slot
        self.share(source, length, slot)
        slot.job, slot.used = job, next(self._clock)
        return slot

    def share(self, source: Slot, length: int, slot: Slot) -> None:
        """Make `slot` hold the first `length` tokens of `source`."""
        self.truncate(slot, length if slot is source else 0)
        if slot is not source:
            self._pages.copy(source.sequence, slot.sequence, 0, length)
            slot.tokens = source.tokens[:length]

    def release(self, slot: Slot) -> None:
        slot.job, slot.used = None, next(self._clock)
        self.truncate(slot, self._unmoved(slot))

    def truncate(self, slot: Slot, length: int) -> None:
        del slot.tokens[length:]
        self._pages.truncate(slot.sequence, length)

    def catch_up(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Note how far into `tokens` decoding got."""
        slot.tokens += tokens[len(slot.tokens) : self._pages.length(slot.sequence)]

    def adopt(self, slot: Slot, tokens: list[int]) -> None:
        """Note that the sequence was filled from outside, and starts with `tokens`."""
        starts_at_zero = self._pages.position_range(slot.sequence)[0] == 0
        slot.tokens, slot.used = list(tokens), next(self._clock)
        self.truncate(slot, min(len(tokens), self._unmoved(slot)) if starts_at_zero else 0)

    def shift(self, slot: Slot, start: int, count: int) -> None:
        """Drop `count` tokens at `start`, and move the later ones back."""
        self._pages.remove(slot.sequence, start, start + count)
        del slot.tokens[start : start + count]
        llama_memory_seq_add(self._memory, slot.sequence, start + count, -1, -count)

    def make_room(self, count: int, spared: Container[int] = ()) -> bool:
        """Empty free slots, the least recently used first, until the cache can take `count` tokens."""
        while not self._pages.has_room(count):
            unused = [slot for slot in self.all if slot.job is None and slot.tokens and slot.sequence not in spared]
            if not unused:
                return False
            self.truncate(min(unused, key=lambda slot: slot.used), 0)
        return True
