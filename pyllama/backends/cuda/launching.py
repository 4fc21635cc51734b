"""Launches kernels, one by one or as a graph, with cuda-bindings: pycuda has neither graphs nor dependent launch."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from cuda.bindings import driver as bindings

from pyllama.backends.cuda.renderer import dynamic_bytes
from pyllama.backends.gpu.driver import GroupTooLargeError, Launch
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.language.routine import Routine
from pyllama.errors import ComputeError, OutOfMemoryError

_AS_GRAPH_NODE = 1  # CU_EVENT_RECORD_EXTERNAL: otherwise a captured event only orders work, and has no time
_STRIDE = 8  # bytes for each argument


class Queue(NamedTuple):
    """A device's one stream."""

    device_name: str
    stream: Any  # a CUstream
    free_with: Callable[[object, Callable[[], object]], None]  # calls the function once the object has gone

    def failure(self, what: str, status: Any) -> Exception:
        kind = OutOfMemoryError if status == bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY else ComputeError
        return kind(f"{self.device_name}: {what} failed with {status.name}")

    def call(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
        """The result of a function of cuda-bindings, if it has one."""
        result = function(*arguments)
        if result[0]:
            raise self.failure(function.__name__, result[0])
        return result[-1]


class CudaKernel:
    """A loaded kernel. The driver copies a launch's shape and arguments, so all its launches fill in the same ones."""

    def __init__(self, queue: Queue, routine: Routine, code: bytes) -> None:
        self._queue, self._name = queue, routine.name
        module = queue.call(bindings.cuModuleLoadData, code)
        self._function = queue.call(bindings.cuModuleGetFunction, module, routine.name.encode())
        limit = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        if (max_threads := queue.call(bindings.cuFuncGetAttribute, limit, self._function)) < routine.threads:
            queue.call(bindings.cuModuleUnload, module)
            raise GroupTooLargeError(
                f"{queue.device_name} runs {routine.name} in groups of at most {max_threads}, not {routine.threads}"
            )
        if nbytes := dynamic_bytes(routine):
            limit = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            queue.call(bindings.cuFuncSetAttribute, self._function, limit, nbytes)
        codes = [f"{one.code}{_STRIDE - struct.calcsize(one.code)}x" for one in routine.parameters]
        self._packed = ctypes.create_string_buffer(_STRIDE * len(codes))
        self._pack = partial(struct.Struct("".join(codes)).pack_into, self._packed, 0)
        start = ctypes.addressof(self._packed)
        self._addresses = (ctypes.c_void_p * len(codes))(*range(start, start + len(self._packed), _STRIDE))
        self._parameters = ctypes.addressof(self._addresses)
        self._configs = _config(queue, routine, False), _config(queue, routine, routine.features.dependent_launch)

    def launch(self, groups: int, arguments: Sequence[Any], follows_kernel: bool) -> None:
        """One that follows a kernel may start before that has ended, if it was written to wait for it."""
        self._pack(*[one[0].address + one[1] if type(one) is Pointer else one for one in arguments])
        config = self._configs[follows_kernel]
        config.gridDimX = groups
        [status] = bindings.cuLaunchKernelEx(config, self._function, self._parameters, 0)
        if status:
            raise self._queue.failure(f"a launch of {self._name}", status)


def _config(queue: Queue, routine: Routine, is_dependent: bool) -> Any:
    config = bindings.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes, config.hStream = routine.threads, dynamic_bytes(routine), queue.stream
    if is_dependent:  # in a capture, this makes the edge from the kernel before a programmatic one
        attribute = bindings.CUlaunchAttribute()
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def _launch_in_turn(launches: Iterable[Launch]) -> bool:
    """False if there are none."""
    follows_kernel = False
    for kernel, groups, arguments, _ in launches:
        kernel.launch(groups, arguments, follows_kernel)
        follows_kernel = True
    return follows_kernel


class _CudaGraph:
    """Work that is recorded as a graph when it is first launched as one."""

    def __init__(self, queue: Queue, work: Callable[[], object]) -> None:
        self._queue, self._work = queue, work
        self._graph: Any = None

    def _launch_graph(self) -> None:
        if self._graph is None:
            self._graph = self._record()
            self._queue.free_with(self, partial(bindings.cuGraphExecDestroy, self._graph))
        self._queue.call(bindings.cuGraphLaunch, self._graph, self._queue.stream)

    def _record(self) -> Any:
        queue = self._queue
        queue.call(
            bindings.cuStreamBeginCapture, queue.stream, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            self._work()
        finally:
            status, graph = bindings.cuStreamEndCapture(queue.stream)
        if status:
            raise queue.failure("recording a graph", status)
        try:
            return queue.call(bindings.cuGraphInstantiate, graph, 0)
        finally:
            bindings.cuGraphDestroy(graph)


class Plan(_CudaGraph):
    """The first run launches each kernel. The second records them as a graph, and from then on a run is one call."""

    def __init__(self, queue: Queue, launches: Iterable[Launch]) -> None:
        super().__init__(queue, partial(_launch_in_turn, launches))
        self._wants_graph = False

    def __call__(self) -> None:
        if self._wants_graph:
            self._launch_graph()
        else:
            self._wants_graph = bool(self._work())


class Timer(_CudaGraph):
    """A graph with an event before and after each part. Launched from Python, the parts would wait for the host.

    A part's kernels overlap as a plan's do, but no part starts before the last has ended.
    """

    def __init__(self, queue: Queue, parts: Sequence[Sequence[Launch]]) -> None:
        self._events = list[Any]()
        super().__init__(queue, partial(_launch_between_events, queue, parts, self._events))
        queue.free_with(self, partial(_destroy_events, self._events))
        self._events.extend(queue.call(bindings.cuEventCreate, 0) for _ in range(len(parts) + 1))

    def __call__(self) -> list[float]:
        self._launch_graph()
        self._queue.call(bindings.cuStreamSynchronize, self._queue.stream)
        return [self._queue.call(bindings.cuEventElapsedTime, *pair) / 1e3 for pair in pairwise(self._events)]


def _launch_between_events(queue: Queue, parts: Sequence[Sequence[Launch]], events: Sequence[Any]) -> None:
    for event, part in zip(events, [*parts, ()], strict=True):
        queue.call(bindings.cuEventRecordWithFlags, event, queue.stream, _AS_GRAPH_NODE)
        _launch_in_turn(part)


def _destroy_events(events: Sequence[Any]) -> None:
    for event in events:
        bindings.cuEventDestroy(event)
