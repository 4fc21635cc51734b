"""Measures the most that a device can read and multiply, and the least time that a kernel takes."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyllama.backends.costs import Limits
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.steps import Call, Step

_THREADS, _GROUP_BYTES = 256, 32 << 10  # as in limits.c
_FLOAT_PRODUCTS, _BYTE_PRODUCTS = 64, 512  # of a thread in a turn
_MAX_READ_BYTES = 2 << 30  # far more than any cache
_MAX_TURNS = 1 << 16
_GROUPS_PER_UNIT = 16
_ENOUGH_SECONDS = 0.02  # hides the cost of a launch, and is far from a desktop's watchdog
_LAUNCHES, _TRIES = 64, 5


class GpuLimits(NamedTuple):
    rates: Limits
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
    driver = library.driver
    max_groups = max(min(_MAX_READ_BYTES, driver.largest_allocation, driver.memory().free // 2) // _GROUP_BYTES, 1)

    def step_of(groups: int) -> Step:
        with driver.session():
            data, out = driver.allocate(groups * _GROUP_BYTES), driver.allocate(4)
            library.plan([Call("limits.fill").in_groups(groups, data=data)])()
        return Call("limits.read_through").in_groups(groups, data=data, out=out)

    return _GROUP_BYTES * _best_rate(library, step_of, 256, max_groups)


def measure_limits(library: Library) -> GpuLimits:
    groups = _GROUPS_PER_UNIT * library.driver.units
    with library.driver.session():
        out = library.driver.allocate(4 * groups * _THREADS)

    def turn_rate(name: str) -> float:
        return _best_rate(library, lambda turns: Call(name).in_groups(groups, out=out, turns=turns), 1, _MAX_TURNS)

    in_bytes = groups * _THREADS * _BYTE_PRODUCTS * turn_rate("limits.multiply_bytes")
    in_floats = groups * _THREADS * _FLOAT_PRODUCTS * turn_rate("limits.multiply_floats")
    idle = [Call("limits.multiply_floats").in_groups(1, out=out, turns=0)] * _LAUNCHES
    launch = statistics.median(_seconds(library, idle, _TRIES)) / _LAUNCHES
    return GpuLimits(Limits(_read_rate(library), in_bytes, in_floats), launch)
