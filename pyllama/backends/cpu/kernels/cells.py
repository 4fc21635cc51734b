"""Writes keys and values to their cells in a paged F16 cache."""

from pyllama.backends.cpu.kernels.common import index_at, share
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import pieces
from pyllama.backends.cpu.simd.forms import to_half
from pyllama.backends.cpu.simd.values import F32, Value, load, store, target
from pyllama.backends.cpu.specs import Cells
from pyllama.ggml.ops import PAGE_CELLS


@staged
def store_head(spec: Cells, x: Value, source: Value, cache: Value, sheet: Value, cell: Value) -> None:
    """A sheet is one head's part of one page."""
    page = cache + sheet * 2 * PAGE_CELLS * spec.width
    for start, count in pieces(spec.width, target().lanes):
        halves = to_half(load(x + 4 * (source * spec.width + start), F32, count))
        if spec.transposed:
            for lane in range(count):
                store(page + 2 * ((start + lane) * PAGE_CELLS + cell), halves[lane])
        else:
            store(page + 2 * (cell * spec.width + start), halves)


@kernel
def store_cells(task: int, _: int, rows: int, per_task: int, cache: int, x: int, slots: int, heads: int) -> None:
    for head in range(heads):  # outermost, so that a sheet stays in cache while its cells are filled
        for token in share(task, per_task, rows):
            page, cell = divmod(index_at(slots, token), PAGE_CELLS)
            store_head(x, token * heads + head, cache, page * heads + head, cell)
