"""PLaMo's tokenizers: a unigram model with integer scores, no normalization, and bytes for what it lacks."""

import re
from functools import cached_property

import numpy as np

from pyllama.core.tokenizer.encoder import Lexicon, Tokens, raw_bytes
from pyllama.core.tokenizer.special import NO_TOKEN, Attr
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata

_SCALE = 1e4
_BYTES_SCORE, _TOO_LOW = -10_000_000, -20_000_000
_BOUNDARY = "\uee00"  # no token crosses it, and it is dropped
_APART = (re.compile(r"<\|plamo:[^|\s]{0,64}\|>"), re.compile(r"([^\n])\1{3,}| {2,}"))


class Plamo:
    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        self._tokens = tokens
        spellings = [f"<0x{byte:02X}>" for byte in range(256)]
        if missing := [text for text in spellings if text not in tokens.ids]:
            raise ModelFileError(f"a PLaMo vocabulary needs a token for every byte, but this has no {missing[0]}")
        self._byte_tokens = [tokens.ids[text] for text in spellings]

    @cached_property
    def _scores(self) -> list[int]:
        scaled = np.nan_to_num(
            self._tokens.scores.astype(float) * _SCALE, nan=_TOO_LOW, posinf=_TOO_LOW, neginf=_TOO_LOW
        )
        return [int(score) for score in scaled + np.copysign(0.5, scaled)]

    @cached_property
    def _lexicon(self) -> Lexicon[str]:
        tokens = np.flatnonzero(self._tokens.attrs & Attr.BYTE == 0).tolist()
        return Lexicon({self._tokens.texts[token]: token for token in tokens if self._scores[token] > _TOO_LOW})

    def encode(self, text: str) -> list[int]:
        return self._best_path(text.removeprefix("\ufeff"))

    def _best_path(self, text: str) -> list[int]:
        """From the end, the best sum for each suffix and how it starts. Of equals, the longest first token wins."""
        scores = self._scores
        best = [(0, 0, NO_TOKEN)] * (len(text) + 1)  # sum, stop, token
        for start in reversed(range(len(text))):
            ways = [(best[stop][0] + scores[token], stop, token) for stop, token in self._lexicon.matches(text, start)]
            best[start] = max([(best[start + 1][0] + _BYTES_SCORE, start + 1, NO_TOKEN), *ways])
        tokens, start = [], 0
        while start < len(text):
            _, stop, token = best[start]
            tokens += [self._byte_tokens[byte] for byte in raw_bytes(text[start])] if token == NO_TOKEN else [token]
            start = stop
        return tokens

    piece = staticmethod(raw_bytes)


class Plamo3(Plamo):
    """First sets apart what looks like a special token, and runs of one character."""

    def encode(self, text: str) -> list[int]:
        for pattern in _APART:
            text = pattern.sub(rf"{_BOUNDARY}\g<0>{_BOUNDARY}", text)
        return [token for part in text.split(_BOUNDARY) for token in self._best_path(part)]
