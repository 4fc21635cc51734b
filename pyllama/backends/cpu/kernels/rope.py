"""Rotary position embedding."""

import math

from pyllama.backends.cpu.kernels.common import index_at, share
from pyllama.backends.cpu.simd.bridge import Float, kernel, staged
from pyllama.backends.cpu.simd.flow import loop, pieces, vectors
from pyllama.backends.cpu.simd.values import F32, F64, Value, constant, load, store, target
from pyllama.backends.cpu.specs import RopeSpec

_ROUNDER = 1.5 * 2**52  # adding and subtracting it rounds a float64 to an integer
_TERMS = 12  # of each Taylor series: within 1e-11 from -π to π


@staged
def fill_angles(spec: None, position: Value, frequencies: Value, pairs: Value, magnitude: Float, out: Value) -> None:
    """In float64, because a late position leaves float32 few bits for the fraction of a turn."""
    for at, count in vectors(pairs):
        turns = load(frequencies + at, F32, count).to(F64) * (position.to(F64) / math.tau)
        angle = (turns - (turns + _ROUNDER - _ROUNDER)) * math.tau
        for is_sine in (0, 1):
            series = constant(0, F64, count)
            for term in reversed(range(_TERMS)):
                series = series * (angle * angle) + (-1) ** term / math.factorial(2 * term + is_sine)
            store(out + 4 * pairs * is_sine + at, ((series * angle if is_sine else series) * magnitude).to(F32))


@kernel
def rope_table(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    positions: int,
    frequencies: int,
    pairs: int,
    magnitude: float,
    lag: int,
    out: int,
) -> None:
    for token in share(task, per_task, rows):
        position = max(index_at(positions, token) - lag, 0)
        fill_angles(position, frequencies, pairs, magnitude, out + 8 * pairs * token)


@staged
def rotate_token(spec: RopeSpec, x: Value, table: Value, token: Value, heads: Value, out: Value) -> None:
    cosines, sines = (table + 4 * spec.pairs * (2 * token + part) for part in (0, 1))
    n_plain = spec.width - 2 * spec.pairs
    first_rotated, to_plain = (n_plain, -n_plain) if spec.trailing else (0, 2 * spec.pairs)
    for head in loop(token * heads, (token + 1) * heads):
        source, result = (base + 4 * spec.width * head + 4 * first_rotated for base in (x, out))
        for pair, count in pieces(spec.pairs, target().lanes):
            cos, sin = load(cosines + 4 * pair, F32, count), load(sines + 4 * pair, F32, count)
            if spec.interleaved:
                both = load(source + 8 * pair, F32, 2 * count)
                a, b = both.pick(range(0, 2 * count, 2)), both.pick(range(1, 2 * count, 2))
                order = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
                store(result + 8 * pair, (a * cos - b * sin).pick(order, a * sin + b * cos))
            else:
                first, second = 4 * pair, 4 * (spec.pairs + pair)
                a, b = load(source + first, F32, count), load(source + second, F32, count)
                store(result + first, a * cos - b * sin)
                store(result + second, a * sin + b * cos)
        for start, count in pieces(n_plain, target().lanes):
            at = 4 * (to_plain + start)
            store(result + at, load(source + at, F32, count))


@kernel
def rope(task: int, _: int, rows: int, per_task: int, x: int, table: int, heads: int, out: int) -> None:
    for token in share(task, per_task, rows):
        rotate_token(x, table, token, heads, out)
