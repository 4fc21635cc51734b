"""The rows of attention that a group of a tiled kernel takes: heads that share a key head, token by token."""

from collections.abc import Iterator
from typing import NamedTuple

from pyllama.backends.gpu.kernels.attention import Attending
from pyllama.backends.gpu.kernels.floats import ALIGNED, floats_of, read_run
from pyllama.backends.gpu.kernels.records import row_scale, split
from pyllama.backends.gpu.language import (
    Buffer,
    Value,
    Var,
    barrier,
    ceil_div,
    forever,
    group,
    loop,
    maximum,
    minimum,
    shared,
    stop_if,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import GgmlType, round_up

WEIGHT_SCALE = 1024.0  # keeps what a weight's F16 loses clear of the subnormals


class Run(NamedTuple):
    """Rows that together see one unbroken range of one sequence's cells."""

    start: Value
    stop: Value
    sequence: Value
    low: Value
    high: Value

    def has_row(self, row: Value) -> Value:
        return (row >= self.start) & (row < self.stop)

    def sees(self, cell: Value) -> Value:
        return (cell >= self.low) & (cell <= self.high)


def _pitch(width: int) -> int:
    return round_up(width, ALIGNED) // 4 + 1


def queries_bytes(rows: int, width: int) -> int:
    """The shared memory that `Queries` takes, but for folds."""
    return rows * (16 * _pitch(width) + 4 * 5)


class Queries:
    """A group's rows are of one batch of `together` tokens. Past its `count`, the last repeats."""

    def __init__(self, of: Attending, rows: int, together: Value) -> None:
        sharing, number = of.heads // of.kv_heads, group() // of.splits
        self._of, self._rows, self.split, self.kv_head = of, rows, group() % of.splits, number % of.kv_heads
        tiles, tile = ceil_div(together * sharing, rows), number // of.kv_heads
        self.count = minimum(together * sharing - tile % tiles * rows, rows)
        self.pitch = _pitch(of.keys.width)
        self.staged, self.scales = shared("queries", 16 * rows * self.pitch), shared("scales", 4 * rows).floats
        self._sequences, self.firsts, self.lasts, self.indices = (
            shared(name, 4 * rows).ints for name in ("sequences", "firsts", "lasts", "indices")
        )
        with when(thread() < rows):
            own = tile // tiles * together * sharing + tile % tiles * rows + minimum(thread(), self.count - 1)
            self.indices[thread()] = own // sharing * of.heads + self.kv_head * sharing + own % sharing
            self._sequences[thread()], self.firsts[thread()], self.lasts[thread()] = of.sees(own // sharing)
        barrier()

    def first_page(self) -> tuple[Value, Value, Value]:
        """The first row's sequence, the group's first page of it, and whether the row sees that."""
        page = self.firsts[0] // PAGE_CELLS + self.split
        return self._sequences[0], page, page <= self.lasts[0] // PAGE_CELLS

    def stage(self, element: Element) -> None:
        """In parts, as records.py has them. `scales` has what each row was divided by, to keep within F16's range."""
        width, team = self._of.keys.width, max(threads() // self._rows, 4)

        def runs(query: Buffer) -> Iterator[tuple[Value, list[Value]]]:
            for run in loop("run", thread() % team, round_up(width, ALIGNED) // ALIGNED, team):
                quads = read_run(GgmlType.F32, query, run, ALIGNED, width, is_aligned=width % ALIGNED == 0)
                values = enumerate(floats_of(GgmlType.F32, quads))
                yield run, [where(width % ALIGNED == 0 or run * ALIGNED + at < width, x, 0.0) for at, x in values]

        for first in loop("row", 0, self._rows, threads() // team, unroll=1):
            row = first + thread() // team
            query = self._of.queries.at(self.indices[row], 4 * width)
            scale, inverse = row_scale((own for _, own in runs(query)), team) if element == "f16" else (1.0, 1.0)
            for run, values in runs(query):
                for part, one in enumerate(split([x * inverse for x in values], element)):
                    self.staged.quads[row * self.pitch + 4 * run + part] = one
            with when((thread() % team).equals(0)):
                self.scales[row] = scale
        barrier()

    def runs(self, step: Value | int = 1) -> Iterator[Run]:
        """Only every `step`-th row is looked at, so those between must be of its token."""
        stop = Var("stop", 0)
        with forever():
            start = stop.value
            stop_if(start >= self.count)
            sequence, low, high = self._sequences[start], Var("low", self.firsts[start]), Var("high", self.lasts[start])
            with forever():
                stop.value += step
                row = minimum(stop.value, self.count - 1)
                first, last = self.firsts[row], self.lasts[row]
                is_apart = self._sequences[row].differs(sequence) | (first > high.value + 1) | (last < low.value - 1)
                stop_if((stop.value >= self.count) | is_apart)
                low.value, high.value = minimum(low.value, first), maximum(high.value, last)
            yield Run(start, stop.value, sequence, low.value, high.value)

    def pages(self, run: Run) -> tuple[Value, Value, Value]:
        """The range of those that the group takes."""
        return run.low // PAGE_CELLS + self.split, run.high // PAGE_CELLS + 1, self._of.splits
