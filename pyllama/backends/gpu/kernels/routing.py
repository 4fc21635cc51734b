"""Choosing and mixing experts. A rank is found by counting what comes before, which needs no order among threads."""

from dataclasses import dataclass

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.kernels.rowwise import softmax_of
from pyllama.backends.gpu.language import (
    I32,
    Buffer,
    Float,
    Int,
    Operand,
    Operands,
    Value,
    Var,
    barrier,
    fma,
    group,
    item,
    kernel,
    loop,
    maximum,
    minimum,
    shared,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import exp, is_nan
from pyllama.ggml.ops.expert_ops import MIN_TOTAL, Groups, Scoring

MAX_SORTED = 256  # choices that `route` can sort
_BOUND = 1e30  # of the scores that are ranked


@dataclass(frozen=True)
class Sorted(Operands):
    """As in expert_ops.py. Any may be left out."""

    experts: Buffer | None
    tokens: Buffer | None
    places: Buffer | None

    def write(self, chosen: Buffer, choice: Value, count: Value, k: Value) -> None:
        own, place = chosen.ints[choice], Var("place", 0)
        for other in loop("other", 0, count):
            place.value += (chosen.ints[other] < own + (other < choice).to(I32)).to(I32)
        if self.experts:
            self.experts.ints[place.value] = own
        if self.tokens:
            self.tokens.ints[place.value] = choice // k
        if self.places:
            self.places.ints[choice] = place.value


def _rank(scores: Buffer, first: Operand, count: Operand, index: Value) -> Value:
    own, rank = scores.floats[index], Var("rank", 0)
    for other in loop("other", first, first + count, unroll=4):
        score = scores.floats[other]
        rank.value += ((score > own) | score.equals(own) & (other < index)).to(I32)
    return rank.value


def _drop_groups(ranked: Buffer, width: Value, capacity: int, groups: Groups) -> None:
    counted, totals, size = shared("counted", 4 * capacity), shared("totals", 4 * groups.number), width // groups.number
    for at in loop("at", thread(), width, threads()):
        counted.floats[at] = where(_rank(ranked, at // size * size, size, at) < groups.best, ranked.floats[at], 0.0)
    barrier()
    for own in loop("own", thread(), groups.number, threads()):
        total = Var("total", 0.0)
        for at in loop("at", own * size, (own + 1) * size):
            total.value += counted.floats[at]
        totals.floats[own] = total.value
    barrier()
    for at in loop("at", thread(), width, threads()):
        with when(_rank(totals, 0, groups.number, at // size) >= groups.kept):
            ranked.floats[at] = -2 * _BOUND
    barrier()


def route_shared_bytes(capacity: int, groups: Groups) -> int:
    """What `route` takes at most."""
    return 4 * (capacity + (capacity + groups.number + 4) * (groups.kept < groups.number) + 2 * MAX_SORTED)


@kernel
def route(
    x: Buffer,
    bias: Buffer | None,
    scores: Buffer | None,
    chosen: Buffer | None,
    order: Sorted | None,
    tokens: Int,
    width: Int,
    k: Int,
    scoring: Scoring | None,
    groups: Groups,
    capacity: int,
) -> None:
    """From a router's logits: the scores, the top `k` by those plus the bias, and their order by expert.

    A group takes `tokens` rows, which to sort them must be all. `capacity` is at least the width.
    """
    ranked, picks = shared("ranked", 4 * capacity), shared("picks", 4 * MAX_SORTED) if order else None
    for token in loop("token", group() * tokens, (group() + 1) * tokens):
        row = x.at(token, 4 * width)
        share = softmax_of(row, width, threads()) if scoring == "softmax" else None
        for at in loop("at", thread(), width, threads()):
            score = share(row.floats[at]) if share else activated(row.floats[at], "sigmoid" if scoring else None)
            if scores:
                scores.floats[token * width + at] = score
            score = score + bias.floats[at] if bias else score
            ranked.floats[at] = where(is_nan(score), _BOUND, maximum(minimum(score, _BOUND), -_BOUND))
        barrier()
        if groups.kept < groups.number:
            _drop_groups(ranked, width, capacity, groups)
        for at in loop("at", thread(), width, threads()):
            with when((rank := _rank(ranked, 0, width, at)) < k):
                for out in filter(None, (chosen, picks)):
                    out.ints[token * k + rank] = at
        barrier()
    if order and picks:
        for choice in loop("choice", thread(), tokens * k, threads()):
            order.write(picks, choice, tokens * k, k)


@kernel
def sort_choices(chosen: Buffer, order: Sorted, count: Int, k: Int) -> None:
    with when(item() < count):
        order.write(chosen, item(), count, k)


@kernel
def sparse_mixer(x: Buffer, out: Buffer, count: Int, width: Int, margin: Float) -> None:
    column = item() % width
    with when(item() < count):
        own, total = x.floats[item()], Var("total", 0.0)
        for at in loop("at", 0, width):
            other = x.floats[item() - column + at]
            is_above = (other > own) | other.equals(own) & (at < column)
            with when(~(is_above | (own - other > margin * maximum(abs(other), own)))):
                total.value += exp(other - own)
        out.floats[item()] = 1.0 / total.value


@kernel
def mix_experts(
    y: Buffer,
    places: Buffer,
    scores: Buffer,
    chosen: Buffer,
    residual: Buffer | None,
    out: Buffer,
    count: Int,
    width: Int,
    k: Int,
    experts: Int,
    scale: Float,
    normalizes: bool,
) -> None:
    token = item() // width
    with when(item() < count):
        mixed, total = Var("mixed", 0.0), Var("total", 0.0)
        for choice in loop("choice", token * k, (token + 1) * k):
            score = scores.floats[token * experts + chosen.ints[choice]]
            mixed.value = fma(score, y.floats[places.ints[choice] * width + item() % width], mixed.value)
            total.value += score
        result = mixed.value * scale / maximum(total.value, MIN_TOTAL) if normalizes else mixed.value * scale
        out.floats[item()] = result + residual.floats[item()] if residual else result
