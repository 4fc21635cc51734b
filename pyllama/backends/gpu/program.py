"""A compiled graph on a GPU, and the arena that a backend's programs share."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.backends.gpu.buffers import GpuBuffer
from pyllama.backends.gpu.driver import Driver, GroupTooLargeError, Launch
from pyllama.backends.gpu.fusion import fuse, launch_groups
from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.kernel import Pointer, Step, Window
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.lowering import nbytes_of, steps_of
from pyllama.backends.gpu.tuning import Target, Tuning
from pyllama.backends.inlet import Inlet
from pyllama.ggml.allocator import lay_out
from pyllama.ggml.graph import Feeds, Graph
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import NUMPY_TYPES, Array, round_up

_ARENA_STEP = 1 << 20  # so that a slightly longer prompt seldom needs a new one


class Arena:
    """Programs run one at a time, so they share memory. When it has to grow, all their plans lapse."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._buffer: GpuBuffer | None = None
        self.plans: WeakKeyDictionary[GpuProgram, Callable[[], None]] = WeakKeyDictionary()

    def of_at_least(self, nbytes: int) -> GpuBuffer:
        if self._buffer is None or self._buffer.nbytes < nbytes:
            self._buffer = None
            self.plans.clear()
            nbytes = round_up(max(nbytes, 1), _ARENA_STEP)
            with self._driver.session():
                self._buffer = GpuBuffer(self._driver, self._driver.allocate(nbytes), nbytes, writable=True)
        return self._buffer


class GpuProgram:
    """The inputs lie first in the arena, and go there in one copy."""

    def __init__(self, graph: Graph, library: Library, arena: Arena, guard: int, tuning: Tuning) -> None:
        self._target = Target(library.driver.features, library.driver.units, tuning)
        graph = fuse(graph, self._target)
        levels = graph.levels()
        self.nbytes_of = partial(nbytes_of, target=self._target)
        self.layout = lay_out(graph, levels, guard, self.nbytes_of)
        self._groups = [group for level in levels for group in launch_groups(level)]
        self._lower(library.driver.features)
        self._library, self._arena, self._outputs = library, arena, graph.outputs
        spans = {tensor: (at := self.layout.offsets[tensor], at + tensor.nbytes) for tensor in graph.inputs}
        self._inputs = np.full(max((stop for _, stop in spans.values()), default=0), 0xFF, np.uint8)
        self._inlets = [
            Inlet(tensor, self._inputs[start:stop].view(NUMPY_TYPES[tensor.type]).reshape(tensor.shape))
            for tensor, (start, stop) in spans.items()
        ]

    def _lower(self, features: Features) -> None:
        self._target = self._target._replace(features=features)
        self.steps: list[Step] = []
        self.work: list[tuple[Tensor, ...]] = []  # for each step, the nodes whose cost is put down to it
        for nodes in self._groups:
            self.steps += (steps := steps_of(nodes, self._target))
            self.work += [(node,) for node in nodes] if len(steps) == len(nodes) else [nodes] + [()] * (len(steps) - 1)

    def _locate(self, start: Pointer, operand: Tensor | Window) -> Pointer:
        tensor, offset, nbytes = operand if isinstance(operand, Window) else (operand, 0, self.nbytes_of(operand))
        base = tensor.base
        own = base.buffer.pointer if isinstance(base.buffer, GpuBuffer) else start.plus(self.layout.offsets[base])
        return Pointer(own.allocation, own.offset + offset, nbytes)

    def launches(self) -> list[Launch]:
        """One for each step. Call this in a session, and not before the first run, which makes room in the arena."""
        start, driver = self._arena.of_at_least(self.layout.nbytes).pointer, self._library.driver
        while True:
            if self._target.features is not driver.features:
                self._lower(driver.features)
            try:
                return self._library.launches(self.steps, partial(self._locate, start))
            except GroupTooLargeError:
                if self._target.features is driver.features:
                    raise

    def run(self, feeds: Feeds) -> list[Array]:
        for inlet in self._inlets:
            inlet.fill(feeds)
        driver, start = self._library.driver, self._arena.of_at_least(self.layout.nbytes).pointer
        results = [np.empty(output.shape, NUMPY_TYPES[output.type]) for output in self._outputs]
        with driver.session():
            if (plan := self._arena.plans.get(self)) is None or self._target.features is not driver.features:
                plan = self._arena.plans[self] = driver.plan(self.launches())
            if self._inputs.size:
                driver.upload(start, self._inputs)
            if timed_run := self._library.timed_run:
                timed_run(self, plan, feeds)
            else:
                plan()
            for result, output in zip(results, self._outputs, strict=True):
                driver.download(result, self._locate(start, output))
        return results
