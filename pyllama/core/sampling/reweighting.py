"""Samplers that change logits."""

import math
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np

from pyllama.core.sampling.base import Sampler, finite, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.sums import entropy
from pyllama.errors import ArgumentError

_COLDEST = 1e-30  # dividing by less would overflow


def _heat(candidates: Candidates, temperature: float) -> None:
    if temperature > _COLDEST:
        candidates.logit = candidates.logit / np.float32(temperature)
    else:
        best, logits = candidates.best(), np.full_like(candidates.logit, -math.inf)
        logits[best] = candidates.logit[best]
        candidates.logit = logits


class DynamicTemperature(Sampler):
    """A temperature within `spread` of the middle one: the nearer the entropy is to its maximum, the hotter."""

    name = "temp-ext"

    def __init__(self, middle: float, spread: float, exponent: float) -> None:
        self._middle, self._spread = finite("the temperature", middle), finite("the temperature's range", spread)
        self._exponent = finite("the temperature's exponent", exponent)
        if self._spread > 0 > self._exponent:
            raise ArgumentError(f"the temperature's exponent must be at least 0, but is {exponent}")
        self.is_idle = self._middle == 1 and self._spread <= 0

    def apply(self, candidates: Candidates) -> None:
        if self._spread <= 0:
            _heat(candidates, self._middle)
        elif candidates.size > 1:
            candidates.keep_top(candidates.size)  # a later draw depends on the order
            candidates.softmax()
            doubt = min(float(entropy(candidates.p)) / math.log(candidates.size), 1)
            coldest, hottest = max(self._middle - self._spread, 0), self._middle + self._spread
            _heat(candidates, coldest + (hottest - coldest) * doubt**self._exponent)
            candidates.softmax(np.add.reduce)

    def bound_after(self, bound: float) -> float:
        is_fixed = self._spread <= 0 and self._middle > _COLDEST
        return float(np.float32(bound) / np.float32(self._middle)) if is_fixed else math.inf


class Temperature(DynamicTemperature):
    """A fixed temperature. At zero or below, only the best candidate stays possible."""

    name = "temp"

    def __init__(self, temperature: float) -> None:
        super().__init__(temperature, 0, 1)


class Penalties(Sampler):
    """Discourages the last `last_n` accepted tokens: all of them if it is negative."""

    name = "penalties"

    def __init__(self, last_n: int, repeat: float, frequency: float, presence: float) -> None:
        if finite("the repeat penalty", repeat) <= 0:
            raise ArgumentError(f"the repeat penalty must be above 0, but is {repeat}")
        self._last_n, self._repeat = integer("penalty_last_n", last_n), float(repeat)
        self._frequency = finite("the frequency penalty", frequency)
        self._presence = finite("the presence penalty", presence)
        self.is_idle = last_n == 0 or (repeat, frequency, presence) == (1, 0, 0)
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
        if self.is_idle or not self._counts:
            return
        at, which = candidates.locate(np.array(list(self._counts)))
        counts = np.array(list(self._counts.values()), np.float32)[which]
        logits = candidates.logit.copy()
        scaled = np.where(logits[at] <= 0, logits[at] * self._repeat, logits[at] / self._repeat)
        logits[at] = scaled - (counts * self._frequency + self._presence)
        candidates.logit, candidates.sorted = logits, False

    def bound_after(self, bound: float) -> float:
        return bound if self._repeat >= 1 and min(self._frequency, self._presence) >= 0 else math.inf


class LogitBias(Sampler):
    """Adds a bias to some tokens' logits. Minus infinity bans a token."""

    name = "logit-bias"

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens, self._biases = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        if not (self._biases < math.inf).all():
            raise ArgumentError("a logit bias must be a number or minus infinity")
        self.is_idle = not biases
        self._max_bias = self._biases.max(initial=0)

    def apply(self, candidates: Candidates) -> None:
        if not self.is_idle:
            at, which = candidates.locate(self._tokens)
            logits = candidates.logit.copy()
            logits[at] += self._biases[which]
            candidates.logit, candidates.sorted = logits, False

    def bound_after(self, bound: float) -> float:
        return float(np.float32(bound) + self._max_bias)
