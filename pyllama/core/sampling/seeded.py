"""Random draws that are those of C++'s std::mt19937 and its distributions, so that a seed means what it does there."""

import copy
import os
import random
from bisect import bisect_left
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np

from pyllama.core.sampling.base import RANDOM_SEED, Sampler, integer
from pyllama.core.sampling.candidates import Candidates

_FEW = 256


class Seeded(Sampler):
    """A sampler that draws. Apart from the generator, its attributes are immutable values."""

    def __init__(self, seed: int) -> None:
        self._given = integer("the seed", seed) & 0xFFFFFFFF  # -1 is RANDOM_SEED
        self.reset()

    def reset(self) -> None:
        self._seed = int.from_bytes(os.urandom(4)) if self._given == RANDOM_SEED else self._given
        vars(self).pop("_generator", None)

    @property
    def seed(self) -> int:
        return self._seed

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin._generator = copy.copy(self._generator)
        return twin

    @cached_property
    def _generator(self) -> random.Random:
        state = [self._seed]
        for index in range(1, 624):
            state.append(1812433253 * (state[-1] ^ state[-1] >> 30) + index & 0xFFFFFFFF)
        generator = random.Random(0)
        generator.setstate((3, (*state, len(state)), None))
        return generator

    def _chance(self) -> float:
        """A uniform float32 from 0 to 1."""
        return float(np.float32(self._generator.getrandbits(32) / 2**32))

    def _draw(self, candidates: Candidates) -> None:
        """Select in proportion to `p`. That takes one draw or, with a single candidate, none."""
        if (size := candidates.size) == 1:
            candidates.selected = 0
            return
        # Python is the quicker for the few that usually remain, and both add in the same order.
        is_few = size < _FEW
        running = list(accumulate(candidates.p.tolist())) if is_few else np.cumsum(candidates.p, dtype=np.float64).data
        target = self._generator.getrandbits(64) / 2**64 * running[-1]
        candidates.selected = bisect_left(running, max(target, 1e-300))  # above 0, to pass banned tokens
