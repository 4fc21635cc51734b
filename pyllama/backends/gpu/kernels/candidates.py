"""A sampler's top candidates, in two launches that both spread a row over many groups.

A row is dealt out into lists, column c to list `c % lists`, because likely tokens tend to have neighbouring ids.
The first kernel sorts each list, and keeps its best `k`. The second gives each list's best their places in the result.
Between them lie entries of (sort key, column), as (rows, k, lists).
"""

from pyllama.backends.gpu.language import (
    F32,
    I32,
    Buffer,
    Int,
    Value,
    Var,
    barrier,
    group,
    kernel,
    loop,
    minimum,
    shared,
    stop_if,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import INFINITY_BITS, is_nan, magnitude
from pyllama.backends.gpu.language.teams import team_sum, uniform

LIST_BITS = 9
LIST_SIZE = 1 << LIST_BITS
_BELOW_ALL = -INFINITY_BITS - 1

Entry = tuple[Value, Value]


def _sort_key(x: Value) -> Value:
    """An integer in the order of `x`, with NaN above all."""
    size = magnitude(x).view(I32)
    return where(is_nan(x), INFINITY_BITS + 1, where(x.view(I32) < 0, -size, size))


def _precedes(one: Entry, other: Entry) -> Value:
    return (one[0] > other[0]) | (one[0].equals(other[0]) & (one[1] < other[1]))


def _read(entries: Buffer, at: Value) -> Entry:
    return entries.ints[2 * at], entries.ints[2 * at + 1]


def _write(entries: Buffer, at: Value, entry: Entry) -> None:
    entries.ints[2 * at], entries.ints[2 * at + 1] = entry


def _bitonic_sort(entries: Buffer) -> None:
    for level in loop("level", 0, LIST_BITS, unroll=1):
        for step in loop("step", 0, level + 1, unroll=1):
            stride = 1 << level - step
            for first in range(0, LIST_SIZE // 2, threads()):
                pair = thread() + first
                low = 2 * pair - (pair & stride - 1)
                one, other = _read(entries, low), _read(entries, low + stride)
                is_reversed = pair >> level & 1
                with when(_precedes(other, one).to(I32).differs(is_reversed)):
                    _write(entries, low, other)
                    _write(entries, low + stride, one)
            barrier()


@kernel
def sort_lists(x: Buffer, store: Buffer, out: Buffer, width: Int, lists: Int, k: Int) -> None:
    """A group for each list of each row. It also copies its share of the row to `store`."""
    row, own, entries = group() // lists, group() % lists, shared("entries", 8 * LIST_SIZE)
    logits, copy = x.at(row, 4 * width), store.at(row, 4 * width)
    for first in range(0, LIST_SIZE, threads()):
        at = thread() + first
        column, copied = at * lists + own, own * LIST_SIZE + at
        key = _sort_key(logits.words[minimum(column, width - 1)])
        _write(entries, at, (where(column < width, key, _BELOW_ALL), column))
        with when(copied < width):
            copy.words[copied] = logits.words[copied]
    barrier()
    _bitonic_sort(entries)
    for place in loop("place", thread(), k, threads()):
        _write(out, (row * k + place) * lists + own, _read(entries, place))


@kernel
def merge_lists(x: Buffer, entries: Buffer, out: Buffer, width: Int, lists: Int, k: Int) -> None:
    """A group for each list of each row. An entry's place is the count of those that precede it, in all the lists."""
    row, own = group() // lists, group() % lists
    for at in loop("at", 0, k, unroll=1):
        entry, ahead = _read(entries, (row * k + at) * lists + own), Var("ahead", 0.0)
        for first in loop("first", 0, lists, threads(), unroll=1):  # FXC refuses a loop from `thread()` here
            other = first + thread()
            for depth in loop("depth", 0, where(other < lists, k, 0), unroll=1):
                stop_if(~_precedes(_read(entries, (row * k + depth) * lists + other), entry))
                ahead.value += 1.0
        [place] = uniform(shared("place", 16), team_sum(ahead.value, threads()).to(I32))
        stop_if(place >= k)
        with when(thread().equals(0)):
            out.words[2 * row * k + place] = x.at(row, 4 * width).words[entry[1]]
            out.floats[(2 * row + 1) * k + place] = entry[1].to(F32)
