"""Small routines that several kernels use."""

from pyllama.backends.cpu.simd.bridge import scalar, staged
from pyllama.backends.cpu.simd.flow import steps
from pyllama.backends.cpu.simd.values import F32, I8, I32, I64, Value, constant, load, store, target

TOKENS_AHEAD = 2  # that are prefetched: a head's rows are too far apart for the CPU to foresee


@staged
def lanes(spec: object) -> int:
    return target().lanes


@staged
def index_at(spec: object, indices: Value, position: Value) -> Value:
    return load(indices + 4 * position, I32).to(I64)


@staged
def copy_bytes(spec: object, source: Value, destination: Value, count: Value) -> None:
    for at, size in steps(count, 32):
        store(destination + at, load(source + at, I8, size))


@staged
def clear_bytes(spec: object, destination: Value, count: Value) -> None:
    for at, size in steps(count, 32):
        store(destination + at, constant(0, I8, size))


@scalar
def share(task: int, per_task: int, count: int) -> range:
    """The units that one task covers."""
    return range(task * per_task, min((task + 1) * per_task, count))


def state_of(states: Value, state_bytes: Value, state_ids: Value, token: Value) -> Value:
    """The address of a token's source or target."""
    return states + state_bytes * load(state_ids + 4 * token, I32).to(I64)


def load_columns(matrix: Value, rows: int, width: int) -> list[Value]:
    """Each column of a small matrix, as a vector."""

    def split(values: Value, count: int) -> list[Value]:
        if count % 2:
            return [values.pick(range(column, len(values), count)) for column in range(count)]
        evens, odds = (split(values.pick(range(first, len(values), 2)), count // 2) for first in (0, 1))
        return [column for pair in zip(evens, odds, strict=True) for column in pair]

    return split(load(matrix, F32, rows * width), width)
