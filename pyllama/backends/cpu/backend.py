"""The backend: loads weights, and compiles graphs to plans."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial

from pyllama.backends.cpu import host
from pyllama.backends.cpu.code_cache import kernel_library
from pyllama.backends.cpu.fusion import fuse, nbytes_of
from pyllama.backends.cpu.isa import choose_isa
from pyllama.backends.cpu.lowering import can_lower, lower
from pyllama.backends.cpu.panels import PanelBuffer, fits_panels, panel_nbytes
from pyllama.backends.cpu.plan import CpuPlan, KernelCall, Lowering, Order, scratch_stride
from pyllama.backends.cpu.pool import Pool
from pyllama.backends.cpu.profile import Profile
from pyllama.backends.cpu.specs import Weights
from pyllama.backends.input_buffer import InputBuffer
from pyllama.backends.schedule import GraphSchedule
from pyllama.errors import ArgumentError
from pyllama.ggml.backend import VaryingBackend
from pyllama.ggml.buffer import Buffer, HostBuffer, reserve
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, Graph, OutputIndices
from pyllama.ggml.ops import GetRows, Matmul
from pyllama.ggml.scheduling.allocator import ALIGNMENT
from pyllama.ggml.tensor import Tensor, host_zeros, on_host, stored
from pyllama.ggml.types import NUMPY_TYPES, Array, Bytes, Floats, GgmlType, Shape, ceil_div, round_up
from pyllama.ggml.varying import resize

log = logging.getLogger(__name__)

# Repacked weights are private memory, which the system cannot drop and read again as it can a mapped file.
_MAX_REPACKED_SHARE = 0.5
_REPACK_BYTES = 16 << 20  # of a matrix that are held both ways at once


class CpuProgram:
    """A compiled graph at some counts."""

    def __init__(self, compiled: "_Compiled", counts: Counts, outputs: OutputIndices) -> None:
        backend, schedule, order = compiled.backend, compiled.schedule, compiled.order_for(outputs)
        sized = schedule.at(counts, partial(nbytes_of, threads=backend.threads))
        samples = [sized.samples[at] for at in order.samples]
        steps = [lower(Lowering(backend.kernels, backend.threads, operands), node) for (node,), operands in samples]
        self.arena = arena = backend.shared("arena", sized.nbytes)
        start = arena.ctypes.data
        records, n_tasks = order.records(steps, compiled.addresses + [start + offset for offset in sized.offsets])
        plan = CpuPlan(records, n_tasks, len(order.nodes), backend.threads, backend.scratch_for(steps))
        pool = backend.pool
        self._execute: Callable[[Feeds], None] = lambda _: pool.run(plan)
        if backend.profile:
            self._execute = backend.profile.timed(pool, plan, order.nodes, resize(schedule.graph.tensors, counts))

        def view(tensor: Tensor) -> Array:
            own = tensor.at(counts)
            if tensor.base.buffer:
                return tensor.base.at(counts).numpy().reshape(own.shape)
            memory = arena[schedule.offset(tensor, sized.offsets) :][: own.nbytes]
            return memory.view(NUMPY_TYPES[own.type]).reshape(own.shape)

        self._inputs = [InputBuffer(tensor, view(tensor), tensor.at(counts)) for tensor in schedule.graph.inputs]
        self._outputs = [view(tensor) for tensor in schedule.graph.selected(outputs)]
        self._schedule, self._offsets = schedule, sized.offsets  # the plan has only addresses; this keeps the buffers
        self._files = compiled.files

    @property
    def offsets(self) -> dict[Tensor, int]:
        return self._schedule.offsets_by_tensor(self._offsets)

    def run(self, feeds: Feeds) -> list[Floats]:
        for input_buffer in self._inputs:
            input_buffer.fill(feeds)
        self._execute(feeds)
        for file in self._files:
            file.check()
        return [view.copy() for view in self._outputs]


class _Compiled:
    """All that a graph's programs have in common."""

    def __init__(self, backend: "CpuBackend", schedule: GraphSchedule) -> None:
        self.backend, self.schedule = backend, schedule
        self.addresses = [_address(backend, tensor) for tensor in schedule.stored]
        self.files = {tensor.storage.mapped_file for tensor in schedule.stored if tensor.storage.mapped_file}
        self.order_for = cache(lambda outputs: Order(schedule.members_for(outputs)))

    def at(self, counts: Counts, outputs: OutputIndices = None) -> CpuProgram:
        return CpuProgram(self, counts, outputs)


def _address(backend: "CpuBackend", tensor: Tensor) -> int:
    if not isinstance(tensor.buffer, HostBuffer | PanelBuffer) or not backend.holds(tensor.buffer):
        raise ArgumentError(f"{tensor} is not loaded on this backend")
    return tensor.buffer.address


