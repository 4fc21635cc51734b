"""Extents that vary from run to run, such as a batch's tokens, so that one graph serves every count."""

from __future__ import annotations

from collections.abc import Mapping

Counts = Mapping[str, int]  # by the name of an axis


class Extent(int):
    """`factor` times the count of each of the named `axes`, which is usually just one.

    Products and exact quotients are Extents too. Any other arithmetic gives a plain int, which no longer varies.
    """

    axes: tuple[str, ...]
    factor: int

    def __new__(cls, value: int, axes: tuple[str, ...], factor: int = 1) -> Extent:
        self = super().__new__(cls, value)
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
        """The same extent, when its axes have these counts."""
        value = self.factor
        for axis in self.axes:
            value *= counts[axis]
        return Extent(value, self.axes, self.factor)


def varying(axis: str, count: int) -> Extent:
    """The count of a named axis."""
    return Extent(count, (axis,))


def batch_size(extent: int) -> int:
    """The count of an Extent's axis, such as 3 for 3 tokens of 8 heads. A plain int is its own."""
    return int(extent) // extent.factor if isinstance(extent, Extent) else extent
