"""Chooses a block's scales to make its weighted squared error small.

1. Each group tries a range of scales. Each trial rounds the weights to levels, and refits the scale to those.
2. The largest of them sets the block's `d`, and each group tries the multiples of `d` around its own scale.
3. `d` is refitted to all the chosen levels and multiples, and the weights are rounded for the last time.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from pyllama.backends.cpu.kernels.encoding.rounding import rounder_for
from pyllama.backends.cpu.kernels.encoding.rules import farther_from_zero
from pyllama.backends.cpu.kernels.encoding.workspace import Workspace, half_bits, zeros
from pyllama.backends.cpu.simd.flow import Var, loop
from pyllama.backends.cpu.simd.forms import fma, from_half, to_half
from pyllama.backends.cpu.simd.functions import inverse, rounded, sqrt
from pyllama.backends.cpu.simd.tables import address_of
from pyllama.backends.cpu.simd.values import F32, I32, Value, load, maximum, minimum, where
from pyllama.ggml.quants import FileFormat
from pyllama.ggml.quants.grids import Grid, ShiftedGrid
from pyllama.ggml.types import LARGEST_HALF

# An error counts as `importance * sqrt(_EVENNESS * mean(x²) + x²)`. Plain least squares would shrink the
# largest weights, which a model feels more than the error shows.
_EVENNESS = 3.0


class Sums(NamedTuple):
    """Weighted sums over a group, of products of its errors e, its levels q, and one."""

    ee: Value
    eq: Value
    qq: Value
    e: Value
    q: Value
    one: Value

    def correction(self, with_offset: bool) -> tuple[Value, Value]:
        """What to add to the scale and offset for the least error with these levels."""
        alone = self.eq * inverse(self.qq)
        if not with_offset:
            return alone, zeros()
        determinant = self.one * self.qq - self.q * self.q
        solvable, factor = determinant > 1e-5 * self.one * self.qq, inverse(determinant)
        return (
            where(solvable, (self.one * self.eq - self.q * self.e) * factor, alone),
            where(solvable, (self.qq * self.e - self.q * self.eq) * factor, 0),
        )

    def error_after(self, a: Value, b: Value) -> Value:
        return self.ee + a * (a * self.qq + 2.0 * (b * self.q - self.eq)) + b * (b * self.one - 2.0 * self.e)


class Best:
    """The values that went with each lane's least error."""

    def __init__(self, count: int) -> None:
        self._error, self._kept = Var(zeros() + np.inf), [Var(zeros()) for _ in range(count)]

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error.value
        for kept, value in zip((self._error, *self._kept), (error, *values), strict=True):
            kept.value = where(better, value, kept.value)

    @property
    def values(self) -> list[Value]:
        return [kept.value for kept in self._kept]


