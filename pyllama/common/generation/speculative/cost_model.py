"""What speculation has learnt: how often each kind of guess is right, and what a batch of each size costs."""

from collections import deque
from typing import NamedTuple

_PRIOR_WEIGHT = 3  # outcomes that a clue's prior is worth
_MEMORY = 0.97  # of the outcomes so far, at each new one
_SAMPLES = 5
_DOUBT = 0.7
_LIFETIME = 256  # batches after which a size's cost is measured anew, so that one slow spell does not rule it out


class DraftSource(NamedTuple):
    """Why a token was guessed, and how likely that makes it before any has been checked."""

    source: str
    prior: float


class AcceptanceRates:
    def __init__(self) -> None:
        self._tallies: dict[DraftSource, tuple[float, float]] = {}  # right, and tried

    def of(self, clue: DraftSource) -> float:
        right, tried = self._tallies.get(clue, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * clue.prior) / (tried + _PRIOR_WEIGHT)

    def note(self, clue: DraftSource, was_right: bool) -> None:
        right, tried = self._tallies.get(clue, (0.0, 0.0))
        self._tallies[clue] = right * _MEMORY + was_right, tried * _MEMORY + 1

    def fade(self, clue: DraftSource) -> None:
        """For a kind of guess that is no longer tried, so that in time it gets another chance."""
        right, tried = self._tallies.get(clue, (0.0, 0.0))
        self._tallies[clue] = right * _MEMORY, tried * _MEMORY


class Costs:
    """Seconds for a batch, by its number of tokens. The least of a few samples counts, as noise only adds."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}  # least recent first
        self._clock = 0

    def note(self, size: int, seconds: float) -> None:
        self._samples.setdefault(size, deque(maxlen=_SAMPLES)).append(seconds)
        self._seen_at.pop(size, None)
        self._seen_at[size] = self._clock
        self.age()

    def age(self) -> None:
        """A batch has passed."""
        self._clock += 1
        oldest = next(iter(self._seen_at), None)
        if oldest is not None and self._seen_at[oldest] < self._clock - _LIFETIME:
            del self._seen_at[oldest], self._samples[oldest]

    def of(self, size: int) -> float | None:
        """A size that has not been seen is guessed from the nearest, hopefully, so that it gets tried."""
        if size in self._samples:
            return self._least(size)
        nearest = min(self._samples, key=lambda other: abs(other - size), default=None)
        return None if nearest is None else self._least(nearest) * float((size / nearest) ** 0.4)

    def _least(self, size: int) -> float:
        """A lone sample may be a fluke, so it counts for less, and the size is tried again."""
        samples = self._samples[size]
        return min(samples) * (_DOUBT if len(samples) == 1 else 1)
