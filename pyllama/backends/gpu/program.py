"""A compiled graph on a GPU, its program for each count, and the arena that a backend's programs share."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from pyllama.backends.gpu.buffers import GpuBuffer
from pyllama.backends.gpu.driver import Copies, Driver, GroupTooLargeError
from pyllama.backends.gpu.fusion import fuse, launch_groups
from pyllama.backends.gpu.language.kernel import Pointer, Step
from pyllama.backends.gpu.launches import Launches, LaunchOrder
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.lowering import nbytes_of, steps_of
from pyllama.backends.gpu.tuning import Target, Tuning
from pyllama.backends.input_buffer import InputBuffer
from pyllama.backends.schedule import GraphSchedule
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, Graph, OutputIndices
from pyllama.ggml.scheduling.allocator import Layout
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import NUMPY_TYPES, Array, Shape, round_up
from pyllama.ggml.varying import resize, resized_feeds

_ALIGNMENT = 256  # WebGPU's bindings start at multiples of this, and operands that share one need another shader
_ARENA_STEP = 1 << 20  # so that a slightly longer prompt seldom needs a new one


class _Placed(NamedTuple):
    """All of a program that points into the arena."""

    plan: Callable[[], None]
    inputs: Copies
    outputs: Sequence[tuple[Shape, DTypeLike, Pointer]]


class Arena:
    """Programs run one at a time, so they share memory. When it has to grow, all their plans lapse."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._buffer: GpuBuffer | None = None
        self.plans: WeakKeyDictionary[GpuProgram, _Placed] = WeakKeyDictionary()

    def of_at_least(self, nbytes: int) -> GpuBuffer:
        if self._buffer is None or self._buffer.nbytes < nbytes:
            self._buffer = None
            self.plans.clear()
            nbytes = round_up(max(nbytes, 1), _ARENA_STEP)
            with self._driver.session():
                self._buffer = GpuBuffer(self._driver, self._driver.allocate(nbytes), nbytes, writable=True)
        return self._buffer


def _whole(tensor: Tensor) -> Pointer:
    assert isinstance(tensor.buffer, GpuBuffer)
    return Pointer(tensor.buffer.pointer.allocation, tensor.buffer.pointer.offset, tensor.nbytes)


class GpuGraph:
    """All that a graph's programs have in common."""

    def __init__(self, graph: Graph, library: Library, arena: Arena, guard: int, tuning: Tuning) -> None:
        self.library, self.arena = library, arena
        self.target = Target(library.driver.features, library.driver.units, tuning)
        self.schedule = GraphSchedule(fuse(graph, self.target), guard, _ALIGNMENT, launch_groups)
        self.stored = [_whole(tensor) for tensor in self.schedule.stored]
        self._orders: dict[OutputIndices, LaunchOrder] = {}

    def order_for(self, outputs: OutputIndices) -> LaunchOrder:
        if outputs not in self._orders:
            self._orders[outputs] = LaunchOrder(self.schedule.members_for(outputs))
        return self._orders[outputs]

    def at(self, counts: Counts, outputs: OutputIndices = None) -> "GpuProgram":
        return GpuProgram(self, counts, outputs)


