"""From the final hidden states of a sequence's tokens to one vector."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from pyllama.ggml.types import Floats


class Pooling(IntEnum):
    """How a sequence's hidden states become one embedding. The numbers are those of llama.h and of GGUF files."""

    NONE = 0
    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4

    def of(self, states: Floats, classify: Callable[[Floats], Floats]) -> Floats:
        """A new array from (tokens, n_embd): the same for NONE, (classes,) for RANK, and otherwise (n_embd,)."""
        match self:
            case Pooling.MEAN:
                pooled = states.mean(axis=0, dtype=np.float64)
            case Pooling.CLS:
                pooled = states[0]
            case Pooling.LAST:
                pooled = states[-1]
            case Pooling.RANK:
                pooled = classify(states)
            case Pooling.NONE:
                pooled = states
        return np.array(pooled, np.float32)
