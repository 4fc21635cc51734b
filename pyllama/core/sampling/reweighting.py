"""Samplers that change logits."""

import math
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np

from pyllama.core.sampling.base import Sampler, finite
from pyllama.core.sampling.candidates import Candidates
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Array

_COLDEST = 1e-30  # dividing by less would overflow


def _locate(candidates: Candidates, tokens: Array) -> tuple[Array, Array | slice]:
    """The indices of those `tokens` that are candidates: among the candidates, and among `tokens`."""
    ids = tokens.tolist()
    fit = min(ids) >= 0 and max(ids) < candidates.size
    if fit and (candidates.is_whole or (candidates.id[tokens] == tokens).all()):
        return tokens, slice(None)
    _, among_candidates, among_tokens = np.intersect1d(candidates.id, tokens, return_indices=True)
    return among_candidates, among_tokens


class Temperature(Sampler):
    """At zero or below, only the best candidate stays possible."""

    name = "temp"

    def __init__(self, temperature: float) -> None:
        self._temperature = finite("the temperature", temperature)

    def apply(self, candidates: Candidates) -> None:
        if self._temperature > _COLDEST:
            candidates.logit = candidates.logit / np.float32(self._temperature)
        else:
            best, logits = candidates.best(), np.full_like(candidates.logit, -math.inf)
            logits[best] = candidates.logit[best]
            candidates.logit = logits


class Penalties(Sampler):
    """Discourages the last `last_n` accepted tokens: all of them if it is negative."""

    name = "penalties"

    def __init__(self, last_n: int, repeat: float, frequency: float, presence: float) -> None:
        if finite("the repeat penalty", repeat) <= 0:
            raise ArgumentError(f"the repeat penalty must be above 0, but is {repeat}")
        self._last_n, self._repeat = last_n, repeat
        self._frequency, self._presence = (
            finite("the frequency penalty", frequency),
            finite("the presence penalty", presence),
        )
        self._recent: deque[int] = deque()
        self._counts: Counter[int] = Counter()

    def accept(self, token: int) -> None:
        self._recent.append(token)
        self._counts[token] += 1
        if 0 <= self._last_n < len(self._recent):
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]

    def reset(self) -> None:
        self._recent.clear()
        self._counts.clear()

    def apply(self, candidates: Candidates) -> None:
        if not self._counts or (self._repeat, self._frequency, self._presence) == (1, 0, 0):
            return
        at, which = _locate(candidates, np.array(list(self._counts)))
        counts = np.array(list(self._counts.values()), np.float32)[which]
        logits = candidates.logit.copy()
        scaled = np.where(logits[at] <= 0, logits[at] * self._repeat, logits[at] / self._repeat)
        logits[at] = scaled - (counts * self._frequency + self._presence)
        candidates.logit, candidates.sorted = logits, False


class LogitBias(Sampler):
    """Minus infinity bans a token."""

    name = "logit-bias"

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens, self._biases = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        if not (self._biases < math.inf).all():
            raise ArgumentError("a logit bias must be a number or minus infinity")

    def apply(self, candidates: Candidates) -> None:
        if len(self._tokens):
            at, which = _locate(candidates, self._tokens)
            logits = candidates.logit.copy()
            logits[at] += self._biases[which]
            candidates.logit, candidates.sorted = logits, False
