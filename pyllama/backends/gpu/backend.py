"""The device and its backend: compiles graphs to plans over one arena."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.backends.gpu.buffers import GpuBuffer, GpuPanels
from pyllama.backends.gpu.driver import Driver, Launch, Pointer
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.loading import Loader
from pyllama.backends.gpu.lowering import can_lower, fuse, step_of
from pyllama.backends.gpu.panels import goes_in_panels
from pyllama.backends.gpu.tuning import DEFAULT_TUNING, Tuning
from pyllama.backends.inlet import Inlet
from pyllama.errors import ArgumentError
from pyllama.ggml.allocator import lay_out
from pyllama.ggml.backend import Memory
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.graph import Feeds, Graph
from pyllama.ggml.ops import GetRows, Matmul
from pyllama.ggml.tensor import Reshape, Stored, Tensor
from pyllama.ggml.types import NUMPY_TYPES, Array, GgmlType, Shape, round_up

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
        levels = graph.levels()
        self.layout = lay_out(graph, levels, guard)
        self.nodes = [node for level in levels for node in level]
        self.steps = [step_of(node, tuning) for node in self.nodes]
        self._library, self._arena, self._outputs = library, arena, graph.outputs
        spans = {tensor: (at := self.layout.offsets[tensor], at + tensor.nbytes) for tensor in graph.inputs}
        self._inputs = np.full(max((stop for _, stop in spans.values()), default=0), 0xFF, np.uint8)
        self._inlets = [
            Inlet(tensor, self._inputs[start:stop].view(NUMPY_TYPES[tensor.type]).reshape(tensor.shape))
            for tensor, (start, stop) in spans.items()
        ]

    def _locate(self, start: Pointer, tensor: Tensor) -> Pointer:
        base = tensor.base
        return base.buffer.pointer if isinstance(base.buffer, GpuBuffer) else start.plus(self.layout.offsets[base])

    def launches(self) -> list[Launch]:
        """One for each node. Call this in a session, and not before the first run, which makes room in the arena."""
        start = self._arena.of_at_least(self.layout.nbytes).pointer
        return self._library.launches(self.steps, partial(self._locate, start))

    def run(self, feeds: Feeds) -> list[Array]:
        for inlet in self._inlets:
            inlet.fill(feeds)
        driver, start = self._library.driver, self._arena.of_at_least(self.layout.nbytes).pointer
        results = [np.empty(output.shape, NUMPY_TYPES[output.type]) for output in self._outputs]
        with driver.session():
            if (plan := self._arena.plans.get(self)) is None:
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


class GpuBackend:
    """`guard` leaves that many spare bytes after each temporary, for tests."""

    def __init__(self, library: Library, guard: int = 0, tuning: Tuning = DEFAULT_TUNING) -> None:
        self._library, self._driver, self._guard, self._tuning = library, library.driver, guard, tuning
        self.name, self.arena = self._driver.name, Arena(self._driver)

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        return Loader(self._library).load(tensors)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        tensor = Tensor(shape, type, Stored())
        with self._driver.session():
            tensor.buffer = GpuBuffer(self._driver, self._driver.allocate(tensor.nbytes), tensor.nbytes, writable=True)
        return tensor

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, GpuBuffer) and buffer.driver is self._driver

    def supports(self, node: Tensor) -> bool:
        return can_lower(node) and all(_is_laid_out(node, at) for at in range(len(node.sources)))

    def compile(self, graph: Graph) -> GpuProgram:
        for tensor in graph.tensors:
            if tensor.buffer and not self.holds(tensor.buffer):
                raise ArgumentError(f"{tensor} is not loaded on {self.name}")
            if tensor.sources and not isinstance(tensor.op, Reshape) and not self.supports(tensor):
                raise ArgumentError(f"{self.name} cannot compute {tensor} from {tensor.sources}")
        fused = fuse(graph, self._driver.units, self._tuning)
        return GpuProgram(fused, self._library, self.arena, self._guard, self._tuning)


def _is_laid_out(node: Tensor, at: int) -> bool:
    """Kernels read quantized matrices from panels, and nothing else. What is elsewhere is laid out if it is loaded."""
    source = node.sources[at]
    buffer, is_matrix = source.base.buffer, (type(node.op), at) in ((Matmul, 1), (GetRows, 0))
    if isinstance(buffer, GpuPanels):
        return is_matrix and buffer.serves_as(source.shape)
    return not (is_matrix and goes_in_panels(source) and isinstance(buffer, GpuBuffer))


class GpuDevice:
    def __init__(self, driver: Driver) -> None:
        self.name, self.description, self.is_gpu = driver.name, driver.description, driver.is_gpu
        self.library = Library(driver)

    def memory(self) -> Memory:
        return self.library.driver.memory()

    def backend(self) -> GpuBackend:
        return GpuBackend(self.library)

    def __repr__(self) -> str:
        return f"{self.name} ({self.description})"
