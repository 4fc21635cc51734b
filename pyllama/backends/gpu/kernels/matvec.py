"""Weights by a few tokens. A token's bits do not depend on how many go together.

The first weights are asked for before anything else, so with dependent launch they arrive as the last kernel ends.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.blocks import BlockDecoder, PanelRow, Span, described, panel_row, piece_sizes
from pyllama.backends.gpu.kernels.floats import dot_floats, floats_of, read_run
from pyllama.backends.gpu.kernels.product import Held, MatmulOperands
from pyllama.backends.gpu.kernels.records import RECORDS, add_group, code_sums, dot_words, rounded_to_bytes
from pyllama.backends.gpu.kernels.rowwise import Moments, Rows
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
    features,
    group,
    kernel,
    loop,
    minimum,
    prefetch,
    shared,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.teams import fold_scratch, scratch_bytes, team_fold
from pyllama.backends.gpu.panels import PANEL
from pyllama.ggml.ops import SPAN
from pyllama.ggml.types import GgmlType

_QUADS = RECORDS["s8"].quads
_ROUNDED = 32  # floats of x and of its norm's weights that a thread asks for at once
_MAX_AHEAD = 144  # bytes of weights that a thread has registers to wait for, beside those that it multiplies

Records = Callable[[int, Value], list[Value]]  # the quads of that span, for that one of the group's tokens


def plain_run(type: GgmlType) -> int:
    """The floating-point weights that a thread reads at once: at least a quad."""
    return max(8, 16 // type.block_bytes)


class Streaming(NamedTuple):
    """How `matvec` goes through a matrix."""

    together: int  # tokens
    slices: int
    depth: int
    prefetched: int  # turns that are asked into the cache ahead of their use
    staged: int  # spans of a token that shared memory holds, or 0 if x has records already
    team: int  # threads that round a span, where they can exchange values


def staged_bytes(together: int, spans: int, threads: int) -> int:
    """The shared memory that `matvec` takes at most."""
    return 16 * _QUADS * spans * together + scratch_bytes(threads, together)


def _place(of: MatmulOperands, together: int, number: Value) -> tuple[Value, Value]:
    """The group's first token, and its number among those with the same tokens. Neighbours share their weights."""
    batches = ceil_div(of.tokens, together)
    return number % batches * together, number // batches


def _chosen(index: Value, options: Sequence[Value]) -> Value:
    """Tests for equality would become a switch on a few bits, which Oclgrind gets wrong."""
    return reduce(lambda rest, at: where(index >= at, options[at], rest), range(1, len(options)), options[0])


