"""Scans. A thread keeps one channel's `size` numbers of a state in registers, and takes the tokens in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.kernels.floats import dot_floats
from pyllama.backends.gpu.language import (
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
    loop,
    maximum,
    minimum,
    when,
)
from pyllama.backends.gpu.language.functions import exp, sqrt
from pyllama.ggml.ops import Activation
from pyllama.ggml.ops.scan_ops import LENGTH_EPSILON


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
def causal_conv(flow: Flow, x: Buffer, weight: Buffer, bias: Buffer | None, then: Activation | None) -> None:
    taps = item() * (flow.size + 1)
    for _, own, state in flow.steps():
        latest = x.floats[own]
        total = fma(latest, weight.floats[taps + flow.size], bias.floats[item()] if bias else 0.0)
        flow.out.floats[own] = activated(_dot(weight, taps, state, total), then)
        for one, later in zip(state, [*(one.value for one in state[1:]), latest], strict=True):
            one.value = later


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


@kernel
def delta_rule(
    flow: Flow, qkv: Buffer, log_decays: Buffer, rates: Buffer, key_heads: Int, value_heads: Int, run: Int
) -> None:
    """The gated delta rule. A channel is a column of a value head's state."""
    keys, head = key_heads * flow.size, item() // (flow.channels // value_heads)
    for token, own, state in flow.steps():
        row, q = qkv.at(token, 4 * (2 * keys + flow.channels)), head // run % key_heads * flow.size

        def squares(start: Value, row: Buffer = row) -> Value:
            values, again = tee(row.floats[start + at] for at in range(flow.size))
            return dot_floats(values, again, LENGTH_EPSILON)

        fade, k_scale = exp(log_decays.floats[token * value_heads + head]), 1.0 / sqrt(squares(q + keys))
        error = row.floats[2 * keys + item()] - _dot(row, q + keys, state) * fade * k_scale
        gain = rates.floats[token * value_heads + head] * error * k_scale
        for at, one in enumerate(state):
            one.value = fma(one.value, fade, row.floats[q + keys + at] * gain)
        flow.out.floats[own] = _dot(row, q, state) / sqrt(squares(q) * flow.size)
