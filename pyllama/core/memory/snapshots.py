"""Snapshots (context checkpoints): where a sequence can go on from, in a recurrent or sliding-window model.

A snapshot belongs to a cell, and lapses when its sequence loses that cell. It names the recurrent state after
that cell. No token writes to a snapshot's state, so sequences share states freely, and a failed decode harms none.
"""

from bisect import bisect_left
from collections.abc import Container, Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from pyllama.core.batch import Batch
from pyllama.core.memory.kv_pool import Zeros
from pyllama.core.memory.pages import Cell, PageTable
from pyllama.errors import freeing_on_failure
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.types import Bytes, Shape

MAX_LASTING = 8  # snapshots of one sequence
ZEROS = 0  # the state that an empty sequence starts from


class SnapshotRequest(NamedTuple):
    """The snapshots that a decode leaves for one sequence, beside the one at its end."""

    lasting: Container[int] = ()  # at these lengths, until newer ones crowd them out
    undo: int = 0  # before each of this many last tokens, until the next decode


class Snapshot(NamedTuple):
    state_id: int
    lasts: bool = False


class _SnapshotPlan(NamedTuple):
    """A sequence's part in the decode that is under way."""

    start: int  # its length before
    lasting: Container[int]
    undo_from: int

    def wants(self, length: int) -> bool:
        return length >= self.undo_from or length in self.lasting


class StatePool:
    """The recurrent states of all sequences. `tensors` are (states, *shape), by layer and name."""

    def __init__(self, shapes: dict[tuple[int, str], Shape], zeros: Zeros, n_states: int) -> None:
        self._shapes, self._zeros = shapes, zeros
        self.tensors: dict[tuple[int, str], Tensor] = {}
        self._n_touched = ZEROS + 1
        self._resize(n_states)
        self.nbytes = sum(map(self.state_bytes, shapes))  # of one state

    @freeing_on_failure
    def _resize(self, n_states: int) -> None:
        tensors = {name: self._zeros(name[0], (n_states, *shape), GgmlType.F32) for name, shape in self._shapes.items()}
        for name, old in self.tensors.items():
            size = self.state_bytes(name)
            tensors[name].storage.write(size, old.storage.read(size, self._n_touched * size))
        self.n_states, self.tensors = n_states, tensors

    def unused(self, used: Container[int]) -> Iterator[int]:
        """The ids of states to write to, lowest first, which keeps the committed memory small."""
        for state_id in count(ZEROS + 1):
            if not self.tensors:
                yield ZEROS
            elif state_id not in used:
                if state_id == self.n_states:
                    self._resize(2 * state_id)
                self._n_touched = max(self._n_touched, state_id + 1)
                yield state_id

    def state_bytes(self, name: tuple[int, str]) -> int:
        return self.tensors[name].nbytes // self.n_states

    def read(self, name: tuple[int, str], state_ids: list[int]) -> Bytes:
        size, storage = self.state_bytes(name), self.tensors[name].storage
        return np.array([storage.read(state_id * size, (state_id + 1) * size) for state_id in state_ids], np.uint8)

    def write(self, name: tuple[int, str], state_ids: list[int], data: Bytes) -> None:
        size = self.state_bytes(name)
        for state_id, own in zip(state_ids, data.reshape(-1, size), strict=True):
            self.tensors[name].storage.write(state_id * size, own)

    def erase(self) -> None:
        for name in self.tensors:
            blank = np.zeros(self.state_bytes(name), np.uint8)
            for state_id in range(ZEROS + 1, self._n_touched):
                self.write(name, [state_id], blank)