class _RoundedHere:
    """Rounds x to 8 bits in shared memory, which saves a launch. A row that does not fit takes several chunks."""

    def __init__(self, x: Rows, sources: Sequence[Value], turn_spans: int, shape: Streaming) -> None:
        self._x, self._sources, self._turn_spans, self._size = x, sources, turn_spans, shape.staged
        self._moments, self._team = x.moments(sources), min(shape.team, features().lanes)
        self._stage = shared("stage", 16 * _QUADS * shape.staged * len(sources))

    def _round(self, first: Value, count: Value) -> None:
        """A team takes a span. Its threads read neighbouring bytes, and several spans before they wait for any."""
        x, team, together = self._x, self._team, len(self._sources)
        length, member, teams = SPAN // team, thread() % team, threads() // team
        reads = max(_ROUNDED // length // (2 if x.norm else 1) // min(together, 2), 1)
        for start in loop("record", 0, count * together, reads * teams, unroll=1):
            numbers, read = [start + at * teams for at in range(reads)], []
            for number in numbers:
                at = minimum(number + thread() // team, count * together - 1)
                token, span = at % together, at // together
                own = Moments(*(_chosen(token, both) for both in zip(*self._moments, strict=True))) if x.norm else None
                values = x.run(_chosen(token, self._sources), (first + span) * team + member, length, own)
                read.append((values, (token * self._size + span) * _QUADS))
            for number, (values, place) in zip(numbers, read, strict=True):
                with when(number is start or number < count * together):
                    words, last = rounded_to_bytes(values)
                    with when(number + thread() // team < count * together):
                        for index, word in enumerate(words):
                            self._stage.words[4 * place + member * len(words) + index] = word
                        with when(member.equals(0)):
                            self._stage.quads[place + 2] = last

    def chunks(self, is_first: Value) -> Iterator[tuple[Operand, Value, Records]]:
        """Each one's range of turns, and its records. A single chunk is kept for the group's later tiles."""
        spans, size, quads = self._x.runs(SPAN), self._size, self._stage.quads
        for first in loop("chunk", 0, spans, size, unroll=1):
            count = minimum(spans - first, size)
            with when(is_first | (spans > size)):
                barrier()
                self._round(first, count)
                barrier()

            def records(token: int, span: Value, first: Value = first) -> list[Value]:
                return [quads[(span - first) * _QUADS + (token * size * _QUADS + part)] for part in range(_QUADS)]

            yield first // self._turn_spans, ceil_div(first + count, self._turn_spans), records


class _RoundedBefore:
    def __init__(self, x: Rows, sources: Sequence[Value], turn_spans: int, shape: Streaming) -> None:
        self._rows, self._turns = [x.row(source) for source in sources], ceil_div(x.runs(SPAN), turn_spans)

    def chunks(self, is_first: Value) -> Iterator[tuple[Operand, Value, Records]]:
        yield 0, self._turns, lambda t, span: [self._rows[t].quads[span * _QUADS + at] for at in range(_QUADS)]


def _add(total: Var, weights: Span, zero: int, record: Sequence[Value]) -> None:
    """`zero` has yet to be taken off the weights' codes."""
    codes, groups = record[0].words + record[1].words, len(weights.scales)
    size, sums = len(codes) // groups, code_sums(record[2], groups)
    for g, scale in enumerate(weights.scales):
        dot = dot_words(weights.codes[g * size :][:size], codes[g * size :][:size], sums[g] * -zero)
        offset = weights.offsets[g] if weights.offsets else None
        total.value = add_group(total.value, scale * dot.to(F32), offset, record[2], g, groups)


@kernel
def matvec(of: MatmulOperands, x: Rows, stride: Int, shape: Streaming) -> None:
    """Quantized weights. A thread has one row of a panel and every `slices`-th block, and reads `depth` in a turn.

    A group takes every `stride`-th tile of rows. With a gate, its second half takes the second matrix.
    """
    type, together, slices, depth = of.type, shape.together, shape.slices, shape.depth
    (token, number), members = _place(of, together, group()), threads() // (2 if of.second else 1)
    height, slice, spans = members // slices, thread() // PANEL % slices, type.block_size // SPAN
    blocks, expert, starts = of.columns // type.block_size, of.expert(token), list(piece_sizes(type))
    tiles, turns = ceil_div(of.rows, height), ceil_div(blocks, slices * depth)
    matrices = partial(of.either, expert, thread() >= members)
    reads_ahead = together == 1 and depth * type.block_bytes <= _MAX_AHEAD
    if type.block_bytes > _MAX_AHEAD and (together > 1 or not shape.staged):
        allow_registers(256)
    zero = described(type).zero if described(type).bits < 8 else 0  # cheaper to take off the dot, if the codes fit

    def own_row(tile: Value, matrix: Buffer) -> PanelRow:
        line = thread() % members // (PANEL * slices) * PANEL + thread() % PANEL
        return panel_row(type, matrix, minimum(tile * height + line, of.rows - 1), blocks)

    def following(tile: Value, turn: Operand) -> tuple[Value, Value]:
        return where(turn + 1 < turns, tile, tile + stride), where(turn + 1 < turns, turn + 1, 0)

    def read(tile: Value, turn: Operand, matrix: Buffer) -> list[Value]:
        own = [minimum(slice + (turn * depth + at) * slices, blocks - 1) for at in range(depth)]
        return [piece for block in own for piece in own_row(tile, matrix).read_block(block)]

    held = Held(matrices, read(number, 0, of.matrix))
    held.read(partial(read, number, 0))
    far_tile, far_turn = Var("far_tile", number), Var("far_turn", 0)

    def look_ahead() -> None:
        tile, turn = following(far_tile.value, far_turn.value)
        far_tile.value, far_turn.value = tile, turn
        first, team, nbytes = turn * (slices * depth), PANEL * slices, PANEL * type.block_bytes
        with when(tile < tiles):
            for matrix in matrices():
                count = minimum(blocks - first, slices * depth)
                prefetch(own_row(tile, matrix).panel.at(first, nbytes), count * nbytes, thread() % team, team)

    looks_ahead = shape.prefetched and features().prefetch
    for _ in loop("ahead", 0, shape.prefetched, unroll=1) if looks_ahead else ():
        look_ahead()
    sources = [of.source(token + t) for t in range(together)]
    rounded = (_RoundedHere if shape.staged else _RoundedBefore)(x, sources, slices * depth * spans, shape)
    for tile in loop("tile", number, tiles, stride, unroll=1):
        totals = [Var("total", 0.0) for _ in range(together)]
        addends = of.addends(token, tile * height + thread() % height) if together == 1 and shape.staged else None
        for first, stop, records in rounded.chunks(tile.equals(number)):
            for turn in loop("turn", first, stop, unroll=1):
                pieces, after = held.values, following(tile, turn)
                if reads_ahead:
                    held.read(partial(read, *after), after[0] < tiles)
                if looks_ahead:
                    look_ahead()
                for at in range(depth):
                    own = dict(zip(starts, pieces[at * len(starts) :], strict=False))
                    with when((block := slice + (turn * depth + at) * slices) < blocks):
                        decoder = BlockDecoder(type, own.__getitem__)
                        for span in range(spans):
                            weights = decoder.span(span, keeps_zero=zero > 0)
                            for t, total in enumerate(totals):
                                _add(total, weights, zero, records(t, block * spans + span))
                if not reads_ahead:
                    held.read(partial(read, *after), after[0] < tiles)

        partials = fold_scratch(together).floats
        barrier()
        for t, total in enumerate(totals):
            partials[thread() + t * threads()] = total.value
        barrier()
        for result in loop("result", thread(), height * together, threads(), unroll=1):
            own_token, line = token + result // height, result % height
            start, row = (
                result // height * threads() + line // PANEL * (PANEL * slices) + line % PANEL,
                tile * height + line,
            )
            sums = [
                reduce(Value.__add__, (partials[start + (half + PANEL * s)] for s in range(slices)))
                for half in range(0, threads(), members)
            ]
            own_addends = of.addends(own_token, row) if addends is None else addends
            of.finish(own_token, row, sums, own_addends, expert, own_token < of.tokens)


@kernel
def matvec_plain(
    of: MatmulOperands, x: Rows, together: int, team: int, height: int, depth: int, prefetched: int
) -> None:
    """Floating-point weights. A team takes `height` rows of each matrix, and its threads read `depth` runs at once.

    At most `prefetched` bytes of each row are asked into the cache at the start.
    """
    type, (token, number), member = of.type, _place(of, together, group()), thread() % team
    first_row, length = (number * (threads() // team) + thread() // team) * height, plain_run(type)
    runs, expert = x.runs(length), of.expert(token)
    row_bytes, size = of.columns * type.block_bytes, length * type.block_bytes // 16
    rows = [m.at(minimum(first_row + at, of.rows - 1), row_bytes) for at in range(height) for m in of.matrices(expert)]

    def read(start: Value, row: Buffer) -> list[Value]:
        own = [minimum(start + at * team, runs - 1) for at in range(depth)]
        return [quad for run in own for quad in read_run(type, row, run, length, of.columns, is_aligned=of.is_aligned)]

    streams = [Held(partial(iter, [row]), read(member, row)) for row in rows]
    for stream in streams:
        stream.read(partial(read, member))
    for row in rows if prefetched and of.is_aligned else ():
        prefetch(row, minimum(row_bytes, prefetched), member, team)
    sources = [of.source(token + t) for t in range(together)]
    moments, totals = x.moments(sources), [[Var("total", 0.0) for _ in streams] for _ in sources]
    for start in loop("run", member, runs, depth * team, unroll=1):
        quads = [stream.values for stream in streams]
        for stream in streams:
            stream.read(partial(read, start + depth * team), start + depth * team < runs)
        for at in range(depth):
            with when(at == 0 or start + at * team < runs):
                weights = [floats_of(type, own[at * size :][:size]) for own in quads]
                for source, own_moments, own_totals in zip(sources, moments, totals, strict=True):
                    values = x.run(source, start + at * team, length, own_moments)
                    for total, own in zip(own_totals, weights, strict=True):
                        total.value = dot_floats(own, values, total.value)

    sums, count = (
        team_fold([total.value for own in totals for total in own], team, Value.__add__),
        len(streams) // height,
    )
    own_token, own = token + member // height, [_chosen(member, sums[at::count]) for at in range(count)]
    own_row, is_due = first_row + member % height, (member < together * height) & (own_token < of.tokens)
    of.finish(own_token, own_row, own, of.addends(own_token, own_row), expert, is_due)
