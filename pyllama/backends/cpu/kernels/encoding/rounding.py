"""Finds the levels nearest to a group's weights, at a given scale and offset."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import pairwise

from pyllama.backends.cpu.kernels.encoding.workspace import Vectors, Workspace, zeros
from pyllama.backends.cpu.simd.flow import Var, loop
from pyllama.backends.cpu.simd.functions import inverse, rounded
from pyllama.backends.cpu.simd.values import F32, I32, Value, maximum, minimum, where
from pyllama.ggml.quants.grids import Grid, ShiftedGrid, SignedGrid

Points = frozenset[tuple[int, ...]]


def nearest_level(y: Value, levels: Sequence[int]) -> Value:
    """Of uneven levels, one halfway goes to the one nearer to zero."""
    if isinstance(levels, range):
        return rounded(minimum(maximum(y, levels[0]), levels[-1]))
    level = zeros() + levels[0]
    for below, above in pairwise(levels):
        middle = (below + above) / 2
        level = where(y > middle if middle > 0 else y >= middle, above, level)
    return level


class Rounder(ABC):
    def __init__(self, work: Workspace, x: Vectors, weights: Vectors) -> None:
        self.work, self.x, self.weights = work, x, weights

    @abstractmethod
    def levels(self, group: Value, scale: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        """A run-time loop over the (index, level) of the group's weights."""


class OneByOne(Rounder):
    def levels(self, group: Value, scale: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        factor = inverse(scale)
        for index in self.work.members(group):
            yield index, nearest_level((self.x[index] - offset) * factor, self.work.described.levels)


def _nearest_point(grid: Grid, targets: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    """The coordinates of the point with the least weighted squared distance, out of all the grid's.

    This is Viterbi's algorithm: points that end alike share their sums. A cost is a fixed-point number with
    the digits of its path in the low bits, so an integer minimum keeps both.
    """
    digit_bits = (len(grid.coordinates) - 1).bit_length()
    path_bits = digit_bits * grid.dimensions
    costs = []
    for target, weight in zip(targets, weights, strict=True):
        each = [weight * value * (value - 2.0 * target) for value in grid.coordinates]
        least = reduce(minimum, each)
        costs.append([cost - least for cost in each])
    worst = reduce(operator.add, (maximum(each[0], each[-1]) for each in costs))
    factor = inverse(worst) * (2 ** (31 - path_bits) - 1)
    steps = [
        [(cost * factor).to(I32) << path_bits | digit << digit_bits * at for digit, cost in enumerate(each)]
        for at, each in enumerate(costs)
    ]

    @cache
    def best(endings: Points) -> Value:
        at = grid.dimensions - len(next(iter(endings)))
        options: list[Value] = []
        for digit in sorted({ending[0] for ending in endings}):
            rest = frozenset(ending[1:] for ending in endings if ending[0] == digit)
            options.append(steps[at][digit] + best(rest) if at + 1 < grid.dimensions else steps[at][digit])
        return reduce(minimum, options)

    path = best(frozenset(map(tuple, grid.digits.tolist())))
    coordinates = []
    for at in range(grid.dimensions):
        digits, value = path >> digit_bits * at & (1 << digit_bits) - 1, zeros() + grid.coordinates[0]
        for digit, coordinate in list(enumerate(grid.coordinates))[1:]:
            value = where(digits.equals(digit), coordinate, value)
        coordinates.append(value)
    return coordinates


class OnSignedGrid(Rounder):
    def __init__(self, grid: SignedGrid, work: Workspace, x: Vectors, weights: Vectors) -> None:
        super().__init__(work, x, weights)
        self._grid, self._signs = grid, work.array(grid.weights)
        for first in loop(0, grid.weights, 8):
            for at, sign in enumerate(self._eight_signs(first)):
                self._signs[first + at] = sign

    def _eight_signs(self, first: Value) -> list[Value]:
        """Where the negatives must be even in number, the sign that matters least gives way."""
        x = [self.x[first + at] for at in range(8)]
        signs = [where(value < 0, -1.0, zeros() + 1) for value in x]
        if self._grid.even_signs:
            costs = [abs(value) * self.weights[first + at] for at, value in enumerate(x)]
            least, parity = reduce(minimum, costs), reduce(operator.mul, signs)
            for at, cost in enumerate(costs):
                signs[at], parity = signs[at] * where(cost <= least, parity, 1), where(cost <= least, 1, parity)
        return signs

    def levels(self, group: Value, scale: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        grid, factor = self._grid, inverse(scale)
        for first in loop(group * grid.group, (group + 1) * grid.group, grid.dimensions):
            indices = [first + at for at in range(grid.dimensions)]
            targets = [self.x[index] * self._signs[index] * factor for index in indices]
            point = _nearest_point(grid, targets, [self.weights[index] for index in indices])
            for index, magnitude in zip(indices, point, strict=True):
                yield index, magnitude * self._signs[index]


class OnShiftedGrid(Rounder):
    def __init__(self, grid: ShiftedGrid, work: Workspace, x: Vectors, weights: Vectors) -> None:
        super().__init__(work, x, weights)
        self._grid, self._tried, self._errors = grid, work.array(2 * grid.run), work.array(2)

    def levels(self, group: Value, scale: Value, offset: Value) -> Iterator[tuple[Value, Value]]:
        grid, factor = self._grid, inverse(scale)
        for run in loop(group * grid.group, (group + 1) * grid.group, grid.run):
            for down in loop(0, 2):
                shift, error = (1 - 2 * down).to(F32), Var(zeros())
                for first in loop(0, grid.run, grid.dimensions):
                    targets = [self.x[run + first + at] * factor - shift for at in range(grid.dimensions)]
                    weights = [self.weights[run + first + at] for at in range(grid.dimensions)]
                    for at, value in enumerate(_nearest_point(grid, targets, weights)):
                        self._tried[down * grid.run + first + at] = value + shift
                        error.value += weights[at] * (targets[at] - value) * (targets[at] - value)
                self._errors[down] = error.value
            go_down = self._errors[1] < self._errors[0]
            for member in loop(0, grid.run):
                yield run + member, where(go_down, self._tried[grid.run + member], self._tried[member])


def rounder_for(work: Workspace, x: Vectors, weights: Vectors) -> Rounder:
    if isinstance(work.described, SignedGrid):
        return OnSignedGrid(work.described, work, x, weights)
    if isinstance(work.described, ShiftedGrid):
        return OnShiftedGrid(work.described, work, x, weights)
    return OneByOne(work, x, weights)
