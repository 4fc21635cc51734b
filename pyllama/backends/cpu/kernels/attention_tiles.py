"""The vector parts of attention.

Keys are stored as [width][cell] and values as [cell][width], so both products broadcast one side
and need no horizontal sums. A "partial" is an unnormalized output with its softmax maximum and sum.

Scratch for a tile, at `tile`: each row's scores for one chunk, then each row's partial for that chunk,
then space to widen a head page.
Scratch for a query row, at `state`: the scaled query, then its partial over the chunks so far.
"""

import math
import operator
from collections.abc import Iterator

from pyllama.backends.cpu.kernels.head_pages import SCALE_BYTES, GgufRows, KeyCodes, Lines, mixed_runs, widened_values
from pyllama.backends.cpu.simd.bridge import Float, staged
from pyllama.backends.cpu.simd.flow import Var, cases, loop, pieces, when
from pyllama.backends.cpu.simd.forms import fma, from_half
from pyllama.backends.cpu.simd.functions import activate, exp
from pyllama.backends.cpu.simd.values import (
    F32,
    I16,
    I32,
    I64,
    Operand,
    Value,
    constant,
    fold,
    lane_numbers,
    load,
    maximum,
    minimum,
    store,
    target,
    where,
)
from pyllama.backends.cpu.specs import ATTENTION_CHUNK, ATTENTION_ROWS, AttentionSpec
from pyllama.ggml.ops.attention_ops import PAGE_CELLS


def _scores(tile: Value, row: Operand) -> Value:
    return tile + row * 4 * ATTENTION_CHUNK


def _chunk_partial(spec: AttentionSpec, tile: Value, row: Operand) -> Value:
    return _scores(tile, ATTENTION_ROWS) + row * spec.partial_bytes


def _start_partial(spec: AttentionSpec, partial: Value, largest: Value, total: Value) -> None:
    for start, count in pieces(spec.value_width, target().lanes):
        store(partial + 4 * start, constant(0, F32, count))
    store(partial + 4 * spec.value_width, largest)
    store(partial + 4 * spec.value_width + 4, total)


def _widening(spec: AttentionSpec, tile: Value) -> Value:
    return _chunk_partial(spec, tile, ATTENTION_ROWS)


def accumulate(
    outputs: list[Value],
    factors: list[Value],
    head_page: Lines,
    span: tuple[Operand, Operand],
    add: bool,
    scales: Value | None = None,
) -> None:
    """outputs[row] = Σ factors[row][i] * head_page[i], for i in `span`, in order; on top of what is there if `add`.

    With `scales`, each column's sum is multiplied by the F16 there, and is then added to the output.
    """
    lanes = target().lanes
    # Few rows have registers to spare, and need more sums in flight to hide their latency.
    vectors = 4 if target().registers == 32 else {1: 8, 2: 4, 3: 4}.get(len(outputs), 2)
    for first, size in pieces(head_page.width, vectors * lanes):
        parts = [(first + start, count) for start, count in pieces(size, lanes)]
        sums = [
            [Var(load(output + 4 * at, F32, count) if add else constant(0, F32, count)) for at, count in parts]
            for output in outputs
        ]
        for index in loop(*span):
            head_page.prefetch(index, first, size)
            stored = [head_page.floats(index, at, count) for at, count in parts]
            for row_sums, factor in zip(sums, factors, strict=True):
                weight = load(factor + 4 * index, F32)
                for total, vector in zip(row_sums, stored, strict=True):
                    total.value = fma(vector, weight, total.value)
        for row_sums, output in zip(sums, outputs, strict=True):
            for total, (at, count) in zip(row_sums, parts, strict=True):
                if scales is not None:
                    scale = from_half(load(scales + SCALE_BYTES * at, I16, count))
                    total.value = fma(total.value, scale, load(output + 4 * at, F32, count))
                store(output + 4 * at, total.value)


