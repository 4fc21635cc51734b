"""A sampler's top candidates. Contexts on the CPU read whole rows, so this serves to check other devices against."""

from pyllama.backends.cpu.kernels.common import copy_bytes, index_at, share
from pyllama.backends.cpu.kernels.routing import set_index
from pyllama.backends.cpu.simd.bridge import kernel, scalar, staged
from pyllama.backends.cpu.simd.values import F32, I32, Value, load, store

_INFINITY_BITS = 0x7F800000


@scalar
def sort_key(logits: int, column: int) -> int:
    """An integer in the order of the logit, with NaN above all."""
    bits = index_at(logits, column)
    magnitude = min(bits & 0x7FFFFFFF, _INFINITY_BITS + 1)
    return -magnitude if bits < 0 and magnitude <= _INFINITY_BITS else magnitude


@staged
def write_candidate(spec: None, logits: Value, column: Value, out: Value, k: Value) -> None:
    store(out, load(logits + 4 * column, F32))
    store(out + 4 * k, column.to(I32).to(F32))


@kernel
def top_candidates(
    task: int, best: int, rows: int, per_task: int, x: int, width: int, k: int, kept: int, out: int
) -> None:
    """An insertion sort in the scratch `best`, whose place `k` takes those that drop out."""
    for row in share(task, per_task, rows):
        logits = x + 4 * width * row
        copy_bytes(logits, kept + 4 * width * row, 4 * width)
        for column in range(width):
            key, place = sort_key(logits, column), min(column, k)
            while place > 0 and sort_key(logits, index_at(best, place - 1)) < key:
                set_index(best, place, index_at(best, place - 1))
                place -= 1
            set_index(best, place, column)
        for place in range(k):
            write_candidate(logits, index_at(best, place), out + 4 * (2 * k * row + place), k)
