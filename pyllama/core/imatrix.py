"""Collects an importance matrix (imatrix): sums of the squares of each weight's inputs, kept on its backend."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pyllama.ggml import Backend, GgmlType, Tensor, ops
from pyllama.ggml.graph import ancestry
from pyllama.ggml.tensor import Constant, row_constant
from pyllama.ggml.types import Floats


class Taken(NamedTuple):
    sums: Floats  # (matrices, columns)
    counts: Floats | None  # for a stack, the rows that each of its matrices took; any other weight takes one a token


class ImatrixSums:
    """The running sums of an imatrix. Every token counts, even one with no logits.

    `selects` picks weights by name, and `holding` finds their backends.
    """

    def __init__(self, selects: Callable[[str], bool], holding: Callable[[Tensor], Backend]) -> None:
        self._selects, self._holding = selects, holding
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, Tensor] = {}

    def effects(self, output: Tensor) -> list[Tensor]:
        """The nodes that add to the sums, for the matmuls that lead to `output`."""
        latest: dict[Tensor, Tensor] = {}  # so that the additions for a weight that is used twice never run at once

        def add(totals: dict[str, Tensor], weight: Tensor, x: Tensor, which: list[Tensor]) -> None:
            if weight.name not in totals:
                totals[weight.name] = self._holding(weight).zeros((*weight.shape[:-2], x.shape[1]), GgmlType.F32)
            stored = totals[weight.name]
            latest[stored] = ops.add_column_squares(latest.get(stored, stored), x, *which)

        for node in ancestry([output]):
            # A matrix without a name is a constant, an adapter's, or a view, and no weight of the file.
            if isinstance(node.op, ops.Matmul) and (name := node.sources[1].name) and self._selects(name):
                x, weight, *which = node.sources
                if isinstance(x.op, Constant):  # it says nothing of the text
                    continue
                add(self._sums, weight, x, which)
                if which:
                    add(self._counts, weight, row_constant(np.ones((x.shape[0], 1)), x.shape[0]), which)
        return list(latest.values())

    def take(self) -> dict[str, Taken]:
        """What each weight has gathered since the last call."""
        counts = {name: _emptied(counts)[:, 0] for name, counts in self._counts.items()}
        return {name: Taken(_emptied(sums), counts.get(name)) for name, sums in self._sums.items()}


def _emptied(totals: Tensor) -> Floats:
    values = totals.numpy().reshape(-1, totals.shape[-1]).copy()
    totals.storage.write(0, np.zeros(totals.nbytes, np.uint8))
    return values
