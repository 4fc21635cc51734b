"""A device with a small memory of its own. It computes through the CPU backend, so its results have the CPU's bits."""

import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from pyllama.backends import devices
from pyllama.backends.cpu import CpuBackend
from pyllama.errors import ArgumentError, OutOfMemoryError
from pyllama.ggml import Graph
from pyllama.ggml.backend import Memory
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.graph import with_sources
from pyllama.ggml.scheduling.allocator import lay_out
from pyllama.ggml.tensor import host_zeros, on_host, stored
from pyllama.ggml.types import round_up


class FakeBuffer(Buffer):
    writable = True

    def __init__(self, device, inner):
        self.device, self.inner = device, inner
        device.take(self, inner.nbytes)

    def read(self, start=0, stop=None):
        data = self.inner.storage.read(start, stop).copy()
        self.device.counts["read"] += data.size
        return data

    def write(self, start, data):
        self.device.counts["written"] += data.size
        self.inner.storage.write(start, data)


class _Arena:
    nbytes = 0


class FakeProgram:
    def __init__(self, backend, graph):
        def inner(tensor):
            return own.get(tensor, tensor)

        assert all(backend.holds(tensor.buffer) for tensor in graph.tensors if tensor.buffer)
        own = {t: replace(t.buffer.inner, shape=t.shape, limit=t.limit) for t in graph.tensors if t.buffer}
        on_cpu = graph.rewrite(lambda _, node: with_sources(node, tuple(map(inner, node.sources))))
        self._program = backend.cpu.compile(Graph(list(map(inner, on_cpu.outputs)), on_cpu.effects))
        self._backend, self._graph, self._scratch = backend, graph, lay_out(graph, graph.levels()).nbytes

    def run(self, feeds):
        backend, counts = self._backend, self._backend.device.counts
        if backend.arena.nbytes < self._scratch:
            backend.arena = _Arena()
            backend.device.take(backend.arena, self._scratch)
            backend.arena.nbytes = self._scratch
        counts["runs"] += 1
        counts["fed"] += sum(tensor.nbytes for tensor in self._graph.inputs)
        counts["returned"] += sum(tensor.nbytes for tensor in self._graph.outputs)
        return self._program.run(feeds)


class FakeBackend:
    def __init__(self, device):
        self.device, self.name, self.cpu, self.arena = device, device.name, CpuBackend(1), _Arena()

    def load(self, tensors, matrices=()):
        for tensor, inner in zip(tensors, self.cpu.load(list(map(on_host, tensors)), matrices), strict=True):
            self.device.counts["loaded"] += tensor.nbytes
            self.device.loaded[tensor.name] += 1
            yield stored(FakeBuffer(self.device, inner), tensor.shape, tensor.type, tensor.name)

    def zeros(self, shape, type):
        return stored(FakeBuffer(self.device, host_zeros(shape, type)), shape, type)

    def holds(self, buffer):
        return isinstance(buffer, FakeBuffer) and buffer.device is self.device

    def supports(self, node):
        return True

    def compile(self, graph):
        return FakeProgram(self, graph)


class FakeDevice:
    """`counts` has the runs, and the bytes that moved in each way. `loaded` counts tensors by name."""

    def __init__(self, name="Fake0", total=1 << 30, is_gpu=True):
        self.name, self.description, self.is_gpu, self.total = name, f"the card {name}", is_gpu, total
        self.used, self.counts, self.loaded = 0, Counter(), Counter()

    def memory(self):
        return Memory(self.total - self.used, self.total)

    def backend(self):
        return FakeBackend(self)

    def take(self, owner, nbytes):
        if (nbytes := round_up(nbytes, 256)) > self.total - self.used:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes")
        self.used += nbytes
        weakref.finalize(owner, self._give_back, nbytes)

    def _give_back(self, nbytes):
        self.used -= nbytes


def install(monkeypatch, *fakes, absences=()):
    """As the machine's only devices."""

    def named(name):
        for fake in fakes:
            if fake.name.lower() == name.lower():
                return fake
        raise ArgumentError(f"there is no device {name}")

    monkeypatch.setattr(devices, "default_devices", lambda: [fake for fake in fakes if fake.is_gpu])
    monkeypatch.setattr(devices, "named_device", named)
    monkeypatch.setattr(devices, "survey", lambda: SimpleNamespace(devices=list(fakes), absences=list(absences)))
    return fakes
