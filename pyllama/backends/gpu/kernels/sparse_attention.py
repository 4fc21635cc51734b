"""Sparse attention, and its indexer. Their caches are laid out as values, so that any cell is one row."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pyllama.backends.gpu.kernels.attention import Attending, SeenPage, attend_token
from pyllama.backends.gpu.kernels.cells import Cache
from pyllama.backends.gpu.language import (
    F32,
    I32,
    Buffer,
    Early,
    Int,
    Operands,
    Value,
    Var,
    barrier,
    ceil_div,
    fma,
    group,
    kernel,
    literal,
    loop,
    maximum,
    minimum,
    otherwise,
    shared,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.teams import team_fold, uniform
from pyllama.ggml.ops.attention_ops import HIGHEST_SCORE, LOWEST_SCORE, PAGE_CELLS

ROW_LIST_BYTES = 4 * PAGE_CELLS  # of shared memory, beyond what `attend_token` takes
MAX_HEADS = 8  # of an indexer, whose dots a thread keeps at once


@dataclass(frozen=True)
class Listed(Operands):
    """A `Selection`."""

    blocks: Buffer
    groups: Int
    k: Int
    block: Int

    def of(self, token: Value, head: Value) -> Buffer:
        return self.blocks.at(token * self.groups + head % self.groups, 4 * self.k)


@dataclass(frozen=True)
class PagedEntries(Operands):
    cache: Cache
    tables: Early
    stride: Int


def _row(tables: Buffer, first_page: Value, cell: Value, stride: Value | int = 1) -> Value:
    """The id of a sequence's cell, or the row of its entry."""
    return (tables.ints[first_page + cell // PAGE_CELLS] * PAGE_CELLS + cell % PAGE_CELLS) // stride


class _Gathered(NamedTuple):
    """One head of the rows whose ids are in `rows`."""

    cache: Cache
    rows: Buffer
    heads: Value
    head: Value

    def values(self, cell: Value, pair: Value) -> list[Value]:
        row = self.rows.ints[cell]
        return self.cache.head_page(row // PAGE_CELLS * self.heads + self.head).values(row % PAGE_CELLS, pair)

    def keys(self, run: Value, pair: Value) -> list[list[Value]]:
        cells = ([x for at in range(2) for x in self.values(2 * pair + cell, 2 * run + at)] for cell in range(2))
        return [list(both) for both in zip(*cells, strict=True)]


@kernel
def attend_selected(
    of: Attending, listed: Listed | None, entries: PagedEntries | None, ratio: Int, tail: Int, rows: int
) -> None:
    """Walks a token's entries, if there are any, and then its cells: those that are listed, and a range."""

    def walk(token: Value, kv_head: Value, split: Value, scratch: Buffer) -> Iterator[SeenPage]:
        (sequence, first, last), ids = of.sees(token), shared("row_ids", ROW_LIST_BYTES)
        whole = (last + 1) // ratio
        count = whole if entries else literal(0)
        if listed:
            size, full = listed.block if entries else listed.block * ratio, maximum(whole - 1, 0) // listed.block
            full, blocks = minimum(full, listed.k - 1), listed.of(token, kv_head).ints  # only the last may be cut short
            count = full * size + minimum(size, (whole if entries else whole * ratio) - blocks[full] * size)
            first = first if entries else where(tail > 0, whole * ratio, last + 1)
        sequence, first, last, count = uniform(scratch, sequence, first, last, count)
        first_page, n_listed_cells = sequence * of.table_pages, literal(0) if entries else count

        def listed_item(place: Value) -> Value:
            return blocks[minimum(place // size, listed.k - 1)] * size + place % size if listed else place

        def pages(caches: tuple[Cache, Cache], n_items: Value, row: Callable[[Value], Value]) -> Iterator[SeenPage]:
            for base in loop("base", split * PAGE_CELLS, n_items, of.splits * PAGE_CELLS, unroll=1):
                barrier()
                with when(thread() < PAGE_CELLS):
                    ids.ints[thread()] = row(minimum(base + thread(), n_items - 1))
                barrier()
                keys, values = (_Gathered(cache, ids, of.kv_heads, kv_head) for cache in caches)
                yield SeenPage(keys.keys, values.values, sequence, base, literal(0), n_items - 1)

        def row_of_cell(place: Value) -> Value:
            cell = first + place - n_listed_cells
            cell = where(place < count, listed_item(place), cell) if listed and not entries else cell
            return _row(of.tables, first_page, cell)

        if entries:
            yield from pages(
                (entries.cache, entries.cache),
                count,
                lambda place: _row(entries.tables, first_page, (listed_item(place) + 1) * ratio - 1, entries.stride),
            )
        yield from pages((of.keys, of.values), n_listed_cells + last + 1 - first, row_of_cell)
        barrier()

    attend_token(of, rows, walk)


def _is_listed(blocks: Buffer, count: Value, block: Value) -> Value:
    place = Var("place", 0)
    for bit in loop("bit", 0, 24):
        further = minimum(place.value + (1 << 23 - bit), count - 1)
        place.value = where(blocks.ints[further] <= block, further, place.value)
    return blocks.ints[place.value].equals(block)


def _dots(queries: Buffer, first: Value, last: Value, keys: Cache, row: Value, count: int) -> list[Value]:
    """Of a key with `count` heads from the `first` on. Past the `last`, that one repeats."""
    page, width, totals = keys.head_page(row // PAGE_CELLS), keys.width, [Var("dot", 0.0) for _ in range(count)]
    starts = [minimum(first + at, last) * width for at in range(count)]
    for pair in loop("pair", 0, (width + 1) // 2, unroll=4):
        for at, key in enumerate(page.values(row % PAGE_CELLS, pair)):
            index = minimum(2 * pair + at, width - 1)
            key = where(2 * pair + at < width, key, 0.0) if width % 2 else key
            for total, start in zip(totals, starts, strict=True):
                total.value = fma(queries.floats[start + index], key, total.value)
    return [total.value for total in totals]


@kernel
def index_scores(
    queries: Buffer,
    keys: PagedEntries,
    table: Early,
    last: Early,
    weights: Buffer | None,
    within: Listed | None,
    out: Buffer,
    table_pages: Int,
    heads: Int,
    n_blocks: Int,
    ratio: Int,
    block: Int,
    top_k: Int,
    team: Int,
    together: int,
) -> None:
    """A group has some blocks of one row of scores. A block has a `team` of threads, which take an entry at a time."""
    each, member = threads() // team, thread() % team
    row, place = group() // ceil_div(n_blocks, each), group() % ceil_div(n_blocks, each) * each + thread() // team
    token, best = row if weights else row // heads, Var("best", LOWEST_SCORE)
    count = (last.ints[token] + 1) // ratio
    stop = where(ceil_div(count, block) > top_k, minimum((place + 1) * block, count), 0)
    for entry in loop("entry", place * block + member, stop, team, unroll=1):
        own = _row(keys.tables, table.ints[token] * table_pages, (entry + 1) * ratio - 1, keys.stride)
        if weights:
            total, final = Var("total", 0.0), token * heads + heads - 1
            for head in loop("head", token * heads, final + 1, together, unroll=1):
                for at, dot in enumerate(_dots(queries, head, final, keys.cache, own, together)):
                    weight = where(head + at <= final, weights.floats[minimum(head + at, final)], 0.0)
                    total.value = fma(maximum(dot, 0.0), weight, total.value)
        bits = (total.value if weights else _dots(queries, row, row, keys.cache, own, 1)[0]).view(I32)
        score = where(bits < 0, -(bits & HIGHEST_SCORE), bits)
        if within:
            listed = minimum(ceil_div(count, within.block), within.k)
            is_inside = _is_listed(within.of(token, literal(0)), listed, entry // within.block)
            score = where(is_inside, score, LOWEST_SCORE)
        best.value = maximum(best.value, score)
    bests = shared("bests", 4 * threads()).ints
    bests[thread()] = best.value
    barrier()
    with when(member.equals(0) & (place * block < stop)):
        for other in loop("other", 1, team):
            best.value = maximum(best.value, bests[thread() + other])
        out.at(row, 4 * n_blocks).ints[place] = best.value


@kernel
def top_blocks(
    scores: Buffer, last: Early, out: Buffer, groups: Int, n_blocks: Int, ratio: Int, block: Int, newest: Int, k: Int
) -> None:
    """A group has one row. It finds the lowest score that is taken two bits at a time, and lists blocks in order."""
    own, chosen = scores.at(group(), 4 * n_blocks).ints, out.at(group(), 4 * k).ints
    counts = shared("counts", 8 * threads())
    [seen] = uniform(counts, ceil_div((last.ints[group() // groups] + 1) // ratio, block))
    with when(seen <= k):
        for place in loop("place", thread(), k, threads()):
            chosen[place] = where(place < seen, place, 0)
    with otherwise():
        ranked, wanted, least = seen - newest, k - newest, Var("least", LOWEST_SCORE)
        least.value -= 1
        for step in loop("step", 0, 16, unroll=1):
            levels, totals = [least.value], [Var("total", 0) for _ in range(3)]
            for _ in totals:
                levels.append(levels[-1] + (1 << 30 - 2 * step))
            for place in loop("place", thread(), ranked, threads(), unroll=4):
                score = own[place]
                for total, level in zip(totals, levels[1:], strict=True):
                    total.value += (score >= level).to(I32)
            sums = team_fold([total.value.to(F32) for total in totals], threads(), operator.add)
            for reached, level in zip(sums, levels[1:], strict=True):
                least.value = where(reached >= wanted.to(F32), level, least.value)

        each, above, equal = ceil_div(ranked, threads()), Var("above", 0), Var("equal", 0)
        start, stop = thread() * each, minimum((thread() + 1) * each, ranked)
        for place in loop("place", start, stop):
            above.value += (own[place] > least.value).to(I32)
            equal.value += own[place].equals(least.value).to(I32)
        counts.ints[2 * thread()], counts.ints[2 * thread() + 1] = above.value, equal.value
        barrier()
        above.value, equal.value, ties = 0, 0, Var("ties", wanted)  # the first two now count earlier threads' blocks
        for other in loop("other", 0, threads()):
            ties.value -= counts.ints[2 * other]
            above.value += where(other < thread(), counts.ints[2 * other], 0)
            equal.value += where(other < thread(), counts.ints[2 * other + 1], 0)
        for place in loop("place", start, stop):
            is_above, is_equal = own[place] > least.value, own[place].equals(least.value)
            with when(is_above | (is_equal & (equal.value < ties.value))):
                chosen[above.value + minimum(equal.value, ties.value)] = place
            above.value, equal.value = above.value + is_above.to(I32), equal.value + is_equal.to(I32)
        for place in loop("place", thread(), newest, threads()):
            chosen[wanted + place] = ranked + place