class GpuProgram:
    """A compiled graph at some counts. The inputs lie first in the arena, and go there in one copy."""

    def __init__(self, compiled: GpuGraph, counts: Counts, outputs: OutputIndices) -> None:
        self._compiled, self._counts, self._order = compiled, counts, compiled.order_for(outputs)
        self._library, self._arena, schedule = compiled.library, compiled.arena, compiled.schedule
        self.nbytes_of = partial(nbytes_of, target=compiled.target)
        self._sized = schedule.at(counts, self.nbytes_of)
        self._features = self._library.driver.features  # that the latest launches were made for
        self._runs = 0
        inputs = [(one, one.at(counts), schedule.offset(one, self._sized.offsets)) for one in schedule.graph.inputs]
        self._inputs = np.full(max((at + own.nbytes for _, own, at in inputs), default=0), 0xFF, np.uint8)
        self._input_buffers = [
            InputBuffer(tensor, self._inputs[at : at + own.nbytes].view(NUMPY_TYPES[own.type]).reshape(own.shape), own)
            for tensor, own, at in inputs
        ]
        self._outputs = [
            (one.at(counts).shape, NUMPY_TYPES[one.type], self._place(one)) for one in schedule.graph.selected(outputs)
        ]

    def _place(self, output: Tensor) -> Pointer | int:
        """A temporary's is an offset, since a pointer would keep an arena that has been outgrown."""
        schedule = self._compiled.schedule
        return _whole(output.base) if output.base.buffer else schedule.offset(output, self._sized.offsets)

    def _steps(self) -> Iterator[tuple[int, list[Step]]]:
        """Each class, and its sample's."""
        target = self._compiled.target._replace(features=self._library.driver.features)
        return ((sample, steps_of(self._sized.samples[sample].nodes, target)) for sample in self._order.homes)

    def _pointers(self) -> list[Pointer]:
        """By home."""
        allocation, start, _ = self._arena.of_at_least(self._sized.nbytes).pointer
        spans = zip(self._sized.offsets, self._sized.sizes, strict=True)
        return self._compiled.stored + [Pointer(allocation, start + offset, nbytes) for offset, nbytes in spans]

    def launches(self) -> Launches:
        """One for each step. Call this in a session, and not before the first run, which makes room in the arena."""
        pointers, driver = self._pointers(), self._library.driver
        while True:
            self._features = driver.features
            try:
                by_class = {sample: self._library.launches(steps) for sample, steps in self._steps()}
                return Launches(self._order, self._sized.samples, by_class, pointers)
            except GroupTooLargeError:
                if self._features is driver.features:
                    raise

    def run(self, feeds: Feeds) -> list[Array]:
        for input_buffer in self._input_buffers:
            input_buffer.fill(feeds)
        driver, placed = self._library.driver, self._arena.plans.get(self)
        if placed is None or self._features is not driver.features:
            placed = self._arena.plans[self] = self._placed()
        self._runs += 1
        plan, inputs, places = placed
        if timed_run := self._library.timed_run:
            plan = partial(timed_run, self, plan, resized_feeds(feeds, self._tensors))
        results, outputs = [], []
        for shape, kind, place in places:
            results.append(result := np.empty(shape, kind))
            outputs.append((result, place))
        driver.run(plan, inputs, outputs)
        return results

    def _placed(self) -> _Placed:
        # Most prompts' plans never run again, and thousands of kept launches would soon cost a full collection.
        for program in [one for one in self._arena.plans if one._runs == 1]:
            del self._arena.plans[program]
        driver, start = self._library.driver, self._arena.of_at_least(self._sized.nbytes).pointer
        with driver.session():
            plan = driver.plan(self.launches())
        places = [(shape, kind, start.plus(at) if isinstance(at, int) else at) for shape, kind, at in self._outputs]
        return _Placed(plan, [(self._inputs, start)] if self._inputs.size else [], places)

    # The rest is for profiles and tests.

    @cached_property
    def _tensors(self) -> dict[Tensor, Tensor]:
        return resize(self._compiled.schedule.graph.tensors, self._counts)

    @property
    def layout(self) -> Layout:
        offsets = self._compiled.schedule.offsets_by_tensor(self._sized.offsets)
        return Layout({self._tensors[tensor]: offset for tensor, offset in offsets.items()}, self._sized.nbytes)

    @property
    def steps(self) -> list[Step]:
        """One for each launch, with the operands of its class's sample."""
        steps = dict(self._steps())
        return [step for member in self._order.members for step in steps[member.sample]]

    @property
    def work(self) -> list[tuple[Tensor, ...]]:
        """For each step, the nodes whose cost is put down to it."""
        steps, work = dict(self._steps()), list[tuple[Tensor, ...]]()
        for member in self._order.members:
            nodes, count = tuple([self._tensors[node] for node in member.nodes]), len(steps[member.sample])
            work += [(node,) for node in nodes] if count == len(nodes) else [nodes] + [()] * (count - 1)
        return work
