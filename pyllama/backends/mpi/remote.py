"""Another rank as a device. Programs are only started there, so that rank 0 can go on to the next micro-batch."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from pyllama.backends.mpi import graphs
from pyllama.backends.mpi.channel import Answer, Channel
from pyllama.errors import ArgumentError, ComputeError
from pyllama.ggml import GgmlType, Graph, Tensor
from pyllama.ggml.backend import Memory, QueuedBackend, QueuedProgram, RemoteDevice, VaryingBackend
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, OutputIndices, checked_feed
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Array, Bytes, Floats, Shape

_MAX_RUNNING = 3  # programs that a rank may be behind by; the inputs of each are held until it starts
_BYTES_AT_ONCE = 64 << 20


class Rank(RemoteDevice):
    def __init__(self, channel: Channel, rank: int, description: str, is_gpu: bool) -> None:
        self.name, self.description, self.is_gpu = f"MPI{rank}", description, is_gpu
        self.channel, self.rank = channel, rank
        self.in_files: WeakKeyDictionary[Buffer, tuple[int, str]] = WeakKeyDictionary()  # a file's number, and a name

    def memory(self) -> Memory:
        return Memory(*self.channel.ask(self.rank, "memory").fields["memory"])

    def backend(self) -> "RankBackend":
        return RankBackend(self)


class RankBuffer(Buffer):
    def __init__(self, device: Rank, number: int, nbytes: int, writable: bool) -> None:
        self.device, self.number, self._nbytes, self.writable = device, number, nbytes, writable
        device.channel.keep_for(self, device.rank, number)

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        start, stop, _ = slice(start, stop).indices(self._nbytes)
        data = np.empty(max(stop - start, 0), np.uint8)
        for at in range(0, data.size, _BYTES_AT_ONCE):
            span = start + at, min(start + at + _BYTES_AT_ONCE, stop)
            answer = self.device.channel.ask(self.device.rank, "read", buffer=self.number, span=span)
            data[at : at + _BYTES_AT_ONCE] = answer.arrays[0]
        return data

    def write(self, start: int, data: Bytes) -> None:
        for at in range(0, data.size, _BYTES_AT_ONCE):
            part = data[at : at + _BYTES_AT_ONCE]
            self.device.channel.ask(self.device.rank, "write", [part], buffer=self.number, start=start + at)


class _RemoteRun:
    """The rank keeps its results for as long as this lives."""

    def __init__(self, device: Rank, number: int) -> None:
        self.device, self.number = device, number
        device.channel.keep_for(self, device.rank, number)


class RankResult:
    """One that is still on its rank. NumPy fetches it, and another rank gets it without rank 0 seeing it."""

    def __init__(self, run: _RemoteRun, index: int) -> None:
        self._run, self._index = run, index
        self._value: Array | None = None

    def send_to(self, rank: int) -> Answer:
        device = self._run.device
        return device.channel.tell(device.rank, "give", run=self._run.number, index=self._index, to=rank)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._value is None:
            try:
                self._value = self.send_to(0).get().arrays[0]
            except ValueError as error:  # which would be taken for a fault in this value's shape
                raise ComputeError(str(error)) from None
        return np.array(self._value, dtype, copy=copy)


class RankProgram(QueuedProgram):
    def __init__(self, backend: "RankBackend", number: int, inputs: dict[Tensor, Tensor], n_outputs: int) -> None:
        """`inputs` has each of the graph's at this program's counts."""
        self._backend, self._number, self._inputs, self._n_outputs = backend, number, inputs, n_outputs
        backend.device.channel.keep_for(self, backend.device.rank, number)

    def start(self, feeds: Feeds) -> Sequence[ArrayLike]:
        backend, device = self._backend, self._backend.device
        given = [feeds.get(tensor) for tensor in self._inputs]
        own = [tensor for tensor, value in zip(self._inputs, given, strict=True) if not isinstance(value, RankResult)]
        arrays = [checked_feed(tensor, feeds, self._inputs[tensor]) for tensor in own]
        backend.catch_up(_MAX_RUNNING - 1)
        with device.channel.exclusive():
            coming = [value.send_to(device.rank).number if isinstance(value, RankResult) else None for value in given]
            run = _RemoteRun(device, backend.queue("run", arrays, program=self._number, coming=coming))
        return [RankResult(run, index) for index in range(self._n_outputs)]

    def run(self, feeds: Feeds) -> list[Floats]:
        results = [np.asarray(result) for result in self.start(feeds)]
        self._backend.finish()
        return results


class _RankGraph:
    def __init__(self, backend: "RankBackend", number: int, graph: Graph) -> None:
        self._backend, self._number = backend, number
        self._inputs, self._n_outputs = graph.inputs, len(graph.outputs)
        backend.device.channel.keep_for(self, backend.device.rank, number)

    def at(self, counts: Counts, outputs: OutputIndices = None) -> RankProgram:
        backend, inputs = self._backend, {tensor: tensor.at(counts) for tensor in self._inputs}
        how = {"outputs": outputs, "threads": backend.threads, "batched": backend.batched}
        number = backend.queue("plan", (), graph=self._number, counts=dict(counts), **how)
        return RankProgram(backend, number, inputs, self._n_outputs if outputs is None else len(outputs))


class RankBackend(QueuedBackend, VaryingBackend):
    def __init__(self, device: Rank) -> None:
        self.device, self.name, self.threads, self.batched = device, device.name, 0, False
        self._number = device.channel.new_number()
        self._pending: deque[tuple[str, Answer]] = deque()
        device.channel.keep_for(self, device.rank, self._number)

    def queue(self, command: str, arrays: Sequence[Array] = (), **fields: Any) -> int:
        answer = self.device.channel.tell(self.device.rank, command, arrays, backend=self._number, **fields)
        self._pending.append((command, answer))
        return answer.number

    def catch_up(self, n_running: int) -> None:
        while sum(command == "run" for command, _ in self._pending) > n_running:
            self._pending.popleft()[1].get()

    def finish(self) -> None:
        pending, self._pending = self._pending, deque()
        for _, answer in pending:
            answer.get()

    def abandon(self) -> None:
        self._pending.clear()

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        """The rank reads a model's tensors from its own copy of the file. Any others are sent."""
        device, listed, arrays, loaded = self.device, [], [], []
        for tensor in tensors:
            if not (origin := device.in_files.get(tensor.storage)):
                arrays.append(tensor.storage.read())
            buffer = RankBuffer(device, device.channel.new_number(), tensor.nbytes, False)
            listed.append([buffer.number, tensor.shape, int(tensor.type), tensor.name, tensor in matrices, origin])
            loaded.append(stored(buffer, tensor.shape, tensor.type, tensor.name))
        self.queue("load", arrays, tensors=listed)
        return iter(loaded)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        device = self.device
        answer = device.channel.tell(device.rank, "zeros", backend=self._number, shape=shape, type=int(type))
        buffer = RankBuffer(device, answer.number, type.nbytes(math.prod(shape)), True)
        answer.get()
        return stored(buffer, shape, type)

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, RankBuffer) and buffer.device is self.device

    def supports(self, node: Tensor) -> bool:
        return True  # the rank's CPU takes whatever its GPU cannot

    def compile_varying(self, graph: Graph) -> _RankGraph:
        def number_of(buffer: Buffer) -> int:
            if not isinstance(buffer, RankBuffer) or not self.holds(buffer):
                raise ArgumentError(f"a tensor of this graph is not loaded on {self.name}")
            return buffer.number

        return _RankGraph(self, self.queue("compile", graph=graphs.describe(graph, number_of)), graph)