@staged
def begin_row(spec: AttentionSpec, queries: Value, head: Value, scale: Float, sink: Value, state: Value) -> None:
    for start, query in mixed_runs(spec.keys, queries + 4 * head * spec.key_width):
        store(state + 4 * start, query * scale.to(F32))
    _start_partial(spec, state + 4 * spec.key_width, constant(-math.inf, F32), constant(0, F32))
    with when(sink > 0):
        _start_partial(spec, state + 4 * spec.key_width, load(sink, F32), constant(1, F32))


def _score_blocks(
    spec: AttentionSpec, outputs: list[Value], queries: list[Value], keys: Value, ahead: Value, tile: Value
) -> None:
    type = spec.key_type
    for output in outputs:
        store(output, constant(0, F32, PAGE_CELLS))
    for block in loop(0, spec.key_width // type.block_size):
        offset = block * type.block_bytes * PAGE_CELLS
        codes = KeyCodes.of_block(type, keys + offset, ahead + offset, _widening(spec, tile))
        factors = [query + 4 * type.block_size * block for query in queries]
        accumulate(outputs, factors, codes, (0, type.block_size), add=False, scales=keys + offset)


@staged
def score_page(
    spec: AttentionSpec, state: Value, rows: Value, keys: Value, tile: Value, cell: Value, ahead: Value
) -> None:
    """Score a whole page, which starts at `cell` of the chunk. `soften` masks the cells that are not visible."""
    for count in cases(rows, range(1, ATTENTION_ROWS + 1)):
        outputs = [_scores(tile, row) + 4 * cell for row in range(count)]
        queries = [state + row * spec.row_bytes for row in range(count)]
        if spec.key_type.block_size == 1:
            accumulate(
                outputs, queries, GgufRows(spec.key_type, PAGE_CELLS, keys, ahead), (0, spec.key_width), add=False
            )
        else:
            _score_blocks(spec, outputs, queries, keys, ahead, tile)


def _distances(
    tile: Value, row: Value, start: Value, stop: Value, positions: Value, own: Value
) -> Iterator[tuple[Value, Value]]:
    """For each vector of a row's scores: its address, and its cells' positions less the query's."""
    lanes = target().lanes
    for cell in loop(start // lanes * lanes, stop, lanes):
        yield _scores(tile, row) + 4 * cell, load(positions + 4 * cell, I32, lanes) - own.to(I32)


def _terms_at(weights: Value, rows: Value, stride: Operand) -> Value:
    terms = constant(0, F32, target().lanes)
    for lane in range(target().lanes):
        terms = terms.with_lane(lane, load(weights + rows[lane].to(I64) * stride, F32))
    return terms


@staged
def add_bias(
    spec: AttentionSpec,
    tile: Value,
    row: Value,
    start: Value,
    stop: Value,
    positions: Value,
    own: Value,
    weights: Value,
    stride: Value,
    reach: Value,
) -> None:
    """For a query at position `own`. Its head's weights are `stride` bytes apart; a negative `reach` means a slope."""
    lanes = target().lanes
    with when(reach < 0):
        slope = load(weights, F32)
        for scores, distances in _distances(tile, row, start, stop, positions, own):
            store(scores, fma(abs(distances.to(F32)), -slope, load(scores, F32, lanes)))
    with when(reach >= 0):
        for scores, distances in _distances(tile, row, start, stop, positions, own):
            rows = minimum(maximum(distances, -reach.to(I32)), reach.to(I32)) + reach.to(I32)
            store(scores, load(scores, F32, lanes) + _terms_at(weights, rows, stride))


@staged
def add_query_bias(
    spec: AttentionSpec,
    tile: Value,
    row: Value,
    start: Value,
    stop: Value,
    positions: Value,
    own: Value,
    terms: Value,
    extent: Value,
) -> None:
    """As `add_bias`, with the query's own terms. In a long sequence most cells are beyond them."""
    for scores, distances in _distances(tile, row, start, stop, positions, own):
        with when(fold(distances, maximum) > -extent.to(I32)):
            back = minimum(maximum(-distances, 0), extent.to(I32) - 1)
            added = where((distances <= 0) & (distances > -extent.to(I32)), _terms_at(terms, back, 4), 0.0)
            store(scores, load(scores, F32, target().lanes) + added)


@staged
def soften(spec: AttentionSpec, tile: Value, row: Value, start: Value, cells: Value, soft_cap: Float) -> None:
    """Turn a row's scores from `start` to `cells` into weights, and start its partial for this chunk."""
    lanes, scores = target().lanes, _scores(tile, row)
    peaks, sums = Var(constant(-math.inf, F32, lanes)), Var(constant(0, F32, lanes))
    head, tail, cap = start // lanes * lanes, (cells - 1) // lanes * lanes, soft_cap.to(F32)
    with when(cap > 0.0):
        for cell in loop(head, cells, lanes):
            store(scores + 4 * cell, activate(load(scores + 4 * cell, F32, lanes) * (1.0 / cap), "tanh") * cap)
    for at, visible in (
        (head, lane_numbers(lanes) >= (start - head).to(I32)),
        (tail, lane_numbers(lanes) < (cells - tail).to(I32)),
    ):
        store(scores + 4 * at, where(visible, load(scores + 4 * at, F32, lanes), -math.inf))
    for cell in loop(head, cells, lanes):
        peaks.value = maximum(peaks.value, load(scores + 4 * cell, F32, lanes))
    largest = fold(peaks.value, maximum)
    for cell in loop(head, cells, lanes):
        weights = exp(load(scores + 4 * cell, F32, lanes) - largest)
        store(scores + 4 * cell, weights)
        sums.value += weights
    _start_partial(spec, _chunk_partial(spec, tile, row), largest, fold(sums.value, operator.add))


@staged
def weigh_cells(
    spec: AttentionSpec, tile: Value, row: Value, rows: Value, values: Value, start: Value, stop: Value, ahead: Value
) -> None:
    """Add cells `start` to `stop` of the chunk, which lie in the page `values`, to some rows' partials."""
    base = start // PAGE_CELLS * PAGE_CELLS
    span = start - base, stop - base
    head_page = GgufRows(
        spec.value_type, spec.value_width, widened_values(spec.values, values, span, _widening(spec, tile)), ahead
    )
    for count in cases(rows, range(1, ATTENTION_ROWS + 1)):
        outputs = [_chunk_partial(spec, tile, row + more) for more in range(count)]
        weights = [_scores(tile, row + more) + 4 * base for more in range(count)]
        accumulate(outputs, weights, head_page, span, add=True)


@staged
def chunk_partial(spec: AttentionSpec, tile: Value, row: Value) -> Value:
    return _chunk_partial(spec, tile, row)


@staged
def partial_bytes(spec: AttentionSpec) -> int:
    return spec.partial_bytes


@staged
def merge_partial(spec: AttentionSpec, chunk: Value, state: Value) -> None:
    running, tail = state + 4 * spec.key_width, 4 * spec.value_width
    peaks = constant(0, F32, 2).with_lane(0, load(running + tail, F32)).with_lane(1, load(chunk + tail, F32))
    largest = fold(peaks, maximum)
    shrink = exp(peaks - largest)
    store(running + tail, largest)
    for at, count in [
        *((4 * start, count) for start, count in pieces(spec.value_width, target().lanes)),
        (tail + 4, 1),
    ]:
        store(running + at, fma(load(running + at, F32, count), shrink[0], load(chunk + at, F32, count) * shrink[1]))


@staged
def end_row(spec: AttentionSpec, state: Value, out: Value, head: Value) -> None:
    running = state + 4 * spec.key_width
    factor = 1.0 / load(running + 4 * spec.value_width + 4, F32)
    for start, sums in mixed_runs(spec.values, running):
        store(out + 4 * (head * spec.value_width + start), sums * factor)


@staged
def row_state(spec: AttentionSpec, scratch: Value, row: Value) -> Value:
    return scratch + spec.tile_bytes + row * spec.row_bytes


@staged
def key_page(spec: AttentionSpec, keys: Value, head_page: Value) -> Value:
    return keys + head_page * PAGE_CELLS * spec.keys.row_bytes


@staged
def value_page(spec: AttentionSpec, values: Value, head_page: Value) -> Value:
    return values + head_page * PAGE_CELLS * spec.values.row_bytes
