"""Attention over a paged cache, a page at a time, with a running softmax. A row is one head of one token.

A group takes some rows that share a key head, and every `splits`-th page. It leaves a partial for each row: the
weighted values, the peak score and the total weight. `merge_partials` joins those.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.cells import Cache, HeadPage
from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.language import (
    F32,
    Buffer,
    Early,
    Float,
    Int,
    Operands,
    Value,
    Var,
    allow_registers,
    barrier,
    ceil_div,
    fma,
    group,
    item,
    kernel,
    literal,
    loop,
    maximum,
    minimum,
    shared,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import LOWEST, exp, exp2
from pyllama.backends.gpu.language.teams import scratch_bytes, team_max, team_sum, uniform
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import round_up

MAX_ROWS = 8  # of `attend_rows`
_MERGED = 8  # partials that a thread asks for at once
_PAIRS, _RUN = PAGE_CELLS // 2, 4


@dataclass(frozen=True)
class Bias(Operands):
    terms: Buffer
    query_positions: Buffer
    cell_positions: Buffer
    reach: Int | None
    extent: Int | None  # without either, the terms are ALiBi's slopes


@dataclass(frozen=True)
class Attending(Operands):
    queries: Buffer
    keys: Cache
    values: Cache
    tables: Early
    table: Early
    last: Early
    first: Early | None
    bias: Bias | None
    partials: Buffer
    tokens: Int
    heads: Int
    kv_heads: Int
    table_pages: Int
    splits: Int
    scale: Float
    soft_cap: Float | None

    def sees(self, token: Value) -> tuple[Value, Value, Value]:
        """The token's row of the tables, and its first and last cells."""
        last = self.last.ints[token]
        return self.table.ints[token], minimum(self.first.ints[token], last) if self.first else literal(0), last

    def head_pages(self, sequence: Value, page: Value, kv_head: Value) -> tuple[HeadPage, HeadPage]:
        number = self.tables.ints[sequence * self.table_pages + page] * self.kv_heads + kv_head
        return self.keys.head_page(number), self.values.head_page(number)

    def score(self, dot: Value, row: Value, sequence: Value, cell: Value) -> Value:
        score, head = dot * self.scale, row % self.heads
        if bias := self.bias:
            position = bias.cell_positions.ints[sequence * self.table_pages * PAGE_CELLS + cell]
            apart = position - bias.query_positions.ints[row // self.heads]
            if bias.extent is not None:
                back = maximum(minimum(-apart, bias.extent - 1), 0)
                score += where(back.equals(-apart), bias.terms.floats[row * bias.extent + back], 0.0)
            elif bias.reach is None:
                score -= bias.terms.floats[head] * abs(apart.to(F32))
            else:
                score += bias.terms.floats[
                    (maximum(minimum(apart, bias.reach), -bias.reach) + bias.reach) * self.heads + head
                ]
        return score if self.soft_cap is None else self.soft_cap * _tanh(score / self.soft_cap)

    def partial(self, row: Value, split: Value) -> Buffer:
        return self.partials.at(row * self.splits + split, 4 * (self.values.width + 2))


def _tanh(x: Value) -> Value:
    """Near zero by its series: the usual form is good to 1e-7 of one, which a cap of 50 would make too much."""
    series = fma(fma(fma(x * x, -17 / 315, 2 / 15), x * x, -1 / 3), x * x, 1.0)
    return where(abs(x) < 0.2, series * x, activated(x, "tanh"))


class RunningSoftmax:
    """One row's, which a team of threads keeps. Every thread of the group must call."""

    def __init__(self, team: int) -> None:
        self._team, self._peak, self._total = team, Var("peak", LOWEST), Var("weight", 0.0)

    def weigh(self, scores: Sequence[Value], seen: Sequence[Value]) -> tuple[list[Value], Value]:
        """The weights of this thread's cells, and the factor for all earlier ones. An unseen score may be anything."""
        scores = [where(*pair, LOWEST) for pair in zip(seen, scores, strict=True)]
        peak = team_max(reduce(maximum, scores, self._peak.value), self._team)
        level = maximum(peak, LOWEST / 2)  # so that an unseen cell has no weight, even before any is seen
        fade, *weights = (exp2((score - level) * math.log2(math.e)) for score in (self._peak.value, *scores))
        self._total.value = fma(self._total.value, fade, reduce(Value.__add__, weights))
        self._peak.value = peak
        return weights, fade

    def finish(self, partial: Buffer, width: int, is_due: Value) -> None:
        total = team_sum(self._total.value, self._team)
        with when(is_due & (thread() % self._team).equals(0)):
            partial.floats[width], partial.floats[width + 1] = self._peak.value, total


def rows_shared_bytes(rows: int, key_width: int, threads: int) -> int:
    """What `attend_rows` takes."""
    return 4 * rows * (round_up(key_width, _RUN) + 2 * threads + PAGE_CELLS) + 4 * MAX_ROWS + scratch_bytes(threads)


class SeenPage(NamedTuple):
    """A page's worth of cells, of which a token sees those from `first` to `last`. `base` counts as its first."""

    keys: Callable[[Value, Value], list[list[Value]]]  # of a run of four elements and a pair of cells, by element
    values: Callable[[Value, Value], list[Value]]  # of a cell and a pair of elements
    sequence: Value
    base: Value
    first: Value
    last: Value


Walk = Callable[[Value, Value, Value, Buffer], Iterator[SeenPage]]  # of a token, a KV head, a split, and scratch


def _score_page(page: SeenPage, width: int, queries: Buffer, dots: Buffer, rows: int) -> None:
    """A thread has two cells and a slice of the width, and leaves its dots by slice, row and cell."""
    pair, slice, runs = thread() % _PAIRS, thread() // _PAIRS, -(-width // _RUN)
    totals = [[Var("dot", 0.0), Var("dot", 0.0)] for _ in range(rows)]
    for run in loop("run", slice, runs, threads() // _PAIRS, unroll=4):
        own = page.keys(run, pair)
        for row, both in enumerate(totals):
            for query, two in zip(queries.quads[run + row * runs].floats, own, strict=True):
                for total, key in zip(both, two, strict=True):
                    total.value = fma(query, key, total.value)
    for row, both in enumerate(totals):
        for at, total in enumerate(both):
            dots.floats[slice * (rows * PAGE_CELLS) + 2 * pair + (row * PAGE_CELLS + at)] = total.value


def _key_run(keys: HeadPage, run: Value, pair: Value) -> list[list[Value]]:
    indices = [run * _RUN + at for at in range(_RUN)]
    return [keys.keys(minimum(index, keys.width - 1) if keys.width % _RUN else index, pair) for index in indices]


@kernel
def attend_rows(of: Attending, rows: int) -> None:
    def walk(token: Value, kv_head: Value, split: Value, scratch: Buffer) -> Iterator[SeenPage]:
        sequence, first, last = uniform(scratch, *of.sees(token))
        barrier()
        for page in loop("page", first // PAGE_CELLS + split, last // PAGE_CELLS + 1, of.splits, unroll=1):
            keys, values = of.head_pages(sequence, page, kv_head)
            yield SeenPage(partial(_key_run, keys), values.values, sequence, page * PAGE_CELLS, first, last)

    attend_token(of, rows, walk)


def attend_token(of: Attending, rows: int, walk: Walk) -> None:
    """A group has one token, and reads the cache straight from memory. A row's bits depend on no other token."""
    allow_registers(256)
    sharing, split, number = of.heads // of.kv_heads, group() % of.splits, group() // of.splits
    tiles, width, padded = ceil_div(sharing, rows), of.values.width, round_up(of.keys.width, _RUN)
    token, kv_head, skipped = number // (tiles * of.kv_heads), number // tiles % of.kv_heads, number % tiles * rows
    first_row, count = token * of.heads + kv_head * sharing + skipped, minimum(sharing - skipped, rows)
    queries, dots = shared("queries", 4 * rows * padded), shared("dots", 8 * rows * threads())
    weights, fades = shared("weights", 4 * rows * PAGE_CELLS), shared("fades", 4 * rows).floats
    for index in loop("index", thread(), rows * padded, threads()):
        row, column = first_row + minimum(index // padded, count - 1), index % padded
        query = of.queries.floats[row * of.keys.width + minimum(column, of.keys.width - 1)]
        queries.floats[index] = where(column < of.keys.width, query, 0.0)

    team = threads() // MAX_ROWS
    softmax, soft_row = RunningSoftmax(team), minimum(thread() // team, rows - 1)
    cells = [thread() % team + at for at in range(0, PAGE_CELLS, team)]
    # For the values, a thread has some pairs of columns, and a slice of the cells.
    across = min(max(1 << ((width - 1) // 2).bit_length(), threads() * _RUN // PAGE_CELLS), threads())
    slices, pairs = threads() // across, [thread() % across + at for at in range(0, (width + 1) // 2, across)]
    sums = [[Var("sum", 0.0) for _ in range(2 * len(pairs))] for _ in range(rows)]
    for page in walk(token, kv_head, split, dots):  # which has a barrier before its first
        sequence, base, first, last = page[2:]
        _score_page(page, of.keys.width, queries, dots, rows)
        barrier()
        scores, step = [], rows * PAGE_CELLS
        for cell in cells:
            parts = (dots.floats[soft_row * PAGE_CELLS + cell + at] for at in range(0, 2 * rows * threads(), step))
            row = first_row + minimum(soft_row, count - 1)
            scores.append(of.score(reduce(Value.__add__, parts), row, sequence, base + cell))
        own, fade = softmax.weigh(scores, [(base + cell >= first) & (base + cell <= last) for cell in cells])
        with when(thread() < rows * team):
            for cell, weight in zip(cells, own, strict=True):
                weights.floats[soft_row * PAGE_CELLS + cell] = weight
            with when((thread() % team).equals(0)):
                fades[soft_row] = fade
        barrier()
        for at, totals in enumerate(sums):
            fade = fades[at]
            for total in totals:
                total.value *= fade
        for run in loop("run", thread() // across, minimum(last - base, PAGE_CELLS - 1) // _RUN + 1, slices, unroll=4):
            read = []
            for cell in (run * _RUN + at for at in range(_RUN)):  # one that is not seen may hold a NaN
                is_seen = (base + cell >= first) & (base + cell <= last)
                read.append([where(is_seen, x, 0.0) for pair in pairs for x in page.values(cell, pair)])
            for at, totals in enumerate(sums):
                for weight, own in zip(weights.quads[run + at * PAGE_CELLS // _RUN].floats, read, strict=True):
                    for total, x in zip(totals, own, strict=True):
                        total.value = fma(weight, x, total.value)

    softmax.finish(of.partial(first_row + soft_row, split), width, thread() // team < count)
    results = [[total.value for total in totals] for totals in sums]
    if slices > 1:
        places = [[thread() % across + (2 * row + at) * threads() for at in range(2)] for row in range(rows)]
        for own, two in zip(results, places, strict=True):
            for x, place in zip(own, two, strict=True):
                dots.floats[place + thread() // across * across] = x
        barrier()
        results = [
            [reduce(Value.__add__, (dots.floats[p + s * across] for s in range(slices))) for p in two] for two in places
        ]
    for at, own in enumerate(results):
        for x, column in zip(own, (2 * pair + half for pair in pairs for half in range(2)), strict=True):
            with when((thread() < across) & (count > at) & (column < width)):
                of.partial(first_row + at, split).floats[column] = x


@kernel
def merge_partials(
    partials: Buffer, sinks: Buffer | None, out: Buffer, count: Int, n_sinks: Int, width: Int, splits: Int
) -> None:
    """A split that saw no cell adds exactly nothing, so their number does not show."""
    row, pitch = item() // width, width + 2
    with when(item() < count):
        own, peak = (
            partials.at(row * splits, 4 * pitch).floats,
            Var("peak", sinks.floats[row % n_sinks] if sinks else LOWEST),
        )
        total, weighted = Var("total", 1.0 if sinks else 0.0), Var("weighted", 0.0)
        for first in loop("split", 0, splits, _MERGED, unroll=1):
            starts = [minimum(first + at, splits - 1) * pitch for at in range(_MERGED)]
            parts = [[own[start + column] for column in (width, width + 1, item() % width)] for start in starts]
            highest = reduce(maximum, (part[0] for part in parts), peak.value)
            fade, peak.value = exp(peak.value - highest), highest
            total.value, weighted.value = total.value * fade, weighted.value * fade
            for at, (own_peak, weight, value) in enumerate(parts):
                fade = where(first + at < splits, exp(own_peak - highest), 0.0)
                total.value, weighted.value = fma(fade, weight, total.value), fma(fade, value, weighted.value)
        out.floats[item()] = where(total.value.equals(0.0), 0.0, weighted.value / total.value)
