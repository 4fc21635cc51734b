"""Weights by many tokens, in tiles. While one chunk of columns is multiplied, the next is on its way.

A chunk has some places, each a span of every line of weights and of every token. A thread stages a run of spans.
A warp multiplies pairs of fragments of lines, one from each half of the tile, where a gate finds both products.
Like matvec's threads, warps may each take a slice of the blocks; with as many slices, the two give the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.blocks import decode_spans, described, panel_row
from pyllama.backends.gpu.kernels.floats import floats_of, read_run
from pyllama.backends.gpu.kernels.product import Held, MatmulOperands
from pyllama.backends.gpu.kernels.records import RECORDS, add_group, in_element, with_floats
from pyllama.backends.gpu.language import (
    F32,
    Buffer,
    Int,
    Operand,
    Value,
    Var,
    allow_registers,
    barrier,
    ceil_div,
    copy_async,
    features,
    fma,
    forever,
    group,
    kernel,
    literal,
    loop,
    minimum,
    otherwise,
    prefetch,
    shared,
    stop_if,
    thread,
    wait_for_copies,
    when,
    where,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.matrices import (
    FRAGMENT_QUADS,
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
from pyllama.backends.gpu.panels import PANEL
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants import Quant

_PREFETCHED = 16  # spans of each slice
_PITCH = 3  # the quads of a staged span of weights: two of numbers, and each group's scale and offset
_CHAINED = 2  # spans of 16-bit floats that a tensor core sums by itself
_BIAS = 1.5 * 2**23  # an integer of under 23 bits that is added to this float's bits is added to its value
_BIAS_BITS = 0x4B400000

Totals = Sequence[Sequence[Sequence[Var]]]  # a warp's: by fragment of tokens, and then by fragment of lines


class Tile(NamedTuple):
    """A group has a warp for each part of the lines, each part of the tokens, and each slice."""

    element: Element
    line_warps: int
    token_warps: int
    slices: int
    line_fragments: int  # in a warp: 2 or 4
    token_fragments: int
    depth: int  # spans of each slice in a chunk
    registers: int = 128  # for each thread

    @property
    def threads(self) -> int:
        return WARP * self.line_warps * self.token_warps * self.slices

    @property
    def places(self) -> int:
        return self.depth * self.slices

    @property
    def lines(self) -> int:
        return LINES * self.line_fragments * self.line_warps

    @property
    def tokens(self) -> int:
        return LINES * self.token_fragments * self.token_warps

    @property
    def run(self) -> int:
        """The places of one line that a thread stages: from 1 to `depth`."""
        return self.lines * self.places // self.threads

    @property
    def token_pitch(self) -> int:
        return RECORDS[self.element].quads | 1

    @property
    def place_quads(self) -> int:
        """Padded, so that copies to neighbouring places of a line go to different banks."""
        return self.lines * _PITCH + self.tokens * self.token_pitch + RECORDS[self.element].quads % 8

    @property
    def shared_bytes(self) -> int:
        return 2 * 16 * self.places * self.place_quads


class _Stage:
    """Two chunks in shared memory, by the parity of their number."""

    def __init__(self, of: MatmulOperands, tile: Tile, token: Value, first_row: Value, x_quads: Value) -> None:
        self._of, self._tile, self._record, self._first_row = of, tile, RECORDS[tile.element], first_row
        self._is_quantized = tile.element == "s8"
        self._is_widened = tile.element == "f32" or of.type.block_bytes == 1
        self._is_copied = not (self._is_quantized or self._is_widened) and of.is_aligned  # as it is, past the registers
        self.memory = shared("stage", tile.shared_bytes)
        self._spans = of.type.block_size // SPAN if self._is_quantized else 1  # in a block
        self._read_spans = min(tile.run, self._spans)  # that are read and decoded together
        self._blocks = ceil_div(of.columns, self._spans * self._record.span)
        self.chunks = ceil_div(ceil_div(self._blocks, tile.slices) * self._spans, tile.depth)
        # Neighbouring threads read neighbouring bytes: a panel's rows, or a plain row's spans.
        runs = tile.places // tile.run
        self._line = thread() % tile.lines if self._is_quantized else thread() // runs
        first = (thread() // tile.lines if self._is_quantized else thread() % runs) * tile.run
        self._places = [first + at for at in range(0, tile.run, self._read_spans)]
        self._starts = [
            of.source(token + own) * x_quads for _, own, _, _ in self._copies(tile.tokens, self._record.quads)
        ]

    def _source(self, chunk: Value, place: Value) -> tuple[Value, Value]:
        """The block that a place holds, which may be past the last, and the span within it."""
        tile = self._tile
        if tile.slices == 1:
            return (number := chunk * tile.depth + place) // self._spans, number % self._spans
        number = chunk * tile.depth + place % tile.depth  # among its slice's spans
        return number // self._spans * tile.slices + place // tile.depth, number % self._spans

    def _weights_at(self, chunk: Value, place: Operand, line: Operand) -> Value:
        tile = self._tile
        return chunk % 2 * (tile.places * tile.place_quads) + (place * tile.place_quads + line * _PITCH)

    def _token_at(self, chunk: Value, place: Value, token: Operand) -> Value:
        return self._weights_at(chunk, place, self._tile.lines) + token * self._tile.token_pitch

    def _row(self, line: Value) -> Value:
        height = self._tile.lines // (2 if self._of.second else 1)
        return minimum(self._first_row + line % height, self._of.rows - 1)

    def _copies(self, lines: int, quads: int) -> Iterator[tuple[Value | bool, Value, Value, Value]]:
        """For each quad that this thread copies: whether there is one, its line, its place and its part."""
        tile, line_quads = self._tile, self._tile.places * quads
        for start in range(0, lines * line_quads, tile.threads):
            at, skipped = thread() + start % line_quads, start // line_quads
            is_due = start + tile.threads <= lines * line_quads or thread() + start < lines * line_quads
            yield is_due, at // line_quads + skipped, at // quads % tile.places, at % quads

    def _read_weights(self, chunk: Value, matrix: Buffer) -> list[Value]:
        of, row, pieces = self._of, self._row(self._line), []
        for place in self._places:
            block, span = self._source(chunk, place)
            block = minimum(block, self._blocks - 1)
            if self._is_quantized:
                own = panel_row(of.type, matrix, row, self._blocks)
                pieces += own.read_spans(block, span // self._read_spans, self._read_spans)
            else:
                plain = matrix.at(row, of.columns * of.type.block_bytes)
                pieces += read_run(of.type, plain, block, self._record.span, of.columns, is_aligned=of.is_aligned)
        return pieces

    def _put_weights(self, chunk: Value, pieces: list[Value]) -> None:
        """A block past the last becomes zeros, so that products need no test for it."""
        type, size = self._of.type, len(pieces) // len(self._places)
        for number, place in enumerate(self._places):
            own, (block, span) = pieces[number * size :][:size], self._source(chunk, place)
            if not self._is_quantized:
                if self._is_widened:
                    own = in_element(floats_of(type, own)[: self._record.span], self._tile.element)
                self._put(chunk, place, [_kept(block < self._blocks, one.words) for one in own])
                continue
            for spans in decode_spans(type, own, span // self._read_spans, self._read_spans):
                for at, (codes, scales, offsets) in enumerate(spans):
                    factors = _kept(block < self._blocks, [*scales, *offsets])
                    self._put(chunk, place + at, [quad(codes[:4]), quad(codes[4:]), factors])

    def _put(self, chunk: Value, place: Value, quads: Sequence[Value]) -> None:
        for at, one in enumerate(quads):
            self.memory.quads[self._weights_at(chunk, place, self._line) + at] = one

    def _copy_weights(self, chunk: Value, expert: Value | None) -> None:
        of, copies = self._of, list(self._copies(self._tile.lines, FRAGMENT_QUADS))
        block, _ = self._source(chunk, copies[0][2])  # which is the same for all
        with when(block < self._blocks):
            for number, (_, line, place, part) in enumerate(copies):
                for matrix in of.either(expert, 2 * number >= len(copies)):
                    row = matrix.at(self._row(line), of.columns * of.type.block_bytes)
                    copy_async(self.memory, self._weights_at(chunk, place, line) + part, row, 2 * block + part)
        with otherwise():
            for _, line, place, part in copies:
                self.memory.quads[self._weights_at(chunk, place, line) + part] = quad([])

    def _copy_tokens(self, chunk: Value, x: Buffer) -> None:
        quads, last = self._record.quads, self._blocks * self._spans - 1
        for (is_due, token, place, part), start in zip(
            self._copies(self._tile.tokens, quads), self._starts, strict=True
        ):
            block, span = self._source(chunk, place)
            own = minimum(block * self._spans + span, last) * quads + part
            with when(is_due):
                copy_async(self.memory, self._token_at(chunk, place, token) + part, x, start + own)

    @contextmanager
    def bringing(self, chunk: Value, x: Buffer, expert: Value | None) -> Iterator[None]:
        """The chunk is on its way during the body, and staged after it."""
        if self._is_copied:
            self._copy_weights(chunk, expert)
        else:
            matrices = partial(self._of.either, expert, self._line >= self._tile.lines // 2)
            held = Held(matrices, self._read_weights(chunk, self._of.matrix))
            held.read(partial(self._read_weights, chunk))
        self._copy_tokens(chunk, x)
        yield
        if not self._is_copied:
            self._put_weights(chunk, held.values)
        wait_for_copies()
        barrier()

    def look_ahead(self, chunk: Operand, count: int, expert: Value | None) -> None:
        """Ask the cache for the weights of so many chunks. A team takes each panel, or each plain row."""
        of, tile, rows = self._of, self._tile, PANEL if self._is_quantized else 1
        if not features().prefetch or not of.is_aligned:
            return
        team, nbytes = tile.threads * rows // tile.lines, of.type.nbytes(self._spans * self._record.span) * rows
        line = thread() // team * rows
        first, stop = (ceil_div(literal(chunk + at) * tile.depth, self._spans) * tile.slices for at in (0, count))
        with when(first < minimum(stop, self._blocks)):
            for matrix in of.either(expert, line >= tile.lines // 2):
                own = matrix.at(self._row(line) // rows, self._blocks * nbytes).at(first, nbytes)
                prefetch(own, (minimum(stop, self._blocks) - first) * nbytes, thread() % team, team)

    def add_products(
        self, chunk: Value, places: Sequence[Value], lines: Sequence[Value], token: Value, totals: Totals
    ) -> None:
        """Of one span, or of a few of 16-bit floats, for the fragments at `lines` and those from `token` on."""
        element, record, pitch, memory = self._tile.element, self._record, self._tile.token_pitch, self.memory
        starts = [[self._weights_at(chunk, place, line) for place in places] for line in lines]
        lefts = [[[fragment(element, "left", memory, start, _PITCH)] for start in own] for own in starts]
        factors = [for_results("left", memory, own[0] + 2, _PITCH) for own in starts]
        for number, own_totals in enumerate(totals):
            firsts = [self._token_at(chunk, place, token + number * LINES) for place in places]
            parts = range(0, FRAGMENT_QUADS * record.parts, FRAGMENT_QUADS)
            rights = [[fragment(element, "right", memory, first + part, pitch) for part in parts] for first in firsts]
            lasts = for_results("right", memory, firsts[0] + (record.quads - 1), pitch)
            for left, own_factors, own in zip(lefts, factors, own_totals, strict=True):
                sums = [total.value for total in own]
                if self._is_quantized:
                    sums = _with_bytes(sums, left[0][0], rights[0][0], described(self._of.type), own_factors, lasts)
                else:
                    sums = with_floats(sums, left, rights)
                for total, value in zip(own, sums, strict=True):
                    total.value = value


def _kept(is_kept: Value, values: Sequence[Value]) -> Value:
    return quad([where(is_kept, value, 0) for value in values])


def _with_bytes(
    sums: Sequence[Value],
    left: Fragment,
    right: Fragment,
    format: Quant,
    factors: Sequence[Value],
    lasts: Sequence[Value],
) -> list[Value]:
    """For each result, `factors` has its weights' scales and offsets, and `lasts` its record's last quad.

    Tensor cores outrun the conversion of their dots to floats, so they add them to `_BIAS`, which scaling takes off.
    That gives the same bits below scales of 1e31, since no format's has so many that its product with `_BIAS` rounds.
    """
    groups, is_biased = SPAN // format.group, "s8" in features().matrix_elements
    for at in range(groups):
        dots = multiply(left, right, [_BIAS_BITS * is_biased] * RESULTS, at if groups > 1 else None)
        earlier, sums = sums, []
        for total, dot, own, last in zip(earlier, dots, factors, lasts, strict=True):
            scale, offset = own.floats[at], own.floats[groups + at] if format.has_offset else None
            product = fma(dot.view(F32), scale, scale * -_BIAS) if is_biased else scale * dot.to(F32)
            sums.append(add_group(total, product, offset, last, at, groups))
    return list(sums)


def _runs(
    of: MatmulOperands, token: Value, count: Value, scratch: Buffer
) -> Iterator[tuple[Operand, Value, Value | None]]:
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


def _results(pair: Sequence[Sequence[Var]], memory: Buffer, tile: Tile) -> list[tuple[Value | int, list[Value]]]:
    """The results that this thread writes, with their sums in both halves. Slices share them, and add in order."""
    if tile.slices == 1:
        return list(enumerate([total.value for total in both] for both in zip(*pair, strict=True)))
    for number, total in enumerate(total for half in pair for total in half):
        memory.floats[thread() + number * tile.threads] = total.value
    barrier()
    slice, results = thread() // WARP % tile.slices, list[tuple[Value | int, list[Value]]]()
    for at in (slice + first for first in range(0, RESULTS, tile.slices)):
        starts = [thread() - WARP * slice + (at + half * RESULTS) * tile.threads for half in range(2)]
        sums = [reduce(Value.__add__, (memory.floats[one + WARP * s] for s in range(tile.slices))) for one in starts]
        results.append((at, sums))
    barrier()
    return results


def _corner(of: MatmulOperands, tile: Tile, number: Value) -> tuple[Value, Value]:
    """A group's first token and first row. Neighbours share their weights."""
    batches = ceil_div(of.tokens, tile.tokens)
    return number % batches * tile.tokens, number // batches * (tile.lines // (2 if of.second else 1))


