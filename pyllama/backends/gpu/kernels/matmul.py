"""Weights by many tokens, in tiles. While one chunk of columns is multiplied, the next is on its way.

A chunk has some places, each a span of every line of weights and of every token. A thread stages one span of weights.
A warp multiplies two fragments of lines, one from each half of the tile, so a gate finds both of its products there.
Like matvec's threads, warps may each take a slice of the blocks; with as many slices, the two give the same bits.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.blocks import decode_span, described, panel_row
from pyllama.backends.gpu.kernels.floats import floats_of, read_run
from pyllama.backends.gpu.kernels.product import Held, Matmul
from pyllama.backends.gpu.kernels.records import RECORDS, add_span, split, with_floats
from pyllama.backends.gpu.language import (
    Buffer,
    Int,
    Operand,
    Value,
    Var,
    barrier,
    ceil_div,
    copy_async,
    features,
    forever,
    group,
    kernel,
    loop,
    minimum,
    prefetch,
    shared,
    stop_if,
    thread,
    wait_for_copies,
    when,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.matrices import (
    LINES,
    RESULTS,
    WARP,
    Fragment,
    for_results,
    fragment,
    left_line,
    multiply,
    right_line,
)
from pyllama.backends.gpu.language.teams import uniform
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import Quant

_PREFETCHED = 8  # chunks
_PITCH = 3  # the quads of a staged span of weights: two of numbers, and each group's scale and offset


class Tile(NamedTuple):
    """A group has a warp for each part of the lines, each part of the tokens, and each slice."""

    element: Element
    line_warps: int
    token_warps: int
    slices: int
    fragments: int  # of tokens, in a warp

    @property
    def threads(self) -> int:
        return WARP * self.line_warps * self.places

    @property
    def places(self) -> int:
        return self.token_warps * self.slices

    @property
    def lines(self) -> int:
        return 2 * LINES * self.line_warps

    @property
    def tokens(self) -> int:
        return LINES * self.fragments * self.token_warps

    @property
    def token_pitch(self) -> int:
        return RECORDS[self.element].quads | 1

    @property
    def stage_quads(self) -> int:
        """Of one chunk."""
        return self.places * (self.lines * _PITCH + self.tokens * self.token_pitch)

    @property
    def shared_bytes(self) -> int:
        return 2 * 16 * self.stage_quads


class _Stage:
    """Two chunks in shared memory, by the parity of their number."""

    def __init__(self, of: Matmul, tile: Tile) -> None:
        self._of, self._tile, self._record = of, tile, RECORDS[tile.element]
        self._is_quantized = tile.element == "s8"
        self.memory = shared("stage", tile.shared_bytes)
        self._spans = of.type.block_size // SPAN if self._is_quantized else 1  # in a block
        self.blocks = ceil_div(of.columns, self._spans * self._record.span)
        self.chunks = ceil_div(ceil_div(self.blocks, tile.slices) * self._spans, tile.token_warps)
        # Neighbouring threads read neighbouring bytes: a panel's rows, or a plain row's spans.
        self.line = thread() % tile.lines if self._is_quantized else thread() // tile.places
        self._place = thread() // tile.lines if self._is_quantized else thread() % tile.places

    def source(self, chunk: Value, place: Value) -> tuple[Value, Value]:
        """The block that a place holds, which may be past the last, and the span within it."""
        tile = self._tile
        number = chunk * tile.token_warps + place % tile.token_warps  # among its slice's spans
        return number // self._spans * tile.slices + place // tile.token_warps, number % self._spans

    def _weights_at(self, chunk: Value, place: Operand, line: Operand) -> Value:
        return chunk % 2 * self._tile.stage_quads + (place * self._tile.lines + line) * _PITCH

    def _token_at(self, chunk: Value, place: Value, token: Operand) -> Value:
        tile = self._tile
        return self._weights_at(chunk, tile.places, 0) + (place * tile.tokens + token) * tile.token_pitch

    def read_weights(self, chunk: Value, row: Value, matrix: Buffer) -> list[Value]:
        of, (block, span) = self._of, self.source(chunk, self._place)
        block = minimum(block, self.blocks - 1)
        if self._is_quantized:
            return panel_row(of.type, matrix, row, self.blocks).read_span(block, span)
        own = matrix.at(row, of.columns * of.type.block_bytes)
        return read_run(of.type, own, block, self._record.span, of.columns, is_aligned=of.is_aligned)

    def put_weights(self, chunk: Value, quads: list[Value]) -> None:
        if self._is_quantized:
            codes, scales, offsets = decode_span(self._of.type, quads, self.source(chunk, self._place)[1])
            quads = [quad(codes[:4]), quad(codes[4:]), quad([*scales, *offsets])]
        elif self._tile.element == "f32":
            quads = split(floats_of(self._of.type, quads), "f32")
        for at, one in enumerate(quads):
            self.memory.quads[self._weights_at(chunk, self._place, self.line) + at] = one

    def copies(self) -> Iterator[tuple[Value | bool, Value, Value, Value]]:
        """For each quad of records that this thread copies: whether there is one, its token, its place and its part."""
        tile, quads = self._tile, self._record.quads
        for start in range(0, count := tile.tokens * tile.places * quads, tile.threads):
            at = thread() + start
            is_due = start + tile.threads <= count or at < count
            yield is_due, at // (tile.places * quads), at // quads % tile.places, at % quads

    def copy_tokens(self, chunk: Value, x: Buffer, starts: Sequence[Value]) -> None:
        """`starts` has the first quad of the row of x for each of `copies`."""
        for (is_due, token, place, part), start in zip(self.copies(), starts, strict=True):
            block, span = self.source(chunk, place)
            with when(is_due):
                own = start + (minimum(block, self.blocks - 1) * self._spans + span) * self._record.quads + part
                copy_async(self.memory, self._token_at(chunk, place, token) + part, x, own)

    def add_products(
        self,
        chunk: Value,
        place: Value,
        lines: Sequence[Value],
        token: Value,
        totals: Sequence[Sequence[Sequence[Var]]],
    ) -> None:
        """`totals` are by fragment of tokens, from `token` on, and then by the fragment at each of `lines`."""
        element, record, pitch, memory = self._tile.element, self._record, self._tile.token_pitch, self.memory
        starts = [self._weights_at(chunk, place, line) for line in lines]
        lefts = [fragment(element, "left", memory, start, _PITCH) for start in starts]
        factors = [for_results("left", memory, start + 2, _PITCH) for start in starts]
        for number, own_totals in enumerate(totals):
            start = self._token_at(chunk, place, token + number * LINES)
            rights = [fragment(element, "right", memory, start + 2 * part, pitch) for part in range(record.parts)]
            lasts = for_results("right", memory, start + (record.quads - 1), pitch)
            for left, own_factors, own in zip(lefts, factors, own_totals, strict=True):
                sums = [total.value for total in own]
                if self._is_quantized:
                    sums = _with_bytes(sums, left, rights[0], described(self._of.type), own_factors, lasts)
                else:
                    sums = with_floats(sums, [(left, right) for right in rights], lasts if record.has_scale else ())
                for total, value in zip(own, sums, strict=True):
                    total.value = value


def _with_bytes(
    sums: Sequence[Value],
    left: Fragment,
    right: Fragment,
    format: Quant,
    factors: Sequence[Value],
    lasts: Sequence[Value],
) -> list[Value]:
    """For each result, `factors` has its weights' scales and offsets, and `lasts` its record's last quad."""
    groups, results = SPAN // format.group, []
    dots = [multiply(left, right, half=half) for half in ((0, 1) if groups == 2 else (None,))]
    for total, own, last, *own_dots in zip(sums, factors, lasts, *dots, strict=True):
        scales, offsets = own.floats[:groups], own.floats[groups:] if format.has_offset else ()
        results.append(add_span(total, own_dots, scales, offsets, last))
    return results


def _runs(of: Matmul, token: Value, count: Value, scratch: Buffer) -> Iterator[tuple[Operand, Value, Value | None]]:
    """The start and stop of each run of a tile's tokens that have one expert, and that expert."""
    if not of.experts:
        yield 0, count, None
        return
    chosen, stop = of.experts.chosen.ints, Var("stop", 0)
    with forever():
        start = stop.value
        stop_if(start >= count)
        expert = chosen[token + start]
        with forever():
            stop.value += 1
            stop_if((stop.value >= count) | chosen[token + minimum(stop.value, count - 1)].differs(expert))
        [stop.value] = uniform(scratch, stop.value)
        yield start, stop.value, expert


