"""Sums of the squares of what each weight is multiplied by, kept on the backend as batches run."""

from collections.abc import Callable

import numpy as np

from pyllama.ggml import Backend, GgmlType, Tensor, ops
from pyllama.ggml.graph import ancestry
from pyllama.ggml.types import Floats


class ActivationSums:
    """`wanted` picks weights by name. Every token counts, whether or not its logits are asked for."""

    def __init__(self, wanted: Callable[[str], bool], backend: Backend) -> None:
        self._wanted, self._backend = wanted, backend
        self._sums: dict[str, Tensor] = {}

    def effects(self, output: Tensor) -> list[Tensor]:
        """The nodes that add to the sums, for the matmuls that lead to `output`."""
        latest: dict[str, Tensor] = {}  # so that the additions for a weight that is used twice never run at once
        for node in ancestry([output]):
            if isinstance(node.op, ops.Matmul) and self._wanted(name := node.sources[1].name):
                x = node.sources[0]
                if name not in self._sums:
                    self._sums[name] = self._backend.zeros(x.shape[1:], GgmlType.F32)
                latest[name] = ops.add_column_squares(latest.get(name, self._sums[name]), x)
        return list(latest.values())

    def take(self) -> dict[str, Floats]:
        """Each weight's sums since the last call, one for each column."""
        taken = {name: sums.numpy().copy() for name, sums in self._sums.items()}
        for sums in self._sums.values():
            sums.storage.write(0, np.zeros(sums.nbytes, np.uint8))
        return taken
