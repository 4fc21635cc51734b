"""Samplers that pick the token."""

import os
import random
from bisect import bisect_left
from itertools import accumulate

import numpy as np

from pyllama.core.sampling.base import RANDOM_SEED, Sampler
from pyllama.core.sampling.candidates import Candidates

_FEW = 256


class Greedy(Sampler):
    name = "greedy"

    def apply(self, candidates: Candidates) -> None:
        candidates.selected = candidates.best()


def _mersenne_twister(seed: int) -> random.Random:
    """Seeded as C++'s std::mt19937 is, so that a seed gives the draws that it gives in llama.cpp."""
    state = [seed]
    for index in range(1, 624):
        state.append(1812433253 * (state[-1] ^ state[-1] >> 30) + index & 0xFFFFFFFF)
    generator = random.Random(0)
    generator.setstate((3, (*state, len(state)), None))
    return generator


class Dist(Sampler):
    """Draws in proportion to probability. A call takes one draw or, with a single candidate, none."""

    name = "dist"

    def __init__(self, seed: int) -> None:
        self._given = seed & 0xFFFFFFFF  # -1 is RANDOM_SEED
        self.reset()

    def reset(self) -> None:
        self._seed = int.from_bytes(os.urandom(4)) if self._given == RANDOM_SEED else self._given
        self._generator = _mersenne_twister(self._seed)

    @property
    def seed(self) -> int:
        return self._seed

    def apply(self, candidates: Candidates) -> None:
        candidates.softmax()
        if candidates.size == 1:
            candidates.selected = 0
            return
        # Python is the quicker for the few that usually remain, and both add in the same order.
        is_few = candidates.size < _FEW
        running = list(accumulate(candidates.p.tolist())) if is_few else np.cumsum(candidates.p, dtype=np.float64).data
        target = self._generator.getrandbits(64) / 2**64 * running[-1]
        candidates.selected = bisect_left(running, max(target, 1e-300))  # above 0, to pass banned tokens
