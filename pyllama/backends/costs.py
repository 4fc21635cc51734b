"""The work that a node does, and the limits of the device that does it. Profiles compare the two."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pyllama.backends.products import Product
from pyllama.ggml import ops
from pyllama.ggml.graph import Feeds
from pyllama.ggml.ops.attention_ops import Attention, IndexScores, SparseAttention, StoreCells
from pyllama.ggml.ops.scan_ops import Scan
from pyllama.ggml.tensor import Tensor


@dataclass
class Cost:
    """Bytes count each operand once, as if caches were perfect within an op and empty before it."""

    seconds: float = 0.0  # on the CPU, the mean over threads of the time that they were busy
    nbytes: int = 0
    multiply_adds: int = 0
    in_bytes: bool = False  # the multiply-adds are of 8-bit integers

    def add(self, work: "Cost", seconds: float) -> None:
        self.seconds, self.nbytes = self.seconds + seconds, self.nbytes + work.nbytes
        self.multiply_adds, self.in_bytes = self.multiply_adds + work.multiply_adds, work.in_bytes


class PeakRates(NamedTuple):
    """Each in a second."""

    read_bytes: float
    byte_multiply_adds: float
    float_multiply_adds: float

    def multiply_adds(self, cost: Cost) -> float:
        """Of the kind that `cost` counts."""
        return self.byte_multiply_adds if cost.in_bytes else self.float_multiply_adds

    def floors(self, cost: Cost) -> tuple[float, float]:
        """The fewest seconds that memory allows for the work, and that arithmetic does."""
        return cost.nbytes / self.read_bytes, cost.multiply_adds / self.multiply_adds(cost)


def _sparse_cost(node: Tensor, op: SparseAttention | IndexScores, feeds: Feeds) -> Cost:
    """Of each query's own rows, as if no two shared any, and as if its last block were whole."""
    queries, keys = node.sources[:2]
    if isinstance(op, IndexScores):
        entries = (np.asarray(feeds[node.sources[4]]) + 1) // op.ratio
        rows, caches = int(entries[entries > op.top_k * op.block].sum()), [keys]
    else:
        (first, _), blocks, caches = op.optional(node.sources), op.blocks(node.sources), list(node.sources[1:3])
        stops = np.asarray(feeds[node.sources[5]]) + 1
        entries = np.minimum(stops // op.ratio, blocks.shape[2] * op.block) if blocks else stops // op.ratio
        cells = stops - np.asarray(feeds[first] if first else 0)
        if blocks and not op.has_entries:
            cells = entries * op.ratio + op.tail * (stops % op.ratio)
        rows = int((cells + entries * op.has_entries).sum())
    row_bytes = sum(cache.shape[1] * cache.type.nbytes(cache.shape[3]) for cache in set(caches))
    return Cost(0, queries.nbytes + rows * row_bytes, rows * queries.shape[1] * sum(one.shape[3] for one in caches))


def cost_of(node: Tensor, feeds: Feeds) -> tuple[str, Cost]:
    """The name under which a profile lists a node of a fused graph, and the node's work."""
    name, first = type(node.op).__name__, node.sources[0]
    nbytes = node.nbytes + sum(source.nbytes for source in node.sources)
    if isinstance(node.op, Product):
        matrix, count = node.sources[1], 2 if node.op.gate else 1
        name = f"{'Gated' if node.op.gate else 'Matmul'} {matrix.type.name} {'x'.join(map(str, matrix.shape))}"
        if node.op.by_expert:  # as many are read as there are rows, at most
            nbytes -= count * matrix.nbytes // matrix.shape[0] * max(matrix.shape[0] - node.shape[0], 0)
        return name, Cost(0, nbytes, count * node.size * matrix.shape[-1], matrix.type.block_size > 1)
    if isinstance(node.op, Attention):
        _, keys, values, _, table, last = node.sources[:6]
        start, _ = node.op.optional(node.sources)
        cells, sequences = (
            np.asarray(feeds[last]) + 1 - np.asarray(feeds[start] if start else 0),
            np.asarray(feeds[table]),
        )
        distinct = sum(int(cells[sequences == sequence].max()) for sequence in np.unique(sequences))
        width = keys.shape[2] + values.shape[3]
        cached = distinct * keys.shape[1] * (keys.type.nbytes(keys.shape[2]) + values.type.nbytes(values.shape[3]))
        return "Attention", Cost(0, 2 * first.nbytes + cached, int(cells.sum()) * first.shape[1] * width)
    if isinstance(node.op, SparseAttention | IndexScores):
        return name, _sparse_cost(node, node.op, feeds)
    if isinstance(node.op, Scan):
        states, source, target = node.sources[-3:]
        touched = len(np.unique(feeds[source])) + len(np.unique(feeds[target]))
        nbytes += states.nbytes // states.shape[0] * (touched - states.shape[0])
    elif isinstance(node.op, ops.GetRows):
        nbytes = node.nbytes + first.type.nbytes(node.size)
    elif isinstance(node.op, StoreCells):
        nbytes = node.sources[1].nbytes + node.type.nbytes(node.sources[1].size)
    return name, Cost(0, nbytes)
