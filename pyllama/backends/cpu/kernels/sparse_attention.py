"""Attention over chosen cells or entries, which are gathered a page's worth at a time.

A row takes its listed items and then its range of cells, and merges a partial for each page in order. So its result
depends on nothing but what it sees.
"""

from pyllama.backends.cpu.kernels import attention_tiles as tiles
from pyllama.backends.cpu.kernels.attention import cells_seen
from pyllama.backends.cpu.kernels.common import clear_bytes, index_at, share
from pyllama.backends.cpu.kernels.gathering import after_page, forget_rows, gather, gathered_keys, gathered_values
from pyllama.backends.cpu.simd.bridge import kernel, scalar
from pyllama.backends.cpu.specs import ATTENTION_ROWS
from pyllama.ggml.ops.attention_ops import PAGE_CELLS


@scalar
def attend_page(page: int, first_row: int, rows: int, start: int, stop: int) -> None:
    """Merge cells `start` to `stop` of the gathered page into the states of some rows."""
    tile, keys, values = after_page(page), gathered_keys(page), gathered_values(page)
    for first in range(first_row, first_row + rows, ATTENTION_ROWS):
        count = min(ATTENTION_ROWS, first_row + rows - first)
        tiles.score_page(tiles.row_state(tile, first), count, keys, tile, 0, keys)
        for row in range(count):
            tiles.soften(tile, row, start, stop, 0.0)
        tiles.weigh_cells(tile, 0, count, values, start, stop, values)
        for row in range(count):
            tiles.merge_partial(tiles.chunk_partial(tile, row), tiles.row_state(tile, first + row))


@kernel
def sparse_attention(
    task: int,
    page: int,
    queries: int,
    keys: int,
    values: int,
    tables: int,
    table_pages: int,
    table: int,
    last: int,
    first: int,
    sinks: int,
    blocks: int,
    groups: int,
    k: int,
    entries: int,
    entry_tables: int,
    ratio: int,
    block: int,
    tail: int,
    tokens: int,
    per_task: int,
    kv_heads: int,
    group: int,
    together: int,
    width: int,
    scale: float,
    out: int,
) -> None:
    """A task is some tokens, and `together` of the `group` query heads of one KV head."""
    parts, tile = (group + together - 1) // together, after_page(page)
    kv_head, members = task // parts % kv_heads, share(task % parts, together, group)
    own, rows = share(task // parts // kv_heads, per_task, tokens), members.stop - members.start
    first_head, size = kv_head * group + members.start, max(block if entries else block * ratio, 1)

    def list_of(token: int) -> int:
        return blocks + 4 * k * (token * groups + kv_head % groups) if blocks else 0

    def items_of(token: int, is_listed: bool) -> tuple[int, int]:
        start, stop = cells_seen((first, last), token)
        whole = stop // ratio
        if not is_listed:
            return (start if entries or not blocks else whole * ratio if tail else stop), stop
        if not (blocks and whole):
            return 0, whole if entries else 0
        full = min((whole - 1) // block, k - 1)  # only the last block may be cut short
        left = (whole if entries else whole * ratio) - index_at(list_of(token), full) * size
        return 0, full * size + min(size, left)

    for token in own:
        for row in range(rows):
            head, state = first_head + row, tiles.row_state(tile, (token - own.start) * rows + row)
            tiles.begin_row(queries, token * kv_heads * group + head, scale, sinks + 4 * head if sinks else 0, state)
    for is_listed in (True, False):
        is_entry = is_listed and entries != 0
        caches = (entries, entries, 1, 0) if is_entry else (keys, values, kv_heads, kv_head)
        earliest, latest = items_of(own.start, is_listed)
        for token in own:
            earliest, latest = min(earliest, items_of(token, is_listed)[0]), max(latest, items_of(token, is_listed)[1])
        forget_rows(page)
        for base in range(earliest // PAGE_CELLS * PAGE_CELLS, latest, PAGE_CELLS):
            for token in own:
                start, stop = items_of(token, is_listed)
                start, stop = max(start, base), min(stop, base + PAGE_CELLS)
                if start < stop:
                    pages = (entry_tables if is_entry else tables) + 4 * table_pages * index_at(table, token)
                    listed = list_of(token) if is_listed else 0, size
                    gather(page, caches, (pages, ratio if is_entry else 1), listed, range(start, stop))
                    attend_page(page, (token - own.start) * rows, rows, start - base, stop - base)
    for token in own:
        (start, stop), head = items_of(token, False), token * kv_heads * group + first_head
        if start == stop and items_of(token, True)[1] == 0:
            clear_bytes(out + 4 * width * head, 4 * width * rows)
            continue
        for row in range(rows):
            tiles.end_row(tiles.row_state(tile, (token - own.start) * rows + row), out, head + row)
