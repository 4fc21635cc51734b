"""Lays a graph's temporaries out in one arena, reusing the memory of those that are no longer read."""

from bisect import insort
from collections.abc import Sequence
from typing import NamedTuple

from pyllama.ggml.graph import Graph
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import GgmlType, round_up

ALIGNMENT = 64


class Layout(NamedTuple):
    offsets: dict[Tensor, int]  # for inputs, and for nodes that own their memory
    nbytes: int


class _ArenaLayout:
    def __init__(self) -> None:
        self.nbytes = 0
        self._holes: list[tuple[int, int]] = []  # start and stop, in order, never touching

    def take(self, size: int) -> int:
        fitting = [hole for hole in self._holes if hole[1] - hole[0] >= size]
        if fitting:
            start, stop = best = min(fitting, key=lambda hole: hole[1] - hole[0])
            self._holes.remove(best)
            if start + size < stop:
                insort(self._holes, (start + size, stop))
            return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.nbytes else self.nbytes
        self.nbytes = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        for neighbour in [hole for hole in self._holes if hole[1] == start or hole[0] == stop]:
            self._holes.remove(neighbour)
            start, stop = min(start, neighbour[0]), max(stop, neighbour[1])
        insort(self._holes, (start, stop))


def lay_out(graph: Graph, levels: Sequence[Sequence[Tensor]], guard: int = 0) -> Layout:
    """Place the tensors of `graph`, which runs one of `levels` at a time. Each is followed by `guard` spare bytes."""
    last_read = {source.base: at for at, level in enumerate(levels) for node in level for source in node.sources}
    for output in graph.outputs:
        last_read[output.base] = len(levels)
    expiring: list[list[Tensor]] = [[] for _ in range(len(levels) + 1)]
    arena = _ArenaLayout()
    offsets: dict[Tensor, int] = {}
    sizes: dict[Tensor, int] = {}

    def place(tensors: Sequence[Tensor], at: int) -> None:
        for tensor in tensors:
            if tensor.base is tensor:
                sizes[tensor] = round_up(tensor.nbytes + guard, ALIGNMENT)
                offsets[tensor] = arena.take(sizes[tensor])
                expiring[last_read.get(tensor, at)].append(tensor)

    # Indices come first and stay, so that nothing comes between the inputs when the layout is packed again.
    indices = [tensor for tensor in graph.inputs if tensor.type == GgmlType.I32]
    last_read.update(dict.fromkeys(indices, len(levels)))
    place([*indices, *(tensor for tensor in graph.inputs if tensor.type != GgmlType.I32)], 0)
    for at, level in enumerate(levels):
        place(level, at)
        for tensor in () if guard else expiring[at]:  # guard bytes stay untouched only if nothing is reused
            arena.give_back(offsets[tensor], sizes[tensor])
    return Layout(offsets, arena.nbytes)


class Packing:
    """Lays the spans of a layout out again for other sizes. Those that were apart stay apart, and in their order."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        """Each is a start and a stop."""
        edges = [(edge, edge == start, at) for at, (start, stop) in enumerate(spans) for edge in (start, stop)]
        self._edges = [(is_start, at) for _, is_start, at in sorted(edges)]

    def pack(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each span's offset, and the bytes of them all."""
        offsets, top = [0] * len(sizes), 0
        for is_start, at in self._edges:
            if is_start:
                offsets[at] = top
            elif offsets[at] + sizes[at] > top:
                top = offsets[at] + sizes[at]
        return offsets, top
