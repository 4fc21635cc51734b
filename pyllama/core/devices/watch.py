"""Explains a device's lack of memory in terms of the model and the context that needed it."""

import math
from collections.abc import Collection, Iterator, Sequence
from weakref import WeakKeyDictionary

from pyllama.core.devices.fitting import Fitter, held_weights, mebibytes
from pyllama.core.devices.placement import ContextBudget, is_remote
from pyllama.core.model import Model
from pyllama.errors import OutOfMemoryError
from pyllama.ggml import Backend, GgmlType, Graph, Program, Tensor
from pyllama.ggml.backend import Device, VaryingBackend, VaryingProgram
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, OutputIndices
from pyllama.ggml.types import Array, Shape
from pyllama.ggml.varying import compile_varying

_WHILE_GROWING = 4  # times the cache: the old, the new of twice its size, and one for batches that stand alone


class _Ledger:
    """What one context has on all its devices."""

    def __init__(self, model: Model, budget: ContextBudget) -> None:
        self._model, self._budget = model, budget
        self.state: WeakKeyDictionary[Buffer, tuple[Device, int]] = WeakKeyDictionary()
        self.has_compiled = False

    def shortage(self, device: Device, cause: str, cache_copies: int = 1) -> OutOfMemoryError:
        placed, held = self._model.placement, held_weights(self._model)
        for own, nbytes in list(self.state.values()):
            held[own] += nbytes
        fitter = Fitter(self._model, placed.asked._replace(budget=self._budget), held)
        return OutOfMemoryError(f"{fitter.shortage(placed, device, cause, cache_copies)}, and a smaller -c or -ub may")


class _WatchedProgram:
    def __init__(self, program: Program, backend: "_WatchedBackend") -> None:
        self._program, self._backend = program, backend

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            return self._program.run(feeds)
        except OutOfMemoryError as error:
            raise self._backend.no_scratch(error) from error


class _WatchedGraph:
    def __init__(self, compiled: VaryingProgram, backend: "_WatchedBackend") -> None:
        self._compiled, self._backend = compiled, backend

    def at(self, counts: Counts, outputs: OutputIndices = None) -> Program:
        try:
            return _WatchedProgram(self._compiled.at(counts, outputs), self._backend)
        except OutOfMemoryError as error:
            raise self._backend.no_scratch(error) from error


class _WatchedBackend(VaryingBackend):
    """A device's backend, whose out-of-memory errors say what would fit."""

    def __init__(self, device: Device, ledger: _Ledger) -> None:
        self._device, self._ledger, self._backend = device, ledger, device.backend()
        self.name = self._backend.name

    def no_scratch(self, error: OutOfMemoryError) -> OutOfMemoryError:
        return self._ledger.shortage(self._device, f"a batch found no room to be computed in ({error})")

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        try:
            yield from self._backend.load(tensors, matrices)
        except OutOfMemoryError as error:
            raise self.no_scratch(error) from error

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        try:
            tensor = self._backend.zeros(shape, type)
        except OutOfMemoryError as error:
            cause = f"the cache found no room for {mebibytes(type.nbytes(math.prod(shape)))} more"
            copies = _WHILE_GROWING if self._ledger.has_compiled else 1
            raise self._ledger.shortage(self._device, cause, copies) from error
        self._ledger.state[tensor.storage] = self._device, tensor.nbytes
        return tensor

    def holds(self, buffer: Buffer) -> bool:
        return self._backend.holds(buffer)

    def supports(self, node: Tensor) -> bool:
        return self._backend.supports(node)

    def compile_varying(self, graph: Graph) -> VaryingProgram:
        self._ledger.has_compiled = True
        try:
            return _WatchedGraph(compile_varying(self._backend, graph), self)
        except OutOfMemoryError as error:
            raise self.no_scratch(error) from error


def watched_backends(model: Model, budget: ContextBudget) -> dict[Device, Backend]:
    """A new one for each of the model's devices. Another rank explains itself."""
    ledger = _Ledger(model, budget)
    return {one: one.backend() if is_remote(one) else _WatchedBackend(one, ledger) for one in model.placement.devices}
