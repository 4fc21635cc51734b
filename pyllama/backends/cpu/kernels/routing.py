"""Choosing experts for tokens, and mixing what they give. Each token is treated by itself."""

import math

from pyllama.backends.cpu.kernels.common import clear_bytes, index_at, share
from pyllama.backends.cpu.simd.bridge import Float, kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop, vectors, when
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import exp
from pyllama.backends.cpu.simd.values import (
    F32,
    I32,
    I64,
    Operand,
    Value,
    constant,
    lane_numbers,
    load,
    maximum,
    minimum,
    store,
    where,
)
from pyllama.ggml.ops.expert_ops import MIN_TOTAL

_LARGEST = 1e30  # scores are held within this, so that one that is taken, at minus infinity, is below them all


@staged
def soften_row(spec: None, x: Value, width: Value, out: Value) -> None:
    largest, total = Var(constant(-math.inf, F32)), Var(constant(0, F32))
    for at in loop(0, 4 * width, 4):
        largest.value = maximum(largest.value, load(x + at, F32))
    for at, count in vectors(width):
        store(out + at, exp(load(x + at, F32, count) - largest.value))
    for at in loop(0, 4 * width, 4):
        total.value += load(out + at, F32)
    for at, count in vectors(width):
        store(out + at, load(out + at, F32, count) / total.value)


@kernel
def softmax(task: int, _: int, rows: int, per_task: int, x: int, width: int, out: int) -> None:
    for row in share(task, per_task, rows):
        soften_row(x + 4 * width * row, width, out + 4 * width * row)


@staged
def share_with_next(spec: None, x: Value, width: Value, margin: Float, out: Value) -> None:
    """A lane for each logit. An equal one ranks below it if it comes later."""
    for at, count in vectors(width):
        own, total = load(x + at, F32, count), Var(constant(0, F32, count))
        order = lane_numbers(count) + (at // 4).to(I32)
        for index in loop(0, width):
            other = load(x + 4 * index, F32).splat(count)
            near = where(own - other > maximum(abs(other), own) * margin.to(F32), 0.0, exp(other - own))
            tied = where(order > index.to(I32), 0.0, near)
            total.value += where(other > own, 0.0, where(other.equals(own), tied, near))
        store(out + at, 1.0 / total.value)


@kernel
def sparse_mixer(task: int, _: int, rows: int, per_task: int, x: int, width: int, margin: float, out: int) -> None:
    for row in share(task, per_task, rows):
        share_with_next(x + 4 * width * row, width, margin, out + 4 * width * row)


def _copy_scores(x: Value, count: Value, out: Value) -> None:
    for at, lanes in vectors(count):
        scores = load(x + at, F32, lanes)
        store(out + at, where(scores.equals(scores), minimum(maximum(scores, -_LARGEST), _LARGEST), _LARGEST))


def _take_best(scores: Value, count: Operand) -> tuple[Value, Value]:
    """The index and the score, which is then struck out."""
    index, best = Var(constant(0, I64)), Var(constant(-math.inf, F32))
    for at in loop(0, count):
        score = load(scores + 4 * at, F32)
        index.value, best.value = where(score > best.value, at, index.value), maximum(best.value, score)
    store(scores + 4 * index.value, constant(-math.inf, F32))
    return index.value, best.value


@staged
def keep_groups(spec: None, x: Value, width: Value, groups: Value, kept: Value, best: Value, work: Value) -> None:
    """Copy the scores of the best groups to `work`, and strike out the others."""
    size, ranks = width // groups, work + 4 * width
    with when(groups > 1):
        _copy_scores(x, width, work)
        for group in loop(0, groups):
            total = Var(constant(0, F32))
            for _ in loop(0, best):
                total.value += _take_best(work + 4 * size * group, size)[1]
            store(ranks + 4 * group, total.value)
        for at, lanes in vectors(width):
            store(work + at, constant(-math.inf, F32, lanes))
    for _ in loop(0, kept):
        start = 4 * size * _take_best(ranks, groups)[0]
        _copy_scores(x + start, size, work + start)


@staged
def choose(spec: None, work: Value, width: Value, k: Value, out: Value) -> None:
    for place in loop(0, k):
        store(out + 4 * place, _take_best(work, width)[0].to(I32))


@kernel
def top_k(
    task: int,
    scratch: int,
    rows: int,
    per_task: int,
    x: int,
    width: int,
    k: int,
    groups: int,
    kept: int,
    best: int,
    out: int,
) -> None:
    for row in share(task, per_task, rows):
        keep_groups(x + 4 * width * row, width, groups, kept, best, scratch)
        choose(scratch, width, k, out + 4 * k * row)


@staged
def set_index(spec: None, indices: Value, position: Value, value: Value) -> None:
    store(indices + 4 * position, value.to(I32))


@kernel
def sort_choices(
    _: int, scratch: int, chosen: int, count: int, k: int, limit: int, experts: int, tokens: int, places: int
) -> None:
    """A counting sort, which writes whichever of the three results has an address."""
    clear_bytes(scratch, 4 * (limit + 1))
    for at in range(count):
        after = index_at(chosen, at) + 1
        set_index(scratch, after, index_at(scratch, after) + 1)
    for expert in range(limit):
        set_index(scratch, expert + 1, index_at(scratch, expert) + index_at(scratch, expert + 1))
    for at in range(count):
        expert = index_at(chosen, at)
        place = index_at(scratch, expert)
        set_index(scratch, expert, place + 1)
        if experts:
            set_index(experts, place, expert)
        if tokens:
            set_index(tokens, place, at // k)
        if places:
            set_index(places, at, place)


@staged
def mix_row(
    spec: None,
    y: Value,
    width: Value,
    places: Value,
    scores: Value,
    chosen: Value,
    k: Value,
    normalize: Value,
    scale: Float,
    out: Value,
) -> None:
    def score(choice: Value) -> Value:
        return load(scores + 4 * load(chosen + 4 * choice, I32).to(I64), F32)

    total = Var(constant(0, F32))
    for choice in loop(0, k):
        total.value += score(choice)
    factor = scale.to(F32) / where(normalize > 0, maximum(total.value, MIN_TOTAL), 1.0)
    for choice in loop(0, k):
        row, weight = y + 4 * width * load(places + 4 * choice, I32).to(I64), score(choice) * factor
        for at, count in vectors(width):
            store(out + at, fma(load(row + at, F32, count), weight, load(out + at, F32, count)))


@kernel
def mix_experts(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    y: int,
    width: int,
    places: int,
    scores: int,
    experts: int,
    chosen: int,
    k: int,
    normalize: int,
    scale: float,
    out: int,
) -> None:
    for row in share(task, per_task, rows):
        own, result = 4 * k * row, out + 4 * width * row
        clear_bytes(result, 4 * width)
        mix_row(y, width, places + own, scores + 4 * experts * row, chosen + own, k, normalize, scale, result)
