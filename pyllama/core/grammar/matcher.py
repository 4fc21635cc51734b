"""How far a text has come in a grammar, and which tokens may follow."""

import copy
from itertools import accumulate
from typing import Self

import numpy as np

from pyllama.core.grammar.alphabet import Alphabet, Mask
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.gbnf_lark import gbnf_as_lark, token_references
from pyllama.core.grammar.guidance import compiled, split_complaint
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, GrammarError

_MAX_FORCED = 64  # bytes
_DEAD_END = "the grammar has come to a dead end: no token can continue the text"


class Matcher:
    """A constraint's state in one reply, which says what tokens may come next."""

    def __init__(self, constraint: Constraint, vocab: Vocab) -> None:
        self._vocab, self._alphabet, grammar = vocab, Alphabet.of(vocab), constraint.grammar
        self._has_marks = grammar is not None and bool(token_references(grammar))
        self._state = compiled(gbnf_as_lark(grammar, vocab) if grammar else constraint.source, self._alphabet)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state = self._state.deep_copy()
        return other

    def allows(self, token: int) -> bool:
        return self._takes([token]) or self._ends_with(token)

    def allowed(self) -> Mask:
        mask = self._options()[: self._alphabet.size]
        if self._state.is_accepting():
            mask[self._alphabet.eog] = True
        if not mask.any():
            raise GrammarError(_DEAD_END)
        return mask

    def advance(self, token: int) -> bool:
        """Consume a token. False, and no change, if it is not allowed."""
        alphabet = self._alphabet
        if self._ends_with(token):
            return True
        if self._has_marks and token not in alphabet.controls:
            text = alphabet.spelled(alphabet.spellings[token])
            if self._takes(text) and self._feed([alphabet.open, token, *text, alphabet.close]):
                return True
        return self._feed([token])

    def advance_by_text(self, text: bytes) -> bool:
        return self._feed(self._alphabet.spelled(text))

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, up to a limit: llguidance has none, and a grammar can force text for ever."""
        ahead, text, size = self.copy(), b"", self._alphabet.size
        while len(text) < _MAX_FORCED and not ahead._state.is_accepting():
            options = ahead._options()
            next_bytes, tokens = np.flatnonzero(options[size : size + 256]), np.flatnonzero(options[:size])
            if not text and not len(next_bytes) and len(tokens) == 1:
                return [tokens.item()]
            if self._has_marks or len(next_bytes) != 1 or options[list(self._alphabet.controls)].any():
                break
            text += bytes(next_bytes.tolist())
            ahead.advance_by_text(text[-1:])
        usual = _continuation(self._vocab, text)
        is_last = ahead._state.is_accepting() and not ahead._options()[: size + 256].any()
        return usual[: self._state.validate_tokens(usual if is_last else usual[:-1])]

    def _options(self) -> Mask:
        """Over the whole alphabet."""
        mask: Mask = np.frombuffer(self._state.compute_logit_bias(), np.uint8) != 0
        self._check()
        return mask

    def _ends_with(self, token: int) -> bool:
        return token in self._alphabet.eog and self._state.is_accepting()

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
                raise GrammarError(_DEAD_END)
            raise GrammarError(f"the grammar is too complex to follow any further: {cause}")


def _continuation(vocab: Vocab, text: bytes) -> list[int]:
    """The usual tokens of text that follows other text. A line end takes any space that a vocabulary puts first."""
    for lead in (b"", b"\n") if text else ():
        try:
            tokens = vocab.tokenize(lead + text, False, False)
        except ArgumentError:
            break
        pieces = [vocab.piece(token, False) for token in tokens]
        starts = list(accumulate(map(len, pieces), initial=0))
        if b"".join(pieces).endswith(text) and starts[-1] - len(text) in starts:
            return tokens[starts.index(starts[-1] - len(text)) :]
    return []
