"""The samplers that enforce a constraint."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from pyllama.core.grammar.alphabet import Mask
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.triggers import compile_trigger, find_trigger
from pyllama.core.sampling.base import Chain, Sampler
from pyllama.core.sampling.candidates import Candidates, Logits, whole_row
from pyllama.core.sampling.choosers import MirostatV2
from pyllama.core.tokenizer import Vocab
from pyllama.errors import GrammarError

if TYPE_CHECKING:
    from pyllama.core.grammar.matcher import Matcher


class GrammarSampler(Sampler):
    """A sampler for a chain, as in llama.cpp: it bans every candidate that the grammar does not allow."""

    name = "grammar"

    def __init__(self, vocab: Vocab, constraint: Constraint) -> None:
        from pyllama.core.grammar.matcher import Matcher  # slow to import

        self._vocab, self._is_lazy = vocab, constraint.is_lazy
        self._patterns = [compile_trigger(pattern) for pattern in constraint.trigger_patterns]
        self._trigger_tokens = {vocab.checked(token) for token in constraint.trigger_tokens}
        self._start = Matcher(constraint, vocab)
        self.reset()

    def reset(self) -> None:
        self._matcher = None if self._is_lazy else self._start.copy()  # None until a trigger
        self._free_tokens: list[int] = []
        self._free_text = b""

    def clone(self) -> Self:
        other = copy.copy(self)
        other._start, other._matcher = self._start.copy(), self._matcher and self._matcher.copy()
        return other

    def allows(self, token: int) -> bool:
        """Before a trigger, that is any token but one that completes it and runs on into text that is not allowed."""
        if self._matcher is not None:
            return self._matcher.allows(self._vocab.checked(token))
        text = self._free_text + self._vocab.piece(token, True)
        span = None if token in self._trigger_tokens else find_trigger(self._patterns, text)
        if span is None or self._woken([*self._free_tokens, token], len(text) - span[0]):
            return True
        return not self._start.copy().advance_by_text(text[span[0] : span[1]])  # no token would do: let accept say so

    @property
    def is_waiting(self) -> bool:
        return self._matcher is None

    def allowed(self, candidates: Candidates) -> Mask:
        """For each candidate, whether it may come next."""
        if self._matcher is None:
            return np.ones(candidates.size, bool)
        mask = self._matcher.allowed()
        if candidates.is_whole and candidates.size == len(mask):
            return mask
        if candidates.size:
            self._vocab.checked(candidates.id.min().item())
            self._vocab.checked(candidates.id.max().item())
        return mask[candidates.id]

    def apply(self, candidates: Candidates) -> None:
        if self._matcher is not None:
            candidates.logit = np.where(self.allowed(candidates), candidates.logit, np.float32(-np.inf))
            candidates.sorted = False

    def bound_after(self, bound: float) -> float:
        """A mask is too slow to risk making twice."""
        return bound if self.is_waiting else math.inf

    def accept(self, token: int) -> None:
        """A token that is not allowed raises GrammarError, and changes nothing."""
        piece = self._vocab.piece(token, True)
        if self._matcher is not None:
            if not self._matcher.advance(token):
                raise GrammarError(f"the grammar does not allow token {token}, {_shown(piece)}, here")
            return
        tokens, text = [*self._free_tokens, token], self._free_text + piece
        span = (len(self._free_text), 0) if token in self._trigger_tokens else find_trigger(self._patterns, text)
        if span is None:
            self._free_tokens, self._free_text = tokens, text
        elif matcher := self._woken(tokens, len(text) - span[0]):
            self._matcher = matcher
        else:
            raise GrammarError(f"the grammar does not allow {_shown(text[span[0] :])}, which triggered it")

    def forced_tokens(self) -> list[int]:
        """The usual tokens for the text that must come next, less any that might merge with what follows it."""
        return [] if self._matcher is None else self._matcher.forced_tokens()

    def _woken(self, tokens: list[int], length: int) -> Matcher | None:
        """A matcher that has read the last `length` bytes of the tokens. Here a control token may count as text."""
        matcher, pieces = self._start.copy(), [self._vocab.piece(token, True) for token in tokens]
        skipped = sum(map(len, pieces)) - length
        for token, piece in zip(tokens, pieces, strict=True):
            if skipped < len(piece) and not (
                (skipped <= 0 and matcher.advance(token)) or matcher.advance_by_text(piece[max(skipped, 0) :])
            ):
                return None
            skipped -= len(piece)
        return matcher


class ConstrainedSampler(Sampler):
    """A sampler under a constraint.

    Lets a whole chain pick, and tests that one token. Only if it fails does the chain pick again, under a mask.

    A chain that would remember the failed pick is given the mask first.
    """

    name, can_force = "constrained", True

    def __init__(self, sampler: Sampler, grammar: GrammarSampler) -> None:
        self.sampler, self.grammar = sampler, grammar
        self._masks_first = not _can_pick_twice(sampler)

    def apply(self, candidates: Candidates) -> None:
        if self._masks_first:
            self.grammar.apply(candidates)
        given = replace(candidates)
        self.sampler.apply(candidates)
        self._pick_until_allowed(candidates, given)

    def apply_to_row(self, logits: Logits) -> Candidates:
        if self._masks_first:
            return super().apply_to_row(logits)
        if not self._is_allowed(candidates := self.sampler.apply_to_row(logits)):
            self._pick_until_allowed(candidates, Candidates.from_logits(whole_row(logits)))
        return candidates

    def _pick_until_allowed(self, candidates: Candidates, given: Candidates) -> None:
        while not self._is_allowed(candidates):
            if not self.grammar.is_waiting:
                given.keep(self.grammar.allowed(given).nonzero()[0])
                self._pick_again(candidates, given)
                return
            given.keep(given.id != candidates.id[candidates.selected])  # there is no mask before a trigger
            self._pick_again(candidates, given)

    def _is_allowed(self, picked: Candidates) -> bool:
        if not 0 <= picked.selected < picked.size:  # the chain only narrows them
            return self.grammar.is_waiting
        return self.grammar.allows(picked.id.item(picked.selected))

    def _pick_again(self, candidates: Candidates, remaining: Candidates) -> None:
        """With a new draw, as the one that failed would favour some of those that remain."""
        candidates.id, candidates.logit, candidates.p = remaining.id, remaining.logit, remaining.p
        candidates.selected, candidates.sorted = -1, remaining.sorted
        self.sampler.apply(candidates)

    def accept(self, token: int) -> None:
        self.grammar.accept(token)
        self.sampler.accept(token)

    def reset(self) -> None:
        self.grammar.reset()
        self.sampler.reset()

    def clone(self) -> Self:
        return type(self)(self.sampler.clone(), self.grammar.clone())

    @property
    def seed(self) -> int:
        return self.sampler.seed

    def forced_tokens(self) -> list[int]:
        return self.grammar.forced_tokens()


def constrained(sampler: Sampler, vocab: Vocab, constraint: Constraint) -> ConstrainedSampler:
    """Constrain `sampler`. Tell it of the prompt first: the grammar must match every token that the result accepts."""
    return ConstrainedSampler(sampler, GrammarSampler(vocab, constraint))


def _can_pick_twice(sampler: Sampler) -> bool:
    """Mirostat learns as it picks, and a caller's own sampler may. The others learn only from what is accepted."""
    if isinstance(sampler, Chain):
        return all(map(_can_pick_twice, sampler.samplers))
    return type(sampler).__module__.startswith("pyllama.core.sampling.") and not isinstance(sampler, MirostatV2)


def _shown(text: bytes) -> str:
    return f"{text.decode(errors='replace')!r:.200}"
