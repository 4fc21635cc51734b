"""How far a text has come in a grammar, and which tokens may follow."""

import copy
from collections.abc import Callable
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from pyllama.core.grammar.alphabet import Alphabet, Mask
from pyllama.core.grammar.cache import CompiledGrammar, compiled_grammar, evict
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.gbnf_lark import token_references
from pyllama.core.grammar.guidance import compiled, split_complaint
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError, GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")

_MAX_FORCED = 64  # bytes
_LIKELY = b" e1\n2a"  # two of which most text, numbers and white space can go on with
_NO_TOKEN = "NoExtensionBias"
_DEAD_END = "the grammar has come to a dead end: no token can continue the text"


class Matcher:
    """A constraint's state in one reply, which says what tokens may come next."""

    def __init__(self, constraint: Constraint, vocab: Vocab) -> None:
        self._vocab, self._alphabet, grammar = vocab, Alphabet.of(vocab), constraint.grammar
        self._has_marks = grammar is not None and bool(token_references(grammar))
        self._grammar = compiled_grammar(constraint, vocab)
        self._state = self._grammar.start.deep_copy()
        self._history: list[int] = []  # all that the state has consumed

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state, other._history = self._state.deep_copy(), self._history.copy()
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
        if self._has_choice():
            return []
        ahead, text, size = self.copy(), b"", self._alphabet.size
        while len(text) < _MAX_FORCED and not ahead._state.is_accepting() and not (text and ahead._has_choice()):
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

    def _has_choice(self) -> bool:
        """Whether two bytes are seen to be allowed, which takes far less time than a mask."""
        allowed = (byte for byte in self._alphabet.spelled(_LIKELY) if self._state.validate_tokens([byte]))
        return len(list(islice(allowed, 2))) == 2

    def _options(self) -> Mask:
        """Over the whole alphabet."""
        mask: Mask = np.frombuffer(self._checked(lambda state: state.compute_logit_bias()), np.uint8) != 0
        return mask

    def _ends_with(self, token: int) -> bool:
        return token in self._alphabet.eog and self._state.is_accepting()

    def _takes(self, tokens: list[int]) -> bool:
        if self._checked(lambda state: state.validate_tokens(tokens)) == len(tokens):
            return True
        if not self._is_lexer_full():
            return False
        self._recompile()
        return self._checked(lambda state: state.validate_tokens(tokens)) == len(tokens)

    def _feed(self, tokens: list[int]) -> bool:
        if not self._takes(tokens):
            return False
        self._checked(lambda state: state.consume_tokens(tokens))
        self._history += tokens
        return True

    def _checked(self, step: Callable[["LLMatcher"], T]) -> T:
        result = step(self._state)
        if self._state.is_error() and _cause(self._state) != _NO_TOKEN:
            self._recompile()
            result = step(self._state)
        if self._state.is_error():
            if (cause := _cause(self._state)) == _NO_TOKEN:
                raise GrammarError(_DEAD_END)
            raise GrammarError(f"the grammar is too complex to follow any further: {cause}")
        return result

    def _is_lexer_full(self) -> bool:
        """A full lexer takes nothing, not even what it took before, and only a mask reports it."""
        start = self._grammar.start.deep_copy()
        if self._history:
            return not start.validate_tokens(self._history[:1])
        start.compute_bitmask()
        return start.is_error() and _cause(start) != _NO_TOKEN

    def _recompile(self) -> None:
        """Go on with a lexer of its own. One that is shared fills up with the states of all the replies."""
        evict(self._grammar, self._vocab)
        alphabet, lark = self._alphabet, self._grammar.lark
        length = sum(len(alphabet.spellings[token]) if token < alphabet.size else 1 for token in self._history)
        self._grammar = CompiledGrammar(lark, compiled(lark, alphabet, length))
        self._state = self._grammar.start.deep_copy()
        self._state.consume_tokens(self._history)


def _cause(state: "LLMatcher") -> str:
    return split_complaint(state.get_error())[1]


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
