"""The program cache: a graph is built once, at a capacity, and each new count of rows gets only a plan."""

import logging
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from pyllama.core.devices.backends import Backends
from pyllama.errors import ArgumentError
from pyllama.ggml import Graph, Program
from pyllama.ggml.backend import VaryingProgram
from pyllama.ggml.extent import FEW_ROWS, Counts, varying
from pyllama.ggml.graph import OutputIndices
from pyllama.lru import LruCache

log = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_USUAL_ROWS = 1 << 14  # some constants have a row for each token
_MAX_KEPT = 64  # programs, and graphs


def row_capacity(rows: int, usual: int = 512) -> int:
    """The capacity of the graph that serves so many rows. `usual` is the most that are expected."""
    if rows <= FEW_ROWS:
        return FEW_ROWS
    usual = min(usual, _MAX_USUAL_ROWS)
    return usual if rows <= usual else 1 << (rows - 1).bit_length()


class ProgramSpec(NamedTuple, Generic[T]):
    """How to make a program. `build` takes each axis's extent, and gives a graph and whatever names its inputs."""

    build: Callable[[Counts], tuple[Graph, T]]
    counts: Counts  # one axis is "tokens"
    capacities: Counts
    kind: Hashable = None  # all else that the graph depends on
    outputs: OutputIndices = None


class Programs(Generic[T]):
    """An LRU cache of compiled programs, and of the graphs that they are planned from."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._programs: LruCache[Hashable, tuple[Program, T]] = LruCache(_MAX_KEPT)
        # None for a graph whose counts cannot vary
        self._graphs: LruCache[Hashable, tuple[VaryingProgram, T] | None] = LruCache(_MAX_KEPT)

    def clear(self) -> None:
        self._programs.clear()
        self._graphs.clear()

    def recent(self, key: Hashable) -> tuple[Program, T] | None:
        """What `make` gave for this key, if it is still kept."""
        return self._programs.get(key)

    def make(self, key: Hashable, spec: ProgramSpec[T]) -> tuple[Program, T]:
        self._backends.prepare(batched=spec.counts["tokens"] > 1)
        which = spec.kind, *spec.capacities.values()
        shared = self._graphs.get_or_make(which, lambda: self._at_capacity(spec))
        compiled, inputs = shared or self._compiled(spec, spec.counts)
        return self._programs.put(key, (compiled.at(spec.counts, spec.outputs), inputs))

    def for_rows(self, rows: int, build: Callable[[int], tuple[Graph, T]]) -> tuple[Program, T]:
        """For a graph in which only the rows vary."""
        return self.recent(rows) or self.make(
            rows,
            ProgramSpec(lambda extents: build(extents["tokens"]), {"tokens": rows}, {"tokens": row_capacity(rows)}),
        )

    def _at_capacity(self, spec: ProgramSpec[T]) -> tuple[VaryingProgram, T] | None:
        """The ops refuse a shape that fits at one count alone, such as that of `constant(np.arange(tokens))`."""
        try:
            return self._compiled(spec, {axis: varying(axis, most) for axis, most in spec.capacities.items()})
        except ArgumentError as error:
            log.info("this model needs a new graph for each number of tokens, because %s", error)
            return None

    def _compiled(self, spec: ProgramSpec[T], extents: Counts) -> tuple[VaryingProgram, T]:
        graph, inputs = spec.build(extents)
        return self._backends.compile(graph), inputs
