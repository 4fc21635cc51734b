"""Copies each class's launches to its members, with their own addresses. See backends/schedule.py."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import cast

from pyllama.backends.gpu.driver import Launch
from pyllama.backends.gpu.language.kernel import Argument, Pointer, Window
from pyllama.backends.schedule import Member, Sample
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.varying import varies

_as_launch = partial(tuple.__new__, Launch)  # as `Launch._make`, but with no Python


class LaunchOrder:
    """The launches that some outputs need. It holds at any counts."""

    def __init__(self, members: list[Member]) -> None:
        self.members, by_sample = members, dict[int, list[list[int]]]()
        for member in members:
            by_sample.setdefault(member.sample, []).append(member.homes)
        # For each class and each of its operands, the homes that the members have for it.
        self.homes = {sample: list(zip(*rows, strict=True)) for sample, rows in by_sample.items()}
        self._stored_windows: dict[tuple[int, ...], list[Pointer]] = {}  # most are the same at every count

    def windows(self, sample: int, operand: int, window: Window, pointers: Sequence[Pointer]) -> Iterable[Pointer]:
        """Each member's own window on an operand."""
        (tensor, offset, nbytes), homes = window, self.homes[sample][operand]
        if kept := self._stored_windows.get(key := (sample, operand, offset, nbytes)):
            return kept
        if offset == 0 and nbytes == pointers[homes[0]].nbytes and not tensor.buffer:
            return map(pointers.__getitem__, homes)
        found = [Pointer(pointers[home].allocation, pointers[home].offset + offset, nbytes) for home in homes]
        if tensor.buffer and not varies(tensor):
            self._stored_windows[key] = found
        return found


class Launches:
    """A program's launches, made as they are read: a device can start on the first, and none need be kept.

    `by_class` has each sample's own, with tensors for arguments. `pointers` are by home.
    """

    def __init__(
        self,
        order: LaunchOrder,
        samples: Sequence[Sample],
        by_class: Mapping[int, Sequence[Launch]],
        pointers: Sequence[Pointer],
    ) -> None:
        self._order, self._samples, self._by_class, self._pointers = order, samples, by_class, pointers

    def __iter__(self) -> Iterator[Launch]:
        made = {at: [self._of_members(at, launch) for launch in own] for at, own in self._by_class.items()}
        return (next(launches) for member in self._order.members for launches in made[member.sample])

    def _of_members(self, sample: int, launch: Launch) -> Iterator[Launch]:
        """A sample's launch, for each member of its class in turn."""
        operands, homes, pointers = self._samples[sample].operands, self._order.homes[sample], self._pointers
        columns: list[Iterable[object]] = []  # for each argument, what the members have in its place
        for argument in cast(Sequence[Argument], launch.arguments):
            if isinstance(argument, Window):
                columns.append(self._order.windows(sample, operands[argument.tensor], argument, pointers))
            elif isinstance(argument, Tensor):
                columns.append(map(pointers.__getitem__, homes[operands[argument]]))
            else:
                columns.append(repeat(argument))
        arguments = zip(*columns, strict=False)
        return map(_as_launch, zip(repeat(launch.kernel), repeat(launch.groups), arguments, repeat(launch.effort)))