def _each(rows: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
    """A run-time loop over the rows of a table."""
    table = np.array(rows, np.float32)
    for at in loop(address_of(table), address_of(table) + table.nbytes, table[0].nbytes):
        yield [load(at + 4 * column, F32) for column in range(table.shape[1])]


def _trials(described: FileFormat) -> list[tuple[float, float]]:
    """Pairs of factors that make a scale from `Search._sizes`. With offsets, the second is the level at the middle."""
    lowest, highest = described.levels[0], described.levels[-1]
    if isinstance(described, Grid):  # one weighty column can set the mean square, so the peak is tried too
        typical = np.sqrt(np.mean(np.square(np.take(described.coordinates, described.digits))))
        few = isinstance(described, ShiftedGrid)
        by_mean = [(0, 1 / (typical * stretch)) for stretch in ((0.75, 1, 1.3) if few else np.geomspace(0.5, 2, 12))]
        return by_mean + [(1 / (highest * stretch), 0) for stretch in ([1.5] if few else np.linspace(0.6, 1.2, 12))]
    if described.has_offset:
        extras = np.linspace(-1, 1.5, 11) if highest < 8 else np.linspace(-1.75, 1.25, 13)
        return [(1 / (highest + extra), (highest + extra * side) / 2) for extra in extras for side in (-1, 1)]
    most = 1.5 if len(described.levels) <= 8 else 1.25  # with few levels it can pay to clip the peak hard
    peaks = [*lowest * np.linspace(0.75, most, 32), *highest * np.linspace(0.85, most, 12)]
    return [(1 / level, 0) for level in peaks]


class Search:
    """It works on weights divided by the block's largest, so that no sum overflows or vanishes."""

    def __init__(self, work: Workspace, importance: Value | None) -> None:
        self._work, self._format = work, work.described
        self._x, self._weights = work.array(self._format.weights), work.array(self._format.weights)
        self._scales, self._offsets = work.array(self._format.groups), work.array(self._format.groups)
        self._multiples, self._minimums = work.array(self._format.groups), work.array(self._format.groups)
        self._largest = self._weigh(importance)
        self._rounder = rounder_for(work, self._x, self._weights)

    def _weigh(self, importance: Value | None) -> Value:
        work, largest, squares = self._work, Var(zeros()), Var(zeros())
        for index in work.whole_block():
            largest.value = maximum(largest.value, abs(work.source[index]))
        factor = inverse(largest.value)
        for index in work.whole_block():
            self._x[index] = x = work.source[index] * factor
            squares.value = fma(x, x, squares.value)
        floor = squares.value * (_EVENNESS / self._format.weights)
        for index in work.whole_block():
            weight = sqrt(fma(self._x[index], self._x[index], floor))
            self._weights[index] = weight if importance is None else weight * load(importance + 4 * index, F32)
        return largest.value

    def run(self) -> None:
        described, work = self._format, self._work
        for group in loop(0, described.groups):
            self._scales[group], self._offsets[group] = self._fit_group(group)
        if described.groups == 1:
            d, dmin = self._scales[0], self._offsets[0]
            self._multiples[0] = self._minimums[0] = zeros() + 1
        else:
            d, dmin = self._fit_multiples()
        d, dmin = self._storable(d, described.unit), self._storable(dmin)
        for group in loop(0, described.groups):
            for index, level in self._rounder.levels(group, d * self._multiples[group], dmin * self._minimums[group]):
                work.levels[index] = level
        work.parts["d"][0] = half_bits(d * self._largest / described.unit)
        if described.has_offset:  # with several groups, a file has the offsets negated
            work.parts["dmin"][0] = half_bits((dmin if described.groups == 1 else 0 - dmin) * self._largest)

    def _storable(self, x: Value, unit: float = 1.0) -> Value:
        in_range = minimum(maximum(x * self._largest / unit, -LARGEST_HALF), LARGEST_HALF)
        return from_half(to_half(in_range)) * unit * inverse(self._largest)

    def _measure(self, group: Value, scale: Value, offset: Value) -> Sums:
        sums = [Var(zeros()) for _ in Sums._fields]
        for index, q in self._rounder.levels(group, scale, offset):
            weight, e = self._weights[index], fma(-scale, q, self._x[index] - offset)
            we, wq = weight * e, weight * q
            for total, (a, b) in zip(sums, ((we, e), (we, q), (wq, q)), strict=False):
                total.value = fma(a, b, total.value)
            if self._format.has_offset:
                for total, term in zip(sums[3:], (we, wq, weight), strict=True):
                    total.value += term
        return Sums(*(total.value for total in sums))

    def _sizes(self, group: Value) -> tuple[Value, Value]:
        """With offsets, the weights' range and its middle. Otherwise their peak and their root mean square."""
        first = self._x[group * self._format.group]
        least, most, squares, weights = Var(first), Var(first), Var(zeros()), Var(zeros())
        for index in self._work.members(group):
            x, weight = self._x[index], self._weights[index]
            least.value, most.value = minimum(least.value, x), maximum(most.value, x)
            squares.value, weights.value = fma(weight * x, x, squares.value), weights.value + weight
        if not self._format.has_offset:
            peak = farther_from_zero(least.value, most.value)
            return abs(peak) if isinstance(self._format, Grid) else peak, sqrt(squares.value * inverse(weights.value))
        low = least.value if self._format.groups == 1 else minimum(least.value, 0)
        return most.value - low, (most.value + low) * 0.5

    def _fit_group(self, group: Value) -> list[Value]:
        described, best = self._format, Best(2)
        first, second = self._sizes(group)
        for a, b in _each([*_trials(described), (0, 0)]):  # the last starts again from the best
            if described.has_offset:
                scale, offset = first * a, second - first * a * b
            else:
                scale, offset = first * a + second * b, zeros()
            again = a.equals(0) & b.equals(0)
            scale = where(again, best.values[0], scale)
            offset = where(again, best.values[1], offset) if described.has_offset else offset
            sums = self._measure(group, scale, offset)
            more_scale, more_offset = sums.correction(described.has_offset)
            if described.has_offset and described.groups > 1:  # these offsets cannot be positive
                too_high = offset + more_offset > 0
                more_scale = where(too_high, (sums.eq + offset * sums.q) * inverse(sums.qq), more_scale)
                more_offset = where(too_high, -offset, more_offset)
            best.offer(sums.error_after(more_scale, more_offset), scale + more_scale, offset + more_offset)
        return best.values

    def _fit_multiples(self) -> tuple[Value, Value]:
        described = self._format
        peak, lowest = Var(zeros()), Var(zeros())
        for group in loop(0, described.groups):
            peak.value = farther_from_zero(peak.value, self._scales[group])
            lowest.value = minimum(lowest.value, self._offsets[group])
        farthest = max(described.multiples, key=abs)
        d, dmin = Var(peak.value / farthest), Var(lowest.value / farthest)
        for _ in loop(0, 1 if isinstance(described, ShiftedGrid) else 2):
            d.value, dmin.value = self._storable(d.value, described.unit), self._storable(dmin.value)
            totals = [Var(zeros()) for _ in Sums._fields]
            for group in loop(0, described.groups):
                s = self._choose_multiples(group, d.value, dmin.value)
                m, n = self._multiples[group], self._minimums[group]
                terms = Sums(s.ee, s.eq * m, s.qq * m * m, s.e * n, s.q * m * n, s.one * n * n)
                for total, term in zip(totals, terms, strict=True):
                    total.value += term
            more_d, more_dmin = Sums(*(total.value for total in totals)).correction(described.has_offset)
            d.value, dmin.value = d.value + more_d, dmin.value + more_dmin
        return d.value, dmin.value

    def _choose_multiples(self, group: Value, d: Value, dmin: Value) -> Sums:
        described, multiples, best = self._format, self._format.multiples, Best(2 + len(Sums._fields))

        def place(target: Value) -> Value:
            """The nearest index into the multiples."""
            return rounded(minimum(maximum(target, 0), len(multiples) - 1))

        own = (self._scales[group] * inverse(d) - multiples.start) / multiples.step
        nearby = (-0.5, 0.5) if isinstance(described, ShiftedGrid) else (0, -1, 1)
        for step, offset_step in _each(list(product(nearby, nearby if described.has_offset else [0]))):
            index = place(own + step)
            scale = d * (index * multiples.step + multiples.start)
            # A changed scale turns the levels about their middle.
            offset = self._offsets[group] + (self._scales[group] - scale) * (described.levels[-1] / 2)
            n = place(offset * inverse(dmin) + offset_step) if described.has_offset else zeros()
            sums = self._measure(group, scale, dmin * n if described.has_offset else zeros())
            best.offer(sums.ee, index, n, *sums)
        index, n, *kept = best.values
        self._multiples[group], self._minimums[group] = index * multiples.step + multiples.start, n
        self._work.parts["multiple"][group] = index.to(I32)
        if described.has_offset:
            self._work.parts["minimum"][group] = n.to(I32)
        return Sums(*kept)
