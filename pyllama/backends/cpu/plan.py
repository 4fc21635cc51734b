"""A plan: the table of kernel calls that the native runner works through."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pyllama.backends.cpu import control
from pyllama.backends.cpu.code_cache import Kernel, KernelLibrary
from pyllama.backends.cpu.specs import TASKS_PER_THREAD
from pyllama.backends.schedule import Member
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import Array, Bytes, ceil_div, round_up

MIN_TASK = 8192  # elements; handing out less costs more than computing it
_OPERAND = Tensor | None
_FIELDS = control.ARGUMENTS // 8  # of a step, before its arguments


class Address:
    """A place in one of a node's operands. The default is the null address."""

    __slots__ = ("offset", "operand")

    def __init__(self, operand: int = -1, offset: int = 0) -> None:
        self.operand, self.offset = operand, offset

    def __add__(self, nbytes: int) -> "Address":
        return Address(self.operand, self.offset + nbytes)


class KernelCall(NamedTuple):
    """`kernel` is called once for each task, in any order and on any threads."""

    kernel: Kernel
    tasks: int
    arguments: list[int]
    scratch_bytes: int = 0
    operands: Sequence[int] = ()  # for each argument, the operand whose address is still to be added, or -1

    def record(self) -> list[int]:
        """Its part of a plan's table, if it were the first."""
        return [self.kernel.address, 0, self.tasks, 0, 8 * (_FIELDS + len(self.arguments)), *self.arguments]


Argument = float | Address | Tensor | None  # a tensor stands for its address, and None for the null one


class Lowering(NamedTuple):
    """What a lowering rule makes a node's step with."""

    kernels: KernelLibrary
    threads: int
    operands: Mapping[Tensor, int]  # of the node that is lowered

    def address(self, tensor: Tensor | None) -> Address:
        return Address() if tensor is None else Address(self.operands[tensor.base])

    def call(self, name: str, spec: Hashable, tasks: int, scratch: int = 0, /, **arguments: Argument) -> KernelCall:
        kernel = self.kernels.get(name, spec)
        given = {key: self.address(one) if isinstance(one, _OPERAND) else one for key, one in arguments.items()}
        numbers = {key: value.offset if isinstance(value, Address) else value for key, value in given.items()}
        packed, operands = kernel.pack(**numbers), [getattr(given[key], "operand", -1) for key in kernel.parameters]
        return KernelCall(kernel, tasks, packed, scratch, operands)

    def over_rows(
        self, name: str, spec: Hashable, like: Tensor, scratch: int = 0, /, **arguments: Argument
    ) -> KernelCall:
        """A call of a kernel that takes `per_task` of `rows` rows, for the first axis of `like`."""
        rows = like.shape[0]
        per_task = max(self.share(rows), ceil_div(MIN_TASK * rows, like.size))
        return self.call(name, spec, ceil_div(rows, per_task), scratch, rows=rows, per_task=per_task, **arguments)

    def share(self, units: int) -> int:
        return ceil_div(units, self.threads * TASKS_PER_THREAD)


Rules = dict[type[Op], Callable[[Lowering, Tensor, Any], KernelCall]]


class Order:
    """Which step each member of a schedule takes, and over which operands. It holds at any counts."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.nodes = [member.nodes[0] for member in members]
        self.samples: dict[int, int] = {}  # the place of each that is used, among the steps that `records` takes
        self._samples = np.array([self.samples.setdefault(one.sample, len(self.samples)) for one in members], np.intp)
        firsts: dict[int, int] = {}
        self._level_starts = np.array([firsts.setdefault(one.level, at) for at, one in enumerate(members)], np.intp)
        # Each member's homes come after a -1, which stands for the null address.
        self._homes = np.array([home for member in members for home in (-1, *member.homes)], np.intp)
        self._home_starts = np.array([*accumulate((len(one.homes) + 1 for one in members), initial=1)][:-1], np.intp)

    def records(self, steps: Sequence[KernelCall], addresses: Sequence[int]) -> tuple[Array, int]:
        """The steps of a plan's table, and the number of tasks. `steps` are the samples', and `addresses` by home."""
        words = np.array([word for step in steps for word in step.record()], np.int64)
        operands = np.array([operand for step in steps for operand in (*[-1] * _FIELDS, *step.operands)], np.intp)
        sizes = np.array([_FIELDS + len(step.arguments) for step in steps], np.intp)
        own_sizes = sizes[self._samples]
        starts = own_sizes.cumsum() - own_sizes
        copied = ((sizes.cumsum() - sizes)[self._samples] - starts).repeat(own_sizes) + np.arange(own_sizes.sum())
        homes = self._homes[self._home_starts.repeat(own_sizes) + operands[copied]]
        table = words[copied] + np.array([*addresses, 0], np.int64)[homes]
        tasks = table[starts + control.END_TASK // 8]
        firsts = tasks.cumsum() - tasks
        table[starts + control.FIRST_TASK // 8] = firsts
        table[starts + control.END_TASK // 8] = firsts + tasks
        table[starts + control.AFTER_TASKS // 8] = firsts[self._level_starts]
        return table, int(tasks.sum())


def scratch_stride(steps: Sequence[KernelCall]) -> int:
    """The scratch that each thread needs."""
    return round_up(max((step.scratch_bytes for step in steps), default=0), 4096)


class CpuPlan:
    """The steps of a level may run at once. Each level starts when all before it are done.

    `scratch` has an equal part for each thread.
    """

    def __init__(self, records: Array | list[int], n_tasks: int, n_steps: int, threads: int, scratch: Bytes) -> None:
        header = [n_tasks, threads, scratch.ctypes.data, scratch.size // threads, 0, n_steps]
        self._table, self._scratch = np.concatenate([header, records], dtype=np.int64), scratch
        self.address: int = self._table.ctypes.data
        self.threads = threads

    def count_ticks(self) -> Array:
        """Zeros that later runs add their times to; see control.TICKS."""
        self._ticks = np.zeros((self.threads, self._table[control.N_STEPS // 8] + 1), np.int64)
        self._table[control.TICKS // 8] = self._ticks.ctypes.data
        return self._ticks
