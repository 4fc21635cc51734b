"""The persistent threads that run plans. The caller is one of them.

numba's `parallel=True` is not used, because its pools hang after a fork or abort under concurrent calls.
"""

import ctypes
import logging
import os
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np

from pyllama.backends.cpu import control
from pyllama.backends.cpu.code_cache import KernelLibrary
from pyllama.backends.cpu.plan import CpuPlan
from pyllama.ggml.buffer import reserve

log = logging.getLogger(__name__)

_Native = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # calls release the GIL


def _waiting_functions() -> tuple[int, int, int]:
    """The addresses of the system's yield and sleep, and the argument for a short sleep."""
    if sys.platform == "win32":
        yield_, sleep, duration = ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep, 1
    else:
        libc = ctypes.CDLL(None)
        yield_, sleep, duration = libc.sched_yield, libc.usleep, 50
    return ctypes.cast(yield_, ctypes.c_void_p).value or 0, ctypes.cast(sleep, ctypes.c_void_p).value or 0, duration


class _Workers:
    """The workers and all that they touch. They do not refer to their pool, so that it can be collected."""

    def __init__(self, kernels: KernelLibrary) -> None:
        self.pid = os.getpid()
        self._control = reserve(control.CONTROL_BYTES).view(np.int64)
        self._control[control.YIELD_FUNCTION // 8 :][:3] = _waiting_functions()
        self._arguments = np.array([self._control.ctypes.data], np.int64)
        self._arguments_address: int = self._arguments.ctypes.data
        self._lead = _Native(kernels.get("runner.lead").address)
        self._follow = _Native(kernels.get("runner.follow").address)
        self._bells: list[threading.Lock] = []  # one a worker; unlocked means "a run has started"
        self._dismissed = False

    def run(self, plan: CpuPlan) -> None:
        while len(self._bells) < plan.threads - 1:
            bell = threading.Lock()
            self._bells.append(bell)
            worker = threading.Thread(target=self._work, args=(bell, len(self._bells)), name="pyllama", daemon=True)
            try:
                worker.start()
            except RuntimeError as error:  # a plan finishes with however many there are
                log.warning("a worker thread could not start: %s", error)
        self._ring(plan.threads - 1)
        self._lead(self._arguments_address, plan.address, 0)

    def dismiss(self) -> None:
        self._dismissed = True
        self._ring(len(self._bells))

    def _ring(self, workers: int) -> None:
        for bell in self._bells[:workers]:
            if bell.locked():
                with suppress(RuntimeError):
                    bell.release()

    def _work(self, bell: threading.Lock, thread: int) -> None:
        while bell.acquire() and not self._dismissed:
            self._follow(self._arguments_address, thread, 0)  # returns once it has been idle for a while


class Pool:
    """Serves one caller at a time. Workers start on first use, and end when the pool is collected."""

    def __init__(self, kernels: KernelLibrary) -> None:
        self._kernels = kernels
        self._workers: _Workers | None = None

    def run(self, plan: CpuPlan) -> None:
        if self._workers is None or self._workers.pid != os.getpid():  # threads do not survive a fork
            self._workers = _Workers(self._kernels)
            weakref.finalize(self, self._workers.dismiss)
        self._workers.run(plan)
