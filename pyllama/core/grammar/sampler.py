"""The samplers that enforce a constraint."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from pyllama.core.grammar.alphabet import Mask
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.matcher import Matcher
from pyllama.core.grammar.triggers import compile_trigger, find_trigger
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.tokenizer import Vocab
from pyllama.errors import GrammarError


class GrammarSampler(Sampler):
    """A member of a chain, as in llama.cpp: it bans every candidate that the grammar does not allow."""

    name = "grammar"

    def __init__(self, vocab: Vocab, constraint: Constraint) -> None:
        self._vocab, self._is_lazy = vocab, constraint.is_lazy
        self._patterns = [compile_trigger(pattern) for pattern in constraint.trigger_patterns]
        self._trigger_tokens = {vocab.checked(token) for token in constraint.trigger_tokens}
        self._start = Matcher(constraint.grammar or constraint.source, vocab)
        self.reset()

    def reset(self) -> None:
        self._matcher = None if self._is_lazy else self._start.copy()  # None until a trigger
        self._free_tokens: list[int] = []
        self._free_text = b""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = copy.copy(self)
        other._start, other._matcher = self._start.copy(), self._matcher and self._matcher.copy()
        other._free_tokens = list(self._free_tokens)
        return other

    def allows(self, token: int) -> bool:
        return self._matcher is None or self._matcher.allows(self._vocab.checked(token))

    def allowed(self, candidates: Candidates) -> Mask:
        """For each candidate, whether it may come next."""
        if self._matcher is None:
            return np.ones(candidates.size, bool)
        mask = self._matcher.allowed()
        if candidates.is_whole and candidates.size == len(mask):
            return mask
        if candidates.size:
            self._vocab.checked(candidates.id.min())
            self._vocab.checked(candidates.id.max())
        return mask[candidates.id]

    def apply(self, candidates: Candidates) -> None:
        if self._matcher is not None:
            candidates.logit = np.where(self.allowed(candidates), candidates.logit, np.float32(-np.inf))
            candidates.sorted = False

    def accept(self, token: int) -> None:
        """A token that is not allowed raises GrammarError, and changes nothing."""
        piece = self._vocab.piece(token, True)
        if self._matcher is not None:
            if not self._matcher.advance(token):
                raise GrammarError(f"the grammar does not allow token {token}, {_shown(piece)}, here")
        elif token in self._trigger_tokens:
            self._matcher = self._woken([token], len(piece))
        elif span := find_trigger(self._patterns, self._free_text + piece):
            self._matcher = self._woken([*self._free_tokens, token], len(self._free_text + piece) - span[0])
        else:
            self._free_tokens.append(token)
            self._free_text += piece

    def forced_tokens(self) -> list[int]:
        """The usual tokens for the text that must come next, less any that might merge with what follows it."""
        return [] if self._matcher is None else self._matcher.forced_tokens()

    def _woken(self, tokens: list[int], length: int) -> Matcher:
        """A matcher that has read the last `length` bytes of the tokens. Here a control token may count as text."""
        matcher, pieces = self._start.copy(), [self._vocab.piece(token, True) for token in tokens]
        text = b"".join(pieces)
        skipped = len(text) - length
        for token, piece in zip(tokens, pieces, strict=True):
            if skipped < len(piece) and not (
                (skipped <= 0 and matcher.advance(token)) or matcher.advance_by_text(piece[max(skipped, 0) :])
            ):
                raise GrammarError(f"the grammar does not allow {_shown(text[-length:])}, which triggered it")
            skipped -= len(piece)
        return matcher


class ConstrainedSampler(Sampler):
    """Lets a whole chain pick, and tests that one token. Only if it fails does the chain pick again, under a mask."""

    name = "constrained"

    def __init__(self, sampler: Sampler, grammar: GrammarSampler) -> None:
        self.sampler, self.grammar = sampler, grammar

    def apply(self, candidates: Candidates) -> None:
        given = replace(candidates)
        self.sampler.apply(candidates)
        if 0 <= candidates.selected < candidates.size and self.grammar.allows(candidates.id.item(candidates.selected)):
            return
        candidates.id, candidates.logit, candidates.p = given.id, given.logit, given.p
        candidates.selected, candidates.sorted = -1, given.sorted
        candidates.keep(self.grammar.allowed(given).nonzero()[0])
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
    """Tell `sampler` of the prompt first: the grammar must match every token that the result accepts."""
    return ConstrainedSampler(sampler, GrammarSampler(vocab, constraint))


def _shown(text: bytes) -> str:
    return f"{text.decode(errors='replace')!r:.200}"
