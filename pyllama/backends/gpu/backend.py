"""The device and its backend."""

from collections.abc import Collection, Iterator, Sequence

from pyllama.backends.gpu.buffers import GpuBuffer, GpuPanels
from pyllama.backends.gpu.driver import Driver
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.loading import Loader
from pyllama.backends.gpu.lowering import can_lower
from pyllama.backends.gpu.panels import goes_in_panels
from pyllama.backends.gpu.program import Arena, GpuGraph
from pyllama.backends.gpu.self_test import SelfTest
from pyllama.backends.gpu.tuning import DEFAULT_TUNING, Target, Tuning
from pyllama.errors import ArgumentError
from pyllama.ggml.backend import DeviceLimits, Memory, VaryingBackend
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.graph import Graph
from pyllama.ggml.ops import GetRows, Matmul
from pyllama.ggml.tensor import Reshape, Stored, Tensor
from pyllama.ggml.types import GgmlType, Shape


class GpuBackend(VaryingBackend):
    """`guard` leaves that many spare bytes after each temporary, for tests."""

    def __init__(self, library: Library, guard: int = 0, tuning: Tuning = DEFAULT_TUNING) -> None:
        self._library, self._driver, self._guard, self._tuning = library, library.driver, guard, tuning
        self.name, self.arena = self._driver.name, Arena(self._driver)

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        return Loader(self._library).load(tensors)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        tensor, reach = Tensor(shape, type, Stored()), self._driver.features.max_binding
        if tensor.nbytes > reach:
            raise self._driver.no_room(tensor.nbytes, f"its kernels reach at most {reach / 2**20:.0f} MiB of a tensor")
        with self._driver.session():
            tensor.buffer = GpuBuffer(self._driver, self._driver.allocate(tensor.nbytes), tensor.nbytes, writable=True)
        return tensor

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, GpuBuffer) and buffer.driver is self._driver

    def supports(self, node: Tensor) -> bool:
        target = Target(self._driver.features, self._driver.units)
        return can_lower(node, target) and all(_is_laid_out(node, at) for at in range(len(node.sources)))

    def compile_varying(self, graph: Graph) -> GpuGraph:
        for tensor in graph.tensors:
            if tensor.buffer and not self.holds(tensor.buffer):
                raise ArgumentError(f"{tensor} is not loaded on {self.name}")
            if tensor.sources and not isinstance(tensor.op, Reshape) and not self.supports(tensor):
                raise ArgumentError(f"{self.name} cannot compute {tensor} from {tensor.sources}")
        return GpuGraph(graph, self._library, self.arena, self._guard, self._tuning)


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
        self.library, reach = Library(driver), driver.features.max_binding
        self.limits = DeviceLimits(driver.drives_display, driver.is_unified, driver.largest_allocation, reach)
        self.fault = SelfTest(driver, self.backend).fault

    def memory(self) -> Memory:
        return self.library.driver.memory()

    def backend(self) -> GpuBackend:
        return GpuBackend(self.library)

    def __repr__(self) -> str:
        return f"{self.name} ({self.description})"
