"""Collects an importance matrix from a context as it reads a text."""

import math

import numpy as np

from pyllama.convert.quantize.imatrix_file import Importance, ImportanceMatrix
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.errors import ComputeError, ModelFileError
from pyllama.ggml.types import Array


class Collector:
    """Collects an importance matrix for the layers and, with `process_output`, the head, which may be the embedding."""

    def __init__(
        self, context: Context, dataset: str | None, process_output: bool, earlier: ImportanceMatrix | None = None
    ) -> None:
        self._sums = context.sum_activations(lambda name: process_output or name.startswith("blk."))
        self._datasets, self._chunk_size = [dataset] if dataset else [], context.options.n_ctx
        self._earlier = ImportanceMatrix({}, [], 0, self._chunk_size)
        if earlier:
            self._earlier = self._earlier.merged(earlier)  # which counts its rows in chunks of this size
        self._totals: dict[str, Array] = {}  # float64: a long text would outgrow float32's precision
        self._counts: dict[str, Array] = {}
        self._chunks_read = 0

    @property
    def chunk_count(self) -> int:
        """Those of the earlier matrix included."""
        return self._earlier.chunk_count + self._chunks_read

    def end_chunk(self) -> None:
        """Call this each time that the context has read `n_ctx` tokens."""
        for name, (sums, counts) in self._sums.take().items():
            if not np.isfinite(sums).all():
                raise ComputeError(
                    f"the input of {name} is NaN or infinite: a weight is damaged, or a value overflowed"
                )
            self._totals[name] = self._totals.get(name, 0) + sums.astype(np.float64)
            rows = np.array([self._chunk_size] if counts is None else counts, np.int64)
            self._counts[name] = self._counts.get(name, 0) + rows
        self._chunks_read += 1

    def matrix(self) -> ImportanceMatrix:
        entries = {
            name: Importance(total.astype(np.float32), self._counts[name]) for name, total in self._totals.items()
        }
        return self._earlier.merged(ImportanceMatrix(entries, self._datasets, self._chunks_read, self._chunk_size))


def require_same_model(matrix: ImportanceMatrix, model: Model) -> None:
    for name, entry in matrix.entries.items():
        shape = model.tensors[name].shape if name in model.tensors else None
        columns = math.prod(shape[:-2]) * shape[-1] if shape else None
        if entry.sums.size != columns:
            here = f"{columns} in the model" if columns else "is not in the model"
            raise ModelFileError(f"the matrix is of another model: {name} has {entry.sums.size} columns, but {here}")
