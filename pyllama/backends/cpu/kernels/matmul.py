"""Matrix products, with a gate, or a bias and a residual, applied as the sums leave their tile."""

from pyllama.backends.cpu.kernels.common import index_at, lanes
from pyllama.backends.cpu.kernels.repack import row_bytes, unpack, whole_panel
from pyllama.backends.cpu.kernels.tiles import (
    DIRECT_TILE,
    batch_tile,
    max_direct_tokens,
    multiply_stored,
    multiply_unpacked,
    unpacked_panel_bytes,
)
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, cases, loop, vectors, when
from pyllama.backends.cpu.simd.functions import activate
from pyllama.backends.cpu.simd.values import F32, Value, load, minimum, store, target
from pyllama.backends.cpu.specs import RESULT_BYTES, Weights
from pyllama.ggml.ops import GATES


@staged
def apply_gate(spec: Weights, results: Value, tokens: Value, gate: Value) -> None:
    """The first panel's sums become `gate(first) * second`."""
    size = 4 * target().lanes
    for index in cases(gate, range(1, len(GATES))):
        for at in loop(results, results + tokens * 2 * size, 2 * size):
            first, second = (load(at + panel * size, F32, target().lanes) for panel in range(2))
            store(at, activate(first, GATES[index] or "silu") * second)


@staged
def write_sums(
    spec: Weights,
    sums: Value,
    token: Value,
    tokens: Value,
    row: Value,
    rows: Value,
    out: Value,
    bias: Value,
    add: Value,
) -> None:
    """Write one panel's sums to `out[token:][:tokens, row:]`, as far as there are rows."""
    with when(row < rows):
        for at, count in vectors(minimum(rows - row, target().lanes)):
            for index in loop(0, tokens):
                place = 4 * ((token + index) * rows + row) + at
                total = Var(load(sums + index * 8 * target().lanes + at, F32, count))
                with when(bias > 0):
                    total.value += load(bias + 4 * row + at, F32, count)
                with when(add > 0):
                    total.value += load(add + place, F32, count)
                store(out + place, total.value)


@kernel
def matmul(
    task: int,
    scratch: int,
    first: int,
    second: int,
    second_row: int,
    rows: int,
    columns: int,
    pairs: int,
    per_task: int,
    x: int,
    x_stride: int,
    tokens: int,
    out: int,
    gate: int,
    bias: int,
    residual: int,
    experts: int,
) -> None:
    """Pair i is panel i of the matrix at `first`, and panel i of that at `second`, whose rows start at `second_row`.

    With `experts`, each token has tasks of its own, and the first of a run with one expert does that whole run.
    """
    tasks = (pairs + per_task - 1) // per_task
    if experts:
        begin, task, expert = task // tasks, task % tasks, index_at(experts, task // tasks)
        if begin and index_at(experts, begin - 1) == expert:
            return
        end = begin + 1
        while end < tokens and index_at(experts, end) == expert:
            end += 1
        first, second = first + expert * rows * row_bytes(columns), second + expert * rows * row_bytes(columns)
        tokens, x, out = end - begin, x + begin * x_stride, out + 4 * begin * rows
        residual += 4 * begin * rows if residual else 0
    results, spare, panel_bytes = scratch, scratch + RESULT_BYTES, lanes() * row_bytes(columns)

    def finish(pair: int, token: int, count: int) -> None:
        if gate:
            apply_gate(results, count, gate)
        else:
            write_sums(results + 4 * lanes(), token, count, second_row + pair * lanes(), rows, out, bias, residual)
        write_sums(results, token, count, pair * lanes(), rows, out, bias, residual)

    def tapered(index: int) -> int:
        """Where a task starts. Later ones are smaller, so that the threads finish together."""
        return index + (pairs - tasks) * index * (2 * tasks - index) // (tasks * tasks)

    if tokens <= max_direct_tokens():
        for pair in range(tapered(task), tapered(task + 1)):
            a = whole_panel(first, rows, columns, pair, spare)
            b = whole_panel(second, rows - second_row, columns, pair, spare + panel_bytes)
            for token in range(0, tokens, DIRECT_TILE):
                count = min(DIRECT_TILE, tokens - token)
                multiply_stored(a, b, columns, x + token * x_stride, x_stride, count, results)
                finish(pair, token, count)
        return

    # Unpack this task's panels once, then pass each tile of tokens over all of them while it is in cache.
    start, stop = task * per_task, min((task + 1) * per_task, pairs)
    unpacked, size = (spare + panel_bytes + 63) & -64, unpacked_panel_bytes(columns)
    for pair in range(start, stop):
        at = unpacked + (pair - start) * 2 * size
        unpack(whole_panel(first, rows, columns, pair, spare), columns, at)
        unpack(whole_panel(second, rows - second_row, columns, pair, spare), columns, at + size)
    for tile in range((tokens + batch_tile() - 1) // batch_tile()):
        token = tile * batch_tile()
        count = min(batch_tile(), tokens - token)
        for pair in range(start, stop):
            at = unpacked + (pair - start) * 2 * size
            multiply_unpacked(at, at + size, columns, x + token * x_stride, x_stride, count, results)
            finish(pair, token, count)
