"""How far a text has come in a grammar, and which tokens may follow."""

import copy
from itertools import takewhile
from typing import Self

import numpy as np

from pyllama.core.grammar.alphabet import Alphabet, Mask
from pyllama.core.grammar.gbnf import Grammar
from pyllama.core.grammar.gbnf_lark import gbnf_as_lark, token_references
from pyllama.core.grammar.guidance import compiled, split_complaint
from pyllama.core.tokenizer import Vocab
from pyllama.errors import GrammarError


class Matcher:
    def __init__(self, grammar: Grammar | str, vocab: Vocab) -> None:
        """A string is Lark."""
        self._alphabet = Alphabet.of(vocab)
        self._has_marks = isinstance(grammar, Grammar) and bool(token_references(grammar))
        self._state = compiled(grammar if isinstance(grammar, str) else gbnf_as_lark(grammar, vocab), self._alphabet)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        return other

    def allows(self, token: int) -> bool:
        return self._takes([token]) or self._ends_with(token)

    def allowed(self) -> Mask:
        mask: Mask = np.frombuffer(self._state.compute_logit_bias(), np.uint8, self._alphabet.size) != 0
        self._check()
        if self._state.is_accepting():
            mask[self._alphabet.endings] = True
        return mask

    def advance(self, token: int) -> bool:
        """False, and no change, if the token is not allowed."""
        alphabet = self._alphabet
        if self._ends_with(token):
            return True
        if self._has_marks and not alphabet.is_control(token):
            text = alphabet.spelled(alphabet.spellings[token])
            if self._takes(text) and self._feed([alphabet.open, token, *text, alphabet.close]):
                return True
        return self._feed([token])

    def advance_by_text(self, text: bytes) -> bool:
        return self._feed(self._alphabet.spelled(text))

    def forced_tokens(self) -> list[int]:
        tokens = self._state.deep_copy().compute_ff_tokens()  # looking ahead changes a matcher
        return list(takewhile(lambda token: token < self._alphabet.size, tokens))

    def _ends_with(self, token: int) -> bool:
        return token in self._alphabet.endings and self._state.is_accepting()

    def _takes(self, tokens: list[int]) -> bool:
        count = self._state.validate_tokens(tokens)
        self._check()
        return count == len(tokens)

    def _feed(self, tokens: list[int]) -> bool:
        if not self._takes(tokens):
            return False
        self._state.consume_tokens(tokens)
        self._check()
        return True

    def _check(self) -> None:
        if self._state.is_error():
            cause = split_complaint(self._state.get_error())[1]
            if cause == "NoExtensionBias":
                raise GrammarError("the grammar has come to a dead end: no token can continue the text")
            raise GrammarError(f"the grammar is too complex to follow any further: {cause}")
