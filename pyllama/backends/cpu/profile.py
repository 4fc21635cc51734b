"""Where the time of some runs went, and how much work was done in it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyllama.backends.cpu.fusion import MergeChunks
from pyllama.backends.cpu.plan import Plan
from pyllama.backends.cpu.pool import Pool
from pyllama.backends.products import Product
from pyllama.ggml import ops
from pyllama.ggml.attention_ops import Attention, StoreCells
from pyllama.ggml.graph import Feeds
from pyllama.ggml.scan_ops import Scan
from pyllama.ggml.tensor import Tensor


@dataclass
class Cost:
    """Bytes count each operand once, as if caches were perfect within an op and empty before it."""

    seconds: float = 0.0  # the mean over threads of the time that they were busy
    nbytes: int = 0
    multiply_adds: int = 0
    in_bytes: bool = False  # the multiply-adds are of 8-bit integers


def _work(node: Tensor, feeds: Feeds) -> tuple[str, Cost]:
    name, first = type(node.op).__name__, node.sources[0]
    nbytes = node.nbytes + sum(source.nbytes for source in node.sources)
    if isinstance(node.op, Product):
        matrix, count = node.sources[1], 2 if node.op.gate else 1
        name = f"{'Gated' if node.op.gate else 'Matmul'} {matrix.type.name} {'x'.join(map(str, matrix.shape))}"
        if node.op.by_expert:  # as many are read as there are rows, at most
            nbytes -= count * matrix.nbytes // matrix.shape[0] * max(matrix.shape[0] - node.shape[0], 0)
        return name, Cost(0, nbytes, count * node.size * matrix.shape[-1], matrix.type.block_size > 1)
    if isinstance(node.op, MergeChunks):
        return "Attention", Cost()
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
    if isinstance(node.op, Scan):
        states, source, target = node.sources[-3:]
        touched = len(np.unique(feeds[source])) + len(np.unique(feeds[target]))
        nbytes += states.nbytes // states.shape[0] * (touched - states.shape[0])
    elif isinstance(node.op, ops.GetRows):
        nbytes = node.nbytes + first.type.nbytes(node.size)
    elif isinstance(node.op, StoreCells):
        nbytes = node.sources[1].nbytes + node.type.nbytes(node.sources[1].size)
    return name, Cost(0, nbytes)


class Profile:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.native_seconds = 0.0  # beyond the ops' own, threads were waiting for each other
        self._runs: list[tuple[Sequence[Tensor], Feeds, np.ndarray]] = []

    def run(self, pool: Pool, plan: Plan, nodes: Sequence[Tensor], feeds: Feeds) -> None:
        """`nodes` are those of the plan's steps. The sums are left for later, so that they do not slow the runs."""
        ticks = plan.count_ticks()
        started = time.perf_counter()
        pool.run(plan)
        seconds = time.perf_counter() - started
        self.native_seconds += seconds
        self._runs.append((nodes, feeds, ticks[:, :-1].mean(axis=0) * (seconds / max(ticks[0, -1], 1))))

    def costs(self) -> dict[str, Cost]:
        totals: dict[str, Cost] = defaultdict(Cost)
        for nodes, feeds, seconds in self._runs:
            for node, own in zip(nodes, seconds.tolist(), strict=True):
                name, work = _work(node, feeds)
                total = totals[name]
                total.seconds, total.nbytes = total.seconds + own, total.nbytes + work.nbytes
                total.multiply_adds, total.in_bytes = total.multiply_adds + work.multiply_adds, work.in_bytes
        return dict(totals)