class Snapshots:
    """Each sequence's snapshots. Every decode keeps at least `undo` snapshots before the last."""

    def __init__(self, pages: PageTable, states: StatePool, undo: int) -> None:
        self._pages, self._states, self._undo = pages, states, undo
        self._own: list[dict[Cell, Snapshot]] = [{} for _ in range(pages.n_sequences)]
        self._plans: dict[int, _SnapshotPlan] = {}

    def of(self, sequence: int) -> dict[int, Snapshot]:
        """A sequence's snapshots, by length. Lapsed ones are dropped here, before their states can be used again."""
        cells, own, found = self._pages.cells(sequence), self._own[sequence], {}
        for cell in list(own):
            at = bisect_left(cells, cell)
            if at < len(cells) and cells[at] == cell:
                found[at + 1] = own[cell]
            else:
                del own[cell]
        return found

    def lengths(self, sequence: int) -> list[int]:
        """The lengths of a sequence's snapshots, and where a failure would take it back to."""
        plan = self._plans.get(sequence)
        return [*self.of(sequence), *([plan.start] if plan else ())]

    def put(self, sequence: int, length: int, snapshot: Snapshot) -> None:
        self._own[sequence][self._pages.cells(sequence)[length - 1]] = snapshot

    def copy(self, source: int, destination: int) -> None:
        """Share the source's snapshots, for the cells that the destination has been given."""
        self._own[destination] = self._own[source] | self._own[destination]

    def unused_states(self) -> Iterator[int]:
        held = (self.of(sequence) for sequence, own in enumerate(self._own) if own)
        return self._states.unused({snapshot.state_id for own in held for snapshot in own.values()})

    def begin(self, batch: Batch, requests: dict[int, SnapshotRequest]) -> None:
        """Plan a decode's snapshots, before its first micro-batch."""
        stops: dict[int, int] = {}
        for members in batch.sequences:
            for member in members:
                stops[member] = (stops.get(member) or self._pages.length(member)) + 1
        for sequence, stop in stops.items():
            start, asked = self._pages.length(sequence), requests.get(sequence) or SnapshotRequest()
            self._plans[sequence] = _SnapshotPlan(start, asked.lasting, stop - max(asked.undo, self._undo))
            if start and start in asked.lasting:
                self.put(sequence, start, Snapshot(self.of(sequence).get(start, Snapshot(ZEROS)).state_id, True))

    def flow(self, batch: Batch, lengths: list[int]) -> tuple[list[int], list[int]]:
        """The states that a micro-batch's tokens read and write. Their cells are placed, after `lengths` others."""
        ends = {members[0]: at for at, members in enumerate(batch.sequences)}
        current: dict[int, int] = {}
        for members, length in zip(batch.sequences, lengths, strict=True):
            if members[0] not in current:
                current[members[0]] = self.of(members[0]).get(length, Snapshot(ZEROS)).state_id
                for member in members:
                    self._drop_passed(member, length)
        unused, sources, targets = self.unused_states(), [], []
        writable: set[int] = set()  # the sequences whose current state is no snapshot's
        for at, (members, length) in enumerate(zip(batch.sequences, lengths, strict=True)):
            sequence, plan = members[0], self._plans.get(members[0])
            sources.append(current[sequence])
            if sequence not in writable:
                current[sequence] = next(unused)
                writable.add(sequence)
            targets.append(current[sequence])
            if at == ends[sequence] or (plan and plan.wants(length + 1)):
                self.put(sequence, length + 1, Snapshot(targets[-1], bool(plan and length + 1 in plan.lasting)))
                writable.remove(sequence)
        return sources, targets

    def _drop_passed(self, sequence: int, current: int) -> None:
        """Those that only carried this decode from one micro-batch to the next."""
        plan = self._plans.get(sequence)
        for length in self.of(sequence):
            if length < current and not (plan and (length <= plan.start or plan.wants(length))):
                self._drop(sequence, length)

    def end(self) -> None:
        """Commit a decode's snapshots. Earlier ones make way only now, so that a decode that fails changes nothing."""
        plans, self._plans = self._plans, {}
        for sequence, plan in plans.items():
            own, last = self.of(sequence), self._pages.length(sequence)
            if last == plan.start:
                continue
            lasting = sorted(length for length, snapshot in own.items() if snapshot.lasts)
            while len(lasting) > MAX_LASTING:
                lasting.remove(_least_useful(lasting, last))
            for length, snapshot in own.items():
                if length not in lasting and length < min(plan.undo_from, last):
                    self._drop(sequence, length)
                elif length not in lasting and snapshot.lasts:
                    self.put(sequence, length, Snapshot(snapshot.state_id))

    def _drop(self, sequence: int, length: int) -> None:
        del self._own[sequence][self._pages.cells(sequence)[length - 1]]


def _least_useful(lengths: list[int], last: int) -> int:
    """The one that saves the least prefill for its age, so that they thin out towards the start."""
    return min(pairwise([0, *lengths]), key=lambda pair: (pair[1] - pair[0]) / (last - pair[1] + 1))[1]
