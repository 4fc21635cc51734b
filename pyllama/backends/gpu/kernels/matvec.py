"""Weights by a few tokens. A token's bits do not depend on how many go together.

The first weights are asked for before anything else, so with dependent launch they arrive as the last kernel ends.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from pyllama.backends.gpu.kernels.blocks import Block, Span, described, panel_row, piece_sizes
from pyllama.backends.gpu.kernels.floats import dot_floats, floats_of, read_run
from pyllama.backends.gpu.kernels.product import Held, Matmul
from pyllama.backends.gpu.kernels.records import RECORDS, add_span, code_sums, dot_words, half_record_of, record_of
from pyllama.backends.gpu.kernels.rowwise import Moments, Rows
from pyllama.backends.gpu.language import (
    Buffer,
    Operand,
    Value,
    Var,
    barrier,
    ceil_div,
    features,
    group,
    kernel,
    loop,
    minimum,
    shared,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.teams import scratch_bytes, team_fold
from pyllama.backends.gpu.panels import PANEL
from pyllama.ggml.ops import SPAN

RUN = 8  # plain weights that a thread reads at once
_QUADS = RECORDS["s8"].quads
_MAX_STAGED = 256  # spans of a token
_MAX_AHEAD = 144  # bytes of weights that a thread has registers to wait for, beside those that it multiplies

Records = Callable[[int, Value], list[Value]]  # the quads of that span, for that one of the group's tokens


def _place(of: Matmul, together: int, number: Value) -> tuple[Value, Value]:
    """The group's first token, and its number among those with the same tokens. Neighbours share their weights."""
    batches = ceil_div(of.tokens, together)
    return number % batches * together, number // batches


def _chosen(index: Value, options: Sequence[Value]) -> Value:
    """Tests for equality would become a switch on a few bits, which Oclgrind gets wrong."""
    return reduce(lambda rest, at: where(index >= at, options[at], rest), range(1, len(options)), options[0])


