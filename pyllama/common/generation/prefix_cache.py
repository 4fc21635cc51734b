"""Prefix caching: which tokens each sequence of a context holds, so that a prompt can start from the longest match."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from pyllama.common.generation.job import Job
from pyllama.common.generation.prompt import Prompt, PromptItem, cut_before, without_content
from pyllama.core.memory.pages import common_length
from pyllama.core.memory.snapshots import SnapshotRequest
from pyllama.core.running.context import Context
from pyllama.ggml.extent import EXACT_ROWS
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.runtime.k_shift import k_shift

_REWRITTEN = 8  # tokens: more than a chat template rewrites at the end of a prompt, once its reply is history
_MIN_INTERVAL = 256  # tokens between the snapshots of a long prompt
_DRAFT_STATE_BYTES = 1 << 30  # for the states after a batch's draft tokens, unless that allows too few
_MIN_DRAFT_TOKENS = 3  # for each sequence
_INTERVALS = 4  # at most, in one prompt; and an interval is at least this many windows long


@dataclass(eq=False)
class Slot:
    """One sequence of the context, which runs a job at a time and keeps its tokens afterwards."""

    sequence: int
    tokens: list[PromptItem] = field(default_factory=list)
    job: Job | None = None
    used: int = 0  # when, by a counter
    snapshot_at: set[int] = field(default_factory=set)  # lengths, if the model needs snapshots
    owner: str = ""  # of the tokens

    def common(self, tokens: Prompt, owner: str) -> int:
        """The length of the prefix that it shares with that owner's tokens."""
        return common_length(self.tokens, tokens) if owner == self.owner else 0


