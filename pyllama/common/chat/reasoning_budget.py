"""Ends reasoning that has used up its tokens, so that the answer begins."""

import copy
from typing import Self

from pyllama.common.chat.syntaxes import ANALYSIS, ReplyForm, Thought
from pyllama.core.grammar import ConstrainedSampler
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.logits import Logits
from pyllama.core.tokenizer import Vocab


def limit_reasoning(sampler: Sampler, vocab: Vocab, form: ReplyForm, most: int) -> Sampler:
    """After `most` tokens of reasoning, the result picks the tag that ends it."""
    thought = ANALYSIS if form.has_channels else form.thought
    return _Limit(sampler, vocab, thought, form.is_thinking, most) if thought else sampler


class _Limit(Sampler):
    name = "reasoning-limit"

    def __init__(self, sampler: Sampler, vocab: Vocab, thought: Thought, is_thinking: bool, most: int) -> None:
        self._sampler, self._vocab, self._most = sampler, vocab, most
        self._start, self._end = thought.start.encode(), thought.end.encode()
        self._closing = vocab.tokenize(thought.end, False, True)
        self._first_text = self._start if is_thinking else b""
        self.can_force = sampler.can_force
        self._begin()

    def _begin(self) -> None:
        self._text, self._left, self._forced = self._first_text, self._most, 0
        self._is_thinking, self._is_over = bool(self._first_text), False

    def _due(self) -> int | None:
        if self._left > 0 or self._is_over or self._forced == len(self._closing):
            return None
        token, sampler = self._closing[self._forced], self._sampler
        # A grammar may first need the rest of a character.
        return None if isinstance(sampler, ConstrainedSampler) and not sampler.grammar.allows(token) else token

    def apply(self, candidates: Candidates) -> None:
        if (token := self._due()) is None:
            self._sampler.apply(candidates)
        else:
            candidates.keep(candidates.id == token)
            candidates.selected = 0

    def apply_to_row(self, logits: Logits) -> Candidates:
        return self._sampler.apply_to_row(logits) if self._due() is None else super().apply_to_row(logits)

    def accept(self, token: int) -> None:
        self._forced += token == self._due()
        self._sampler.accept(token)
        if self._is_over:
            return
        self._text += self._vocab.piece(token, True)
        if self._is_thinking:
            self._left -= 1
            self._is_over, self._text = self._end in self._text, self._text[-len(self._end) :]
        else:
            self._is_thinking = self._text.lstrip().startswith(self._start)
            self._is_over = not (self._is_thinking or self._start.startswith(self._text.lstrip()))

    def reset(self) -> None:
        self._sampler.reset()
        self._begin()

    def clone(self) -> Self:
        other = copy.copy(self)
        other._sampler = self._sampler.clone()
        return other

    @property
    def seed(self) -> int:
        return self._sampler.seed

    def forced_tokens(self) -> list[int]:
        return self._sampler.forced_tokens()