def _rounded_here(x: Rows, sources: Sequence[Value], turn_spans: int) -> Iterator[tuple[Operand, Value, Records]]:
    """Round x to 8 bits a chunk at a time, which saves a launch. Gives the chunk's range of turns, and its records."""
    together, moments, spans = len(sources), x.moments(sources), x.runs(SPAN)
    room = (features().shared_bytes - scratch_bytes(threads(), together)) // (16 * _QUADS * together)
    size = max(min(room, _MAX_STAGED // min(together, 2)) // turn_spans, 1) * turn_spans
    stage = shared("stage", 16 * _QUADS * size * together).quads
    for first in loop("chunk", 0, spans, size):
        count = minimum(spans - first, size)

        def read(at: Value, length: int, part: Operand, first: Value = first) -> tuple[list[Value], Value]:
            """A part of the span for that one of the chunk's records, and the record's place."""
            token, span = at % together, at // together
            own = Moments(*(_chosen(token, both) for both in zip(*moments, strict=True))) if x.norm else None
            values = x.run(_chosen(token, sources), (first + span) * (SPAN // length) + part, length, own)
            return values, (token * size + span) * _QUADS

        if x.norm and features().lanes > 1:  # a whole span and its norm's weights would not fit in the registers left
            for start in loop("record", 0, count * together, threads() // 2, unroll=1):
                at, half = start + thread() // 2, thread() % 2
                values, place = read(minimum(at, count * together - 1), SPAN // 2, half)
                codes, last = half_record_of(values)
                with when(at < count * together):
                    stage[place + half] = codes
                    with when(half.equals(0)):
                        stage[place + 2] = last
        else:
            for at in loop("record", thread(), count * together, threads()):
                values, place = read(at, SPAN, 0)
                for part, quad in enumerate(record_of(values, "s8")):
                    stage[place + part] = quad
        barrier()

        def records(token: int, span: Value, first: Value = first) -> list[Value]:
            return [stage[(span - first) * _QUADS + (token * size * _QUADS + part)] for part in range(_QUADS)]

        yield first // turn_spans, ceil_div(first + count, turn_spans), records
        barrier()


def _rounded_before(x: Rows, sources: Sequence[Value], turn_spans: int) -> Iterator[tuple[Operand, Value, Records]]:
    rows = [x.row(source) for source in sources]
    yield (
        0,
        ceil_div(x.runs(SPAN), turn_spans),
        lambda t, span: [rows[t].quads[span * _QUADS + at] for at in range(_QUADS)],
    )


def _add(total: Var, weights: Span, zero: int, record: Sequence[Value]) -> None:
    """`zero` has yet to be taken off the weights' codes."""
    codes, groups = record[0].words + record[1].words, len(weights.scales)
    size, sums = len(codes) // groups, code_sums(record[2], groups)
    dots = [
        dot_words(weights.codes[g * size :][:size], codes[g * size :][:size], sums[g] * -zero) for g in range(groups)
    ]
    total.value = add_span(total.value, dots, weights.scales, weights.offsets, record[2])


@kernel
def matvec(of: Matmul, x: Rows, is_rounded: bool, together: int, slices: int, depth: int) -> None:
    """Quantized weights. A thread has one row of a panel and every `slices`-th block, and reads `depth` at once.

    With a gate, the second half of the group takes the second matrix. `is_rounded` says that x holds records.
    """
    type, (token, number), members = of.type, _place(of, together, group()), threads() // (2 if of.second else 1)
    height, slice, spans = members // slices, thread() // PANEL % slices, type.block_size // SPAN
    row = minimum(number * height + thread() % members // (PANEL * slices) * PANEL + thread() % PANEL, of.rows - 1)
    blocks, expert, starts = of.columns // type.block_size, of.expert(token), list(piece_sizes(type))
    held = Held(of.matrices(expert), thread() >= members)
    reads_ahead = together == 1 and depth * type.block_bytes <= _MAX_AHEAD
    zero = described(type).zero if described(type).bits < 8 else 0  # cheaper to take off the dot, if the codes fit

    def read(turn: Operand, matrix: Buffer) -> list[Value]:
        own = panel_row(type, matrix, row, blocks)
        return [
            p for at in range(depth) for p in own.read_block(minimum(slice + (turn * depth + at) * slices, blocks - 1))
        ]

    held.read(partial(read, 0))
    totals, sources = [Var("total", 0.0) for _ in range(together)], [of.source(token + t) for t in range(together)]
    for first, stop, records in (_rounded_before if is_rounded else _rounded_here)(x, sources, slices * depth * spans):
        for turn in loop("turn", first, stop, unroll=1):
            pieces, goes_on = held.values, slice + (turn + 1) * (depth * slices) < blocks
            if reads_ahead:
                held.read(partial(read, turn + 1), goes_on)
            for at in range(depth):
                own = dict(zip(starts, pieces[at * len(starts) :], strict=False))
                with when((block := slice + (turn * depth + at) * slices) < blocks):
                    decoder = Block(type, own.__getitem__)
                    for span in range(spans):
                        weights = decoder.span(span, keeps_zero=zero > 0)
                        for t, total in enumerate(totals):
                            _add(total, weights, zero, records(t, block * spans + span))
            if not reads_ahead:
                held.read(partial(read, turn + 1), goes_on)

    partials = shared("stage", 4 * together * threads()).floats
    for t, total in enumerate(totals):
        partials[thread() + t * threads()] = total.value
    barrier()
    # The same again, but a compiler cannot tell, and so does not hold them in registers through the loop.
    token, number = _place(of, together, group() + minimum(of.rows, 0))
    for result in loop("result", thread(), height * together, threads()):
        own_token, line = token + result // height, result % height
        start = result // height * threads() + line // PANEL * (PANEL * slices) + line % PANEL
        sums = [
            reduce(Value.__add__, (partials[start + (half + PANEL * s)] for s in range(slices)))
            for half in range(0, threads(), members)
        ]
        of.finish(own_token, number * height + line, sums, expert, own_token < of.tokens)


@kernel
def matvec_plain(of: Matmul, x: Rows, together: int, team: int, height: int, depth: int) -> None:
    """Floating-point weights. A team takes `height` rows of each matrix, and its threads read `depth` runs at once."""
    type, (token, number), member = of.type, _place(of, together, group()), thread() % team
    first_row, runs, expert = (number * (threads() // team) + thread() // team) * height, x.runs(RUN), of.expert(token)
    row_bytes, size = of.columns * type.block_bytes, RUN * type.block_bytes // 16
    streams = [
        Held([matrix.at(minimum(first_row + at, of.rows - 1), row_bytes)])
        for at in range(height)
        for matrix in of.matrices(expert)
    ]

    def read(start: Value, row: Buffer) -> list[Value]:
        own = [minimum(start + at * team, runs - 1) for at in range(depth)]
        return [quad for run in own for quad in read_run(type, row, run, RUN, of.columns, is_aligned=of.is_aligned)]

    for stream in streams:
        stream.read(partial(read, member))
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
                    values = x.run(source, start + at * team, RUN, own_moments)
                    for total, own in zip(own_totals, weights, strict=True):
                        total.value = dot_floats(own, values, total.value)

    sums, count = (
        team_fold([total.value for own in totals for total in own], team, Value.__add__),
        len(streams) // height,
    )
    own_token, own = token + member // height, [_chosen(member, sums[at::count]) for at in range(count)]
    of.finish(
        own_token, first_row + member % height, own, expert, (member < together * height) & (own_token < of.tokens)
    )
