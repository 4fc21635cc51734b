"""Log-probabilities in the shapes of OpenAI's API."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any

from pyllama.common.generation import Odds
from pyllama.core.tokenizer import Vocab

Json = dict[str, Any]


class Logprobs:
    """`spell` gives a token's text from its bytes, which may be part of a character."""

    def __init__(self, vocab: Vocab, spell: Callable[[bytes], str], offset: int = 0) -> None:
        self._vocab, self._spell = vocab, spell
        self.offset = offset  # of the next token in the text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def spelling(self, token: int) -> str:
        return self._spell(self._vocab.piece(token, True))

    def entries(self, odds: Sequence[Odds]) -> list[Json]:
        """As in a chat completion."""
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in likeliest]}
            for token, logprob, likeliest in odds
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.spelling(token), "logprob": logprob, "bytes": list(self._vocab.piece(token, True))}

    def columns(self, odds: Sequence[Odds | int]) -> Json:
        """As in a text completion. Moves the offset on. A bare token is the prompt's first, which has no odds."""
        columns: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for one in odds:
            token, logprob, top = one if isinstance(one, Odds) else (one, None, None)
            named: dict[str, float] = {}
            for other, value in [*top, (token, logprob)] if top is not None and logprob is not None else ():
                named.setdefault(self.spelling(other), value)
            for column, entry in zip(columns, (self.spelling(token), self.offset, logprob, named or None), strict=True):
                columns[column].append(entry)
            self.offset += len(self._decoder.decode(self._vocab.piece(token, True)))
        return columns
