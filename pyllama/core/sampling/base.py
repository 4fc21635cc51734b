"""The sampler interface, and the chain."""

import copy
import math
import numbers
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np

from pyllama.core.sampling.candidates import Candidates, DeviceLogits, Logits
from pyllama.errors import ArgumentError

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
    """One step of sampling, which filters, reweights or chooses among the candidate tokens."""

    name: str
    is_idle = False  # its settings make it do nothing
    can_force = False  # `forced_tokens` may give some
    n_best = 0  # if set, no candidate counts but this many of the best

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
        """A copy with the same state. A sampler that holds a vocabulary overrides this, to share it."""
        return copy.deepcopy(self)

    def bound_after(self, bound: float) -> float:
        """An upper bound on what `apply` makes of logits up to `bound`.

        It is infinite unless the sampler changes each logit by itself, and can be applied again with the same result.
        """
        return math.inf

    def ignores_up_to(self, bound: float, candidates: Candidates) -> bool:
        """Whether further candidates with logits up to `bound` would make no difference."""
        return 0 < self.n_best <= int(np.count_nonzero(candidates.logit > bound))

    def apply_to_top(self, candidates: Candidates) -> bool:
        """Apply to a row's top candidates, if they are enough. If not, the sampler is left as it was."""
        return _apply_to_top([self], candidates)

    def apply_to_row(self, logits: Logits) -> Candidates:
        """Apply to a row of logits. Candidates that a greedy pick passed over may be missing from the result."""
        if isinstance(logits, DeviceLogits):
            if self.apply_to_top(candidates := Candidates.from_top(logits)):
                return candidates
            logits = logits.whole()
        self.apply(candidates := Candidates.from_logits(logits))
        return candidates

    def sample(self, logits: Logits) -> int:
        return self._accept_selected(self.apply_to_row(logits))

    def choose(self, candidates: Candidates) -> int:
        self.apply(candidates)
        return self._accept_selected(candidates)

    def _accept_selected(self, candidates: Candidates) -> int:
        if not 0 <= candidates.selected < candidates.size:
            raise ArgumentError(f"the sampler {self.name!r} picked no token: end a chain with greedy or dist")
        token = int(candidates.id[candidates.selected])
        self.accept(token)
        return token


class WrappingSampler(Sampler):
    """The base of a sampler that stands before another, and passes on to it whatever it does not change."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.can_force = sampler, sampler.can_force

    def accept(self, token: int) -> None:
        self.sampler.accept(token)

    def forced_tokens(self) -> list[int]:
        return self.sampler.forced_tokens()


def _apply_to_top(samplers: Sequence[Sampler], candidates: Candidates) -> bool:
    """Follows a bound on the missing logits down the chain, to a sampler that would have dropped them all anyway."""
    active = [sampler for sampler in samplers if not sampler.is_idle]
    if not (active and 0 < active[0].n_best <= candidates.size):
        bound = candidates.logit.item(-1)
        candidates.keep(candidates.id.argsort())  # the whole row's order, which settles ties and draws
        candidates.sorted = False
        while active and not active[0].ignores_up_to(bound, candidates):
            if (bound := active[0].bound_after(bound)) == math.inf:
                return False
            active.pop(0).apply(candidates)
        if not active:
            return False
    active.pop(0).apply(candidates)
    if candidates.selected >= 0 and active:  # a greedy pick drops nothing, so later samplers see every token
        return False
    for sampler in active:
        sampler.apply(candidates)
    return True


class Chain(Sampler):
    """A sampler that applies others in order."""

    name = "chain"

    def __init__(self, *samplers: Sampler) -> None:
        self.samplers = list(samplers)
        self.seconds, self.n_accepted = 0.0, 0

    def apply(self, candidates: Candidates) -> None:
        started = time.perf_counter()
        for sampler in self.samplers:
            sampler.apply(candidates)
        self.seconds += time.perf_counter() - started

    def apply_to_top(self, candidates: Candidates) -> bool:
        started = time.perf_counter()
        is_enough = _apply_to_top(self.samplers, candidates)
        self.seconds += time.perf_counter() - started
        return is_enough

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
