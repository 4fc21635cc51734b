"""Samplers that drop candidates."""

import math
from bisect import bisect_left, bisect_right
from operator import neg

import numpy as np

from pyllama.core.sampling.base import Sampler, finite, integer
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.sampling.ranking import largest, nucleus
from pyllama.core.sampling.seeded import Seeded
from pyllama.core.sampling.sums import entropy, sum_largest_first


class TopK(Sampler):
    name = "top-k"

    def __init__(self, k: int) -> None:
        self.n_best = max(integer("top-k", k), 0)
        self.is_idle = not self.n_best

    def apply(self, candidates: Candidates) -> None:
        if not self.is_idle:
            candidates.keep_top(self.n_best)


class TopP(Sampler):
    """Keeps the fewest best candidates whose probabilities add up to `p`."""

    name = "top-p"

    def __init__(self, p: float, min_keep: int) -> None:
        self._p, self._min_keep = finite("top-p", p), integer("min_keep", min_keep)
        self.is_idle = self._p >= 1

    def apply(self, candidates: Candidates) -> None:
        if self.is_idle:
            return
        candidates.softmax()
        if candidates.sorted:
            count = bisect_left(np.add.accumulate(candidates.p).data, self._p) + 1
            candidates.keep(slice(max(count, self._min_keep)))
        else:
            candidates.keep(nucleus(candidates.logit, candidates.p, self._p, self._min_keep))
            candidates.sorted = True


class MinP(Sampler):
    """Keeps the candidates that are at least `p` times as likely as the best."""

    name = "min-p"

    def __init__(self, p: float, min_keep: int) -> None:
        self._p, self._min_keep = finite("min-p", p), max(integer("min_keep", min_keep), 1)
        self.is_idle = self._p <= 0

    def apply(self, candidates: Candidates) -> None:
        if self.is_idle:
            return
        threshold = self._threshold(candidates)
        if candidates.sorted:
            candidates.keep_top(max(bisect_right(candidates.logit.data, -threshold, key=neg), self._min_keep))
        elif len(passed := (candidates.logit >= threshold).nonzero()[0]) >= self._min_keep:
            candidates.keep(passed)
        else:
            candidates.keep_top(self._min_keep)

    def _threshold(self, candidates: Candidates) -> float:
        """A float32."""
        return float(candidates.logit[candidates.best()] + math.log(self._p))

    def ignores_up_to(self, bound: float, candidates: Candidates) -> bool:
        has_best = np.count_nonzero(candidates.logit > bound) >= self._min_keep
        return bool(has_best and self._threshold(candidates) > bound)


class Typical(Sampler):
    """Keeps the candidates whose surprise is nearest the entropy, until their probabilities add up to more than `p`."""

    name = "typical"

    def __init__(self, p: float, min_keep: int) -> None:
        self._p, self._min_keep = finite("typical-p", p), integer("min_keep", min_keep)
        self.is_idle = self._p >= 1

    def apply(self, candidates: Candidates) -> None:
        if self.is_idle:
            return
        candidates.softmax(sum_largest_first)
        with np.errstate(divide="ignore"):
            nearness = -np.abs(np.log(candidates.p) + entropy(candidates.p))
        candidates.keep(nucleus(nearness, candidates.p, math.nextafter(self._p, 1), self._min_keep))
        candidates.sorted = False


class TopNSigma(Sampler):
    """Bans the candidates whose logits are more than `n` standard deviations below the best, and sorts the rest."""

    name = "top-n-sigma"

    def __init__(self, n: float) -> None:
        self._n = finite("top-n-sigma", n)
        self.is_idle = self._n <= 0

    def apply(self, candidates: Candidates) -> None:
        if self.is_idle or candidates.size == 1:
            return
        logits = candidates.logit
        floor = logits.item(candidates.best()) - self._n * logits[logits > -math.inf].std(dtype=np.float64)
        is_out = logits < floor
        kept = (~is_out).nonzero()[0]
        candidates.keep(np.concatenate([kept[largest(logits[kept], len(kept))], is_out.nonzero()[0]]))
        candidates.logit[len(kept) :] = -math.inf  # in the copy that `keep` made
        candidates.sorted = True
        candidates.softmax()


class Xtc(Seeded):
    """With some `probability`, drops all but the last of the candidates whose probabilities reach `threshold`."""

    name = "xtc"

    def __init__(self, probability: float, threshold: float, min_keep: int, seed: int) -> None:
        super().__init__(seed)
        self._probability = finite("XTC's probability", probability)
        self._threshold, self._min_keep = finite("XTC's threshold", threshold), integer("min_keep", min_keep)
        self.is_idle = self._probability <= 0 or self._threshold > 0.5  # no two can be over a half

    def apply(self, candidates: Candidates) -> None:
        if self.is_idle or candidates.size < 2 or self._chance() > self._probability:
            return
        candidates.keep_top(candidates.size)  # a later draw depends on the order
        candidates.softmax()
        dropped = int(np.count_nonzero((candidates.p >= self._threshold) & (candidates.logit > -math.inf))) - 1
        if dropped > 0 and candidates.size - dropped >= self._min_keep:
            candidates.keep(slice(dropped, None))
