"""Arithmetic on rows that is composed of other ops."""

import numpy as np

from pyllama.ggml import Tensor, constant, ops

TINY = 1e-20  # the epsilon of a norm that should have none


def filled(width: int, value: float) -> Tensor:
    return constant(np.full(width, value, np.float32))


def row_sums(x: Tensor, factor: float = 1.0) -> Tensor:
    """The sums along the last axis, which is kept, times `factor`."""
    width = x.shape[-1]
    sums = ops.matmul(x.reshape(-1, width), constant(np.full((1, width), factor, np.float32)))
    return sums.reshape(*x.shape[:-1], 1)
