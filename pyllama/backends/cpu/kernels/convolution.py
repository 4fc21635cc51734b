"""The causal convolution of each channel by itself. A vector lane is a channel."""

from pyllama.backends.cpu.kernels.common import load_columns, state_of
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import loop, vectors
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import activate
from pyllama.backends.cpu.simd.values import F32, Value, constant, load, store
from pyllama.backends.cpu.specs import ConvolutionSpec


@staged
def arrange_taps(spec: ConvolutionSpec, weight: Value, first: Value, count: Value, taps: Value) -> None:
    """From (channels, width) to (width, count)."""
    for at, lanes in vectors(count):
        for tap, column in enumerate(load_columns(weight + spec.width * (4 * first + at), lanes, spec.width)):
            store(taps + 4 * count * tap + at, column)


@staged
def convolve(
    spec: ConvolutionSpec,
    x: Value,
    taps: Value,
    bias: Value,
    channels: Value,
    count: Value,
    states: Value,
    source: Value,
    target: Value,
    tokens: Value,
    out: Value,
) -> None:
    row, kept = 4 * channels, (spec.width - 1) * spec.dilation
    for token in loop(0, tokens):
        before, after = (state_of(states, kept * row, state_ids, token) for state_ids in (source, target))
        for at, lanes in vectors(count):
            window = [load(before + row * tap + at, F32, lanes) for tap in range(kept)]
            window.append(load(x + row * token + at, F32, lanes))
            total = load(bias + at, F32, lanes) if spec.has_bias else constant(0, F32, lanes)
            for tap, value in enumerate(window[:: spec.dilation]):
                total = fma(value, load(taps + 4 * count * tap + at, F32, lanes), total)
            for tap, value in enumerate(window[1:]):
                store(after + row * tap + at, value)
            store(out + row * token + at, activate(total, spec.then) if spec.then else total)


@kernel
def causal_conv(
    task: int,
    scratch: int,
    x: int,
    weight: int,
    bias: int,
    channels: int,
    per_task: int,
    states: int,
    source: int,
    target: int,
    tokens: int,
    out: int,
) -> None:
    first = task * per_task
    at, count = 4 * first, min(per_task, channels - first)
    arrange_taps(weight, first, count, scratch)
    convolve(x + at, scratch, bias + at, channels, count, states + at, source, target, tokens, out + at)
