"""Gathers cells from anywhere in a cache of rows into an F32 head page in scratch, for attention's tiles to read.

At `page` are the number of the row that each cell holds, then the keys as [width][cell], then each cache's rows as
[cell][width]. Neighbouring tokens often want the same rows, so a cell that already has its row is left as it is.
"""

from pyllama.backends.cpu.kernels.common import index_at
from pyllama.backends.cpu.kernels.head_pages import GgufRows, mixed_runs, widened_values
from pyllama.backends.cpu.kernels.routing import set_index
from pyllama.backends.cpu.simd.bridge import scalar, staged
from pyllama.backends.cpu.simd.flow import loop, pieces
from pyllama.backends.cpu.simd.values import F32, Value, load, store, target
from pyllama.backends.cpu.specs import GATHER_RUN, AttentionSpec
from pyllama.ggml.ops.attention_ops import PAGE_CELLS

_LINE_BYTES = 4 * PAGE_CELLS  # one element of every cell


def _rows(spec: AttentionSpec, page: Value, cache: int) -> Value:
    widths = 1, spec.key_width + GATHER_RUN, *(cells.width for cells in spec.gathered[:cache])
    return page + _LINE_BYTES * sum(widths)


def keys_of(page: Value) -> Value:
    return page + _LINE_BYTES


@staged
def gathered_keys(spec: AttentionSpec, page: Value) -> Value:
    return keys_of(page)


@staged
def gathered_values(spec: AttentionSpec, page: Value) -> Value:
    return _rows(spec, page, len(spec.gathered) - 1)


@staged
def after_page(spec: AttentionSpec, page: Value) -> Value:
    return page + spec.gather_bytes


@staged
def decode_row(spec: AttentionSpec, keys: Value, values: Value, row: Value, page: Value, cell: Value) -> None:
    """Q4_0 is widened in the lines that follow the transposed keys."""
    for at, (cells, cache) in enumerate(zip(spec.gathered, (keys, values), strict=False)):
        spare, floats = keys_of(page) + _LINE_BYTES * spec.key_width, _rows(spec, page, at) + 4 * cells.width * cell
        source = widened_values(cells, cache + row * cells.row_bytes, (0, 1), spare)
        for start, count in pieces(cells.width, target().lanes):
            store(floats + 4 * start, GgufRows(cells.type, cells.width, source, source).floats(row * 0, start, count))
        for start, run in mixed_runs(cells, floats) if cells.mixed > 1 else ():
            store(floats + 4 * start, run)


def _transposed(rows: list[Value]) -> list[Value]:
    size = len(rows)
    for bit in (1 << step for step in range(size.bit_length() - 1)):
        low = [size + (lane ^ bit) if lane & bit else lane for lane in range(size)]
        high = [size + lane if lane & bit else lane ^ bit for lane in range(size)]
        rows = [rows[at & ~bit].pick(high if at & bit else low, rows[at | bit]) for at in range(size)]
    return rows


@staged
def transpose_run(spec: AttentionSpec, page: Value, first: Value) -> None:
    """The last vector of a key may run on past it, into lines that nothing reads."""
    lanes, width = target().lanes, spec.key_width
    for cell in loop(first, first + GATHER_RUN, lanes):
        for start in loop(0, width, lanes):
            source, lines = _rows(spec, page, 0) + 4 * (cell * width + start), keys_of(page) + _LINE_BYTES * start
            for at, line in enumerate(_transposed([load(source + 4 * width * at, F32, lanes) for at in range(lanes)])):
                store(lines + 4 * cell + _LINE_BYTES * at, line)


@scalar
def forget_rows(page: int) -> None:
    for cell in range(PAGE_CELLS):
        set_index(page, cell, -1)


@scalar
def gather(
    page: int, caches: tuple[int, int, int, int], entries: tuple[int, int], listed: tuple[int, int], items: range
) -> None:
    """Put some items in the cells `item % PAGE_CELLS`.

    `caches` are the keys, the values, their count of heads and the head. `entries` are a page table and a ratio.
    `listed` are the address of some blocks' numbers, and the entries in a block. With no address, an item is an entry.
    """
    (keys, values, heads, head), (pages, ratio), (blocks, size) = caches, entries, listed
    shift = 0  # of `entry_stride`
    while ratio >> shift & 1 == 0 and 1 << shift < PAGE_CELLS:
        shift += 1
    (place, offset), changed = divmod(items.start, size), 0
    for item in items:
        entry = index_at(blocks, place) * size + offset if blocks else item
        place, offset = (place + 1, 0) if offset + 1 == size else (place, offset + 1)
        last = (entry + 1) * ratio - 1
        cell_id = (index_at(pages, last // PAGE_CELLS) * PAGE_CELLS + last % PAGE_CELLS) >> shift
        row, cell = (cell_id // PAGE_CELLS * heads + head) * PAGE_CELLS + cell_id % PAGE_CELLS, item % PAGE_CELLS
        if index_at(page, cell) != row:
            set_index(page, cell, row)
            decode_row(keys, values, row, page, cell)
            changed |= 1 << cell // GATHER_RUN
    for run in range(PAGE_CELLS // GATHER_RUN):
        if changed >> run & 1:
            transpose_run(page, run * GATHER_RUN)
