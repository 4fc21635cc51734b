"""Scans. A thread keeps one channel's `size` numbers of a state in registers, and takes the tokens in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee

import numpy as np

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.kernels.floats import dot_floats
from pyllama.backends.gpu.language import (
    F32,
    I32,
    U32,
    Buffer,
    Int,
    Operand,
    Operands,
    Value,
    Var,
    allow_registers,
    fma,
    item,
    kernel,
    literal,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import exp, high_product, sqrt
from pyllama.backends.gpu.language.memory import table
from pyllama.ggml.ops import Activation
from pyllama.ggml.ops.scan_ops import LENGTH_EPSILON, NgramHash


@dataclass(frozen=True)
class Flow(Operands):
    """A recurrent state holds strips of channels, each (size, strip)."""

    states: Buffer
    source: Buffer
    target: Buffer
    out: Buffer
    tokens: Int
    channels: Int
    strip: Int
    size: int

    def steps(self) -> Iterator[tuple[Value, Value, list[Var]]]:
        """Each token, this channel's place in its row, and the state. Memory is touched only where its id changes."""
        allow_registers(256)
        source, target, row_bytes = self.source.ints, self.target.ints, self.channels * (4 * self.size)
        first = item() // self.strip * self.strip * self.size + item() % self.strip
        with when(item() < self.channels):
            state = [Var("state", 0.0) for _ in range(self.size)]
            for token in loop("token", 0, self.tokens, unroll=1):
                before, after, following = source[token], target[token], minimum(token + 1, self.tokens - 1)
                with when(token.equals(0) | before.differs(target[maximum(token - 1, 0)])):
                    for at, one in enumerate(state):
                        one.value = self.states.at(before, row_bytes).floats[first + at * self.strip]
                yield token, token * self.channels + item(), state
                with when(
                    token.equals(following) | source[following].differs(after) | target[following].differs(after)
                ):
                    for at, one in enumerate(state):
                        self.states.at(after, row_bytes).floats[first + at * self.strip] = one.value


def _dot(row: Buffer, start: Value, state: Sequence[Var], total: Operand = 0.0) -> Value:
    return dot_floats((row.floats[start + at] for at in range(len(state))), (one.value for one in state), total)


@kernel
def causal_conv(
    flow: Flow, x: Buffer, weight: Buffer, bias: Buffer | None, then: Activation | None, dilation: int
) -> None:
    last = flow.size // dilation
    taps = item() * (last + 1)
    for _, own, state in flow.steps():
        latest = x.floats[own]
        total = fma(latest, weight.floats[taps + last], bias.floats[item()] if bias else 0.0)
        flow.out.floats[own] = activated(_dot(weight, taps, state[::dilation], total), then)
        for one, later in zip(state, [*(one.value for one in state[1:]), latest], strict=True):
            one.value = later


@kernel
def softmax_pool(flow: Flow, values: Buffer, scores: Buffer, cells: Buffer, bias: Buffer | None, ratio: Int) -> None:
    """A state has a running softmax for each of one or two groups. A sum of 0 means that it is empty."""
    groups = flow.size // 3
    for token, own, state in flow.steps():
        place = cells.ints[token] % ratio
        with when(place.equals(0)):
            for at, one in enumerate(state):
                one.value = state[at + 3].value if at + 3 < flow.size else literal(0.0)
        for group in range(groups):
            peak, total, weighted = state[3 * group : 3 * group + 3]
            column, width = flow.channels * (groups - 1 - group) + item(), flow.channels * groups
            value, score = values.floats[token * width + column], scores.floats[token * width + column]
            if bias:
                score += bias.floats[place * width + column]
            has_terms = total.value > 0.0
            highest = where(has_terms, maximum(peak.value, score), score)
            old, new = where(has_terms, exp(peak.value - highest), 0.0), exp(score - highest)
            total.value, weighted.value = fma(total.value, old, new), fma(weighted.value, old, value * new)
            peak.value = highest
        flow.out.floats[own] = state[2].value / state[1].value


