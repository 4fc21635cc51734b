"""What a device must provide to run graphs."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from numpy.typing import ArrayLike

from pyllama.ggml.buffer import Buffer
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, Graph, OutputIndices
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


class VaryingProgram(Protocol):
    """A compiled graph whose shapes have `Extent`s."""

    def at(self, counts: Counts, outputs: OutputIndices = None) -> Program:
        """The program for these counts, which are at most the graph's. It is fed through the graph's own inputs.

        It gives the `outputs` alone, and leaves out what only the others need. Every input is still fed.
        """


class VaryingBackend(Backend, ABC):
    """One that serves any counts from a single compilation. Any other compiles a resized graph for each."""

    @abstractmethod
    def compile_varying(self, graph: Graph) -> VaryingProgram:
        """As `compile`."""

    def compile(self, graph: Graph) -> Program:
        return self.compile_varying(graph).at({})


class Memory(NamedTuple):
    """A device's memory, in bytes."""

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


class DeviceLimits(NamedTuple):
    """What placement must know of a device, beside the size of its memory."""

    drives_display: bool = False
    is_unified: bool = False  # its memory is the CPU's
    max_weight_bytes: int = sys.maxsize  # of one tensor
    max_state_bytes: int = sys.maxsize  # of one tensor that kernels write, such as a layer's keys


_NO_LIMITS = DeviceLimits()


def limits_of(device: Device | None) -> DeviceLimits:
    """A device need not have the attribute `limits`."""
    return getattr(device, "limits", _NO_LIMITS)


class QueuedProgram(Program, ABC):
    @abstractmethod
    def start(self, feeds: Feeds) -> Sequence[ArrayLike]:
        """As `run`, without waiting. A result can be fed to another program, and NumPy waits for it."""


class QueuedBackend(Backend, ABC):
    """One that works through its calls in order, while the caller goes on."""

    threads: int  # for programs compiled from now on; 0 leaves it to the device
    batched: bool  # whether those are for prompts, and not single tokens

    @abstractmethod
    def finish(self) -> None:
        """Wait for all that was asked, and raise the first failure."""

    @abstractmethod
    def abandon(self) -> None:
        """What was asked is still done, but its failures no longer matter."""


class RemoteDevice(Device, ABC):
    """One in another process."""

    @abstractmethod
    def backend(self) -> QueuedBackend: ...
