"""Measures the most that this machine's threads can read and multiply."""

import time

from pyllama.backends.costs import PeakRates
from pyllama.backends.cpu import host
from pyllama.backends.cpu.backend import CpuBackend
from pyllama.backends.cpu.plan import KernelCall
from pyllama.backends.cpu.specs import LIMIT_SUMS, LIMIT_TERMS
from pyllama.ggml.buffer import reserve

_READ_BYTES = 1 << 30  # far more than any cache
_TASK_BYTES = 4 << 20
_ROUNDS = 20_000
_TRIES = 5


def _rate(backend: CpuBackend, name: str, spec: int, tasks: int, task_work: int, **arguments: int) -> float:
    kernel, seconds = backend.kernels.get(name, spec), []
    for _ in range(_TRIES):
        started = time.perf_counter()
        backend.run_step(KernelCall(kernel, tasks, kernel.pack(**arguments), 4096))
        seconds.append(time.perf_counter() - started)
    return tasks * task_work / min(seconds)


def read_limit(threads: int) -> float:
    """The best of several tries, and of reading in one, two and four streams a thread."""
    backend, tasks = CpuBackend(threads), min(_READ_BYTES, host.total_memory() // 8) // _TASK_BYTES
    memory = reserve(tasks * _TASK_BYTES, huge_pages=True)
    memory[::4096] = 1  # untouched pages would all be one page of zeros
    place = {"start": memory.ctypes.data, "task_bytes": _TASK_BYTES}
    return max(_rate(backend, "limits.read", streams, tasks, _TASK_BYTES, **place) for streams in (1, 2, 4))


def measure_limits(threads: int) -> PeakRates:
    backend = CpuBackend(threads)
    products = _ROUNDS * LIMIT_SUMS * LIMIT_TERMS * backend.isa.lanes
    in_bytes, in_floats = (
        _rate(backend, "limits.multiply", as_bytes, 16 * backend.threads, per_lane * products, rounds=_ROUNDS)
        for as_bytes, per_lane in ((True, 4), (False, 1))
    )
    return PeakRates(read_limit(threads), in_bytes, in_floats)
