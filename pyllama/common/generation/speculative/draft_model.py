"""Drafting with a draft model: a small model that proposes the target model's next tokens."""

import operator
from collections.abc import Iterator

import numpy as np

from pyllama.common.generation.prefix_cache import Slots
from pyllama.common.generation.speculative.cost_model import DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken
from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Context
from pyllama.core.sampling.candidates import DeviceLogits, Logits, whole_row
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import Floats

_SOURCES = [DraftSource("model", prior) for prior in (0.25, 0.45, 0.6, 0.75, 0.93)]  # by the draft's own probability
_MIN_SHARED = 0.99  # of the two vocabularies; sizes of one family differ by padding and a few control tokens
_NEGLIGIBLE = 7.0  # below the best logit


class DraftModel:
    """A drafter that runs a small model in a context of its own, whose sequences mirror the target model's slots."""

    def __init__(self, context: Context, vocab: Vocab, target_slots: Slots) -> None:
        self.context, self._slots, self._target_slots = context, Slots(context), target_slots
        own = self.context.model.vocab
        if not self.context.model.architecture.generates:
            raise self.context.model.architecture.cannot_generate()
        if (kind := self.context.model.architecture).encoder or kind.is_diffusion:
            raise UnsupportedError(f"a {kind.name} model cannot draft: it answers a prompt, and does not continue it")
        if (same := sum(map(operator.eq, own.texts, vocab.texts))) < _MIN_SHARED * max(len(own), len(vocab)):
            raise ArgumentError(
                f"the draft model has another vocabulary: of its {len(own)} tokens and the model's {len(vocab)}, "
                f"{same} are the same"
            )
        self._n_vocab = min(len(own), len(vocab))
        self._committed: dict[int, int] = {}  # how many of each sequence's tokens are no draft tokens

    def catch_up(self, texts: dict[int, list[int]], n_max: int) -> dict[int, list[int]]:
        """Prefill these tokens by sequence, and give those ready to draft. One that lags gets a micro-batch."""
        ready: dict[int, list[int]] = {}
        size = self.context.options.n_ubatch
        for sequence, tokens in texts.items():
            if len(tokens) + n_max > self.context.max_seq_len:
                continue
            self._align(sequence, tokens)
            self._committed[sequence] = len(tokens)
            read = len(self._slots.all[sequence].tokens)
            if len(tokens) - read > 2:  # a round leaves one or two to decode; more would distort its measured cost
                self._decode({sequence: tokens[: min(read + size, len(tokens) - 1)]}, texts)
            if len(tokens) - len(self._slots.all[sequence].tokens) <= 2 and 2 * len(ready) + 2 <= size:
                ready[sequence] = tokens
        return ready

    def draft(self, texts: dict[int, list[int]]) -> Iterator[tuple[int, DraftToken]]:
        """Draft a token for each sequence, or none at all if the cache is full."""
        if self._decode(texts, texts):
            for row, sequence in enumerate(texts, -len(texts)):
                yield sequence, self._greedy_draft(self.context.outputs.row(row))

    def _greedy_draft(self, logits: Logits) -> DraftToken:
        """The top token of those that both models have. The top candidates are enough to estimate its probability."""
        if isinstance(logits, DeviceLogits) and logits.ids.item(0) < self._n_vocab:
            return DraftToken(logits.ids.item(0), greedy_draft(logits.values).source)
        return greedy_draft(whole_row(logits)[: self._n_vocab])

    def _align(self, sequence: int, tokens: list[int]) -> None:
        slot, owner = self._slots.all[sequence], self._target_slots.all[sequence].owner
        common = min(slot.common(tokens, owner), len(tokens) - 1)
        if len(tokens) - common > 2 and (common < len(slot.tokens) or common >= max(slot.snapshot_at, default=0)):
            slot.snapshot_at = self._slots.snapshot_lengths(tokens[:-2], owner)  # a new prompt, less its reply's start
        self._slots.truncate(slot, common)
        slot.owner = owner
        if len(tokens) - len(slot.tokens) > PAGE_CELLS:
            self._slots.share(*self._slots.longest_prefix(tokens[:-1], owner), slot)

    def _decode(self, texts: dict[int, list[int]], spared: dict[int, list[int]]) -> bool:
        unread = {sequence: tokens[len(self._slots.all[sequence].tokens) :] for sequence, tokens in texts.items()}
        if not self._slots.make_room(sum(map(len, unread.values())), spared):
            return False
        tokens = [token if token < self._n_vocab else 0 for own in unread.values() for token in own]
        sequences: list[tuple[int, ...]] = [(sequence,) for sequence, own in unread.items() for _ in own]
        outputs = [at == len(own) for own in unread.values() for at in range(1, len(own) + 1)]
        drafted = {sequence: max(len(whole) - self._committed[sequence], 0) for sequence, whole in texts.items()}
        try:
            self.context.decode(BatchRequest(tokens, None, sequences, outputs), self._slots.snapshot_requests(drafted))
        finally:
            for sequence, whole in texts.items():
                self._slots.catch_up(self._slots.all[sequence], whole)
        return True


def greedy_draft(logits: Floats) -> DraftToken:
    """The top token, with a draft source that stands for its probability."""
    token = int(logits.argmax())
    best = logits.item(token)
    probability = 1 / float(np.exp(logits[logits >= best - _NEGLIGIBLE] - best).sum())
    return DraftToken(token, _SOURCES[min(int(probability * len(_SOURCES)), len(_SOURCES) - 1)])
