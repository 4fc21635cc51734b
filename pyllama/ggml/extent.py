"""Extents that vary from run to run, such as a batch's tokens, so that one graph serves every count."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from pyllama.errors import ArgumentError

Counts = Mapping[str, int]  # by the name of an axis
FEW_ROWS = 4  # a graph for at most so many tokens may be built and fused in another way than a prompt's
EXACT_ROWS = 16  # in passes of at most so many tokens, every backend gives a sequence the same bits


class Extent(int):
    """A size that varies between runs of one graph.

    `factor` times the count of each of the named `axes`, which is usually just one.

    Products and exact quotients are Extents too. Any other arithmetic gives a plain int, which no longer varies.
    """

    axes: tuple[str, ...]
    factor: int

    def __new__(cls, value: int, axes: tuple[str, ...], factor: int = 1) -> Extent:
        self = int.__new__(cls, value)
        self.axes, self.factor = axes, factor
        return self

    def __getnewargs__(self) -> tuple[int, tuple[str, ...], int]:  # type: ignore[override]
        return int(self), self.axes, self.factor

    def __mul__(self, other: int) -> int:
        if isinstance(other, Extent):
            return Extent(int(self) * int(other), tuple(sorted(self.axes + other.axes)), self.factor * other.factor)
        if type(other) is int and other > 0:
            return self if other == 1 else Extent(int(self) * other, self.axes, self.factor * other)
        return int(self) * other

    __rmul__ = __mul__

    def __floordiv__(self, other: int) -> int:
        if type(other) is int and other > 0 and self.factor % other == 0:
            return Extent(int(self) // other, self.axes, self.factor // other)
        return int(self) // other

    def at(self, counts: Counts) -> Extent:
        """The same extent, when its axes have these counts. One that is not among them keeps its capacity."""
        if counts.keys().isdisjoint(self.axes):
            return self
        value = self.factor
        for axis in self.axes:
            value *= counts[axis]
        if not 0 < value <= self:
            raise ArgumentError(f"a graph for at most {batch_size(self)} {' x '.join(self.axes)} cannot take {counts}")
        return Extent(value, self.axes, self.factor)


def varying(axis: str, count: int) -> Extent:
    """A named axis. The count that a graph is built with is its capacity."""
    return Extent(count, (axis,))


def batch_size(extent: int) -> int:
    """The count of an Extent's axis, such as 3 for 3 tokens of 8 heads. A plain int is its own."""
    return int(extent) // extent.factor if isinstance(extent, Extent) else extent


def resized(extent: int, counts: Counts) -> int:
    return extent.at(counts) if isinstance(extent, Extent) else extent


def signature(shape: tuple[int, ...]) -> tuple[Hashable, ...]:
    """A key that is equal for shapes that are equal at every count."""
    return tuple([(int(one), one.factor, one.axes) if type(one) is Extent else one for one in shape])


def same(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two shapes are equal at every count. `==` compares them only at the present one."""
    return shape is other or (shape == other and signature(shape) == signature(other))


def within(extent: int, bound: int) -> bool:
    """Whether `extent <= bound` at every count."""
    if not isinstance(bound, Extent):
        return extent <= bound
    if not isinstance(extent, Extent):
        return extent <= bound.factor
    return extent.axes == bound.axes and extent.factor <= bound.factor and extent <= bound
