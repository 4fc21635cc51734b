"""A vocabulary as llguidance sees it: the model's tokens, and after them some that no model can pick."""

import weakref
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = NDArray[np.bool_]

_ALPHABETS: "weakref.WeakKeyDictionary[Vocab, Alphabet]" = weakref.WeakKeyDictionary()


class Alphabet:
    """The private tokens are one for each byte, to feed part of a token, and four marks.

    One mark is llguidance's end of text, so that it sees the model's endings as control tokens like any other.
    """

    def __init__(self, vocab: Vocab) -> None:
        self.size = len(vocab)
        self.open, self.close, self.never, self.end = range(self.size + 256, self.size + 260)
        self.endings = sorted(vocab.roles.endings)
        self.spellings = [vocab.piece(token, True) for token in range(self.size)]
        # Control tokens are those that print nothing.
        self._controls = {t for t, text in enumerate(self.spellings) if text and not vocab.piece(t, False)}
        self._controls.update(self.endings)
        self._vocab = weakref.ref(vocab)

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

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def spelled(self, text: bytes) -> list[int]:
        return [self.size + byte for byte in text]


class _Description:
    """What llguidance asks of a tokenizer. It is held where Python's collector cannot see, so its links are weak."""

    bos_token_id = None

    def __init__(self, alphabet: Alphabet) -> None:
        marks = range(alphabet.open, alphabet.end + 1)
        self.tokens = [
            text if usable else b"" for text, usable in zip(alphabet.spellings, alphabet.usable, strict=True)
        ]
        self.tokens += [bytes([byte]) for byte in range(256)] + [b"<pyllama %d>" % mark for mark in marks]
        self.special_token_ids = [token for token in alphabet._controls if self.tokens[token]] + list(marks)
        self.eos_token_id = alphabet.end
        self._vocab, self._size = alphabet._vocab, alphabet.size

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that continues other text. A line end takes any space that a vocabulary puts first."""
        if vocab := self._vocab():
            for lead in (b"", b"\n"):
                try:
                    tokens = vocab.tokenize(lead + text, False, False)
                except ArgumentError:
                    break
                pieces = [vocab.piece(token, False) for token in tokens]
                whole = b"".join(pieces)
                starts = list(accumulate(map(len, pieces), initial=0))
                if whole.endswith(text) and len(whole) - len(text) in starts:
                    return tokens[starts.index(len(whole) - len(text)) :]
        return [self._size + byte for byte in text]
