"""Chooses the ranges of buffers that a launch binds.

WebGPU cannot bind one buffer both read-only and writable in a dispatch, and writable ranges may not overlap. So all
operands in an allocation that is written are bound as writable, and those that overlap share a binding. The others
keep their own while there are enough, since a binding has one type, which must suit its narrowest store.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.errors import OutOfMemoryError

QUAD_BYTES = 16


class BindingLimits(NamedTuple):
    number: int
    nbytes: int
    alignment: int  # of a binding's start


class Binding(NamedTuple):
    allocation: Any
    start: int
    stop: int
    is_writable: bool
    operands: tuple[int, ...]  # by position, in order


def _joined(first: Binding, second: Binding) -> Binding:
    operands = tuple(sorted(first.operands + second.operands))
    return Binding(first.allocation, first.start, max(first.stop, second.stop), first.is_writable, operands)


def bindings_of(pointers: Sequence[Pointer], written: Sequence[int], limits: BindingLimits) -> list[Binding]:
    """In the order of their first operands. `written` has the positions of the pointers that are written through."""
    writable = {pointers[at].allocation for at in written}
    by_allocation: dict[Any, list[Binding]] = {}
    for at, (allocation, offset, nbytes) in enumerate(pointers):
        start = offset - offset % limits.alignment
        stop = offset + nbytes + -(offset + nbytes) % QUAD_BYTES if nbytes else start + limits.nbytes
        own = Binding(allocation, start, min(stop, allocation.nbytes), allocation in writable, (at,))
        by_allocation.setdefault(allocation, []).append(own)
    bindings: list[Binding] = []
    for members in by_allocation.values():
        members.sort(key=lambda binding: binding.start)
        bindings.append(members[0])
        for binding in members[1:]:
            if binding.is_writable and binding.start < bindings[-1].stop:
                bindings[-1] = _joined(bindings[-1], binding)
            else:
                bindings.append(binding)
    while len(bindings) > limits.number:
        _join_neighbours(bindings, written, limits)
    if (widest := max((binding.stop - binding.start for binding in bindings), default=0)) > limits.nbytes:
        sizes = f"{widest / 2**20:.1f} MiB in one piece, and can reach {limits.nbytes / 2**20:.0f} MiB"
        raise OutOfMemoryError(f"a kernel needs {sizes}; a smaller micro-batch (-ub) or context (-c) may fit")
    return sorted(bindings, key=lambda binding: binding.operands)


def _join_neighbours(bindings: list[Binding], written: Sequence[int], limits: BindingLimits) -> None:
    """Two that are only read come first, because they lose nothing by it. Then the closest do."""
    choices = [
        (any(operand in written for operand in both.operands), both.stop - both.start, at, both)
        for at, (first, second) in enumerate(pairwise(bindings))
        if first.allocation is second.allocation and (both := _joined(first, second)).stop - both.start <= limits.nbytes
    ]
    if not choices:
        counts = f"{len(bindings)} ranges of memory, and can reach {limits.number}"
        raise OutOfMemoryError(f"a kernel needs {counts}; a smaller micro-batch (-ub) may fit")
    *_, at, both = min(choices)
    bindings[at : at + 2] = [both]
