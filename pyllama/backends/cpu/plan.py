"""A plan: the table of kernel calls that the native runner works through."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pyllama.backends.cpu import control
from pyllama.backends.cpu.code_cache import Kernel
from pyllama.ggml.types import Array, Bytes, round_up


class Step(NamedTuple):
    """`kernel` is called once for each task, in any order and on any threads."""

    kernel: Kernel
    tasks: int
    arguments: list[int]
    scratch_bytes: int = 0


def scratch_stride(levels: Sequence[Sequence[Step]]) -> int:
    """The scratch that each thread needs."""
    return round_up(max((step.scratch_bytes for level in levels for step in level), default=0), 4096)


class Plan:
    """The steps of a level may run at once. Each level starts when all before it are done."""

    def __init__(self, levels: Sequence[Sequence[Step]], threads: int, scratch: Bytes) -> None:
        table = [0, threads, scratch.ctypes.data, scratch_stride(levels), 0, sum(map(len, levels))]
        tasks = 0
        for level in levels:
            after = tasks
            for step in level:
                size = control.ARGUMENTS + 8 * len(step.arguments)
                table += [step.kernel.address, tasks, tasks + step.tasks, after, size, *step.arguments]
                tasks += step.tasks
        table[control.N_TASKS // 8] = tasks
        self._table, self._scratch = np.array(table, np.int64), scratch
        self.address: int = self._table.ctypes.data
        self.threads = threads

    def count_ticks(self) -> Array:
        """Zeros that later runs add their times to; see control.TICKS."""
        self._ticks = np.zeros((self.threads, self._table[control.N_STEPS // 8] + 1), np.int64)
        self._table[control.TICKS // 8] = self._ticks.ctypes.data
        return self._ticks
