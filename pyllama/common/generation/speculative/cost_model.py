"""The cost model of speculative decoding: acceptance rates by draft source, and batch times by size."""

from collections import deque
from typing import NamedTuple

_PRIOR_WEIGHT = 3  # outcomes that a draft source's prior is worth
_DECAY = 0.97  # of the outcomes so far, at each new one
_SAMPLES = 5
_LONE_DISCOUNT = 0.7
_LIFETIME = 256  # batches after which a size's cost is measured anew, so that one slow spell does not rule it out


class DraftSource(NamedTuple):
    """Where a draft token came from, and the acceptance rate that is assumed until some have been verified."""

    name: str
    prior: float


class AcceptanceRates:
    """A moving average of the share of draft tokens that were accepted, for each draft source."""

    def __init__(self) -> None:
        self._tallies: dict[DraftSource, tuple[float, float]] = {}  # accepted, and verified

    def of(self, source: DraftSource) -> float:
        accepted, verified = self._tallies.get(source, (0.0, 0.0))
        return (accepted + _PRIOR_WEIGHT * source.prior) / (verified + _PRIOR_WEIGHT)

    def note(self, source: DraftSource, is_accepted: bool) -> None:
        accepted, verified = self._tallies.get(source, (0.0, 0.0))
        self._tallies[source] = accepted * _DECAY + is_accepted, verified * _DECAY + 1

    def fade(self, source: DraftSource) -> None:
        """Move an unused source back towards its prior, so that in time it is tried again."""
        accepted, verified = self._tallies.get(source, (0.0, 0.0))
        self._tallies[source] = accepted * _DECAY, verified * _DECAY


class CostModel:
    """The seconds that a batch takes, by its number of tokens: the least of a few samples, as noise only adds."""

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
        """The seconds for a batch. An unseen size is estimated from the nearest, optimistically, to get it tried."""
        if size in self._samples:
            return self._least(size)
        nearest = min(self._samples, key=lambda other: abs(other - size), default=None)
        return None if nearest is None else self._least(nearest) * float((size / nearest) ** 0.4)

    def _least(self, size: int) -> float:
        """A lone sample may be a fluke, so it counts for less, and the size is tried again."""
        samples = self._samples[size]
        return min(samples) * (_LONE_DISCOUNT if len(samples) == 1 else 1)
