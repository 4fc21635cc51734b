"""Softmax pooling of groups of tokens, each channel by itself. A vector lane is a channel."""

from pyllama.backends.cpu.kernels.common import state_of
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import loop, vectors
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import exp
from pyllama.backends.cpu.simd.values import F32, I32, I64, Value, constant, load, maximum, store, where
from pyllama.backends.cpu.specs import PoolSpec


def _grown(running: list[Value], value: Value, score: Value) -> list[Value]:
    """A running softmax with one more term. A sum of 0 means that it is empty."""
    peak, total, weighted = running
    is_empty = total.equals(0.0)
    peak = where(is_empty, score, peak)
    smaller, rises = exp(-abs(score - peak)), score > peak
    old, new = where(is_empty, 0.0, where(rises, smaller, 1.0)), where(rises, 1.0, smaller)
    return [maximum(peak, score), fma(total, old, new), fma(weighted, old, value * new)]


@staged
def pool_channels(
    spec: PoolSpec,
    values: Value,
    scores: Value,
    cells: Value,
    bias: Value,
    ratio: Value,
    channels: Value,
    count: Value,
    states: Value,
    source: Value,
    target: Value,
    tokens: Value,
    out: Value,
) -> None:
    row, groups = 4 * channels, 1 + spec.overlaps
    for token in loop(0, tokens):
        before, after = (state_of(states, 3 * groups * row, state_ids, token) for state_ids in (source, target))
        place = load(cells + 4 * token, I32).to(I64) % ratio
        for at, lanes in vectors(count):
            kept = [load(before + row * part + at, F32, lanes) for part in range(3 * groups)]
            moved_on = kept[3:] + [constant(0, F32, lanes)] * 3
            kept = [where(place.equals(0), *pair) for pair in zip(moved_on, kept, strict=True)]
            for group in range(groups):
                column = row * (groups - 1 - group) + at
                value, score = (load(x + groups * row * token + column, F32, lanes) for x in (values, scores))
                if spec.has_bias:
                    score += load(bias + groups * row * place + column, F32, lanes)
                kept[3 * group : 3 * group + 3] = _grown(kept[3 * group : 3 * group + 3], value, score)
            for part, vector in enumerate(kept):
                store(after + row * part + at, vector)
            store(out + row * token + at, kept[2] / kept[1])


@kernel
def softmax_pool(
    task: int,
    _: int,
    values: int,
    scores: int,
    cells: int,
    bias: int,
    ratio: int,
    channels: int,
    per_task: int,
    states: int,
    source: int,
    target: int,
    tokens: int,
    out: int,
) -> None:
    at, count = 4 * task * per_task, min(per_task, channels - task * per_task)
    pool_channels(
        values + at,
        scores + at,
        cells,
        bias + at,
        ratio,
        channels,
        count,
        states + at,
        source,
        target,
        tokens,
        out + at,
    )
