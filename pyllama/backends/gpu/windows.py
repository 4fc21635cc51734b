"""Divides an operand that is larger than one launch can reach. Only WebGPU has such a limit."""

from collections.abc import Iterator
from typing import NamedTuple

from pyllama.backends.gpu.language.kernel import Window
from pyllama.backends.gpu.panels import PANEL, goes_in_panels
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import round_up


def ranges(count: int, each: int, limit: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """The first and the count of each run of items, of `each` bytes, that stays within the limit."""
    size = max(limit // each // multiple, 1) * multiple
    return ((first, min(size, count - first)) for first in range(0, count, size))


class MatrixPart(NamedTuple):
    """Some rows of a matrix, or some matrices of a stack."""

    first: int
    size: int
    each: int  # bytes
    nbytes: int
    is_whole: bool

    def of(self, matrix: Tensor) -> Window:
        return Window(matrix, self.first * self.each, self.nbytes)

    @property
    def reach(self) -> dict[str, int] | None:
        """A kernel's `Range`."""
        return None if self.is_whole else {"first": self.first, "count": self.size}


def parts_of(matrix: Tensor, limit: int) -> Iterator[MatrixPart]:
    panel, each = PANEL if goes_in_panels(matrix) else 1, matrix.type.nbytes(matrix.shape[-1])
    if len(matrix.shape) == 3:
        panel, each = 1, round_up(matrix.shape[1], panel) * each
    for first, count in ranges(matrix.shape[0], each, limit, 1 if len(matrix.shape) == 3 else PANEL):
        yield MatrixPart(first, count, each, round_up(count, panel) * each, count == matrix.shape[0])
