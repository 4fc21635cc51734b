"""What happens to a head between its matmul and attention: a norm, RoPE, a Hadamard transform, and the cache write."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pyllama.backends.gpu.kernels.cells import Cache, CellWriter
from pyllama.backends.gpu.kernels.rowwise import Rows
from pyllama.backends.gpu.language import (
    F32,
    I32,
    U32,
    Buffer,
    Early,
    Float,
    Int,
    Operands,
    Value,
    barrier,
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
from pyllama.backends.gpu.language.functions import high_product
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

_TURNS_HIGH, _TURNS_LOW = 0x28BE60DB, 0x9391054A  # the first 64 bits of 1 / 2 pi


@dataclass(frozen=True)
class Rotation(Operands):
    table: Buffer
    pairs: int
    interleaved: bool
    first: int  # of the columns that turn


@dataclass(frozen=True)
class CacheStore(Operands):
    cache: Cache
    cell_ids: Early
    is_transposed: bool


def _shared_row(values: list[Value]) -> Buffer:
    """A thread has every `threads()`-th element. This lets it read the others'."""
    row = shared("row", 4 * len(values) * threads())
    barrier()
    for at, x in enumerate(values):
        row.floats[thread() + at * threads()] = x
    barrier()
    return row


def _rotator(column: Value, table: Buffer, rotation: Rotation) -> Callable[[Value, Buffer], Value]:
    """Reads a column's cosine and sine, and gives the function that turns its element of a row."""
    pairs, first = rotation.pairs, rotation.first
    own = minimum(maximum(column - first, 0) if first else column, 2 * pairs - 1)
    pair, is_second = (own // 2, (own % 2).equals(1)) if rotation.interleaved else (own % pairs, own >= pairs)
    cosine, sine = table.floats[pair], table.floats[pair + pairs]

    def turned(x: Value, row: Buffer) -> Value:
        other = row.floats[first + (own ^ 1 if rotation.interleaved else where(is_second, own - pairs, own + pairs))]
        return where(column.equals(first + own), fma(x, cosine, where(is_second, other, -other) * sine), x)

    return turned


@kernel
def prepare_heads(
    x: Rows,
    start: Int,
    heads: Int,
    token_pitch: Int,
    rotation: Rotation | None,
    out: Buffer | None,
    store: CacheStore | None,
    width: int,
    mixed: int,
) -> None:
    """A group for each head of each token. In x, whose pitch is one float, a token's heads begin at `start`.

    The Hadamard transform is of each `mixed` elements, and adds in the order that paged.py does.
    """
    token, head = group() // heads, group() % heads
    first, columns = token * token_pitch + start + head * width, [thread() + at for at in range(0, width, threads())]
    # These reads come before any barrier, so that the memory is waited for once.
    cell_id = store.cell_ids.ints[token] if store else literal(0)
    rotators = [_rotator(one, rotation.table.at(token, 8 * rotation.pairs), rotation) for one in columns if rotation]
    [moments] = x.moments([first])
    values = [x.element(first, minimum(column, width - 1), moments) for column in columns]
    if rotation:
        row = _shared_row(values)
        values = [turned(value, row) for turned, value in zip(rotators, values, strict=True)]
    for step in range(mixed.bit_length() - 1):
        row = _shared_row(values)
        for at, column in enumerate(columns):
            # The second of a pair is subtracted.
            own = values[at].view(U32) ^ (column >> step).view(U32) << 31
            values[at] = row.floats[column ^ 1 << step] + own.view(F32)
    values = [value * mixed**-0.5 for value in values]

    if store:
        cell = CellWriter(
            store.cache.head_page(cell_id // PAGE_CELLS * heads + head), cell_id % PAGE_CELLS, store.is_transposed
        )
        if (size := store.cache.type.block_size) > 1:
            row = _shared_row(values)
            for block in loop("block", thread(), width // size, threads()):
                cell.write_block(block, row)
            return
    for value, column in zip(values, columns, strict=True):
        with when(width % threads() == 0 or column < width):
            if out:
                out.floats[group() * width + column] = value
            else:
                cell.write(column, value)


def _shifted_right(high: Value, low: Value, bits: Value) -> tuple[Value, Value]:
    """A 64-bit number, shifted by any number of bits that is not negative."""
    for_word = bits % 32
    carried = low >> for_word | high << 1 << 31 - for_word
    zero = literal(0, U32)
    return where(bits < 32, high >> for_word, zero), where(bits < 32, carried, where(bits < 64, high >> for_word, zero))


def _turns(position: Value, frequency: Value) -> Value:
    """The angle as a fraction of 2**32 of a whole turn. A float could not hold a late position's closely enough.

    The frequency's mantissa over 2 pi has 64 bits, which are shifted by its exponent. Whole turns overflow, harmlessly.
    """
    bits = frequency.view(U32)
    mantissa, exponent = bits << 8 | 0x80000000, (bits >> 23 & 0xFF).view(I32)
    carried = high_product(mantissa, _TURNS_LOW)
    low = mantissa * _TURNS_HIGH + carried
    high = high_product(mantissa, _TURNS_HIGH) + (low < carried).to(U32)
    high, low = _shifted_right(high, low, maximum(126 - exponent, 0))
    left = minimum(maximum(exponent - 126, 0), 31)
    turns = position * (high << left | low >> 1 >> 31 - left) + high_product(position, low << left)
    return where(frequency < 0.0, 0 - turns, turns)


@kernel
def rope_table(
    positions: Buffer, frequencies: Buffer, out: Buffer, count: Int, pairs: Int, magnitude: Float, lag: Int
) -> None:
    """The cosines and sines are series, since a shader's own may be good to only eleven bits."""
    token, pair = item() // pairs, item() % pairs
    with when(item() < count):
        turns = _turns(maximum(positions.ints[token] - lag, 0).view(U32), frequencies.floats[pair])
        quarter = turns + (1 << 29) >> 30
        angle = (turns - (quarter << 30)).view(I32).to(F32) * (2 * math.pi / 2**32)
        cosine = sine = literal(1.0)
        for power in range(10, 0, -2):
            cosine = fma(cosine * (angle * angle), -1 / (power * (power - 1)), 1.0)
            sine = fma(sine * (angle * angle), -1 / (power * (power + 1)), 1.0)
        sine, is_odd, size = sine * angle, (quarter & 1).equals(1), where(quarter > 1, -magnitude, magnitude)
        out.floats[2 * token * pairs + pair] = where(is_odd, -sine, cosine) * size
        out.floats[(2 * token + 1) * pairs + pair] = where(is_odd, cosine, sine) * size
