"""The sampler interface, and the chain."""

import copy
import numbers
import time
from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from pyllama.core.sampling.candidates import Candidates
from pyllama.errors import ArgumentError
from pyllama.ggml.types import Floats

RANDOM_SEED = 0xFFFFFFFF
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def finite(name: str, value: float) -> float:
    """The value rounded to float32, which llama.cpp's settings are."""
    if not isinstance(value, numbers.Real) or not abs(value) <= _LARGEST_FLOAT32:
        raise ArgumentError(f"{name} must be a finite number, but is {value!r:.80}")
    return float(np.float32(value))


def integer(name: str, value: int) -> int:
    if not isinstance(value, numbers.Real) or value % 1:
        raise ArgumentError(f"{name} must be an integer, but is {value!r:.80}")
    return int(value)


class Sampler(ABC):
    name: str
    is_idle = False  # its settings make it do nothing
    can_force = False  # `forced_tokens` may give some

    @abstractmethod
    def apply(self, candidates: Candidates) -> None: ...

    def accept(self, token: int) -> None:  # noqa: B027 - optional
        """Learn of a token that was chosen."""

    def reset(self) -> None:  # noqa: B027 - optional
        """Forget every token and draw."""

    def forced_tokens(self) -> list[int]:
        """Tokens that are all but sure to be picked next."""
        return []

    @property
    def seed(self) -> int:
        """The seed in use, or RANDOM_SEED for a sampler that draws nothing."""
        return RANDOM_SEED

    def clone(self) -> Self:
        """A sampler that holds a vocabulary overrides this, to share it."""
        return copy.deepcopy(self)

    def sample(self, logits: Floats) -> int:
        return self.choose(Candidates.from_logits(logits))

    def choose(self, candidates: Candidates) -> int:
        self.apply(candidates)
        if not 0 <= candidates.selected < candidates.size:
            raise ArgumentError(f"the sampler {self.name!r} picked no token: end a chain with greedy or dist")
        token = int(candidates.id[candidates.selected])
        self.accept(token)
        return token


class Chain(Sampler):
    name = "chain"

    def __init__(self, *samplers: Sampler) -> None:
        self.samplers = list(samplers)
        self.seconds, self.n_accepted = 0.0, 0

    def apply(self, candidates: Candidates) -> None:
        started = time.perf_counter()
        for sampler in self.samplers:
            sampler.apply(candidates)
        self.seconds += time.perf_counter() - started

    def accept(self, token: int) -> None:
        for sampler in self.samplers:
            sampler.accept(token)
        self.n_accepted += 1

    def reset(self) -> None:
        for sampler in self.samplers:
            sampler.reset()

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.samplers = [sampler.clone() for sampler in self.samplers]
        twin.seconds, twin.n_accepted = 0.0, 0
        return twin

    @property
    def seed(self) -> int:
        return next((s.seed for s in reversed(self.samplers) if s.seed != RANDOM_SEED), RANDOM_SEED)
