"""The reasoning budget: ends reasoning that has used up its tokens, so that the answer begins."""

import copy
import re
from typing import NamedTuple, Self

import numpy as np

from pyllama.core.grammar import ConstrainedSampler
from pyllama.core.sampling.base import Sampler, WrappingSampler
from pyllama.core.sampling.candidates import Candidates, Logits
from pyllama.core.tokenizer import Vocab


class ReasoningTags(NamedTuple):
    """What reasoning is written between."""

    start: str
    end: str


REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
    ReasoningTags("<mm:think>", "</mm:think>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
)
ANALYSIS = ReasoningTags("<|channel|>analysis<|message|>", "<|end|>")  # Harmony's

_AFTER_CALL = 128  # bytes in which the reply may end, or the next call begin
_KEPT = 512  # bytes of the latest reasoning, which hold any tag or the start of a call


class Reasoning(NamedTuple):
    """The tags that a reply's reasoning may have. If `is_open`, the prompt has begun it, with the first of them."""

    tags: tuple[ReasoningTags, ...]
    is_open: bool
    call_start: str = ""  # a regular expression. A budget waits from there to `call_end`, or it would alter arguments.
    call_end: str = ""

    @classmethod
    def after(cls, prompt: bytes) -> Self:
        """Tell the reasoning tags from the text of a prompt that no chat template wrote."""
        known = (*REASONING_TAGS, ANALYSIS)
        start, last = max((prompt.rfind(tags.start.encode()), tags) for tags in known)
        return cls((last,), True) if start > prompt.rfind(last.end.encode()) else cls(known, False)


class ReasoningBudget(WrappingSampler):
    """A sampler that passes on to `sampler`, but forces the closing tag after `budget` tokens of reasoning."""

    name = "reasoning-budget"

    def __init__(self, sampler: Sampler, vocab: Vocab, reasoning: Reasoning, budget: int) -> None:
        super().__init__(sampler)
        self._vocab, self._reasoning, self._budget = vocab, reasoning, budget
        self._begin()

    def _begin(self) -> None:
        self._text, self._left, self._forced, self._is_in_call = b"", self._budget, 0, False
        self._end, self._is_over = b"", not self._reasoning.tags  # `_end` is known once the reasoning has begun
        if self._reasoning.is_open and not self._is_over:
            self._open(self._reasoning.tags[0])

    def _open(self, tags: ReasoningTags) -> None:
        self._end, self._closing = tags.end.encode(), self._vocab.tokenize(tags.end, False, True)

    def _due(self) -> int | None:
        if self._left > 0 or self._is_over or self._is_in_call or not self._end or self._forced == len(self._closing):
            return None
        token, sampler = self._closing[self._forced], self.sampler
        # A grammar may first need the rest of a character.
        return None if isinstance(sampler, ConstrainedSampler) and not sampler.grammar.allows(token) else token

    def apply(self, candidates: Candidates) -> None:
        if (token := self._due()) is None:
            self.sampler.apply(candidates)
        else:
            candidates.keep(candidates.id == token)
            candidates.selected, candidates.p = 0, np.ones(1, np.float32)

    def apply_to_row(self, logits: Logits) -> Candidates:
        return self.sampler.apply_to_row(logits) if self._due() is None else super().apply_to_row(logits)

    def accept(self, token: int) -> None:
        self._forced += token == self._due()
        self.sampler.accept(token)
        if self._is_over:
            return
        self._text += self._vocab.piece(token, True)
        if self._end:
            self._left -= 1
            self._is_over, self._text = self._end in self._text, self._text[-_KEPT:]
            self._follow_calls()
        else:
            text, known = self._text.lstrip().decode(errors="replace"), self._reasoning.tags
            if begun := [tags for tags in known if text.startswith(tags.start)]:
                self._open(begun[0])
            self._is_over = not (begun or any(tags.start.startswith(text) for tags in known))

    def _follow_calls(self) -> None:
        start, end = self._reasoning.call_start.encode(), self._reasoning.call_end.encode()
        if start and (found := re.search(start, self._text)):
            self._is_in_call, self._text = True, self._text[found.end() :]
        elif self._is_in_call and end and 0 <= self._text.rfind(end) < len(self._text) - _AFTER_CALL:
            self._is_in_call = False

    def reset(self) -> None:
        self.sampler.reset()
        self._begin()

    def clone(self) -> Self:
        other = copy.copy(self)
        other.sampler = self.sampler.clone()
        return other

    @property
    def seed(self) -> int:
        return self.sampler.seed
