"""What a vendor's interface must provide to run the kernels on one device."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pyllama.backends.gpu.language import Features
from pyllama.backends.gpu.language.kernel import Pointer, Unit, trace
from pyllama.backends.gpu.language.routine import Routine
from pyllama.errors import ComputeError, OutOfMemoryError
from pyllama.ggml.backend import Memory
from pyllama.ggml.types import Array

log = logging.getLogger(__name__)

Copies = Sequence[tuple[Array, Pointer]]


class GroupTooLargeError(ComputeError):
    """A kernel was built, but cannot run with as many threads in a group as the device otherwise allows."""


def group_size(max_threads: int) -> int:
    """`Features.threads`, for a device that allows so many."""
    return 1 << min(max_threads, Features().threads).bit_length() - 1


class Launch(NamedTuple):
    kernel: Any  # from `Driver.build`
    groups: int
    arguments: Sequence[Pointer | float]  # one for each of the routine's parameters
    effort: int = 1  # see `Step`


class Driver(ABC):
    """The device does things in the order asked. Make every call but `memory` and `can_open` in a `session`."""

    name: str
    description: str
    version: str  # of the vendor's driver and compiler: a device is tested again when this changes
    is_gpu: bool
    drives_display = True  # unless it is known not to
    is_unified = False  # its memory is the CPU's
    features: Features
    units: int  # that run groups of threads side by side
    largest_allocation: int
    error_type: type[Exception]  # of the vendor's package

    def __init__(self) -> None:
        self._lock, self._process = threading.Lock(), os.getpid()
        self._has_refused = False

    @contextmanager
    def session(self) -> Iterator[None]:
        """One thread's turn. When it ends, the device has done all that it was asked."""
        if os.getpid() != self._process:
            raise ComputeError(f"{self.name} cannot be used in a forked child of the process that opened it")
        try:
            with self._lock, self._turn():
                yield
        except self.error_type as error:
            kind = OutOfMemoryError if self._is_out_of_memory(error) else ComputeError
            raise kind(f"{self.name}: {error}") from error

    def run(self, plan: Callable[[], None], inputs: Copies, outputs: Copies) -> None:
        """A whole session: upload the inputs, call the plan, and download the outputs. Each token takes one."""
        with self.session():
            self._run(plan, inputs, outputs)

    def _run(self, plan: Callable[[], None], inputs: Copies, outputs: Copies) -> None:
        for data, pointer in inputs:
            self.upload(pointer, data)
        plan()
        for out, pointer in outputs:
            self.download(out, pointer)

    def allocate(self, nbytes: int) -> Pointer:
        """Zeros."""
        if nbytes > self.largest_allocation:
            raise self.no_room(nbytes, f"it gives at most {self.largest_allocation / 2**20:.0f} MiB in one piece")
        if (allocation := self._allocate(nbytes)) is None:
            free, total = self._memory()
            raise self.no_room(nbytes, f"{free / 2**20:.0f} of its {total / 2**20:.0f} MiB are free")
        return Pointer(allocation)

    def no_room(self, nbytes: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(f"{self.name} has no room for {nbytes / 2**20:.1f} MiB more: {reason}")

    def can_open(self) -> bool:
        """A card that is full, broken or another process's alone cannot be opened."""
        if os.getpid() == self._process:
            with self._lock:
                try:
                    self._open()
                except self.error_type as error:
                    if not self._has_refused:
                        reason = " ".join(str(error).split())
                        log.warning("%s cannot be opened, and counts as full: %s", self.name, reason)
                    self._has_refused = True
                    return False
        return True

    def memory(self) -> Memory:
        """One that cannot be opened has none free."""
        if not self.can_open():
            return Memory(0, self.total_memory)
        with self.session():
            return self._memory()

    @property
    @abstractmethod
    def total_memory(self) -> int:
        """In bytes. The device need not be open."""

    @abstractmethod
    def _open(self) -> None:
        """Make the device's context, unless that has been done."""

    @abstractmethod
    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Make the device usable from this thread, and wait for it at the end."""

    @abstractmethod
    def _is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def _memory(self) -> Memory: ...

    @abstractmethod
    def _allocate(self, nbytes: int) -> object | None:
        """None if there is no room."""

    @abstractmethod
    def upload(self, to: Pointer, data: Array) -> None:
        """`data` is contiguous, and may change as soon as this returns."""

    @abstractmethod
    def download(self, out: Array, source: Pointer) -> None:
        """`out` is filled by the end of the session."""

    def routine_of(self, unit: Unit) -> Routine:
        """What `build` takes."""
        return trace(unit, self.features)

    @abstractmethod
    def build(self, routine: Routine) -> object:
        """The kernel, compiled and loaded. May raise GroupTooLargeError."""

    @abstractmethod
    def plan(self, launches: Iterable[Launch]) -> Callable[[], None]:
        """A function that asks for the launches, which can be read many times. It keeps what they point to."""

    @abstractmethod
    def timer(self, launches: Sequence[Launch], *, each: bool) -> Callable[[], list[float]]:
        """As `plan`, but the function waits, and gives seconds by the device's clock: for `each` launch, or for all."""
