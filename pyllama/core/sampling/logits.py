"""A row of logits, which may still be on a device."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyllama.ggml.types import Floats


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
