"""The indexer of sparse attention: each block's score, and the best blocks."""

import operator

from pyllama.backends.cpu.kernels.attention_tiles import accumulate
from pyllama.backends.cpu.kernels.common import clear_bytes, index_at, share
from pyllama.backends.cpu.kernels.gathering import after_page, forget_rows, gather, keys_of
from pyllama.backends.cpu.kernels.head_pages import GgufRows
from pyllama.backends.cpu.kernels.routing import set_index
from pyllama.backends.cpu.simd.bridge import kernel, scalar, staged
from pyllama.backends.cpu.simd.flow import Var, cases, loop, pieces, steps
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.values import F32, I32, I64, Value, constant, fold, load, maximum, store, target, where
from pyllama.backends.cpu.specs import ATTENTION_ROWS, AttentionSpec
from pyllama.ggml.ops.attention_ops import HIGHEST_SCORE, LOWEST_SCORE, PAGE_CELLS
from pyllama.ggml.types import GgmlType

_LINE_BYTES = 4 * PAGE_CELLS  # one head's dots


@staged
def dot_heads(spec: AttentionSpec, page: Value, queries: Value, first: Value, rows: Value, dots: Value) -> None:
    """Heads `first` and on, counted over all tokens, with every key of the gathered page."""
    keys = GgufRows(GgmlType.F32, PAGE_CELLS, keys_of(page), keys_of(page))
    for count in cases(rows, range(1, ATTENTION_ROWS + 1)):
        factors = [queries + 4 * spec.key_width * (first + row) for row in range(count)]
        accumulate([dots + _LINE_BYTES * row for row in range(count)], factors, keys, (0, spec.key_width), add=False)


@staged
def weigh_heads(spec: AttentionSpec, dots: Value, weights: Value, heads: Value) -> None:
    """The sum takes the place of the first head's dots."""
    parts = pieces(PAGE_CELLS, target().lanes)
    sums = [Var(constant(0, F32, count)) for _, count in parts]
    for head in loop(0, heads):
        for total, (start, count) in zip(sums, parts, strict=True):
            own = maximum(load(dots + _LINE_BYTES * head + 4 * start, F32, count), 0.0)
            total.value = fma(own, load(weights + 4 * head, F32), total.value)
    for total, (start, _) in zip(sums, parts, strict=True):
        store(dots + 4 * start, total.value)


@scalar
def is_listed(blocks: int, count: int, block: int) -> bool:
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if index_at(blocks, middle) < block else (low, middle)
    return index_at(blocks, low) == block


@kernel
def index_scores(
    task: int,
    page: int,
    queries: int,
    keys: int,
    tables: int,
    table_pages: int,
    table: int,
    last: int,
    weights: int,
    within: int,
    within_k: int,
    within_block: int,
    ratio: int,
    block: int,
    top_k: int,
    tokens: int,
    heads: int,
    per_task: int,
    shares: int,
    n_blocks: int,
    out: int,
) -> None:
    """A task is some tokens, and every `shares`-th span of entries. A span is whole pages and whole blocks."""
    own, dots, groups = share(task // shares, per_task, tokens), after_page(page), 1 if weights else heads
    span = block
    while span % PAGE_CELLS:
        span *= 2

    def n_scored(token: int) -> int:
        count = (index_at(last, token) + 1) // ratio
        return count if count > top_k * block else 0

    def rank(token: int, group: int, entries: range) -> None:
        row, (place, offset) = out + 4 * n_blocks * (token * groups + group), divmod(entries.start, block)
        listed = min((n_scored(token) - 1) // within_block + 1, within_k) if within else 0
        for entry in entries:
            bits = index_at(dots + _LINE_BYTES * group, entry % PAGE_CELLS)
            score = -(bits & HIGHEST_SCORE) if bits < 0 else bits
            if within and not is_listed(within + 4 * within_k * token, listed, entry // within_block):
                score = LOWEST_SCORE
            set_index(row, place, max(score, index_at(row, place)) if offset else score)
            place, offset = (place + 1, 0) if offset + 1 == block else (place, offset + 1)

    most = 0
    for token in own:
        most = max(most, n_scored(token))
    forget_rows(page)
    for turn in range((most + shares * span - 1) // (shares * span)):
        first = (turn * shares + task % shares) * span
        for start in range(first, min(first + span, most), PAGE_CELLS):
            for token in own:
                entries = range(start, min(start + PAGE_CELLS, n_scored(token)))
                if entries.stop <= start:
                    continue
                pages = tables + 4 * table_pages * index_at(table, token)
                gather(page, (keys, keys, 1, 0), (pages, ratio), (0, 1), entries)
                for head in range(0, heads, ATTENTION_ROWS):
                    rows = min(ATTENTION_ROWS, heads - head)
                    dot_heads(page, queries, token * heads + head, rows, dots + _LINE_BYTES * head)
                if weights:
                    weigh_heads(dots, weights + 4 * heads * token, heads)
                for group in range(groups):
                    rank(token, group, entries)


@staged
def count_from(spec: None, scores: Value, count: Value, least: Value) -> Value:
    """How many of the scores are at least so high."""
    lanes = target().lanes
    totals = {size: Var(constant(0, I32, size)) for size in (lanes, 1)}
    for at, size in steps(count, lanes):
        is_high = load(scores + 4 * at, I32, size) >= least.to(I32)
        totals[size].value += where(is_high, constant(1, I32, size), 0)
    return (fold(totals[lanes].value, operator.add) + totals[1].value[0]).to(I64)


@kernel
def top_blocks(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    scores: int,
    last: int,
    groups: int,
    n_blocks: int,
    ratio: int,
    block: int,
    local: int,
    k: int,
    out: int,
) -> None:
    """Finds the lowest score that is taken a bit at a time, and then lists the blocks in order."""
    for row in share(task, per_task, rows):
        own, chosen = scores + 4 * n_blocks * row, out + 4 * k * row
        seen = ((index_at(last, row // groups) + 1) // ratio + block - 1) // block
        ranked, taken = seen - local if seen > k else 0, 0
        if ranked:
            least = LOWEST_SCORE - 1
            for bit in range(31, -1, -1):
                if count_from(own, ranked, least + (1 << bit)) >= k - local:
                    least += 1 << bit
            ties = k - local - (count_from(own, ranked, least + 1) if least < HIGHEST_SCORE else 0)
            for place in range(ranked):
                score = index_at(own, place)
                if score > least or (score == least and ties > 0):
                    set_index(chosen, taken, place)
                    taken, ties = taken + 1, ties - (score == least)
        for place in range(ranked, seen):
            set_index(chosen, taken, place)
            taken += 1
        clear_bytes(chosen + 4 * taken, 4 * (k - taken))
