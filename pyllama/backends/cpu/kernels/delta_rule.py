"""The gated delta rule. A task is one value head.

A strip of the state (key width, up to 32 columns) comes from memory once for a block of tokens, and then stays in the
nearest cache. A token reads it once, for its key and its query together, and writes it once: the output follows from
the old state, since `q @ (S + outer(k, change))` is `q @ S + (q @ k) * change`. Where each row of the state has its own
decay, the key and the query that read it are faded in its place, once for all strips.
"""

import operator
from functools import reduce

from pyllama.backends.cpu.kernels.common import index_at
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, cases, loop, steps, vectors
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import exp, sqrt
from pyllama.backends.cpu.simd.values import (
    F32,
    I64,
    Value,
    constant,
    fence,
    fold,
    load,
    prefetch,
    store,
    stream,
    target,
)
from pyllama.backends.cpu.specs import CACHE_LINE, DELTA_BLOCK, DELTA_NUMBERS, DeltaSpec
from pyllama.ggml.ops.scan_ops import LENGTH_EPSILON

_PARTIAL_SUMS = 16


def _dots(query: Value, key: Value, width: Value) -> list[Value]:
    """q @ q, k @ k and q @ k."""
    sums = {count: [Var(constant(0, F32, count)) for _ in range(3)] for count in (_PARTIAL_SUMS, 1)}
    for start, count in steps(width, _PARTIAL_SUMS):
        q, k = load(query + 4 * start, F32, count), load(key + 4 * start, F32, count)
        for total, (a, b) in zip(sums[count], ((q, q), (k, k), (q, k)), strict=True):
            total.value = fma(a, b, total.value)
    return [fold(most.value, operator.add) + rest.value[0] for most, rest in zip(*sums.values(), strict=True)]


@staged
def prepare(
    spec: DeltaSpec, query: Value, key: Value, width: Value, log_decays: Value, gate: Value, rates: Value, record: Value
) -> None:
    """A token's record has its decay, its rate and `q @ k`. `gate` is its head's offset among the rates.

    After DELTA_NUMBERS floats come the key and the query that read the state and then, if `by_channel`, the key that
    writes it and the decays.
    """
    qq, kk, qk = _dots(query, key, width)
    query_scale, key_scale = 1.0 / sqrt((qq + LENGTH_EPSILON) * width.to(F32)), 1.0 / sqrt(kk + LENGTH_EPSILON)
    store(record, constant(1, F32, 1) if spec.by_channel else exp(load(log_decays + gate, F32, 1)))
    store(record + 4, load(rates + gate, F32))
    store(record + 8, qk * query_scale * key_scale)
    for at, count in vectors(width):
        parts = [load(key + at, F32, count) * key_scale, load(query + at, F32, count) * query_scale]
        if spec.by_channel:
            decays = exp(load(log_decays + gate * width + at, F32, count))
            parts = [parts[0] * decays, parts[1] * decays, parts[0], decays]
        for number, part in enumerate(parts):
            store(record + 4 * (DELTA_NUMBERS + number * width) + at, part)


@staged
def advance(
    spec: DeltaSpec, record: Value, width: Value, value: Value, old: Value, new: Value, out: Value, leaves: Value
) -> None:
    """One token, for one strip. If it `leaves` its state for a later batch in a new place, that is not read first."""
    decay, rate, overlap = (load(record + 4 * at, F32) for at in range(3))
    strip, row_bytes = spec.strip, 4 * spec.strip
    key, query, writing_key, decays = (record + 4 * (DELTA_NUMBERS + number * width) for number in range(4))
    ways = 2 if strip < 4 * target().lanes else 1  # eight sums under way hide a multiply's latency
    sums = [[Var(constant(0, F32, strip)) for _ in range(ways)] for _ in (key, query)]
    for start, count in steps(width, 2):
        for ahead in range(count):
            row = load(old + (start + ahead) * row_bytes, F32, strip)
            for vector, own in zip((key, query), sums, strict=True):
                own[ahead % ways].value = fma(load(vector + 4 * (start + ahead), F32), row, own[ahead % ways].value)
    recalled, seen = (reduce(operator.add, [part.value for part in own]) * decay for own in sums)
    change = (load(value, F32, strip) - recalled) * rate
    store(out, fma(change, overlap, seen))
    following = old + width * row_bytes  # the next strip, which arrives while this one is written
    streams = leaves & ((new | row_bytes) % CACHE_LINE).equals(0).to(I64, signed=False)
    for way in cases(streams, (0, 1)):
        for at in loop(0, width):
            for line in range(0, row_bytes, CACHE_LINE):
                prefetch(following + at * row_bytes + line, locality=2)
            fade, writer = (load(decays + 4 * at, F32), writing_key) if spec.by_channel else (decay, key)
            faded = load(old + at * row_bytes, F32, strip) * fade
            (stream if way else store)(new + at * row_bytes, fma(load(writer + 4 * at, F32), change, faded))


@staged
def finish(spec: DeltaSpec) -> None:
    fence()


@staged
def strip_width(spec: DeltaSpec) -> int:
    return spec.strip


@staged
def record_vectors(spec: DeltaSpec) -> int:
    return spec.vectors


@kernel
def delta_rule(
    head: int,
    scratch: int,
    queries: int,
    keys: int,
    values: int,
    key_stride: int,
    value_stride: int,
    log_decays: int,
    rates: int,
    states: int,
    source: int,
    target: int,
    out: int,
    tokens: int,
    key_heads: int,
    value_heads: int,
    key_width: int,
    value_width: int,
    run: int,
) -> None:
    values_bytes, key_head = 4 * value_heads * value_width, 4 * key_width * (head // run % key_heads)
    state_bytes, record_bytes = values_bytes * key_width, 4 * (DELTA_NUMBERS + record_vectors() * key_width)
    for first in range(0, tokens, DELTA_BLOCK):
        block = range(first, min(first + DELTA_BLOCK, tokens))
        for token in block:
            at, gate = key_head + token * key_stride, 4 * (token * value_heads + head)
            record = scratch + (token - first) * record_bytes
            prepare(queries + at, keys + at, key_width, log_decays, gate, rates, record)
        for strip in range(value_width // strip_width()):
            column = 4 * (head * value_width + strip * strip_width())
            for token in block:
                old, new = index_at(source, token), index_at(target, token)
                is_read_next = token + 1 < tokens and index_at(source, token + 1) == new
                advance(
                    scratch + (token - first) * record_bytes,
                    key_width,
                    values + token * value_stride + column,
                    states + old * state_bytes + column * key_width,
                    states + new * state_bytes + column * key_width,
                    out + token * values_bytes + column,
                    int(old != new and not is_read_next),
                )
    finish()
