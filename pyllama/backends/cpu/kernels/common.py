"""Small routines that several kernels use."""

from pyllama.backends.cpu.simd.bridge import scalar, staged
from pyllama.backends.cpu.simd.flow import steps
from pyllama.backends.cpu.simd.values import I8, I32, I64, Value, constant, load, store, target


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