class Slots:
    """The prefix cache: the slots, and the tokens that each holds. Hold the context's lock for each use."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache, self._pages = context.cache, context.cache.pages
        self._adapters = self._context.adapter_fingerprint
        self.all = [Slot(sequence) for sequence in range(self._pages.n_sequences)]
        self._clock = itertools.count(1)
        self._uses_gpu = self._context.model.placement.uses_gpu

    def follow_adapters(self) -> None:
        """Drop all that is cached if the model now computes differently. Jobs then prefill their tokens again."""
        if self._adapters != self._context.adapter_fingerprint:
            self._adapters = self._context.adapter_fingerprint
            for slot in self.all:
                self.truncate(slot, 0)

    def longest_prefix(self, tokens: Prompt, owner: str = "") -> tuple[Slot, int]:
        """The slot with the longest reusable prefix of `tokens`, a free one if there is a choice, and the length."""
        matches = [(slot, common, self._resumable(slot, common)) for slot, common in self._common(tokens, owner)]
        slot, _, length = max(matches, key=lambda match: (match[2], match[0].job is None, match[1]))
        return slot, length

    def _resumable(self, slot: Slot, length: int) -> int:
        """The most of `length` that the model can go on from, and that cuts no chunk of an image."""
        while True:
            resumable = self._cache.resumable(slot.sequence, length)
            if (length := cut_before(slot.tokens, resumable)) == resumable:
                return length

    def _position(self, slot: Slot, index: int) -> int:
        """The position of a cell, or -1 beyond the last. Some models give an image fewer positions than cells."""
        cells = self._pages.cells(slot.sequence)
        return cells[index].position if index < len(cells) else -1

    def _common(self, tokens: Prompt, owner: str) -> list[tuple[Slot, int]]:
        return [(slot, min(slot.common(tokens, owner), self._unmoved(slot))) for slot in self.all]

    def snapshot_lengths(self, prompt: Prompt, owner: str) -> set[int]:
        """The lengths to snapshot at: where later prompts may part from this one, given without its last token."""
        if not self._cache.snapshots:
            return set()
        window = max(self._cache.windows, default=0)
        step = max(_MIN_INTERVAL, _INTERVALS * window, 1 << (len(prompt) // _INTERVALS).bit_length())
        parted = max(common for _, common in self._common(prompt, owner))  # as after a shared system message
        return {parted, *range(step, len(prompt), step), len(prompt) - _REWRITTEN, len(prompt)}

    def max_draft_tokens(self, n_sequences: int) -> int:
        """How many draft tokens fit in a batch beside one sampled token of each sequence."""
        most = self._context.options.n_ubatch - n_sequences
        if self._uses_gpu and n_sequences <= EXACT_ROWS:  # more would change a GPU's bits
            most = min(most, EXACT_ROWS - n_sequences)
        if nbytes := self._cache.states.nbytes:
            return min(most, max(_DRAFT_STATE_BYTES // nbytes, _MIN_DRAFT_TOKENS * n_sequences))
        return most

    def snapshot_requests(self, undo: dict[int, int]) -> dict[int, SnapshotRequest]:
        """The snapshots that a decode must leave, if each of these sequences may then lose that many tokens."""
        return {sequence: SnapshotRequest(self.all[sequence].snapshot_at, count) for sequence, count in undo.items()}

    def _unmoved(self, slot: Slot) -> int:
        """The cells before any that a shift moved, which a fresh prefill would not reproduce."""
        return self._pages.unmoved_length(slot.sequence)

    def oldest_free(self) -> Slot | None:
        free = (slot for slot in self.all if slot.job is None)
        return min(free, key=lambda slot: (bool(slot.tokens), slot.used), default=None)

    def assign(self, job: Job, asked: Slot | None) -> Slot:
        """Give the job the free slot that it asked for, or else any, filled with its longest cached prefix."""
        reusable, owner = job.reusable(), job.params.owner
        source, length = self.longest_prefix(reusable, owner)
        # What another conversation has in the source is worth a slot of its own.
        is_spare = source.job is None and source.owner == owner
        takes_over = is_spare and len(source.tokens) - common_length(source.tokens, reusable) < PAGE_CELLS
        slot = asked or (source if takes_over else self.oldest_free())
        assert slot
        slot.snapshot_at = {cut_before(job.tokens, at) for at in self.snapshot_lengths(job.tokens[:-1], owner)}
        self.share(source, length, slot)
        slot.job, slot.owner, slot.used = job, owner, next(self._clock)
        return slot

    def share(self, source: Slot, length: int, slot: Slot) -> None:
        """Make `slot` hold the first `length` tokens of `source`."""
        self.truncate(slot, length if slot is source else 0)
        if slot is not source:
            self._cache.share(source.sequence, slot.sequence, 0, self._position(source, length))
            slot.tokens = source.tokens[:length]

    def release(self, slot: Slot) -> None:
        slot.job, slot.used = None, next(self._clock)
        self.truncate(slot, self._unmoved(slot))

    def truncate(self, slot: Slot, length: int) -> None:
        """Cut the slot's sequence to `length`, or further back to where the model can go on from."""
        length = self._resumable(slot, length)
        del slot.tokens[length:]
        self._pages.truncate(slot.sequence, length)

    def catch_up(self, slot: Slot, tokens: Prompt) -> None:
        """Note how far into `tokens` decoding got."""
        slot.tokens += without_content(tokens[len(slot.tokens) : self._pages.length(slot.sequence)])

    def adopt(self, slot: Slot, tokens: Prompt, owner: str = "") -> None:
        """Note that the sequence was filled from outside, and starts with `tokens`."""
        starts_at_zero = self._pages.position_range(slot.sequence)[0] == 0
        slot.tokens, slot.owner, slot.used = list(tokens), owner, next(self._clock)
        self.truncate(slot, min(len(tokens), self._unmoved(slot)) if starts_at_zero else 0)

    def k_shift(self, slot: Slot, start: int, count: int) -> None:
        """The K-shift: drop `count` tokens at `start`, and move the later ones back, or else drop those too."""
        slot.snapshot_at = {at for at in slot.snapshot_at if at <= start}
        first, stop = self._position(slot, start), self._position(slot, start + count)
        if not self._context.can_shift or stop < 0:
            self.truncate(slot, start)
            return
        self._pages.remove(slot.sequence, first, stop)
        del slot.tokens[start : start + count]
        k_shift(self._context, slot.sequence, (stop, -1), lambda position: position + first - stop)
        self.truncate(slot, len(slot.tokens))

    def make_room(self, count: int, spared: Container[int] = ()) -> bool:
        """Evict idle slots, the least recently used first, until the cache can take `count` tokens."""
        while not self._pages.has_free_cells(count):
            unused = [slot for slot in self.all if slot.job is None and slot.tokens and slot.sequence not in spared]
            if not unused:
                return False
            self.truncate(min(unused, key=lambda slot: slot.used), 0)
        return True
