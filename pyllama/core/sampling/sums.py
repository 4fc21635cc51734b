"""Sums that round as llama.cpp's do.

It adds probabilities one by one in float32, which over a vocabulary loses up to a part in a thousand. A more exact sum
would often move the cut of top-p or typical by a token, and with it the draws.
"""

import numpy as np

from pyllama.ggml.types import Floats

_LOST = 2.0**-26  # a term below this share of the sum so far is rounded away, so its place does not matter


def sum_in_order(terms: Floats) -> np.float32:
    total: np.float32 = np.add.accumulate(terms)[-1]
    return total


def sum_largest_first(terms: Floats) -> np.float32:
    return sum_in_order(np.sort(terms[terms >= _LOST * terms.max()])[::-1])


def entropy(p: Floats) -> np.float32:
    """In nats, summed from the most probable."""
    p = p[p > 0]
    terms = -p * np.log(p)
    p = np.sort(p[terms >= _LOST * terms.sum()])[::-1]
    return sum_in_order(-p * np.log(p))
