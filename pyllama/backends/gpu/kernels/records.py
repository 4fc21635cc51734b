"""Activations as matrix products take them: a record for each span of a row.

| Element | Span | A record's quads |
| s8      | 32   | two of codes; then their scale, that times their sum, and the integer sum of each half |
| f16     | 16   | two of the nearest F16s and two of what those lost; then the power of two that both were divided by |
| bf16    | 16   | two of the nearest BF16s, two of what those lost, and two of what is lost still |
| f32     | 8    | two of floats |

In parts, tensor cores multiply floats as accurately as float32 arithmetic does.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.floats import ALIGNED, widened
from pyllama.backends.gpu.kernels.rowwise import Rows
from pyllama.backends.gpu.language import (
    F32,
    I32,
    U32,
    Buffer,
    Int,
    Operand,
    Value,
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
from pyllama.backends.gpu.language.functions import EACH_BYTE, dot_bytes, magnitude, rounded, to_bfloat, to_half
from pyllama.backends.gpu.language.matrices import Fragment, multiply
from pyllama.backends.gpu.language.teams import team_fold, team_sum
from pyllama.backends.gpu.language.values import quad
from pyllama.ggml.ops import SPAN
from pyllama.ggml.quants.description import joined
from pyllama.ggml.types import GgmlType, round_up


class Record(NamedTuple):
    span: int
    parts: int  # of two quads each
    has_scale: bool  # in a last quad

    @property
    def quads(self) -> int:
        return 2 * self.parts + self.has_scale

    def row_bytes(self, width: int) -> int:
        return round_up(width, ALIGNED) // self.span * self.quads * 16


RECORDS: dict[Element, Record] = {
    "s8": Record(SPAN, 1, True),
    "f16": Record(16, 2, True),
    "bf16": Record(16, 3, False),
    "f32": Record(8, 1, False),
}


def _in_quads(words: Sequence[Value]) -> list[Value]:
    return [quad(words[at : at + 4]) for at in range(0, len(words), 4)]


def split(values: Sequence[Value], element: Element) -> list[Value]:
    """The quads of each part of some floats."""
    if element == "f32":
        return _in_quads(values)
    narrow, type = (to_half, GgmlType.F16) if element == "f16" else (to_bfloat, GgmlType.BF16)
    quads = []
    for _ in range(RECORDS[element].parts):
        bits = [*map(narrow, values)]
        quads += _in_quads([low | high << 16 for low, high in zip(bits[::2], bits[1::2], strict=True)])
        values = [x - widened(type, own)[0] for x, own in zip(values, bits, strict=True)]
    return quads


def half_scale(peak: Value) -> tuple[Value, Value]:
    """The power of two that brings a magnitude to just below 2**15, as a divisor and as a factor."""
    exponent = maximum(peak >> 23, 15)
    return (exponent - 14 << 23).view(F32), (268 - exponent << 23).view(F32)


def record_of(values: Sequence[Value], element: Element) -> list[Value]:
    """The quads of a span's record."""
    if not RECORDS[element].has_scale:
        return split(values, element)
    peak = reduce(maximum, map(magnitude, values))  # a NaN wins, and spoils the scale
    if element == "f16":
        scale, inverse = half_scale(peak)
        return [*split([x * inverse for x in values], element), quad([scale])]
    scale, codes, (low, high) = _in_bytes(values, peak.view(F32))
    return [*codes, quad([scale, scale * (low + high).to(F32), low, high])]


def half_record_of(values: Sequence[Value]) -> tuple[Value, Value]:
    """As `record_of` for s8, by two neighbouring threads: each one's quad of codes, and in the first the last quad.

    The whole group must call.
    """
    own_peak = reduce(maximum, map(magnitude, values)).view(F32)
    [peak] = team_fold([own_peak], 2, lambda a, b: maximum(a.view(U32), b.view(U32)).view(F32))
    scale, [codes], [low] = _in_bytes(values, peak)
    whole = team_sum(low.to(F32), 2)
    return codes, quad([scale, scale * whole, low, whole.to(I32) - low])


def _in_bytes(values: Sequence[Value], peak: Value) -> tuple[Value, list[Value], list[Value]]:
    """The scale, the quads of codes, and each quad's sum."""
    scale = peak / 127.0
    inverse = where(scale > 1e-37, 1.0 / scale, 0.0)
    codes = [rounded(minimum(x * inverse, 127.0)).to(I32).view(U32) & 0xFF for x in values]
    quads = _in_quads([joined(codes[at : at + 4], 8) for at in range(0, len(codes), 4)])
    return scale, quads, [dot_words(one.words, [literal(EACH_BYTE, U32)] * 4) for one in quads]


def code_sums(last: Value, groups: int) -> list[Value]:
    """The sum of each group's codes, from a record's last quad."""
    low, high = (word.view(I32) for word in last.words[2:])
    return [low, high] if groups == 2 else [low + high]


def dot_words(a: Sequence[Value], b: Sequence[Value], total: Operand = 0) -> Value:
    for pair in zip(a, b, strict=True):
        total = dot_bytes(*pair, total)
    return literal(total)


def add_span(
    total: Value, dots: Sequence[Value], scales: Sequence[Value], offsets: Sequence[Value], last: Value
) -> Value:
    """`total` plus a span's product, from the integer dot of each group of its weights and its record's `last` quad.

    Every kernel for quantized weights adds in this way, so that they can give the same bits.
    """
    scale, whole, *_ = last.floats
    sums = [scale * one.to(F32) for one in code_sums(last, 2)] if dots[1:] else [whole]
    for group, dot in enumerate(dots):
        total = fma(scales[group] * scale, dot.to(F32), total)
        if offsets:
            total = fma(offsets[group], sums[group], total)
    return total


def with_floats(
    totals: Sequence[Value], parts: Sequence[tuple[Fragment, Fragment]], lasts: Sequence[Value] = ()
) -> list[Value]:
    """`totals` plus the product of a span's fragments of floats, a pair for each part. `lasts` has any scales.

    Tensor cores truncate their sums, so those stay short, and the smallest part goes first.
    """
    if parts[0][0].element == "f32":
        return multiply(*parts[0], totals)
    products = multiply(*parts[-1])
    for left, right in parts[-2::-1]:
        products = multiply(left, right, products)
    if lasts:
        return [fma(one, last.floats[0], total) for one, last, total in zip(products, lasts, totals, strict=True)]
    return [total + one for total, one in zip(totals, products, strict=True)]


@kernel
def encode(x: Rows, out: Buffer, rows: Int, team: int, element: Element) -> None:
    record, row = RECORDS[element], item() // team
    [moments] = x.moments([minimum(row, rows - 1)])
    spans = x.runs(ALIGNED) * ALIGNED // record.span
    with when(row < rows):
        for span in loop("span", thread() % team, spans, team):
            for at, own in enumerate(record_of(x.run(row, span, record.span, moments), element)):
                out.quads[(row * spans + span) * record.quads + at] = own
