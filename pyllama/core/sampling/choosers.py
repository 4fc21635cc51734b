"""Samplers that pick the token."""

import math

import numpy as np

from pyllama.core.sampling.base import Sampler, finite, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.seeded import Seeded
from pyllama.core.sampling.sums import sum_largest_first
from pyllama.errors import ArgumentError

MAX_DECAY = 0.99
# Adaptive-p's new logits are a peak of this height, width and steepness around the probability that it aims at.
_PEAK, _WIDTH, _STEEPNESS = 5.0, 0.3, 10.0


class Greedy(Sampler):
    name, n_best = "greedy", 1

    def apply(self, candidates: Candidates) -> None:
        candidates.selected = candidates.best()


class Dist(Seeded):
    name = "dist"

    def apply(self, candidates: Candidates) -> None:
        candidates.softmax(np.add.reduce)
        self._draw(candidates)


class MirostatV2(Seeded):
    """Draws among the tokens whose surprise is within a limit, and moves that so that the mean is `tau` bits."""

    name = "mirostat-v2"

    def __init__(self, seed: int, tau: float, eta: float) -> None:
        self._tau, self._eta = finite("mirostat's tau", tau), finite("mirostat's eta", eta)
        super().__init__(seed)

    def reset(self) -> None:
        super().reset()
        self._limit = 2 * self._tau

    def apply(self, candidates: Candidates) -> None:
        candidates.keep_top(max(self._count_within_limit(candidates), 1))
        candidates.softmax()
        self._draw(candidates)
        surprise = -math.log2(candidates.p.item(candidates.selected))
        self._limit -= self._eta * (surprise - self._tau)

    def _count_within_limit(self, candidates: Candidates) -> int:
        candidates.softmax(sum_largest_first)
        least = np.float64(2 ** -min(max(self._limit, -1), 200))  # never 0, so banned tokens stay out
        return int(np.count_nonzero(candidates.p >= least))


class Mirostat(MirostatV2):
    """The first version, which takes the count from Zipf's law, fitted to the best `m` candidates."""

    name = "mirostat"

    def __init__(self, n_vocab: int, seed: int, tau: float, eta: float, m: int) -> None:
        self._n_vocab, self._m = integer("n_vocab", n_vocab), integer("mirostat's m", m)
        if min(self._n_vocab, self._m) < 1:
            raise ArgumentError(f"mirostat's n_vocab and m must be at least 1, but are {n_vocab} and {m}")
        super().__init__(seed, tau, eta)

    def _count_within_limit(self, candidates: Candidates) -> int:
        best = candidates.logit[candidates.top(self._m)].astype(np.float64)
        drops = -np.diff(best[best > -math.inf])
        steps = np.log1p(1 / np.arange(1, len(drops) + 1))  # from each log rank to the next
        with np.errstate(all="ignore"):
            slope = steps @ drops / (steps @ steps)
            count = ((slope - 1) * np.exp2(self._limit) / (1 - self._n_vocab ** (1 - slope))) ** (1 / slope)
        return 1 if math.isnan(count) else int(min(count, candidates.size))


class AdaptiveP(Seeded):
    """Favours tokens whose probability keeps the running mean of the accepted ones' at `target`."""

    name = "adaptive-p"

    def __init__(self, target: float, decay: float, seed: int) -> None:
        self._target = finite("adaptive-p's target", target)
        self._decay = float(np.float32(min(max(finite("adaptive-p's decay", decay), 0), MAX_DECAY)))
        super().__init__(seed)

    def reset(self) -> None:
        super().reset()
        # As if every earlier token had met the target. In float32, whose drift is part of llama.cpp's draws.
        fading = np.float32(1 - self._decay)
        self._sum, self._weight = self._target / fading, 1 / fading
        self._offered: tuple[int, float] | None = None  # the last token selected, and its first probability

    def apply(self, candidates: Candidates) -> None:
        candidates.softmax()
        if self._target < 0:
            self._draw(candidates)
            return
        given, aim = candidates.p, min(max(2 * min(self._target, 1) - float(self._sum / self._weight), 0), 1)
        distance = np.abs(given - aim) / _WIDTH
        logits = (_PEAK - _STEEPNESS * distance * distance / (1 + distance)).astype(np.float32, copy=False)
        logits[candidates.logit == -math.inf] = -math.inf
        candidates.logit, candidates.sorted = logits, False
        candidates.softmax()
        self._draw(candidates)
        self._offered = candidates.id.item(candidates.selected), given.item(candidates.selected)

    def accept(self, token: int) -> None:
        if self._offered and self._offered[0] == token:
            self._sum, self._weight = self._offered[1] + self._decay * self._sum, 1 + self._decay * self._weight
        self._offered = None
