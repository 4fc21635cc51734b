"""DRY ("don't repeat yourself"): penalizes the tokens that would extend a repeat of earlier text."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from pyllama.core.sampling.base import Sampler, finite, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.tokenizer.vocab import Vocab, as_text
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Array

log = logging.getLogger(__name__)

_LOG_OF_LARGEST_FLOAT32 = math.log(np.finfo(np.float32).max)
_FEW_NEW_TOKENS = 32  # beyond these, counting afresh in Python is quicker than a NumPy update for each


class DrySettings(NamedTuple):
    multiplier: float
    base: float
    allowed_length: int
    last_n: int  # negative for every token
    breakers: Sequence[str | bytes]


class Breakers:
    """The texts that a repeat does not reach across. Only the tokens that turn up are ever examined."""

    def __init__(self, vocab: Vocab, texts: Sequence[str | bytes]) -> None:
        if isinstance(texts, str | bytes) or not isinstance(texts, Sequence):
            raise ArgumentError(f"DRY's sequence breakers must be a list of strings, but are {texts!r:.80}")
        self._vocab = vocab
        self._texts = {as_text(text).encode(errors="surrogateescape") for text in texts}
        if b"" in self._texts:
            log.warning("an empty DRY sequence breaker is left out")
            self._texts.remove(b"")
        self._tails: dict[int, list[list[int]]] = {}

    def tails(self, token: int) -> list[list[int]]:
        """For each breaker that can start in `token`, the tokens that complete it: none if it holds the whole."""
        if token not in self._tails:
            word, rests = self._vocab.detokenize([token], False, True), []
            for text in self._texts:
                cuts = [cut for cut in range(1, min(len(text), len(word) + 1)) if word.endswith(text[:cut])]
                rests += [b""] if text in word else [text[cut:] for cut in cuts]
            self._tails[token] = [self._vocab.tokenize(rest, False, False) for rest in rests]
        return self._tails[token]

    def tokens_since_last(self, history: Array, most: int) -> int:
        """How many tokens follow the breaker that starts last, or `most` if that is fewer."""
        # A tail has at most a token for each byte, and one for a space that the tokenizer puts first.
        reach = most + max(map(len, self._texts), default=0) + 1
        recent = history[-reach:].tolist() if self._texts else []
        for after in range(len(recent), 0, -1):
            found = [len(tail) for tail in self.tails(recent[after - 1]) if recent[after : after + len(tail)] == tail]
            if found:
                return min(len(recent) - after - max(found), most)
        return most


def _shared_endings(tokens: list[int]) -> Array:
    """For each `i`, the length of the longest ending that `tokens[:i + 1]` shares with `tokens`. Linear time."""
    backwards, count = tokens[::-1], len(tokens)
    lengths = [count] * count
    start = end = 0  # of the match that reaches furthest: what lies within it was seen `start` places earlier
    for at in range(1, count):
        length = min(lengths[at - start], end - at) if at < end else 0
        while at + length < count and backwards[length] == backwards[at + length]:
            length += 1
        lengths[at] = length
        if at + length > end:
            start, end = at, at + length
    return np.array(lengths[::-1], np.int32)


class Dry(Sampler):
    """DRY: a token that would extend a repeat of `n` tokens loses `multiplier * base ** (n - allowed_length)`."""

    name = "dry"

    def __init__(self, vocab: Vocab, settings: DrySettings) -> None:
        self._vocab, self._breakers = vocab, Breakers(vocab, settings.breakers)
        self._multiplier = finite("DRY's multiplier", settings.multiplier)
        self._base = finite("DRY's base", settings.base)
        self._allowed = integer("DRY's allowed length", settings.allowed_length)
        self._last_n = integer("DRY's window", settings.last_n)
        self.is_idle = self._multiplier == 0 or self._base < 1 or self._last_n == 0
        self._max_exponent = int(_LOG_OF_LARGEST_FLOAT32 / math.log(self._base)) if self._base > 1 else 0
        self.reset()

    def reset(self) -> None:
        self._new: list[int] = []  # accepted, but not yet in the two arrays
        self._history: Array = np.zeros(0, np.int32)
        self._shared: Array = np.zeros(0, np.int32)  # as _shared_endings, but it may reach back out of the window

    def clone(self) -> Self:
        twin = copy.copy(self)  # the arrays are replaced, never written to
        twin._new = self._new.copy()
        return twin

    def accept(self, token: int) -> None:
        if not self.is_idle:
            self._new.append(self._vocab.checked(token))

    def apply(self, candidates: Candidates) -> None:
        if self._new:
            self._catch_up()
        if penalties := self._penalties():
            at, which = candidates.locate(np.array(list(penalties)))
            logits = candidates.logit.copy()
            with np.errstate(over="ignore"):
                logits[at] -= np.array(list(penalties.values()), np.float32)[which]
            candidates.logit, candidates.sorted = logits, False

    def bound_after(self, bound: float) -> float:
        return bound if self._multiplier >= 0 else math.inf

    def _catch_up(self) -> None:
        window = slice(-self._last_n if self._last_n > 0 else 0, None)
        known, history = len(self._history), np.concatenate([self._history, np.array(self._new, np.int32)])
        if len(self._new) > _FEW_NEW_TOKENS:
            shared = _shared_endings(history[window].tolist())
        else:
            shared = self._shared
            for at in range(known, len(history)):
                longer = np.ones(at + 1, np.int32)
                longer[1:] += shared
                shared = longer * (history[: at + 1] == history[at])
        self._new, self._history, self._shared = [], history[window], shared[window]

    def _penalties(self) -> dict[int, float]:
        ends = (self._shared[:-1] >= self._allowed).nonzero()[0]
        if not len(ends):
            return {}
        lengths = np.minimum(self._shared[ends], ends + 1)
        most = min(int(lengths.max()), self._allowed + self._max_exponent)
        lengths = np.minimum(lengths, self._breakers.tokens_since_last(self._history, max(most, 0)))
        followers = self._history[ends + 1]
        longest = np.full(followers.max() + 1, -1, lengths.dtype)
        np.maximum.at(longest, followers, lengths)
        return {
            token: self._multiplier * self._base ** min(longest.item(token) - self._allowed, self._max_exponent)
            for token in (longest >= max(self._allowed, 0)).nonzero()[0].tolist()
            if [] not in self._breakers.tails(token)
        }
