"""A row of logits, which may still be on a device, and the tokens that a sampler chooses among."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pyllama.core.sampling.ranking import largest
from pyllama.core.sampling.sums import sum_in_order
from pyllama.errors import ArgumentError, NoCandidateError
from pyllama.ggml.types import Array, Floats

_FEW = 256  # candidates, for which a search is quicker than np.isin
_FRESH: dict[int, tuple[NDArray[np.int32], Floats]] = {}  # the ids, and zeros, for each size of vocabulary


class DeviceLogits:
    """A row of which only the top candidates have been downloaded. `whole` gives all of it, at any later time.

    `ids` and `values` are by falling logit, and equal logits by id.
    """

    __slots__ = ("ids", "values", "whole")

    def __init__(self, ids: NDArray[np.int32], values: Floats, whole: Callable[[], Floats]) -> None:
        self.ids, self.values, self.whole = ids, values, whole


Logits = Floats | DeviceLogits


def whole_row(logits: Logits) -> Floats:
    return logits.whole() if isinstance(logits, DeviceLogits) else logits


def _fresh(size: int) -> tuple[NDArray[np.int32], Floats]:
    ids, zeros = np.arange(size, dtype=np.int32), np.zeros(size, np.float32)
    ids.flags.writeable = zeros.flags.writeable = False
    return _FRESH.setdefault(size, (ids, zeros))


@dataclass(slots=True)
class Candidates:
    """The tokens that may still be sampled, with their logits.

    Parallel arrays. Samplers replace them and never write to them. `selected` is an index, not an id.
    """

    id: NDArray[np.int32]
    logit: Floats
    p: Floats
    selected: int = -1
    sorted: bool = False  # by falling logit

    @classmethod
    def from_logits(cls, logits: Floats) -> Self:
        ids, zeros = _FRESH.get(len(logits)) or _fresh(len(logits))
        return cls(ids, logits, zeros)

    @classmethod
    def from_top(cls, logits: DeviceLogits) -> Self:
        _, zeros = _FRESH.get(len(logits.ids)) or _fresh(len(logits.ids))
        return cls(logits.ids, logits.values, zeros, -1, True)

    @property
    def size(self) -> int:
        return len(self.id)

    @size.setter
    def size(self, size: int) -> None:
        if not 0 <= size <= self.size:
            raise ArgumentError(f"size must be from 0 to {self.size}, the number of candidates, but is {size}")
        self.keep(slice(size))

    @property
    def is_whole(self) -> bool:
        """If true, these are all the tokens, and each one's id is its index."""
        return self.size in _FRESH and self.id is _FRESH[self.size][0]

    def normalize(self) -> None:
        """Make arrays of whatever sequences a caller put in the fields, and clear `sorted` if it is untrue."""
        self.id = np.asarray(self.id, np.int32)
        self.logit, self.p = np.require(self.logit, np.float32, ["A", "E"]), np.asarray(self.p, np.float32)
        if not (self.id.ndim == 1 and self.id.shape == self.logit.shape == self.p.shape):
            raise ArgumentError(f"id, logit and p have shapes {self.id.shape}, {self.logit.shape} and {self.p.shape}")
        self.sorted = bool(self.sorted and (self.logit[:-1] >= self.logit[1:]).all())

    def keep(self, which: Array | slice) -> None:
        self.id, self.logit, self.p = self.id[which], self.logit[which], self.p[which]

    def locate(self, tokens: Array) -> tuple[Array, Array | slice]:
        """The indices of those `tokens` that are candidates: among the candidates, and among `tokens`."""
        ids = tokens.tolist()
        fit = min(ids) >= 0 and max(ids) < self.size
        if fit and (self.is_whole or (self.id[tokens] == tokens).all()):
            return tokens, slice(None)
        order = tokens.argsort()
        if self.size <= _FEW:
            nearest = order.take(tokens.searchsorted(self.id, sorter=order), mode="clip")
            found = (tokens[nearest] == self.id).nonzero()[0]
            return found, nearest[found]
        among_candidates = np.isin(self.id, tokens).nonzero()[0]
        return among_candidates, order[tokens.searchsorted(self.id[among_candidates], sorter=order)]

    def best(self) -> int:
        """The index of the largest logit, which is known to be usable."""
        if len(logits := self.logit):
            index = 0 if self.sorted else int(logits.argmax())  # finds a NaN first
            if math.isfinite(value := logits.item(index)):
                return index
            if value != -math.inf:
                raise NoCandidateError(f"no token can be chosen: the logit of token {self.id[index]} is {value}")
        raise NoCandidateError("no token can be chosen: every one is banned")

    def softmax(self, total: Callable[[Floats], np.float32] = sum_in_order) -> None:
        weights = self.logit - self.logit[self.best(), ...]  # NumPy would first make an array of a scalar
        weights /= total(np.exp(weights, weights))
        self.p = weights

    def top(self, count: int) -> Array:
        """The indices of the `count` largest logits, in falling order, without sorting the rest."""
        if self.sorted:
            return np.arange(min(count, self.size))
        self.best()
        return largest(self.logit, count)

    def keep_top(self, count: int) -> None:
        self.keep(slice(count) if self.sorted else self.top(count))
        self.sorted = True
