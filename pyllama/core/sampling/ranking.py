"""Finds the largest values of a float32 array, without sorting the rest."""

from bisect import bisect_left

import numpy as np

from pyllama.ggml.types import Array, Floats

_SIEVE = 512
_TRIAL_SIZES = (256, 4096)  # numbers of values that may be enough


def largest(values: Floats, count: int) -> Array:
    """The indices of the `count` largest values, in falling order. Equal values keep their order."""
    if len(values) < 2 * _SIEVE or count >= len(values):
        return _falling(values)[:count]
    if count <= _SIEVE // 2:
        # Of many disjoint groups' maxima, the count-th largest is a floor that few other values reach.
        maxima = np.maximum.reduce(values[: len(values) // _SIEVE * _SIEVE].reshape(-1, _SIEVE))
        maxima.sort()
        floor = maxima[-count]
    else:
        floor = np.partition(values, -count)[-count]
    passed: Array = (values >= floor).nonzero()[0]
    return passed[_falling(values[passed])[:count]]


def nucleus(values: Floats, p: Floats, mass: float, min_keep: int) -> Array:
    """The indices of the fewest largest values, in falling order, whose `p` add up to `mass`."""
    for size in (*_TRIAL_SIZES, len(values)):
        order = largest(values, size)
        count = max(bisect_left(np.add.accumulate(p[order]).data, mass) + 1, min_keep)
        if count <= len(order) or len(order) == len(values):
            break
    return order[:count]


def _falling(values: Floats) -> Array:
    if len(values) < 2 * _SIEVE:
        return (-values).argsort(kind="stable")
    # NumPy sorts plain integers with SIMD, several times faster than a stable argsort. So each value becomes an
    # integer of the same rank, with its index in the low half.
    bits = (np.float32(0) - values).view(np.int32)
    keys: Array = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(values))
    keys.sort()
    return keys & 0xFFFFFFFF
