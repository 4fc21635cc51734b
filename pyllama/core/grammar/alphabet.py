"""A vocabulary as llguidance sees it: the model's tokens, and after them some that no model can pick."""

import weakref
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pyllama.core.tokenizer import Vocab

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = NDArray[np.bool_]

_ALPHABETS: "weakref.WeakKeyDictionary[Vocab, Alphabet]" = weakref.WeakKeyDictionary()


class Alphabet:
    """The private tokens are one for each byte, to feed part of a token, and four marks.

    One mark is llguidance's end of text, so that it sees the model's EOG tokens as control tokens like any other.
    """

    def __init__(self, vocab: Vocab) -> None:
        self.size = len(vocab)
        self.open, self.close, self.never, self.end = range(self.size + 256, self.size + 260)
        self.eog = sorted(vocab.roles.eog)
        self.spellings = [vocab.piece(token, True) for token in range(self.size)]
        silent = {token for token, text in enumerate(self.spellings) if text and not vocab.piece(token, False)}
        self.controls = frozenset(silent | vocab.roles.eog)

    @staticmethod
    def of(vocab: Vocab) -> "Alphabet":
        return _ALPHABETS.get(vocab) or _ALPHABETS.setdefault(vocab, Alphabet(vocab))

    @cached_property
    def usable(self) -> Mask:
        """As in llama.cpp, no grammar allows a token that is empty or starts with NUL."""
        return np.array([text[:1] not in (b"", b"\0") for text in self.spellings])

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Description(self)))

    def spelled(self, text: bytes) -> list[int]:
        return [self.size + byte for byte in text]


class _Description:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, alphabet: Alphabet) -> None:
        marks = range(alphabet.open, alphabet.end + 1)
        # To llguidance the byte FF, which no text holds, starts a special token.
        self.tokens = [b"" if text[:1] in b"\0\xff" else text for text in alphabet.spellings]
        self.tokens += [bytes([byte]) for byte in range(256)] + [b"<pyllama %d>" % mark for mark in marks]
        self.special_token_ids = [token for token in alphabet.controls if self.tokens[token]] + list(marks)
        self.eos_token_id = alphabet.end
        self._first_byte = alphabet.size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]
