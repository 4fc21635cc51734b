"""Attention over an F16 cache on tensor cores, with scores that never leave the registers, as in FlashAttention-2.

A warp has 16 rows and some of each page's cells. For a prompt the warps divide the rows, and for a token the cells.
Queries and weights are multiplied in two parts: see records.py. It leaves the same partials as attention.py's.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.attention import Attending, RunningSoftmax
from pyllama.backends.gpu.kernels.queries import WEIGHT_SCALE, Queries, Run, queries_bytes
from pyllama.backends.gpu.kernels.records import product_of, split
from pyllama.backends.gpu.language import (
    Buffer,
    Operand,
    Value,
    Var,
    allow_registers,
    barrier,
    copy_async,
    fma,
    kernel,
    literal,
    loop,
    maximum,
    otherwise,
    prefetch,
    shared,
    thread,
    threads,
    wait_for_copies,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import exp
from pyllama.backends.gpu.language.matrices import (
    LINES,
    RESULTS,
    WARP,
    fragment,
    left_fragment,
    left_line,
    right_line,
    transposed_fragment,
)
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import ceil_div, round_up

MAX_VALUE_WIDTH = 256  # a thread keeps half as many sums
_QUAD = 8  # numbers
_KEY_QUADS = PAGE_CELLS // _QUAD  # of one element of a page's keys
_SPAN_QUADS = LINES * (_KEY_QUADS + 1)  # of 16 elements, when staged
_CHAINED = 4  # spans of a score that a tensor core sums by itself
_HELD = 16  # fragments of values that may be in registers at once
_TEAM = 4  # threads that have results in one row

Range = tuple[Operand, Operand]  # its first and last


class FlashTile(NamedTuple):
    row_warps: int
    cell_warps: int
    stages: int  # with two, the next page is on its way while this one is multiplied
    by_token: bool  # a group keeps to one token, so that its bits depend on no other

    @property
    def rows(self) -> int:
        return LINES * self.row_warps

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.cell_warps

    def shared_bytes(self, key_width: int, width: int) -> int:
        return queries_bytes(self.rows, key_width) + self.pages_bytes(key_width, width)

    def pages_bytes(self, key_width: int, width: int) -> int:
        """At the end, warps that divide the cells leave their partials in the same memory."""
        partials = 4 * self.cell_warps * self.rows * (width + 2) * (self.cell_warps > 1)
        return max(16 * self.stages * sum(_page_quads(key_width, width)), partials)


def _value_pitch(width: int) -> int:
    return round_up(width, LINES) // _QUAD + 1


def _page_quads(key_width: int, width: int) -> tuple[int, int]:
    """Of its keys and of its values, when staged."""
    return round_up(key_width, LINES) * (_KEY_QUADS + 1), PAGE_CELLS * _value_pitch(width)


class _Pages:
    def __init__(self, of: Attending, queries: Queries, tile: FlashTile) -> None:
        self._of, self._queries, self._stages = of, queries, tile.stages
        self.memory = shared("pages", tile.pages_bytes(of.keys.width, of.values.width))
        self._key_quads, self._value_quads = _page_quads(of.keys.width, of.values.width)

    def _copy_lines(
        self, head_page: Buffer, first: Operand, lines: int, quads: int, pitch: int, kept: Range | None
    ) -> None:
        """Lines outside the `kept` range become zeros. What differs between a thread's copies is constant."""
        for start in range(0, lines * quads, threads()):
            at, skipped = thread() + start % quads, start // quads
            place = first + (at // quads * pitch + at % quads) + skipped * pitch
            with when(start + threads() <= lines * quads or thread() + start < lines * quads):
                with when(kept is None or (kept[0] - at // quads <= skipped) & (kept[1] - at // quads >= skipped)):
                    copy_async(self.memory, place, head_page.at(thread(), 16), start)
                if kept:
                    with otherwise():
                        self.memory.quads[place] = quad([])

    def _copy(self, run: Run, page: Value, first: Operand) -> None:
        """Keys are padded with zeros. A cell that is not seen may hold a NaN, so its values become zeros too."""
        (keys, values), base = self._of.head_pages(run.sequence, page, self._queries.kv_head), page * PAGE_CELLS
        padded, kept = round_up(keys.width, LINES), (0, keys.width - 1) if keys.width % LINES else None
        self._copy_lines(keys.data, first, padded, _KEY_QUADS, _KEY_QUADS + 1, kept)
        seen, pitch = (run.low - base, run.high - base), _value_pitch(values.width)
        self._copy_lines(values.data, first + self._key_quads, PAGE_CELLS, values.width // _QUAD, pitch, seen)

    def staged(self, run: Run) -> Iterator[tuple[Value, Operand, Operand]]:
        """Each page's first cell, and the first quads of its keys and its values."""
        start, stop, step = self._queries.pages(run)
        if self._stages == 1:
            for page in loop("page", start, stop, step, unroll=1):
                self._copy(run, page, 0)
                wait_for_copies()
                barrier()
                yield page * PAGE_CELLS, 0, self._key_quads
                barrier()
            return
        free, size = Var("free", 0), self._key_quads + self._value_quads
        for ahead in loop("ahead", start, stop + step, step, unroll=1):
            with when(ahead < stop):
                self._copy(run, ahead, free.value)
            free.value = size - free.value
            with when(ahead > start):
                yield (ahead - step) * PAGE_CELLS, free.value, free.value + self._key_quads
            wait_for_copies()
            barrier()


def _dots(queries: Queries, row: Value, keys: Buffer, first: Value, count: int, width: int) -> list[list[Value]]:
    """Of 16 rows with `count` fragments of cells."""
    dots, spans = [[Var("dot", 0.0) for _ in range(RESULTS)] for _ in range(count)], ceil_div(width, LINES)
    for span in loop("span", 0, spans, chained := math.gcd(spans, _CHAINED), unroll=1):
        starts = [row * queries.pitch + 4 * span + 4 * at for at in range(chained)]
        lefts = [
            [fragment("f16", "left", queries.staged, one + part, queries.pitch) for part in (0, 2)] for one in starts
        ]
        for number, totals in enumerate(dots):
            places = [first + span * _SPAN_QUADS + (at * _SPAN_QUADS + 2 * number) for at in range(chained)]
            rights = [[transposed_fragment("f16", keys, place, _KEY_QUADS + 1)] for place in places]
            for total, product in zip(totals, product_of(lefts, rights), strict=True):
                total.value += product
    return [[total.value for total in totals] for totals in dots]


def _of_row(side: int) -> list[int]:
    """Which of a thread's results are in the first of its two rows, or in the second."""
    return [at for at in range(RESULTS) if at // 2 % 2 == side]


def _merge_warps(of: Attending, queries: Queries, memory: Buffer, tile: FlashTile) -> None:
    width, pitch = of.values.width, of.values.width + 2
    barrier()
    for at in loop("at", thread(), queries.count * pitch, threads()):
        row, column = at // pitch, at % pitch
        starts = [row * pitch + warp * tile.rows * pitch for warp in range(tile.cell_warps)]
        peaks, merged = [memory.floats[start + width] for start in starts], literal(0.0)
        for start, peak in zip(starts, peaks, strict=True):
            merged = fma(exp(peak - reduce(maximum, peaks)), memory.floats[start + column], merged)
        own = of.partial(queries.indices[row], queries.split)
        own.floats[column] = where(column.equals(width), reduce(maximum, peaks), merged)


@kernel
def attend_flash(of: Attending, tile: FlashTile) -> None:
    queries, width = Queries(of, tile.rows, literal(1) if tile.by_token else of.tokens), of.values.width
    pages, count = _Pages(of, queries, tile), PAGE_CELLS // LINES // tile.cell_warps
    allow_registers(256 if count > 1 or width > 128 else 168 if width > 64 else 128)
    sequence, page, is_seen = queries.first_page()
    with when(is_seen):
        for head_page in of.head_pages(sequence, page, queries.kv_head):
            prefetch(head_page.data, 2 * PAGE_CELLS * head_page.width, thread(), threads())
    queries.stage("f16")
    cell_warp, first_row = thread() // WARP % tile.cell_warps, thread() // (WARP * tile.cell_warps) * LINES
    first_cell, rows = cell_warp * (count * LINES), [first_row + left_line(2 * side) for side in range(2)]
    softmaxes = [RunningSoftmax(_TEAM) for _ in rows]
    sums = [[Var("sum", 0.0) for _ in range(RESULTS)] for _ in range(0, width, LINES)]

    def weigh(side: int, run: Run, base: Value, dots: Sequence[list[Value]]) -> Value:
        """Turn one row's dots into weights. Gives the factor for its earlier ones."""
        row, own = rows[side], [(number, at) for number in range(count) for at in _of_row(side)]
        index, scale, start = queries.indices[row], queries.scales[row], base + first_cell + right_line(0)
        first, last = queries.firsts[row] - start, where(run.has_row(row), queries.lasts[row] - start, -1)
        cells = [number * LINES + at // 4 * 8 + at % 2 for number, at in own]
        weights, fade = softmaxes[side].weigh(
            [
                of.score(dots[n][at] * scale, index, run.sequence, start + c)
                for (n, at), c in zip(own, cells, strict=True)
            ],
            [(first <= cell) & (last >= cell) for cell in cells],
        )
        for (number, at), weight in zip(own, weights, strict=True):
            dots[number][at] = weight * WEIGHT_SCALE
        return fade

    for run in queries.runs(tile.rows if tile.by_token else 1):
        for base, keys, values in pages.staged(run):
            dots = _dots(queries, first_row, pages.memory, keys + first_cell // _QUAD, count, of.keys.width)
            fades, pitch = [weigh(side, run, base, dots) for side in range(2)], _value_pitch(width)
            lefts = [[left_fragment("f16", part) for part in split(weights, "f16")] for weights in dots]
            for start in range(0, len(sums), together := _HELD // count):
                # Always, but a compiler cannot tell. It would hold all the products at once, and spill.
                with when(start == 0 or of.splits > -start):
                    for number, totals in list(enumerate(sums))[start : start + together]:
                        places = [
                            values + first_cell * pitch + (at * LINES * pitch + 2 * number) for at in range(count)
                        ]
                        rights = [[transposed_fragment("f16", pages.memory, place, pitch)] for place in places]
                        for at, (total, product) in enumerate(zip(totals, product_of(lefts, rights), strict=True)):
                            total.value = fma(total.value, fades[at // 2 % 2], product)

    for side, row in enumerate(rows):
        partial = of.partial(queries.indices[row], queries.split)
        if tile.cell_warps > 1:
            partial = pages.memory.at(cell_warp * tile.rows + row, 4 * (width + 2))
        softmaxes[side].finish(partial, width, row < queries.count)
        with when(row < queries.count):
            for number, totals in enumerate(sums):
                for at in _of_row(side):
                    if number * LINES + at // 4 * 8 < width:
                        partial.floats[right_line(at) + number * LINES] = totals[at].value * (1 / WEIGHT_SCALE)
    if tile.cell_warps > 1:
        _merge_warps(of, queries, pages.memory, tile)
