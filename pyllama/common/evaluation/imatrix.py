"""Collects an importance matrix from a context as it prefills a text, and summarizes one."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pyllama.convert.quantize.imatrix_file import Importance, ImportanceMatrix
from pyllama.core.model import Model
from pyllama.core.running.context import Context
from pyllama.errors import ComputeError, ModelFileError
from pyllama.ggml.types import Array

_IDLE = 1e-5  # a mean square that counts as no activity
_HEADS = ("output.weight", "token_embd.weight")


class ImatrixCollector:
    """Collects an importance matrix. Only `process_output` includes the head, which may be the embedding."""

    def __init__(
        self, context: Context, dataset: str | None, process_output: bool, earlier: ImportanceMatrix | None = None
    ) -> None:
        self._sums = context.sum_activations(lambda name: process_output or name not in _HEADS)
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
        """Call this each time that the context has prefilled `n_ctx` tokens."""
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


@dataclass(frozen=True)
class WeightStatistics:
    """Statistics of the mean square activations of one weight's columns. Shares run from 0 to 1."""

    layer: int | None
    kind: str
    total: float
    min: float
    max: float
    mean: float
    deviation: float
    active_share: float
    columns: int
    entropy: float  # bits, of the columns' shares of the total
    entropy_share: float  # of the most that so many columns could have
    high_share: float  # over one deviation above the mean
    similarity: float  # the cosine with the same weight of the layer before, or 0


@dataclass(frozen=True)
class LayerStatistics:
    """Means over a layer's weights, each counted by its columns."""

    layer: int
    total: float
    high_share: float
    similarity: float


def _cosine(a: Array, b: Array) -> float:
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / norms) if norms and a.size == b.size else 0.0


def _of_weight(name: str, matrix: ImportanceMatrix) -> WeightStatistics:
    entry, in_layer = matrix.entries[name], re.fullmatch(r"blk\.([0-9]{1,9})\.(.+)", name)
    layer, kind = (int(in_layer[1]), in_layer[2]) if in_layer else (None, name)
    before = None if layer is None else matrix.entries.get(f"blk.{layer - 1}.{kind}")
    used = entry.counts > 0
    values = (entry.sums[used] / entry.counts[used, None]).reshape(-1)
    shares = values[values > 0] / values.sum()
    entropy = float((shares * np.log2(1 / shares)).sum())
    return WeightStatistics(
        layer=layer,
        kind=kind.removesuffix(".weight"),
        total=float(values.sum()),
        min=float(values.min()),
        max=float(values.max()),
        mean=float(values.mean()),
        deviation=float(values.std()),
        active_share=float((values > _IDLE).mean()),
        columns=values.size,
        entropy=entropy,
        entropy_share=entropy / float(np.log2(values.size)) if values.size > 1 else 0.0,
        high_share=float((values > values.mean() + values.std()).mean()),
        similarity=_cosine(entry.sums.astype(np.float64), before.sums.astype(np.float64)) if before else 0.0,
    )


def weight_statistics(matrix: ImportanceMatrix) -> list[WeightStatistics]:
    """Summarize each weight, by kind and then from the largest total. Unused experts and weights are left out."""
    for name, entry in matrix.entries.items():
        if not (np.isfinite(entry.sums) & (entry.sums >= 0)).all():
            raise ModelFileError(f"the importance of {name} holds NaN, infinity or a negative number")
    found = [_of_weight(name, matrix) for name, entry in matrix.entries.items() if entry.counts.any()]
    return sorted(found, key=lambda weight: (weight.kind, -weight.total))


def layer_statistics(weights: list[WeightStatistics]) -> list[LayerStatistics]:
    layers: defaultdict[int, list[WeightStatistics]] = defaultdict(list)
    for weight in weights:
        if weight.layer is not None:
            layers[weight.layer].append(weight)
    found = []
    for layer, members in sorted(layers.items()):
        figures = [(weight.total, weight.high_share, weight.similarity) for weight in members]
        means = np.average(figures, axis=0, weights=[weight.columns for weight in members])
        found.append(LayerStatistics(layer, *means.tolist()))
    return found