class CpuBackend(VaryingBackend):
    """The backend that runs SIMD kernels on a pool of threads.

    `isa` names an instruction set. `guard` leaves that many spare bytes after each temporary, for tests.
    """

    name = "CPU"

    def __init__(self, threads: int = 0, *, isa: str | None = None, repack: bool = True, guard: int = 0) -> None:
        self.isa = choose_isa(isa)
        self._asked_threads: int | None = None
        self.set_threads(threads)
        self._repack, self._guard = repack, guard
        self.kernels = kernel_library(self.isa)
        self.pool = Pool(self.kernels)
        self.profile: Profile | None = None  # programs that are made while this is set record their runs in it
        self._memory = {"arena": reserve(0), "scratch": reserve(0)}

    def set_threads(self, threads: int) -> None:
        """For programs made from now on. Zero or less picks a count."""
        if threads == self._asked_threads:  # each new plan asks, and finding the limit reads files
            return
        self._asked_threads = threads
        self.threads = min(threads, host.usable_threads()) if threads > 0 else host.default_threads()
        if self.threads < threads:
            log.info("%d threads were asked for, but only %d can run at once", threads, self.threads)

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        chosen = [t for t in tensors if self._repack and t in matrices and fits_panels(t, self.isa.lanes)]
        sizes = {matrix: round_up(panel_nbytes(matrix, self.isa.lanes), ALIGNMENT) for matrix in chosen}
        if sum(sizes.values()) > _MAX_REPACKED_SHARE * host.total_memory():
            log.info("the weights are large for this machine's memory, so they are not repacked")
            sizes = {}
        slab = reserve(sum(sizes.values()), huge_pages=True)
        for tensor in tensors:
            if tensor in sizes:
                yield self._to_panels(tensor, slab[: panel_nbytes(tensor, self.isa.lanes)])
                slab = slab[sizes[tensor] :]
            elif sizes and len(tensor.shape) == 1:  # left in the file, each would keep much of it mapped
                copy = HostBuffer(tensor.storage.read().copy())
                tensor.storage.release()
                yield stored(copy, tensor.shape, tensor.type, tensor.name)
            else:
                yield on_host(tensor)

    def _to_panels(self, matrix: Tensor, panels: Bytes) -> Tensor:
        lanes, (rows, columns) = self.isa.lanes, (matrix.size // matrix.shape[-1], matrix.shape[-1])
        row_bytes = matrix.type.nbytes(columns)
        kernel = self.kernels.get("repack.repack", Weights(matrix.type, in_panels=False))
        part_rows = round_up(ceil_div(_REPACK_BYTES, row_bytes), lanes)
        for row in range(0, rows, part_rows):
            part = matrix.storage.read(row * row_bytes, (row + part_rows) * row_bytes)
            count, out = part.size // row_bytes, panels.ctypes.data + row * row_bytes
            per_task = ceil_div(count, 2 * self.threads * lanes)
            arguments = kernel.pack(matrix=part.ctypes.data, rows=count, columns=columns, per_task=per_task, out=out)
            self.run_step(KernelCall(kernel, ceil_div(count, per_task * lanes), arguments, lanes * row_bytes))
            matrix.storage.release()
        return stored(PanelBuffer(panels, matrix, lanes), matrix.shape, matrix.type, matrix.name)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        return host_zeros(shape, type)

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, HostBuffer) or (isinstance(buffer, PanelBuffer) and buffer.lanes == self.isa.lanes)

    def supports(self, node: Tensor) -> bool:
        return can_lower(node.op) and _reads_panels_as_matrices(node)

    def compile_varying(self, graph: Graph) -> _Compiled:
        for node in graph.nodes:
            if not _reads_panels_as_matrices(node):
                raise ArgumentError(f"{node} cannot read a repacked matrix; only matmul and get_rows can")
        return _Compiled(self, GraphSchedule(fuse(graph, self.isa, self.threads), self._guard))

    def run_step(self, step: KernelCall) -> None:
        self.pool.run(CpuPlan(step.record(), step.tasks, 1, self.threads, self.scratch_for([step])))

    def scratch_for(self, steps: Sequence[KernelCall]) -> Bytes:
        nbytes = self.threads * scratch_stride(steps)
        return self.shared("scratch", nbytes)[:nbytes]

    def shared(self, purpose: str, nbytes: int) -> Bytes:
        """Programs run one at a time, so they share memory. It doubles as needed; older programs keep the old."""
        if self._memory[purpose].size < nbytes:
            size = max(nbytes, 2 * self._memory[purpose].size)
            self._memory[purpose] = reserve(size, huge_pages=size > 1 << 19)
        return self._memory[purpose]


def _reads_panels_as_matrices(node: Tensor) -> bool:
    """Panels are in an order that only the matrix argument of matmul and get_rows understands."""
    matrix_at = 1 if isinstance(node.op, Matmul) else 0 if isinstance(node.op, GetRows) else None
    return all(at == matrix_at for at, source in enumerate(node.sources) if type(source.buffer) is PanelBuffer)
