"""Fused attention over a paged cache.

A query row walks its sequence in chunks of ATTENTION_CHUNK cells, counted from the sequence's first.
Each chunk gives a partial result from its own cells alone, and partials are merged in order. So a
row's result depends on nothing but its own cells: not on their pages, nor on the rows beside it.
Cells that a row cannot see never enter its sums, not even times zero, because they may hold NaN.
"""

from pyllama.backends.cpu.kernels import attention_tiles as tiles
from pyllama.backends.cpu.kernels.common import copy_bytes, index_at
from pyllama.backends.cpu.simd.bridge import kernel, scalar
from pyllama.backends.cpu.specs import ATTENTION_CHUNK, ATTENTION_ROWS
from pyllama.ggml.ops import PAGE_CELLS


@scalar
def walk_cache(
    scratch: int,
    caches: tuple[int, int, int, int, int],
    last: int,
    rows: int,
    group: int,
    span: tuple[int, int],
    partials: int,
    slots: int,
) -> None:
    """Take `rows` rows of one sequence, `group` to a token, through the chunks in a span of cells.

    Each chunk is merged into its row's state or, given `partials`, is kept there as [row][slot].
    """
    keys, values, pages, heads, head = caches
    first_cell, longest = span

    def cells_of(row: int, chunk: int) -> int:
        return min(max(index_at(last, row // group) + 1 - chunk, 0), ATTENTION_CHUNK)

    def keys_at(cell: int) -> int:
        return tiles.key_sheet(keys, index_at(pages, cell // PAGE_CELLS) * heads + head)

    def values_at(cell: int) -> int:
        return tiles.value_sheet(values, index_at(pages, cell // PAGE_CELLS) * heads + head)

    def weigh(row: int, count: int, chunk: int, cell: int, end: int, afterwards: int) -> None:
        while cell < end:
            stop = min(cell - cell % PAGE_CELLS + PAGE_CELLS, end)
            ahead = values_at(chunk + stop) if stop < end else afterwards
            tiles.weigh_cells(scratch, row, count, values_at(chunk + cell), cell, stop, ahead)
            cell = stop

    def deliver(first: int, row: int, chunk: int) -> None:
        partial, size = tiles.chunk_partial(scratch, row), tiles.partial_bytes()
        if partials:
            copy_bytes(partial, partials + ((first + row) * slots + chunk // ATTENTION_CHUNK) * size, size)
        else:
            tiles.merge_partial(partial, tiles.row_state(scratch, first + row))

    for chunk in range(first_cell, longest, ATTENTION_CHUNK):
        next_keys = keys_at(min(chunk + ATTENTION_CHUNK, longest - 1))
        for first in range(0, rows, ATTENTION_ROWS):
            count = min(ATTENTION_ROWS, rows - first)
            fewest, most = ATTENTION_CHUNK, 0
            for row in range(count):
                cells = cells_of(first + row, chunk)
                fewest, most = min(fewest, cells), max(most, cells)
            for cell in range(0, most, PAGE_CELLS):
                ahead = keys_at(chunk + cell + PAGE_CELLS) if cell + PAGE_CELLS < most else values_at(chunk)
                tiles.score_page(tiles.row_state(scratch, first), count, keys_at(chunk + cell), scratch, cell, ahead)
            for row in range(count):
                cells = cells_of(first + row, chunk)
                if cells:
                    tiles.soften(scratch, row, cells)
            weigh(0, count, chunk, 0, fewest, next_keys)
            for row in range(count):
                cells = cells_of(first + row, chunk)
                if cells:
                    weigh(row, 1, chunk, fewest, cells, next_keys)
                    deliver(first, row, chunk)


@kernel
def attention(
    task: int,
    scratch: int,
    queries: int,
    keys: int,
    values: int,
    tables: int,
    table_pages: int,
    table: int,
    last: int,
    tokens: int,
    per_task: int,
    kv_heads: int,
    group: int,
    scale: float,
    shares: int,
    partials: int,
    out: int,
) -> None:
    """A task is some tokens of one KV head. Its rows are those tokens' `group` query heads.

    With `partials` there are two steps. In the first, which has no `out`, a task is one of `shares` of one token's
    chunks. The second merges what that left.
    """
    kv_head, share = task % kv_heads, task // kv_heads % shares
    stop = tokens - task // kv_heads // shares * per_task  # the last tokens see the most, so they are handed out first
    slots = (table_pages * PAGE_CELLS + ATTENTION_CHUNK - 1) // ATTENTION_CHUNK
    start = max(stop - per_task, 0)

    def head_of(token: int, row: int) -> int:
        return ((token + row // group) * kv_heads + kv_head) * group + row % group

    while start < stop:
        run = 1  # tokens in a row that belong to one sequence
        while start + run < stop and index_at(table, start + run) == index_at(table, start):
            run += 1
        for row in range(run * group):
            tiles.begin_row(queries, head_of(start, row), scale, tiles.row_state(scratch, row))
        longest = 0
        for token in range(start, start + run):
            longest = max(longest, index_at(last, token) + 1)
        chunks = (longest + ATTENTION_CHUNK - 1) // ATTENTION_CHUNK
        kept = partials + head_of(start, 0) * slots * tiles.partial_bytes() if partials else 0
        if partials and out:
            for row in range(group):
                for slot in range(row * slots, row * slots + chunks):
                    tiles.merge_partial(kept + slot * tiles.partial_bytes(), tiles.row_state(scratch, row))
        else:
            caches = keys, values, tables + 4 * table_pages * index_at(table, start), kv_heads, kv_head
            begin, end = chunks * share // shares * ATTENTION_CHUNK, chunks * (share + 1) // shares * ATTENTION_CHUNK
            walk_cache(scratch, caches, last + 4 * start, run * group, group, (begin, min(end, longest)), kept, slots)
        for row in range(run * group if out else 0):
            tiles.end_row(tiles.row_state(scratch, row), out, head_of(start, row))
        start += run
