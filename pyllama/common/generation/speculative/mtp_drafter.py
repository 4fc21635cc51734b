"""Drafting with a model's own MTP layer (multi-token prediction).

The layer reads each token with the model's final state at the token before, and so drafts the token after. For further
draft tokens, its own final state stands in for the model's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from pyllama.common.generation.prefix_cache import Slots
from pyllama.common.generation.speculative.draft_model import greedy_draft
from pyllama.common.generation.speculative.draft_tokens import DraftToken
from pyllama.core.batch import BatchRequest
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.ggml.types import Floats

_MAX_WAITING = 32  # states of one sequence, which are then decoded without a draft being asked for
_MAX_SNAPSHOTS = 32


@dataclass
class _History:
    """What the model has decoded of one sequence. The layer has yet to decode `states`, the last tokens'."""

    states: list[Floats]
    tokens: list[int] = field(default_factory=list)
    ahead: Floats | None = None  # the layer's own state, from its latest draft token
    snapshots: dict[int, Floats] = field(default_factory=dict)  # the last state at each length that has a snapshot
    owner: str = ""

    @property
    def settled(self) -> int:
        """The position that the first of `states` is decoded at. Cells from there on are only those of draft tokens."""
        return len(self.tokens) + 1 - len(self.states)


class MtpDrafter:
    """A drafter that runs the MTP layer, with a KV cache of its own whose sequences mirror the target model's slots.

    A state that is not at hand, as before a first token or where a cached prefix has no snapshot, counts as zeros.
    """

    def __init__(self, layer: Model, target: Context, slots: Slots) -> None:
        self.context, self._slots = target.beside(layer), slots
        self._pages, self._unknown = self.context.cache.pages, np.zeros(layer.hparams.n_embd, np.float32)
        self._histories = [_History([self._unknown]) for _ in slots.all]

    def follow(self, sequence: int, tokens: list[int], states: Floats) -> None:
        """Note that the target model has decoded `tokens`. `states` are the final hidden states of the last ones."""
        start = len(tokens) - len(states)
        history = self._aligned(sequence, tokens[:start])
        for length in sorted(at for at in self._slots.all[sequence].snapshot_at if start < at <= len(tokens)):
            history.snapshots[length] = states[length - 1 - start].copy()
            if len(history.snapshots) > _MAX_SNAPSHOTS:
                del history.snapshots[min(history.snapshots)]
        history.tokens, history.states = tokens, [*history.states, *states.copy()]
        if len(history.states) > _MAX_WAITING:
            self._settle(sequence)

    def catch_up(self, texts: dict[int, list[int]], n_max: int) -> dict[int, list[int]]:
        """Give the texts, by sequence, that are ready to draft. The model has decoded all but each last token."""
        ready: dict[int, list[int]] = {}
        for sequence, tokens in texts.items():
            history = self._aligned(sequence, tokens[:-1])
            if history.states[-1] is not self._unknown and len(tokens) + n_max <= self.context.max_seq_len:
                # More than a batch leaves would distort a round's measured cost.
                if len(history.states) > n_max + 1:
                    self._settle(sequence)
                ready[sequence] = tokens
        return ready

    def draft(self, texts: dict[int, list[int]]) -> Iterator[tuple[int, DraftToken]]:
        """Draft a token for each sequence, or none at all if the cache is full."""
        return ((sequence, greedy_draft(logits)) for sequence, logits in self.logits(texts).items())

    def logits(self, texts: dict[int, list[int]]) -> dict[int, Floats]:
        """The layer's logits for texts from `catch_up`, and then for those with one more draft token each time."""
        histories = {sequence: self._histories[sequence] for sequence in texts}
        states = {at: history.states if history.ahead is None else [history.ahead] for at, history in histories.items()}
        if not self._read(texts, states, wants_logits=True):
            return {}
        row, found = -1, {}
        for output, (sequence, history) in enumerate(histories.items(), -len(histories)):
            row += len(states[sequence])
            history.ahead, found[sequence] = self.context.outputs.states[row], self.context.logits(output)
            del history.states[:-1]
        return found

    def _aligned(self, sequence: int, tokens: list[int]) -> _History:
        """The sequence's history, now of these tokens and without draft tokens."""
        history = self._histories[sequence]
        if history.tokens != tokens or history.owner != self._slots.all[sequence].owner:
            self._restart(sequence, tokens)
        history = self._histories[sequence]
        history.ahead = None
        self._pages.remove(sequence, history.settled, -1)
        return history

    def _settle(self, sequence: int) -> None:
        """Decode every state whose next token is known."""
        history = self._histories[sequence]
        if not self._read({sequence: history.tokens}, {sequence: history.states[:-1]}, wants_logits=False):
            self._pages.truncate(sequence, 0)
        del history.states[:-1]

    def _restart(self, sequence: int, tokens: list[int]) -> None:
        """Take the cells of a history that starts with `tokens`. If there is none, draft from later tokens alone."""
        history = _History([self._unknown], tokens, owner=self._slots.all[sequence].owner)
        candidates = [
            at for at in (sequence, *range(len(self._histories))) if self._histories[at].owner == history.owner
        ]
        source = next((other for other in candidates if self._histories[other].tokens[: len(tokens)] == tokens), None)
        if source != sequence:
            self._pages.truncate(sequence, 0)
        if source is not None:
            given = self._histories[source]
            history.snapshots = {length: state for length, state in given.snapshots.items() if length <= len(tokens)}
            waiting = given.states[: max(len(tokens) + 1 - given.settled, 0)]
            history.states = waiting or [history.snapshots.get(len(tokens), self._unknown)]
            if source != sequence:
                self._pages.copy(source, sequence, 0, history.settled)
        self._histories[sequence] = history

    def _read(self, texts: dict[int, list[int]], states: dict[int, list[Floats]], *, wants_logits: bool) -> bool:
        """Decode the last tokens of each text, one for each of its states."""
        places = [(at, position) for at, text in texts.items() for position in range(len(text))[-len(states[at]) :]]
        if not self._make_room(len(places)):
            return False
        request = BatchRequest(
            [texts[at][position] for at, position in places],
            [position for _, position in places],
            [(at,) for at, _ in places],
            [wants_logits and position == len(texts[at]) - 1 for at, position in places],
            np.array([state for own in states.values() for state in own]),
        )
        self.context.gives_states = wants_logits
        self.context.decode(request)
        return True

    def _make_room(self, count: int) -> bool:
        """Evict the sequences that the target model has evicted, if the cache cannot take `count` tokens."""
        for slot in () if self._pages.has_free_cells(count) else self._slots.all:
            if not slot.tokens:
                self._histories[slot.sequence] = _History([self._unknown])
                self._pages.truncate(slot.sequence, 0)
        return self._pages.has_free_cells(count)
