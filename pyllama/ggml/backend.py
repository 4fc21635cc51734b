"""What a device must provide to run graphs."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from pyllama.ggml.buffer import Buffer
from pyllama.ggml.graph import Feeds, Graph
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Floats, GgmlType, Shape


class Program(Protocol):
    """A compiled graph."""

    def run(self, feeds: Feeds) -> list[Floats]:
        """Compute the graph from a value for each input. The results are new arrays."""


class Backend(Protocol):
    """A device. A backend and its programs serve one thread at a time; its stored tensors can be shared."""

    name: str

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        """Yield each stored tensor as this device holds it. Those in `matrices` may be laid out for matmul."""

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        """Writable state. Where the device allows, memory is committed as it is written."""

    def holds(self, buffer: Buffer) -> bool:
        """Whether nodes on this device can read `buffer` where it is."""

    def supports(self, node: Tensor) -> bool: ...

    def compile(self, graph: Graph) -> Program:
        """Every node of `graph` is supported, and every buffer is held."""


class Memory(NamedTuple):
    """In bytes."""

    free: int
    total: int


class Device(Protocol):
    """Something with a memory of its own. Whatever finds no room there raises OutOfMemoryError."""

    name: str  # such as CUDA0
    description: str
    is_gpu: bool  # any other is used only when it is named

    def memory(self) -> Memory: ...

    def backend(self) -> Backend:
        """A new one, with its own scratch. Each holds what any other of this device has stored."""
