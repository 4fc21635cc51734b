"""Takes a program's inputs in."""

import struct

from pyllama.ggml.graph import Feeds, checked_feed
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Array, GgmlType


class InputBuffer:
    """Where an input lies in this process's memory.

    A token's weights push all code out of the CPU's caches, so each NumPy function that is called between two runs
    costs tens of microseconds. Lists of indices therefore go in without NumPy.
    """

    def __init__(self, tensor: Tensor, view: Array, sized: Tensor | None = None) -> None:
        """`sized` has the input's shape and limit in this program, if they vary."""
        self._tensor, self._sized, self._view, self._memory = tensor, sized or tensor, view, view.data
        is_list = tensor.type == GgmlType.I32 and view.ndim == 1
        self._pack = struct.Struct(f"{view.size}I").pack_into if is_list else None  # which refuses negatives

    def fill(self, feeds: Feeds) -> None:
        value: object = feeds.get(self._tensor)
        if self._pack and isinstance(value, list):
            try:
                self._pack(self._memory, 0, *value)
                if max(value) < self._sized.limit:
                    return
            except struct.error:
                pass  # checked_feed names the fault
        self._view[...] = checked_feed(self._tensor, feeds, self._sized)