@kernel
def matmul(of: MatmulOperands, x: Buffer, x_quads: Int, tile: Tile) -> None:
    """x has the records of `tile.element`, in rows of `x_quads`."""
    (token, first_row), half = _corner(of, tile, group()), tile.lines // 2
    stage, warp_tokens = _Stage(of, tile, token, first_row, x_quads), LINES * tile.token_fragments
    slice, warp = thread() // WARP % tile.slices, thread() // (WARP * tile.slices)
    firsts = [warp % tile.line_warps * LINES + at for at in range(0, half, LINES * tile.line_warps)]
    lines, own_token = [first + side for first in firsts for side in (0, half)], warp // tile.line_warps * warp_tokens
    step = min(_CHAINED, tile.depth) if "16" in tile.element else 1
    allow_registers(tile.registers)

    # Slices are for when groups are few, and then one chunk each on its way would leave the memory idle.
    prefetched = _PREFETCHED // tile.depth if tile.slices > 1 and not of.experts else 0
    if prefetched:
        stage.look_ahead(0, prefetched, None)
    for start, stop, expert in _runs(of, token, minimum(of.tokens - token, tile.tokens), stage.memory):
        totals = [[[Var("total", 0.0) for _ in range(RESULTS)] for _ in lines] for _ in range(tile.token_fragments)]
        works = (own_token < stop) & (own_token + warp_tokens > start)
        for ahead in loop("ahead", 0, stage.chunks + 1, unroll=1):  # the last turn stages what nobody reads
            if prefetched:
                stage.look_ahead(ahead + prefetched, 1, expert)
            with stage.bringing(ahead, x, expert), when(works & (ahead > 0)):
                for span in loop("span", 0, tile.depth, step, unroll=1):
                    places = [slice * tile.depth + span + at for at in range(step)]
                    stage.add_products(ahead - 1, places, lines, own_token, totals)

        # This is 0, but a compiler cannot tell, and so does not hold every result's address through the whole loop.
        late = minimum(stop if of.experts else of.rows, 0)
        token, first_row = _corner(of, tile, group() + late)
        for number, own_totals in enumerate(totals):
            results = []
            for pair, first in enumerate(firsts):
                for at, sums in _results(own_totals[2 * pair :][:2], stage.memory, tile):
                    mine = own_token + late + (right_line(at) + number * LINES)
                    if RECORDS[tile.element].has_row_scale:
                        scale = x.floats[4 * ((of.source(token + mine) + 1) * x_quads - 1)]
                        sums = [one * scale for one in sums]
                    for side, own in enumerate([sums] if of.second else [[one] for one in sums]):
                        row = first_row + first + late + (left_line(at) + side * half)
                        results.append((mine, row, own, of.addends(token + mine, row)))
            for mine, row, own, addends in results:
                of.finish(
                    token + mine,
                    row,
                    own,
                    addends,
                    expert,
                    (mine >= start) & (mine < (stop if of.experts else of.tokens - token)),
                )