@kernel
def ssm_scan(
    flow: Flow,
    x: Buffer,
    steps: Buffer,
    rates: Buffer,
    b: Buffer,
    c: Buffer,
    skip: Buffer,
    heads: Int,
    groups: Int,
    by_channel: bool,
) -> None:
    """Mamba's. `by_channel` says that each number of a state has its own rate."""
    head, group = item() // (flow.channels // heads), item() // (flow.channels // groups)
    for token, own, state in flow.steps():
        start, value, delta = (token * groups + group) * flow.size, x.floats[own], steps.floats[token * heads + head]
        head_fade = exp(delta * rates.floats[head])
        for at, one in enumerate(state):
            fade = exp(delta * rates.floats[head * flow.size + at]) if by_channel else head_fade
            one.value = fma(one.value, fade, delta * value * b.floats[start + at])
        flow.out.floats[own] = _dot(c, start, state, skip.floats[head] * value)


@kernel
def wkv_scan(flow: Flow, r: Buffer, k: Buffer, v: Buffer, decay: Buffer, a: Buffer | None, b: Buffer | None) -> None:
    """RWKV's. A channel is a column of a head's state."""
    for _, own, state in flow.steps():
        start, value = own - item() % flow.size, v.floats[own]
        before = _dot(a or r, start, state)
        for at, one in enumerate(state):
            kept = fma(decay.floats[start + at], one.value, k.floats[start + at] * value)
            one.value = fma(-b.floats[start + at], before, kept) if b else kept
        flow.out.floats[own] = _dot(r, start, state) if a else before


def _length_squared(row: Buffer, start: Value, size: int) -> Value:
    values, again = tee(row.floats[start + at] for at in range(size))
    return dot_floats(values, again, LENGTH_EPSILON)


@kernel
def delta_rule(
    flow: Flow,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    log_decays: Buffer,
    rates: Buffer,
    key_stride: Int,
    value_stride: Int,
    key_start: Int,
    value_start: Int,
    key_heads: Int,
    value_heads: Int,
    run: Int,
    by_channel: bool,
) -> None:
    """The gated delta rule. A channel is a column of a value head's state."""
    head = item() // (flow.channels // value_heads)
    query = head // run % key_heads * flow.size
    key = query + key_start
    for token, own, state in flow.steps():
        queries, keys, gate = q.at(token, 4 * key_stride), k.at(token, 4 * key_stride), token * value_heads + head
        if by_channel:
            for at, one in enumerate(state):
                one.value *= exp(log_decays.at(gate, 4 * flow.size).floats[at])
        fade = 1.0 if by_channel else exp(log_decays.floats[gate])
        k_scale = 1.0 / sqrt(_length_squared(keys, key, flow.size))
        error = v.at(token, 4 * value_stride).floats[value_start + item()] - _dot(keys, key, state) * fade * k_scale
        gain = rates.floats[gate] * error * k_scale
        for at, one in enumerate(state):
            one.value = fma(one.value, fade, keys.floats[key + at] * gain)
        length = sqrt(_length_squared(queries, query, flow.size) * flow.size)
        flow.out.floats[own] = _dot(queries, query, state) / length


@kernel
def ngram_hash(flow: Flow, ids: Buffer, op: NgramHash) -> None:
    """A channel is a head. A hash is two words, of which the low one is divided a bit at a time."""
    separator, ranges = op.separator, table(np.array([*op.sizes, *op.offsets], np.uint32))
    for token, own, state in flow.steps():
        latest = ids.ints[token]
        window = [(latest - separator).to(F32), *(one.value for one in state)]
        high, low = Var("high", 0, U32), Var("low", 0, U32)
        for at, (one, multiplier) in enumerate(zip(window, op.multipliers, strict=True)):
            word, (upper, lower) = (one.to(I32) + separator).view(U32), divmod(multiplier, 1 << 32)
            with when(at < 2 or item() >= (at - 1) * (flow.channels // flow.size)):
                high.value ^= word * upper + high_product(word, lower)
                low.value ^= word * lower
        size = ranges[item()]
        rest = Var("rest", high.value % size)
        for bit in loop("bit", 0, 32):
            doubled = rest.value << 1 | low.value >> 31 - bit & 1
            rest.value = where(doubled < size, doubled, doubled - size)
        flow.out.words[own] = rest.value + ranges[flow.channels + item()]
        for held, later in zip(state, window, strict=False):
            held.value = where(latest.equals(separator), 0.0, later) if op.resets else later
