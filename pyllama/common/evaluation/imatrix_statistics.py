"""Figures that summarize an importance matrix, for choosing which weights to keep precise."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pyllama.convert.quantize.imatrix_file import ImportanceMatrix
from pyllama.errors import ModelFileError
from pyllama.ggml.types import Array

_IDLE = 1e-5  # a mean square that counts as no activity


@dataclass(frozen=True)
class WeightStatistics:
    """Statistics of the mean square activations of one weight's columns. Shares run from 0 to 1."""

    layer: int | None
    kind: str
    total: float
    least: float
    most: float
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
        least=float(values.min()),
        most=float(values.max()),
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
