"""Activations as matrix products take them: a record for each span of a row.

| Element | Span | A record's quads |
| s8      | 32   | two of codes; then their scale, that times their sum, and the integer sum of each half |
| f16     | 16   | two of the nearest F16s and two of what those lost |
| bf16    | 16   | two of the nearest BF16s, two of what those lost, and two of what is lost still |
| f32     | 8    | two of floats |

A row of F16 records ends in a quad with the power of two that it was divided by.
In parts, tensor cores multiply floats as accurately as float32 arithmetic does.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.floats import ALIGNED, floats_of
from pyllama.backends.gpu.kernels.rowwise import Rows
from pyllama.backends.gpu.language import (
    F32,
    I32,
    U32,
    Buffer,
    Int,
    Operand,
    Value,
    Var,
    fma,
    item,
    kernel,
    literal,
    loop,
    maximum,
    minimum,
    thread,
    when,
    where,
)
from pyllama.backends.gpu.language.features import Element
from pyllama.backends.gpu.language.functions import EACH_BYTE, dot_bytes, magnitude, rounded, to_bfloat, to_halves
from pyllama.backends.gpu.language.matrices import RESULTS, Fragment, multiply
from pyllama.backends.gpu.language.teams import team_fold
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants.description import joined
from pyllama.ggml.types import GgmlType, round_up


class Record(NamedTuple):
    span: int
    parts: int  # of two quads each
    has_scale: bool = False  # in a last quad
    has_row_scale: bool = False

    @property
    def quads(self) -> int:
        return 2 * self.parts + self.has_scale

    def row_bytes(self, width: int) -> int:
        return 16 * (round_up(width, ALIGNED) // self.span * self.quads + self.has_row_scale)


RECORDS: dict[Element, Record] = {
    "s8": Record(SPAN, 1, has_scale=True),
    "f16": Record(16, 2, has_row_scale=True),
    "bf16": Record(16, 3),
    "f32": Record(8, 1),
}


def _in_quads(words: Sequence[Value]) -> list[Value]:
    return [quad(words[at : at + 4]) for at in range(0, len(words), 4)]


def _halves(values: Sequence[Value], element: Element) -> list[Value]:
    pairs = zip(values[::2], values[1::2], strict=True)
    return [to_halves(a, b) if element == "f16" else to_bfloat(a) | to_bfloat(b) << 16 for a, b in pairs]


def in_element(values: Sequence[Value], element: Element) -> list[Value]:
    """The quads of some floats that the element holds exactly."""
    return _in_quads(values if element == "f32" else _halves(values, element))


def split(values: Sequence[Value], element: Element) -> list[Value]:
    """The quads of each part of some floats."""
    if element == "f32":
        return _in_quads(values)
    type, quads = GgmlType.F16 if element == "f16" else GgmlType.BF16, []
    for _ in range(RECORDS[element].parts):
        words = _halves(values, element)
        quads += _in_quads(words)
        values = [x - kept for x, kept in zip(values, floats_of(type, words), strict=True)]
    return quads


def _larger(a: Value, b: Value) -> Value:
    """Of two floats that are not negative. A NaN wins."""
    return maximum(a.view(U32), b.view(U32)).view(F32)


def peak_of(values: Sequence[Value]) -> Value:
    return reduce(_larger, (magnitude(x).view(F32) for x in values))


def rounded_to_bytes(values: Sequence[Value]) -> tuple[list[Value], Value]:
    """A thread's words of codes, and the record's last quad.

    With less than a span of values, neighbouring threads have the rest, and the whole group must call.
    """
    team = SPAN // len(values)
    scale = team_fold([peak_of(values)], team, _larger)[0] / 127.0
    inverse = where(scale > 1e-37, 1.0 / scale, 0.0)
    codes = [rounded(minimum(x * inverse, 127.0)).to(I32).view(U32) & 0xFF for x in values]
    words = [joined(codes[at : at + 4], 8) for at in range(0, len(codes), 4)]
    sums = [dot_words(own, [literal(EACH_BYTE, U32)] * len(own)) for own in (words[:4], words[4:]) if own]
    if team > 1:
        own, is_low = sums[0].to(F32), thread() % team < team // 2
        halves = team_fold([where(is_low, own, 0.0), where(is_low, 0.0, own)], team, Value.__add__)
        sums = [half.to(I32) for half in halves]
    return words, quad([scale, scale * (sums[0] + sums[1]).to(F32), *sums])


def code_sums(last: Value, groups: int) -> list[Value]:
    """The sum of each group's codes, from a record's last quad."""
    low, high = (word.view(I32) for word in last.words[2:])
    return [low, high] if groups == 2 else [low + high]


def dot_words(a: Sequence[Value], b: Sequence[Value], total: Operand = 0) -> Value:
    for pair in zip(a, b, strict=True):
        total = dot_bytes(*pair, total)
    return literal(total)


def add_group(total: Value, product: Value, offset: Value | None, last: Value, group: int, groups: int) -> Value:
    """`total` plus a group of a span's weights times its record. `product` is their integer dot times their scale.

    Every kernel for quantized weights adds in this way, so that they can give the same bits.
    """
    scale, whole, *_ = last.floats
    total = fma(product, scale, total)
    if offset is None:
        return total
    return fma(offset, whole if groups == 1 else scale * code_sums(last, groups)[group].to(F32), total)


def product_of(lefts: Sequence[Sequence[Fragment]], rights: Sequence[Sequence[Fragment]]) -> list[Value]:
    """Of a few spans of 16-bit floats, with one side in parts. Each side is by span, and then by part.

    Tensor cores truncate their sums, so those must stay short, and the smallest parts go first.
    """
    sums: Sequence[Operand] = (0,) * RESULTS
    for terms in reversed([*zip(*map(itertools.product, lefts, rights), strict=True)]):
        for left, right in terms:
            sums = multiply(left, right, sums)
    return [literal(one) for one in sums]


def with_floats(
    totals: Sequence[Value], lefts: Sequence[Sequence[Fragment]], rights: Sequence[Sequence[Fragment]]
) -> list[Value]:
    """`totals` plus `product_of` those, which may be of float32 too."""
    if lefts[0][0].element != "f32":
        return [total + one for total, one in zip(totals, product_of(lefts, rights), strict=True)]
    for [left], [right] in zip(lefts, rights, strict=True):
        totals = multiply(left, right, totals)
    return list(totals)


def row_scale(runs: Iterable[Sequence[Value]], team: int) -> tuple[Value, Value]:
    """The power of two that brings a team's row to just below 2**15, as a divisor and as a factor.

    The whole group must call.
    """
    peak = Var("peak", 0.0)
    for values in runs:
        peak.value = _larger(peak.value, peak_of(values))
    exponent = maximum(team_fold([peak.value], team, _larger)[0].view(U32) >> 23, 15)
    return (exponent - 14 << 23).view(F32), (268 - exponent << 23).view(F32)


@kernel
def encode(x: Rows, out: Buffer, rows: Int, team: int, element: Element) -> None:
    record, row, member = RECORDS[element], minimum(item() // team, rows - 1), thread() % team
    [moments], spans = x.moments([row]), x.runs(ALIGNED) * ALIGNED // record.span
    own = out.at(row, 16 * (spans * record.quads + record.has_row_scale)).quads

    def runs() -> Iterator[tuple[Value, list[Value]]]:
        return ((span, x.run(row, span, record.span, moments)) for span in loop("span", member, spans, team))

    scale, inverse = row_scale((values for _, values in runs()), team) if record.has_row_scale else (None, 1.0)
    with when(item() // team < rows):
        for span, values in runs():
            if element == "s8":
                words, last = rounded_to_bytes(values)
                quads = [*_in_quads(words), last]
            else:
                quads = split([value * inverse for value in values], element)
            for at, one in enumerate(quads):
                own[span * record.quads + at] = one
        if scale is not None:
            with when(member.equals(0)):
                own[spans * record.quads] = quad([scale])
