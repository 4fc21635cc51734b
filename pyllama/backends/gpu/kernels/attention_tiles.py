"""Attention for prompts, as products of tiles. It leaves the same partials as attention.py's.

A slab is some lines of 64 numbers: elements of a page's keys by cell, or its cells' values by column. Each of four
warps multiplies all the rows by 16 of the 64. F16 caches go to tensor cores as they are; any other is widened.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pyllama.backends.gpu.kernels.attention import Attending, RunningSoftmax
from pyllama.backends.gpu.kernels.cells import HeadPage
from pyllama.backends.gpu.kernels.floats import ALIGNED
from pyllama.backends.gpu.kernels.queries import WEIGHT_SCALE, Queries, Run, queries_bytes
from pyllama.backends.gpu.kernels.records import RECORDS, split, with_floats
from pyllama.backends.gpu.language import (
    Buffer,
    Value,
    Var,
    allow_registers,
    barrier,
    copy_async,
    kernel,
    loop,
    minimum,
    otherwise,
    shared,
    thread,
    wait_for_copies,
    when,
    where,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.matrices import (
    LINES,
    RESULTS,
    WARP,
    fragment,
    left_line,
    right_line,
    transposed_fragment,
)
from pyllama.backends.gpu.language.teams import scratch_bytes
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import round_up

SLAB = PAGE_CELLS
THREADS = WARP * SLAB // LINES
_TEAM = SLAB // ALIGNED  # the threads that keep a row's softmax
_SCORE_PITCH = SLAB // 4 + 1

Totals = Sequence[Sequence[Var]]  # by fragment of rows


class AttentionTile(NamedTuple):
    element: Element
    rows: int  # 16 or 32
    lines: int  # of a slab

    @property
    def line_quads(self) -> int:
        return SLAB // (8 if self.element == "f16" else 4)

    def shared_bytes(self, key_width: int) -> int:
        quads = self.rows * _SCORE_PITCH + self.lines * (self.line_quads + 1)
        return queries_bytes(self.rows, key_width) + 16 * quads + 4 * self.rows + scratch_bytes(THREADS)


class _Slab:
    def __init__(self, tile: AttentionTile) -> None:
        self._tile, self._pitch = tile, tile.line_quads + 1
        self._memory = shared("slab", 16 * tile.lines * self._pitch)

    def _own(self, parts: int) -> Iterator[tuple[Value, Value]]:
        """The line and the part of it, for each that this thread stages."""
        for line in loop("line", thread() // parts, self._tile.lines, THREADS // parts, unroll=4):
            yield line, thread() % parts

    def _put(self, line: Value, pair: Value, both: Sequence[Value]) -> None:
        for at, x in enumerate(both):
            self._memory.floats[line * (4 * self._pitch) + 2 * pair + at] = x

    def stage_keys(self, keys: HeadPage, start: Value) -> None:
        is_half, quads = self._tile.element == "f16", self._tile.line_quads
        for line, part in self._own(quads if is_half else SLAB // 2):
            index = minimum(start + line, keys.width - 1)  # the queries have zeros past their width
            if is_half:
                copy_async(self._memory, line * self._pitch + part, keys.data, index * quads + part)
            else:
                self._put(line, part, keys.keys(index, part))

    def stage_values(self, values: HeadPage, column: int, run: Run, base: Value, start: Value) -> None:
        """A cell that is not seen may hold a NaN, and becomes zeros."""
        is_half, quads = self._tile.element == "f16", values.width // 8
        for line, part in self._own(self._tile.line_quads if is_half else SLAB // 2):
            cell = start + line
            is_seen = run.sees(base + cell)
            if not is_half:
                self._put(line, part, [where(is_seen, x, 0.0) for x in values.values(cell, part + column // 2)])
                continue
            at, own = line * self._pitch + part, cell * quads + minimum(part + column // 8, quads - 1)
            with when(is_seen):
                copy_async(self._memory, at, values.data, own)
            with otherwise():
                self._memory.quads[at] = quad([])

    def add_products(
        self, totals: Totals, left: Buffer, pitch: int, length: int, stage: Callable[[Value], None]
    ) -> None:
        """Rows of `length` numbers, in parts as records.py has them, times as many lines, which `stage` brings."""
        (element, _, lines), record = self._tile, RECORDS[self._tile.element]
        for start in loop("start", 0, length, lines, unroll=1):
            stage(start)
            wait_for_copies()
            barrier()
            stop = minimum(length - start, lines) if length % lines else lines
            for line in loop("line", 0, stop, record.span, unroll=0 if element == "f16" else 1):
                own = line * self._pitch + thread() // WARP * (self._tile.line_quads * LINES // SLAB)
                right = transposed_fragment(element, self._memory, own, self._pitch)
                for number, variables in enumerate(totals):
                    first = (start + line) // 4 + number * LINES * pitch
                    lefts = [fragment(element, "left", left, first + 2 * part, pitch) for part in range(record.parts)]
                    sums = with_floats([total.value for total in variables], [lefts], [[right]])
                    for total, value in zip(variables, sums, strict=True):
                        total.value = value
            barrier()


@kernel
def attend_tiles(of: Attending, tile: AttentionTile) -> None:
    element, rows, _ = tile
    allow_registers(256)
    queries, padded = Queries(of, rows, of.tokens), round_up(of.keys.width, ALIGNED)
    fades, scores, slab = shared("fades", 4 * rows), shared("scores", 16 * rows * _SCORE_PITCH), _Slab(tile)
    queries.stage(element)
    soft_row, member, is_keeper = minimum(thread() // _TEAM, rows - 1), thread() % _TEAM, thread() < rows * _TEAM
    index, first, last = queries.indices[soft_row], queries.firsts[soft_row], queries.lasts[soft_row]
    query_scale = queries.scales[soft_row]

    def new_totals(name: str) -> Totals:
        return [[Var(name, 0.0) for _ in range(RESULTS)] for _ in range(rows // LINES)]

    def placed(totals: Totals) -> Iterator[tuple[Var, Value, Value]]:
        """Each total, with its row and its place among the slab's 64."""
        for number, variables in enumerate(totals):
            for at, total in enumerate(variables):
                yield total, left_line(at) + number * LINES, thread() // WARP * LINES + right_line(at)

    softmax, own_scores = RunningSoftmax(_TEAM), soft_row * _SCORE_PITCH + 4 * member
    sums = {column: new_totals("sum") for column in range(0, of.values.width, SLAB)}
    scale = WEIGHT_SCALE if element == "f16" else 1.0
    for run in queries.runs():
        for page in loop("page", *queries.pages(run), unroll=1):
            keys, values_page = of.head_pages(run.sequence, page, queries.kv_head)
            base, dots = page * PAGE_CELLS, new_totals("dot")
            slab.add_products(dots, queries.staged, queries.pitch, padded, partial(slab.stage_keys, keys))
            for total, row, cell in placed(dots):
                scores.floats[row * (4 * _SCORE_PITCH) + cell] = total.value
            barrier()
            # A thread with no row reads the padding, which nobody writes meanwhile.
            places = [where(is_keeper, own_scores + at, _SCORE_PITCH - 1) for at in range(4)]
            cells = [base + member * ALIGNED + at for at in range(ALIGNED)]
            own_dots = [x * query_scale for place in places for x in scores.quads[place].floats]
            is_in_run = is_keeper & run.has_row(soft_row)
            weights, fade = softmax.weigh(
                [of.score(dot, index, run.sequence, cell) for dot, cell in zip(own_dots, cells, strict=True)],
                [is_in_run & (cell >= first) & (cell <= last) for cell in cells],
            )
            with when(is_keeper):
                for part, one in enumerate(split([weight * scale for weight in weights], element)):
                    scores.quads[own_scores + part] = one
                with when(member.equals(0)):
                    fades.floats[soft_row] = fade
            barrier()
            for column, totals in sums.items():
                for total, row, _ in placed(totals):
                    total.value *= fades.floats[row]
                stage = partial(slab.stage_values, values_page, column, run, base)
                slab.add_products(totals, scores, _SCORE_PITCH, PAGE_CELLS, stage)

    softmax.finish(of.partial(index, queries.split), of.values.width, is_keeper & (soft_row < queries.count))
    for column, totals in sums.items():
        for total, row, at in placed(totals):
            with when((row < queries.count) & (at < of.values.width - column)):
                of.partial(queries.indices[row], queries.split).floats[at + column] = total.value * (1 / scale)
