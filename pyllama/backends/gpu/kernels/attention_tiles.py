"""Attention for prompts, as products of tiles. It leaves the same partials as attention.py's.

A slab is some lines of 64 numbers: elements of a page's keys by cell, or its cells' values by column. Each of four
warps multiplies all the rows by 16 of the 64. F16 caches go to tensor cores as they are; any other is widened.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.attention import Attending, RunningSoftmax
from pyllama.backends.gpu.kernels.cells import Sheet
from pyllama.backends.gpu.kernels.floats import ALIGNED, floats_of, read_run
from pyllama.backends.gpu.kernels.records import RECORDS, half_scale, split, with_floats
from pyllama.backends.gpu.language import (
    Buffer,
    Operand,
    Value,
    Var,
    barrier,
    copy_async,
    forever,
    group,
    kernel,
    loop,
    maximum,
    minimum,
    otherwise,
    shared,
    stop_if,
    thread,
    wait_for_copies,
    when,
    where,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.functions import magnitude
from pyllama.backends.gpu.language.matrices import (
    LINES,
    RESULTS,
    WARP,
    fragment,
    left_line,
    right_line,
    transposed_fragment,
)
from pyllama.backends.gpu.language.teams import scratch_bytes, team_max
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.attention_ops import PAGE_CELLS
from pyllama.ggml.types import GgmlType, round_up

SLAB = PAGE_CELLS
THREADS = WARP * SLAB // LINES
_TEAM = SLAB // ALIGNED  # the threads that keep a row's softmax
_SCORE_PITCH = SLAB // 4 + 1
_WEIGHT_SCALE = 1024.0  # keeps what a weight's F16 loses clear of the subnormals

Totals = Sequence[Sequence[Var]]  # by fragment of rows


class AttentionTile(NamedTuple):
    element: Element
    rows: int  # 16 or 32
    lines: int  # of a slab

    @property
    def line_quads(self) -> int:
        return SLAB // (8 if self.element == "f16" else 4)

    def shared_bytes(self, key_width: int) -> int:
        quads = self.rows * (_query_pitch(key_width) + _SCORE_PITCH) + self.lines * (self.line_quads + 1)
        return 16 * quads + 4 * 5 * self.rows + scratch_bytes(THREADS)


def _query_pitch(width: int) -> int:
    return round_up(width, ALIGNED) // 4 + 1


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

    def stage_keys(self, keys: Sheet, start: Value) -> None:
        is_half, quads = self._tile.element == "f16", self._tile.line_quads
        for line, part in self._own(quads if is_half else SLAB // 2):
            index = minimum(start + line, keys.width - 1)  # the queries have zeros past their width
            if is_half:
                copy_async(self._memory, line * self._pitch + part, keys.data, index * quads + part)
            else:
                self._put(line, part, keys.keys(index, part))

    def stage_values(self, values: Sheet, column: int, is_seen: Callable[[Value], Value], start: Value) -> None:
        """A cell that is not seen may hold a NaN, and becomes zeros."""
        is_half, quads = self._tile.element == "f16", values.width // 8
        for line, part in self._own(self._tile.line_quads if is_half else SLAB // 2):
            cell = start + line
            if not is_half:
                self._put(line, part, [where(is_seen(cell), x, 0.0) for x in values.values(cell, part + column // 2)])
                continue
            at, own = line * self._pitch + part, cell * quads + minimum(part + column // 8, quads - 1)
            with when(is_seen(cell)):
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
                    sums = with_floats([total.value for total in variables], [(one, right) for one in lefts])
                    for total, value in zip(variables, sums, strict=True):
                        total.value = value
            barrier()


def _runs(sequences: Buffer, firsts: Buffer, lasts: Buffer, count: Value) -> Iterator[tuple[Value, ...]]:
    """Rows go together while they see one unbroken range of one sequence. Gives their range, it, and its range."""
    stop = Var("stop", 0)
    with forever():
        start = stop.value
        stop_if(start >= count)
        sequence, low, high = sequences.ints[start], Var("low", firsts.ints[start]), Var("high", lasts.ints[start])
        with forever():
            stop.value += 1
            row = minimum(stop.value, count - 1)
            first, last = firsts.ints[row], lasts.ints[row]
            is_apart = sequences.ints[row].differs(sequence) | (first > high.value + 1) | (last < low.value - 1)
            stop_if((stop.value >= count) | is_apart)
            low.value, high.value = minimum(low.value, first), maximum(high.value, last)
        yield start, stop.value, sequence, low.value, high.value


def _stage_query(to: Buffer, query: Buffer, width: int, element: Element, is_due: Value) -> Operand:
    """By the row's team, in parts. Gives what it was divided by, to keep those within F16's range."""

    def runs() -> Iterator[tuple[Value, list[Value]]]:
        for run in loop("run", thread() % _TEAM, round_up(width, ALIGNED) // ALIGNED, _TEAM):
            quads = read_run(GgmlType.F32, query, run, ALIGNED, width, is_aligned=width % ALIGNED == 0)
            values = enumerate(floats_of(GgmlType.F32, quads))
            yield run, [where(width % ALIGNED == 0 or run * ALIGNED + at < width, x, 0.0) for at, x in values]

    scale: Operand = 1.0
    inverse: Operand = 1.0
    if element == "f16":
        peak = Var("peak", 0.0)
        for _, values in runs():
            peak.value = reduce(maximum, map(abs, values), peak.value)
        scale, inverse = half_scale(magnitude(team_max(peak.value, _TEAM)))
    with when(is_due):
        for run, values in runs():
            for part, one in enumerate(split([x * inverse for x in values], element)):
                to.quads[4 * run + part] = one
    return scale


@kernel
def attend_tiles(of: Attending, tile: AttentionTile) -> None:
    element, rows, _ = tile
    sharing, split_number, number = of.heads // of.kv_heads, group() % of.splits, group() // of.splits
    kv_head, skipped, key_width = number % of.kv_heads, number // of.kv_heads * rows, of.keys.width
    count, padded, pitch = (
        minimum(of.tokens * sharing - skipped, rows),
        round_up(key_width, ALIGNED),
        _query_pitch(key_width),
    )
    sequences, firsts, lasts, fades, indices = (
        shared(name, 4 * rows) for name in ("sequences", "firsts", "lasts", "fades", "indices")
    )
    queries, scores = shared("queries", 16 * rows * pitch), shared("scores", 16 * rows * _SCORE_PITCH)
    slab = _Slab(tile)
    with when(thread() < rows):
        own = skipped + minimum(thread(), count - 1)
        indices.ints[thread()] = own // sharing * of.heads + kv_head * sharing + own % sharing
        sequences.ints[thread()], firsts.ints[thread()], lasts.ints[thread()] = of.sees(own // sharing)
    barrier()
    soft_row, member, is_keeper = minimum(thread() // _TEAM, rows - 1), thread() % _TEAM, thread() < rows * _TEAM
    index, first, last = indices.ints[soft_row], firsts.ints[soft_row], lasts.ints[soft_row]
    staged = queries.at(soft_row, 16 * pitch)
    query_scale = _stage_query(staged, of.queries.at(index, 4 * key_width), key_width, element, is_keeper)

    def new_totals(name: str) -> Totals:
        return [[Var(name, 0.0) for _ in range(RESULTS)] for _ in range(rows // LINES)]

    def placed(totals: Totals) -> Iterator[tuple[Var, Value, Value]]:
        """Each total, with its row and its place among the slab's 64."""
        for number, variables in enumerate(totals):
            for at, total in enumerate(variables):
                yield total, left_line(at) + number * LINES, thread() // WARP * LINES + right_line(at)

    softmax, own_scores = RunningSoftmax(_TEAM), soft_row * _SCORE_PITCH + 4 * member
    sums = {column: new_totals("sum") for column in range(0, of.values.width, SLAB)}
    scale = _WEIGHT_SCALE if element == "f16" else 1.0
    for start, stop, sequence, low, high in _runs(sequences, firsts, lasts, count):
        for page in loop("page", low // PAGE_CELLS + split_number, high // PAGE_CELLS + 1, of.splits, unroll=1):
            (keys, values_sheet), base, dots = of.sheets(sequence, page, kv_head), page * PAGE_CELLS, new_totals("dot")
            slab.add_products(dots, queries, pitch, padded, partial(slab.stage_keys, keys))
            for total, row, cell in placed(dots):
                scores.floats[row * (4 * _SCORE_PITCH) + cell] = total.value
            barrier()
            # A thread with no row reads the padding, which nobody writes meanwhile.
            places = [where(is_keeper, own_scores + at, _SCORE_PITCH - 1) for at in range(4)]
            cells = [base + member * ALIGNED + at for at in range(ALIGNED)]
            own_dots = [x * query_scale for place in places for x in scores.quads[place].floats]
            is_in_run = is_keeper & (soft_row >= start) & (soft_row < stop)
            weights, fade = softmax.weigh(
                [of.score(dot, index, sequence, cell) for dot, cell in zip(own_dots, cells, strict=True)],
                [is_in_run & (cell >= first) & (cell <= last) for cell in cells],
            )
            with when(is_keeper):
                for part, one in enumerate(split([weight * scale for weight in weights], element)):
                    scores.quads[own_scores + part] = one
                with when(member.equals(0)):
                    fades.floats[soft_row] = fade
            barrier()

            def is_seen(cell: Value, base: Value = base, low: Value = low, high: Value = high) -> Value:
                return (base + cell >= low) & (base + cell <= high)

            for column, totals in sums.items():
                for total, row, _ in placed(totals):
                    total.value *= fades.floats[row]
                stage = partial(slab.stage_values, values_sheet, column, is_seen)
                slab.add_products(totals, scores, _SCORE_PITCH, PAGE_CELLS, stage)

    softmax.finish(of.partial(index, split_number), of.values.width, is_keeper & (soft_row < count))
    for column, totals in sums.items():
        for total, row, at in placed(totals):
            with when((row < count) & (at < of.values.width - column)):
                of.partial(indices.ints[row], split_number).floats[at + column] = total.value * (1 / scale)
