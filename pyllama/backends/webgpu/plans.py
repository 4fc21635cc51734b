"""Turns launches into dispatches, and those into submissions that are short enough for a desktop's watchdog."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyllama.backends.gpu.driver import Launch
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.language.routine import Routine
from pyllama.backends.webgpu.bindings import BindingLimits, bindings_of
from pyllama.backends.webgpu.native import Dispatch, NativeDevice, Pipeline
from pyllama.backends.webgpu.renderer import Pattern, WgslRenderer, operands, scalars, table_offsets
from pyllama.ggml.types import ceil_div, round_up

_FIRST_SUBMISSION, _MAX_SUBMISSION = 16, 128  # dispatches; the device is idle until the first arrives
_MIN_GROUPS = 128  # in a part of a launch


class DispatchLimits(NamedTuple):
    bindings: BindingLimits
    uniform_alignment: int
    groups: int  # of a dispatch
    result_bytes: int  # of a submission. Work follows the size of results, times a launch's effort.


class Shader:
    """A routine, which is compiled for each pattern of bindings that its launches have."""

    def __init__(self, device: NativeDevice, routine: Routine, limits: DispatchLimits) -> None:
        self.routine, self._device, self._limits = routine, device, limits
        self._pipelines: dict[Pattern, Pipeline] = {}
        buffers, numbers = operands(routine), scalars(routine)
        self._buffers, self._scalars = ([*map(routine.parameters.index, own)] for own in (buffers, numbers))
        self._written = [at for at, storage in enumerate(buffers) if storage.writes]
        codes = "i" + "".join(scalar.code for scalar in numbers) + "i" * len(buffers)
        self._arguments = struct.Struct(f"<{codes}{-4 * len(codes) % 16}x")
        self.argument_bytes = round_up(self._arguments.size, limits.uniform_alignment)
        self._tables = [self._load_tables()] if routine.tables else []

    def _load_tables(self) -> tuple[Any, int, int]:
        *starts, nbytes = table_offsets(self.routine)
        buffer = self._device.buffer(nbytes, "constants")
        for table, start in zip(self.routine.tables, starts, strict=True):
            self._device.write(buffer, start, np.ascontiguousarray(table.words))
        return buffer, 0, nbytes

    def _pipeline(self, pattern: Pattern) -> Pipeline:
        if pattern not in self._pipelines:
            # Uniform memory is slow where threads read different places, but has its own count of bindings.
            table_space = "storage" if len(pattern) < self._limits.bindings.number else "uniform"
            types = ["writable" if is_writable else "storage" for is_writable, _ in pattern]
            source = WgslRenderer(self.routine, pattern, table_space).source()
            self._pipelines[pattern] = self._device.pipeline(
                source, ["uniform", *types, *[table_space] * len(self._tables)]
            )
        return self._pipelines[pattern]

    def written(self, launch: Launch) -> list[Pointer]:
        given: Sequence[Any] = launch.arguments
        return [given[self._buffers[at]] for at in self._written]

    def dispatches(self, launch: Launch, step: int, uniforms: Any, arguments: bytearray) -> Iterator[Dispatch]:
        """One for each `step` groups. Their arguments are appended to `arguments`, which are to fill `uniforms`."""
        given: Sequence[Any] = launch.arguments
        pointers = [given[at] for at in self._buffers]
        bindings, offsets = bindings_of(pointers, self._written, self._limits.bindings), [0] * len(pointers)
        for binding in bindings:
            for at in binding.operands:
                offsets[at] = pointers[at].offset - binding.start
        pipeline = self._pipeline(tuple((binding.is_writable, binding.operands) for binding in bindings))
        ranges = [(one.allocation.buffer, one.start, one.stop - one.start) for one in bindings] + self._tables
        values = [given[at] for at in self._scalars] + offsets
        for first in range(0, launch.groups, step):
            bind_group = self._device.bind_group(
                pipeline.layout, [(uniforms, len(arguments), self._arguments.size), *ranges]
            )
            arguments += self._arguments.pack(first, *values).ljust(self.argument_bytes, b"\0")
            yield Dispatch(pipeline.handle, bind_group, min(step, launch.groups - first))


class DispatchPart(NamedTuple):
    """Some of a launch's groups."""

    dispatch: Dispatch
    launch: int  # its number
    result_bytes: int


def _result_bytes(launches: Sequence[Launch]) -> list[int]:
    """What each writes to the allocation that most write to. Any other is a cache, of which few cells change."""
    written = [launch.kernel.written(launch) for launch in launches]
    counts = Counter(pointer.allocation for own in written for pointer in own)
    arena = max(counts, key=counts.__getitem__, default=None)
    sizes = [sum(pointer.nbytes for pointer in own if pointer.allocation is arena) for own in written]
    return [size * launch.effort for size, launch in zip(sizes, launches, strict=True)]


def parts_of(device: NativeDevice, launches: Sequence[Launch], limits: DispatchLimits) -> list[DispatchPart]:
    """Groups are independent, so a launch that is too large for one dispatch, or one submission, is made in several."""
    sizes, steps, nbytes = _result_bytes(launches), [], 0
    for launch, size in zip(launches, sizes, strict=True):
        step = ceil_div(launch.groups, max(ceil_div(size, limits.result_bytes), 1))
        steps.append(min(max(step, _MIN_GROUPS), limits.groups))
        nbytes += ceil_div(launch.groups, steps[-1]) * launch.kernel.argument_bytes
    if not nbytes:
        return []
    uniforms, arguments = device.buffer(nbytes, "constants"), bytearray()
    parts = [
        DispatchPart(dispatch, number, size * dispatch.groups // launch.groups)
        for number, (launch, size, step) in enumerate(zip(launches, sizes, steps, strict=True))
        for dispatch in launch.kernel.dispatches(launch, step, uniforms, arguments)
    ]
    device.write(uniforms, 0, arguments)
    return parts


def submissions_of(parts: Sequence[DispatchPart], limits: DispatchLimits) -> list[list[Dispatch]]:
    submissions: list[list[Dispatch]] = []
    remaining = nbytes = 0
    for part in parts:
        if not remaining or nbytes + part.result_bytes > limits.result_bytes:
            remaining, nbytes = _MAX_SUBMISSION if submissions else _FIRST_SUBMISSION, 0
            submissions.append([])
        submissions[-1].append(part.dispatch)
        remaining, nbytes = remaining - 1, nbytes + part.result_bytes
    return submissions
