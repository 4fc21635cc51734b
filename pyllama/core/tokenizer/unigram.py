"""SentencePiece Unigram, as in T5 and XLM-RoBERTa: of all ways to cut a text, the one whose scores sum highest."""

import math
import re
from functools import cached_property, partial

import numpy as np

from pyllama.core.tokenizer.bpe import composed
from pyllama.core.tokenizer.charsmap import CharsMap
from pyllama.core.tokenizer.encoder import KEY, SPACE, Lexicon, Tokens, WordCache, all_known, with_spaces, word_starts
from pyllama.core.tokenizer.special import Attr
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata

_UNKNOWN_PENALTY = 10


class Unigram:
    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        self._tokens = tokens
        rules = metadata.numbers(f"{KEY}.precompiled_charsmap", np.zeros(0, np.uint8))
        if rules.itemsize != 1:
            raise ModelFileError(f"{KEY}.precompiled_charsmap must be an array of bytes, but is of {rules.dtype}")
        self._rules = CharsMap(rules.tobytes())
        self._space_prefix = metadata.flag(f"{KEY}.add_space_prefix", False)
        self._merge_spaces = metadata.flag(f"{KEY}.remove_extra_whitespaces", False)
        self._composes = metadata.flag(f"{KEY}.normalizer.nfc", False)
        self._words = WordCache(partial(map, self._encode_word))

    @cached_property
    def _pieces(self) -> dict[str, int]:
        tokens = self._tokens
        return {tokens.texts[token]: token for token in tokens.having(Attr.NORMAL | Attr.USER_DEFINED | Attr.UNUSED)}

    @cached_property
    def _lexicon(self) -> Lexicon[str]:
        return Lexicon(self._pieces)

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        return word_starts(self._pieces)

    @cached_property
    def _scores(self) -> list[float]:
        scores: list[float] = np.where(self._tokens.attrs & Attr.USER_DEFINED, 0, self._tokens.scores).tolist()
        return scores

    @cached_property
    def _unknown_score(self) -> float:
        ordinary = self._tokens.scores[self._tokens.having(Attr.NORMAL)]
        return float((ordinary.min() if len(ordinary) else 0) - np.float32(_UNKNOWN_PENALTY))

    def _normalized(self, text: str) -> str:
        text = self._rules.apply(composed(text) if self._composes else text)
        if self._merge_spaces:
            return "".join(SPACE + word for word in text.split(" ") if word)
        return (" " + text if self._space_prefix and text.strip(" ") else text).replace(" ", SPACE)

    def encode(self, text: str) -> list[int]:
        """A run of unknown characters gives one token."""
        tokens, unknown = self._words.encode(self._word_starts.split(self._normalized(text))), self._tokens.unknown
        return all_known([t for at, t in enumerate(tokens) if t != unknown or at == 0 or tokens[at - 1] != unknown])

    def _encode_word(self, word: str) -> list[int]:
        """Viterbi's algorithm. For each length of prefix: the best sum, and where its last token starts and is."""
        scores, matches = self._scores, self._lexicon.matches
        best = [0.0] + [-math.inf] * len(word)
        last = [(stop - 1, self._tokens.unknown) for stop in range(len(best))]
        for start, letter in enumerate(word):
            if letter not in self._pieces and (total := best[start] + self._unknown_score) > best[start + 1]:
                best[start + 1], last[start + 1] = total, (start, self._tokens.unknown)
            for stop, token in matches(word, start):
                if (total := best[start] + scores[token]) > best[stop]:
                    best[stop], last[stop] = total, (start, token)
        tokens, stop = [], len(word)
        while stop:
            stop, token = last[stop]
            tokens.append(token)
        return tokens[::-1]

    piece = staticmethod(with_spaces)