def _results(totals: Sequence[Sequence[Var]], memory: Buffer, tile: Tile) -> Iterator[tuple[Value | int, list[Value]]]:
    """The results that this thread writes, with their sums in both halves. Slices share them, and add in order."""
    if tile.slices == 1:
        yield from enumerate([total.value for total in both] for both in zip(*totals, strict=True))
        return
    for number, total in enumerate(total for half in totals for total in half):
        memory.floats[thread() + number * tile.threads] = total.value
    barrier()
    slice = thread() // WARP % tile.slices
    for at in loop("result", slice, RESULTS, tile.slices, unroll=1):
        starts = [thread() - WARP * slice + (at + half * RESULTS) * tile.threads for half in range(2)]
        yield at, [reduce(Value.__add__, (memory.floats[one + WARP * s] for s in range(tile.slices))) for one in starts]
    barrier()


@kernel
def matmul(of: Matmul, x: Buffer, x_quads: Int, tile: Tile) -> None:
    """x has the records of `tile.element`, in rows of `x_quads`."""
    stage, batches, half = _Stage(of, tile), ceil_div(of.tokens, tile.tokens), tile.lines // 2
    height = half if of.second else tile.lines
    token, first_row = group() % batches * tile.tokens, group() // batches * height
    row = minimum(first_row + stage.line % height, of.rows - 1)
    starts = [of.source(token + own) * x_quads for _, own, _, _ in stage.copies()]
    slice, warp = thread() // WARP % tile.slices, thread() // (WARP * tile.slices)
    line, own_token = warp % tile.line_warps * LINES, warp // tile.line_warps * (LINES * tile.fragments)

    # Slices are for when groups are few, and then one chunk each on its way would leave the memory idle.
    looks_ahead = features().prefetch and tile.slices > 1 and not of.experts

    def look_ahead(chunk: Value) -> None:
        for number, matrix in enumerate(of.matrices(None) if looks_ahead else ()):
            with when(not of.second or (stage.line // half).equals(number)):
                for piece in stage.read_weights(chunk, row, matrix):
                    prefetch(piece)

    for chunk in loop("chunk", 0, _PREFETCHED) if looks_ahead else ():
        look_ahead(chunk)
    for start, stop, expert in _runs(of, token, minimum(of.tokens - token, tile.tokens), stage.memory):
        totals = [[[Var("total", 0.0) for _ in range(RESULTS)] for _ in range(2)] for _ in range(tile.fragments)]
        works = (own_token < stop) & (own_token + LINES * tile.fragments > start)
        for ahead in loop("ahead", 0, stage.chunks + 1, unroll=1):  # the last turn stages what nobody reads
            held = Held(of.matrices(expert), stage.line >= half)
            held.read(partial(stage.read_weights, ahead, row))
            look_ahead(ahead + _PREFETCHED)
            stage.copy_tokens(ahead, x, starts)
            for place in (slice * tile.token_warps + at for at in range(tile.token_warps)):
                with when(works & (ahead > 0) & (stage.source(ahead - 1, place)[0] < stage.blocks)):
                    stage.add_products(ahead - 1, place, (line, line + half), own_token, totals)
            stage.put_weights(ahead, held.values)
            wait_for_copies()
            barrier()

        # This is 0, but a compiler cannot tell, and so does not hold every result's address through the whole loop.
        late = minimum(stop, 0) if of.experts else 0
        for number, halves in enumerate(totals):
            for at, sums in _results(halves, stage.memory, tile):
                mine = own_token + late + (right_line(at) + number * LINES)
                for side, own in enumerate([sums] if of.second else [[one] for one in sums]):
                    own_row = first_row + line + late + (left_line(at) + side * half)
                    of.finish(token + mine, own_row, own, expert, (mine >= start) & (mine < stop))
