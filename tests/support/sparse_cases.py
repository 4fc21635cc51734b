"""Op cases for sparse attention and its indexer."""

from functools import partial

import numpy as np

from pyllama.ggml import GgmlType
from pyllama.ggml.ops.attention_ops import (
    PAGE_CELLS,
    Entries,
    Visibility,
    entry_stride,
    select_blocks,
    sparse_attention,
)

LENGTHS, PAGES = (601, 70), 13
BATCHES = [(0, 600)], [(1, 0), (1, 69), (0, 2), (1, 63), (1, 64)], [(0, i) for i in (*range(245, 262), 9)]


class Sequences:
    """Two sequences on shuffled pages. Every row that no query can see holds NaN."""

    def __init__(self, c):
        self.c, order = c, c.rng.permutation(PAGES)
        self.pages = np.stack([order[:10], np.resize(order[10:12], 10)])
        self.tables = c.indices(self.pages, PAGES)

    def cache(self, draw, heads, width, ratio=1, type=GgmlType.F16):
        stride = entry_stride(ratio)
        rows = np.full((-(-PAGES // stride) * PAGE_CELLS, heads, width), np.nan)
        for table, length in zip(self.pages, LENGTHS, strict=True):
            page, cell = np.divmod(np.arange(ratio - 1, length, ratio), PAGE_CELLS)
            rows[(table[page] * PAGE_CELLS + cell) // stride] = draw((len(cell), heads, width))
        return self.c.cache(rows.reshape(-1, PAGE_CELLS, heads, width), type, transposed=False)

    def whole(self, shape):
        """Small integers, so that an indexer's scores are exact, and many are tied."""
        return self.c.rng.integers(-2, 3, shape).astype(np.float32)

    def index_keys(self, width, ratio, type=GgmlType.F16):
        return Entries(self.cache(self.whole, 1, width, ratio, type), self.tables, ratio)

    def batches(self):
        for queries in BATCHES:
            table, last = zip(*queries, strict=True)
            yield Visibility(self.tables, self.c.indices(table, 2), self.c.indices(last, 10 * PAGE_CELLS))

    def select(self, keys, sees, heads, top_k, weighted=True, **options):
        shapes = (sees.last.size, heads, keys.cache.shape[3]), (sees.last.size, heads)
        queries, weights = (self.c.floats(*shape, values=self.whole(shape)) for shape in shapes)
        return select_blocks(queries, weights if weighted else None, keys, sees, top_k, **options)


def indexer(c, width, type):
    """Ratios and blocks that divide a page, that do not, and that pass it, with a top-k on each side of the count."""
    own, results = Sequences(c), []
    for ratio, block, top_k, local in ((1, 1, 67, 0), (4, 1, 16, 0), (3, 5, 4, 1), (1, 128, 3, 2), (128, 1, 1, 1)):
        keys = own.index_keys(width, ratio, type)
        for sees in own.batches():
            chosen = own.select(keys, sees, 13, top_k, block=block, local=local)
            by_head = own.select(keys, sees, 2, top_k, weighted=False, block=block, local=local)
            results += [chosen.blocks, by_head.blocks, own.select(keys, sees, 13, 9, within=chosen).blocks]
    return results


def chosen_cells(c, heads, kv_heads, widths, types):
    """Single cells, pools with and without their tail, and each KV head's own blocks. One width is a shared cache."""
    own, results = Sequences(c), []
    keys, *others = (own.cache(c.rng.standard_normal, kv_heads, w, 1, t) for w, t in zip(widths, types, strict=True))
    for ratio, block, top_k, tail in ((1, 1, 67, False), (4, 1, 20, True), (4, 1, 3, False), (1, 24, 4, False)):
        index_keys = own.index_keys(32, ratio)
        for sees in own.batches():
            chosen = own.select(index_keys, sees, kv_heads if block > 1 else 13, top_k, block == 1, block=block)
            queries, sinks = c.floats(sees.last.size, heads, widths[0]), c.vector(heads) if block > 1 else None
            values = others[0] if others else keys
            results.append(sparse_attention(queries, keys, values, sees, 0.1, chosen, tail=tail, sinks=sinks))
    return results


def compressed_entries(c, type):
    """A window on pages of its own, beside chosen entries, beside all of them, and alone."""
    own, window, results = Sequences(c), Sequences(c), []
    cells = window.cache(c.rng.standard_normal, 1, 64, type=type)
    for ratio, top_k in ((4, 70), (3, 0), (128, 0), (0, 0)):
        entries = Entries(own.cache(c.rng.standard_normal, 1, 64, ratio, type), own.tables, ratio) if ratio else None
        index_keys = own.index_keys(32, ratio) if top_k else None
        for sees in own.batches():
            chosen = own.select(index_keys, sees, 13, top_k) if top_k else None
            first = c.indices(np.maximum(c.feeds[sees.last] - 80, 0), sees.last.limit)
            near, queries = Visibility(window.tables, sees.table, sees.last, first), c.floats(sees.last.size, 2, 64)
            results.append(
                sparse_attention(queries, cells, cells, near, 0.2, chosen, entries=entries, sinks=c.vector(2))
            )
    return results


F16, F32, BF16, Q8_0, Q4_0 = (GgmlType[name] for name in ("F16", "F32", "BF16", "Q8_0", "Q4_0"))
CASES = {
    "indexer-F16": partial(indexer, width=32, type=F16),
    "indexer-F32-odd": partial(indexer, width=21, type=F32),
    "sparse-latent": partial(chosen_cells, heads=11, kv_heads=1, widths=(576,), types=(F16,)),
    "sparse-quantized": partial(chosen_cells, heads=4, kv_heads=2, widths=(128, 96), types=(Q4_0, Q8_0)),
    "sparse-unequal-widths": partial(chosen_cells, heads=4, kv_heads=2, widths=(20, 24), types=(BF16, F32)),
    "sparse-compressed": partial(compressed_entries, type=Q8_0),
}
