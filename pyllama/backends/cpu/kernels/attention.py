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
from pyllama.ggml.ops.attention_ops import PAGE_CELLS


@scalar
def cells_seen(sees: tuple[int, int], token: int) -> tuple[int, int]:
    """A start and a stop, from the addresses of each token's first cell, which may be 0, and of its last."""
    first, last = sees
    return min(index_at(first, token), index_at(last, token)) if first else 0, index_at(last, token) + 1


@scalar
def walk_cache(
    scratch: int,
    caches: tuple[int, int, int, int, int],
    sees: tuple[int, int],
    soft_cap: float,
    bias: tuple[int, int, int, int, int],
    rows: int,
    group: int,
    span: tuple[int, int],
    partials: int,
    row_chunks: int,
) -> None:
    """Take `rows` rows of one sequence, `group` to a token, through the chunks in a span of cells.

    Each chunk is merged into its row's state or, given `partials`, is kept there as [row][chunk].
    `bias` has the addresses of its weights (or 0) and of the queries' and cells' positions, then its reach and extent.
    """
    keys, values, pages, heads, head = caches
    first_cell, longest = span

    def cells_of(row: int, chunk: int) -> tuple[int, int]:
        start, stop = cells_seen(sees, row // group)
        return min(max(start - chunk, 0), ATTENTION_CHUNK), min(max(stop - chunk, 0), ATTENTION_CHUNK)

    def keys_at(cell: int) -> int:
        return tiles.key_page(keys, index_at(pages, cell // PAGE_CELLS) * heads + head)

    def values_at(cell: int) -> int:
        return tiles.value_page(values, index_at(pages, cell // PAGE_CELLS) * heads + head)

    def weigh(row: int, count: int, chunk: int, cell: int, end: int, afterwards: int) -> None:
        while cell < end:
            stop = min(cell - cell % PAGE_CELLS + PAGE_CELLS, end)
            ahead = values_at(chunk + stop) if stop < end else afterwards
            tiles.weigh_cells(scratch, row, count, values_at(chunk + cell), cell, stop, ahead)
            cell = stop

    def add_bias(first: int, row: int, chunk: int, start: int, stop: int) -> None:
        weights, query_positions, cell_positions, reach, extent = bias
        token, member = divmod(first + row, group)
        own, positions = index_at(query_positions, token), cell_positions + 4 * chunk
        if extent:
            of_query = weights + 4 * extent * ((token * heads + head) * group + member)
            tiles.add_query_bias(scratch, row, start, stop, positions, own, of_query, extent)
        else:
            of_head = weights + 4 * (head * group + member)
            tiles.add_bias(scratch, row, start, stop, positions, own, of_head, 4 * heads * group, reach)

    def deliver(first: int, row: int, chunk: int) -> None:
        partial, size = tiles.chunk_partial(scratch, row), tiles.partial_bytes()
        if partials:
            copy_bytes(partial, partials + ((first + row) * row_chunks + chunk // ATTENTION_CHUNK) * size, size)
        else:
            tiles.merge_partial(partial, tiles.row_state(scratch, first + row))

    for chunk in range(first_cell, longest, ATTENTION_CHUNK):
        next_keys = keys_at(min(chunk + ATTENTION_CHUNK, longest - 1))
        for first in range(0, rows, ATTENTION_ROWS):
            count = min(ATTENTION_ROWS, rows - first)
            earliest, most = ATTENTION_CHUNK, 0  # that any row sees
            shared, fewest = 0, ATTENTION_CHUNK  # that all see
            for row in range(count):
                start, stop = cells_of(first + row, chunk)
                shared, fewest = max(shared, start), min(fewest, stop)
                if start < stop:
                    earliest, most = min(earliest, start), max(most, stop)
            if shared >= fewest:
                shared = fewest = 0
            for cell in range(earliest // PAGE_CELLS * PAGE_CELLS, most, PAGE_CELLS):
                is_last = cell + PAGE_CELLS >= most
                ahead = values_at(chunk + earliest) if is_last else keys_at(chunk + cell + PAGE_CELLS)
                tiles.score_page(tiles.row_state(scratch, first), count, keys_at(chunk + cell), scratch, cell, ahead)
            for row in range(count):
                start, stop = cells_of(first + row, chunk)
                if start < stop:
                    if bias[0]:
                        add_bias(first, row, chunk, start, stop)
                    tiles.soften(scratch, row, start, stop, soft_cap)
                    weigh(row, 1, chunk, start, shared, next_keys)
            weigh(0, count, chunk, shared, fewest, next_keys)
            for row in range(count):
                start, stop = cells_of(first + row, chunk)
                if start < stop:
                    weigh(row, 1, chunk, max(start, fewest), stop, next_keys)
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
    first: int,
    sinks: int,
    n_sinks: int,
    scale: float,
    soft_cap: float,
    weights: int,
    query_positions: int,
    cell_positions: int,
    reach: int,
    extent: int,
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
    row_chunks = (table_pages * PAGE_CELLS + ATTENTION_CHUNK - 1) // ATTENTION_CHUNK
    start = max(stop - per_task, 0)

    def head_of(token: int, row: int) -> int:
        return ((token + row // group) * kv_heads + kv_head) * group + row % group

    while start < stop:
        run = 1  # tokens in a row that belong to one sequence
        while start + run < stop and index_at(table, start + run) == index_at(table, start):
            run += 1
        for row in range(run * group):
            sink = sinks + 4 * (head_of(start, row) % n_sinks) if sinks else 0
            tiles.begin_row(queries, head_of(start, row), scale, sink, tiles.row_state(scratch, row))
        sees = first + 4 * start if first else 0, last + 4 * start
        earliest, longest = cells_seen(sees, 0)
        for token in range(1, run):
            earliest, longest = min(earliest, cells_seen(sees, token)[0]), max(longest, cells_seen(sees, token)[1])
        skipped = earliest // ATTENTION_CHUNK
        chunks = (longest + ATTENTION_CHUNK - 1) // ATTENTION_CHUNK - skipped
        kept = partials + head_of(start, 0) * row_chunks * tiles.partial_bytes() if partials else 0
        if partials and out:
            for row in range(group):
                for index in range(row * row_chunks + skipped, row * row_chunks + skipped + chunks):
                    tiles.merge_partial(kept + index * tiles.partial_bytes(), tiles.row_state(scratch, row))
        else:
            caches = keys, values, tables + 4 * table_pages * index_at(table, start), kv_heads, kv_head
            begin, end = skipped + chunks * share // shares, skipped + chunks * (share + 1) // shares
            span = begin * ATTENTION_CHUNK, min(end * ATTENTION_CHUNK, longest)
            own_cells = cell_positions + 4 * table_pages * PAGE_CELLS * index_at(table, start)
            bias = (
                weights + 4 * extent * start * kv_heads * group,
                query_positions + 4 * start,
                own_cells,
                reach,
                extent,
            )
            walk_cache(scratch, caches, sees, soft_cap, bias, run * group, group, span, kept, row_chunks)
        for row in range(run * group if out else 0):
            tiles.end_row(tiles.row_state(scratch, row), out, head_of(start, row))
        start += run
