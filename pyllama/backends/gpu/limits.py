"""Measures the most that a device can read and multiply, and the least time that a kernel takes."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyllama.backends.costs import PeakRates
from pyllama.backends.gpu.kernels import limits
from pyllama.backends.gpu.language.kernel import StagedKernel, Step
from pyllama.backends.gpu.library import Library

_MAX_READ_BYTES = 2 << 30  # far more than any cache
_MAX_TURNS = 1 << 16
_GROUPS_PER_UNIT = 16
_ENOUGH_SECONDS = 0.02  # hides the cost of a launch, and is far from a desktop's watchdog
_LAUNCHES, _TRIES = 64, 5


class GpuLimits(NamedTuple):
    rates: PeakRates
    launch_seconds: float  # from one kernel that does nothing to the next


def _seconds(library: Library, steps: Sequence[Step], tries: int) -> list[float]:
    with library.driver.session():
        timer = library.driver.timer(library.launches(steps), each=False)
        timer()  # some drivers compile a kernel at its first launch
        return [timer()[0] for _ in range(tries)]


def _best_rate(library: Library, step_of: Callable[[int], Step], size: int, max_size: int) -> float:
    """The best size a second. The size grows until a run is long enough, so a slow device takes no longer."""
    while size < max_size and _seconds(library, [step_of(size)], 1)[0] < _ENOUGH_SECONDS:
        size *= 4
    size = min(size, max_size)
    return size / min(_seconds(library, [step_of(size)], _TRIES))


def _read_rate(library: Library) -> float:
    driver, threads = library.driver, library.driver.features.threads
    nbytes = min(_MAX_READ_BYTES, driver.largest_allocation, driver.features.max_binding, driver.memory().free // 2)
    group_bytes = threads * limits.THREAD_BYTES

    def step_of(groups: int) -> Step:
        with driver.session():
            data, out = driver.allocate(groups * group_bytes), driver.allocate(4)
            library.plan([limits.fill.in_groups(groups, threads, data=data)])()
        return limits.read_through.in_groups(groups, threads, data=data, out=out)

    return group_bytes * _best_rate(library, step_of, 256, max(nbytes // group_bytes, 1))


def measure_limits(library: Library) -> GpuLimits:
    groups, threads = _GROUPS_PER_UNIT * library.driver.units, library.driver.features.threads
    with library.driver.session():
        out = library.driver.allocate(4 * groups * threads)

    def turn_rate(load: StagedKernel) -> float:
        return _best_rate(library, lambda turns: load.in_groups(groups, threads, out=out, turns=turns), 1, _MAX_TURNS)

    in_bytes = groups * threads * limits.BYTE_PRODUCTS * turn_rate(limits.multiply_bytes)
    in_floats = groups * threads * limits.FLOAT_PRODUCTS * turn_rate(limits.multiply_floats)
    idle = [limits.multiply_floats.in_groups(1, threads, out=out, turns=0)] * _LAUNCHES
    launch = statistics.median(_seconds(library, idle, _TRIES)) / _LAUNCHES
    return GpuLimits(PeakRates(_read_rate(library), in_bytes, in_floats), launch)
