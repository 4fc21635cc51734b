"""Samplers that drop unlikely candidates."""

import math
from bisect import bisect_left

import numpy as np

from pyllama.core.sampling.base import Sampler, finite
from pyllama.core.sampling.candidates import Candidates

_USUAL_NUCLEUS = 256


class TopK(Sampler):
    name = "top-k"

    def __init__(self, k: int) -> None:
        self._k = k

    def apply(self, candidates: Candidates) -> None:
        if self._k > 0:
            candidates.keep_top(self._k)


class TopP(Sampler):
    """Keeps the fewest best candidates whose probabilities add up to `p`."""

    name = "top-p"

    def __init__(self, p: float, min_keep: int) -> None:
        self._p, self._min_keep = float(np.float32(finite("top-p", p))), min_keep

    def apply(self, candidates: Candidates) -> None:
        if self._p >= 1:
            return
        candidates.softmax()
        for looked_at in (_USUAL_NUCLEUS, candidates.size):
            order = candidates.top(looked_at)
            count = max(bisect_left(np.add.accumulate(candidates.p[order]).data, self._p) + 1, self._min_keep)
            if count <= len(order):
                break
        candidates.keep(order[:count])
        candidates.sorted = True


class MinP(Sampler):
    """Keeps the candidates that are at least `p` times as likely as the best."""

    name = "min-p"

    def __init__(self, p: float, min_keep: int) -> None:
        self._p, self._min_keep = finite("min-p", p), max(min_keep, 1)

    def apply(self, candidates: Candidates) -> None:
        if self._p <= 0:
            return
        passed = (candidates.logit >= candidates.logit[candidates.best()] + math.log(self._p)).nonzero()[0]
        if len(passed) >= self._min_keep:
            candidates.keep(passed)
        else:
            candidates.keep_top(self._min_keep)
