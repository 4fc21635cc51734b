"""Writes keys and values to their cells in a paged cache, whose layout ggml/ops/paged.py gives."""

from pyllama.backends.cpu.kernels.common import index_at, share
from pyllama.backends.cpu.kernels.head_pages import SCALE_BYTES, mixed_runs
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.forms import to_half
from pyllama.backends.cpu.simd.values import (
    F32,
    I8,
    I16,
    I32,
    Value,
    fold,
    lane_numbers,
    maximum,
    minimum,
    store,
    where,
)
from pyllama.backends.cpu.specs import CellSpec
from pyllama.ggml.ops import BELOW_HALF
from pyllama.ggml.ops.attention_ops import PAGE_CELLS
from pyllama.ggml.types import GgmlType

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000


def _elements(x: Value, type: GgmlType) -> Value:
    if type != GgmlType.BF16:
        return x if type == GgmlType.F32 else to_half(x)
    bits = x.view(I32)
    return where(bits & _MAGNITUDE > _INFINITY, bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)


def _block(x: Value, type: GgmlType) -> tuple[Value, Value]:
    """The scale's bits, and the bytes of the codes."""
    bits, size = x.view(I32), type.block_size
    largest = fold(bits & _MAGNITUDE, maximum)  # among integers a NaN is the largest, and so reaches the scale
    if type == GgmlType.Q8_0:
        scale = largest.view(F32) / 127.0
    else:  # the first element of that magnitude gives its sign
        first = fold(
            where((bits & _MAGNITUDE).equals(largest), lane_numbers(size) << 1 | bits >> 31, 2 * size), minimum
        )
        scale = (largest | first << 31).view(F32) / -8.0
    scaled = x * (1.0 / scale)
    scaled = where(abs(scaled).view(I32) < _INFINITY, scaled, 0.0)
    if type == GgmlType.Q8_0:
        codes = where(scaled < 0.0, scaled - BELOW_HALF, scaled + BELOW_HALF).to(I32)
    else:
        nibbles = minimum((scaled + 8.5).to(I32), 15)
        codes = nibbles.pick(range(size // 2)) | nibbles.pick(range(size // 2, size)) << 4
    return to_half(scale.splat(1)), codes.to(I8)


@staged
def store_head(spec: CellSpec, x: Value, source: Value, cache: Value, head_page: Value, cell: Value) -> None:
    type, page = spec.type, cache + head_page * PAGE_CELLS * spec.row_bytes

    def put(offset: int, items: Value, item_bytes: int) -> None:
        if spec.transposed:
            for lane in range(len(items)):
                store(page + (offset + lane * item_bytes) * PAGE_CELLS + cell * item_bytes, items[lane])
        else:
            store(page + cell * spec.row_bytes + offset, items)

    for start, run in mixed_runs(spec, x + 4 * source * spec.width):
        if type.block_size == 1:
            put(type.nbytes(start), _elements(run, type), type.block_bytes)
            continue
        for at in range(0, len(run), type.block_size):
            scale, codes = _block(run.pick(range(at, at + type.block_size)), type)
            put(type.nbytes(start + at), scale, SCALE_BYTES)
            put(type.nbytes(start + at) + SCALE_BYTES, codes, 1)


@kernel
def store_cells(task: int, _: int, rows: int, per_task: int, cache: int, x: int, cell_ids: int, heads: int) -> None:
    for head in range(heads):  # outermost, so that a head page stays in cache while its cells are filled
        for token in share(task, per_task, rows):
            page, cell = divmod(index_at(cell_ids, token), PAGE_CELLS)
            store_head(x, token * heads + head, cache, page * heads + head, cell)
