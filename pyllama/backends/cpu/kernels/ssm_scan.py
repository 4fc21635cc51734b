"""Mamba's SSM scan (the selective scan).

A lane is a channel, so there are no horizontal sums. One strip of channels goes through all the tokens before the
next starts, which keeps its state in the nearest cache.
"""

from pyllama.backends.cpu.kernels.common import TOKENS_AHEAD, load_columns, share, state_of
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop, pieces
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import exp
from pyllama.backends.cpu.simd.values import F32, Value, load, prefetch, store, target
from pyllama.backends.cpu.specs import CACHE_LINE, SsmSpec


@staged
def arrange_rates(spec: SsmSpec, rates: Value, strip: Value, arranged: Value) -> None:
    """Where each channel has its own: from (channels, size) to (size, channels of the strip)."""
    size, lanes = spec.own_rates, min(spec.strip, target().lanes)
    if size:
        for first in loop(0, spec.strip, lanes):
            for n, column in enumerate(load_columns(rates + 4 * size * (spec.strip * strip + first), lanes, size)):
                store(arranged + 4 * (spec.strip * n + first), column)


@staged
def scan_strip(
    spec: SsmSpec,
    strip: Value,
    strips: Value,
    heads: Value,
    groups: Value,
    size: Value,
    x: Value,
    steps: Value,
    rates: Value,
    arranged: Value,
    b: Value,
    c: Value,
    skip: Value,
    states: Value,
    sources: Value,
    targets: Value,
    tokens: Value,
    out: Value,
) -> None:
    width = 4 * spec.strip
    head, group = strip * heads // strips, strip * groups // strips
    by_head = spec.strip if spec.own_rates else None  # the lanes of what each head has one of
    for token in loop(0, tokens):
        before, after = (
            state_of(states, width * size * strips, s, token) + width * size * strip for s in (sources, targets)
        )
        at, shared = width * (strips * token + strip), 4 * size * (groups * token + group)
        for line, _ in pieces(width, CACHE_LINE):
            for rows in (x, out, steps) if spec.own_rates else (x, out):
                prefetch(rows + at + TOKENS_AHEAD * width * strips + line)
        inputs, step = load(x + at, F32, spec.strip), load(steps + 4 * (heads * token + head), F32, by_head)
        scaled, total = inputs * step, Var(inputs * load(skip + 4 * head, F32, by_head))
        decay = None if spec.own_rates else exp((step * load(rates + 4 * head, F32)).splat(1))[0]
        for n in loop(0, size):
            kept = exp(step * load(arranged + width * n, F32, spec.strip)) if decay is None else decay
            state = fma(load(before + width * n, F32, spec.strip), kept, scaled * load(b + shared + 4 * n, F32))
            store(after + width * n, state)
            total.value = fma(state, load(c + shared + 4 * n, F32), total.value)
        store(out + at, total.value)


@kernel
def ssm_scan(
    task: int,
    scratch: int,
    strips: int,
    per_task: int,
    heads: int,
    groups: int,
    size: int,
    x: int,
    steps: int,
    rates: int,
    b: int,
    c: int,
    skip: int,
    states: int,
    source: int,
    target: int,
    tokens: int,
    out: int,
) -> None:
    for strip in share(task, per_task, strips):
        arrange_rates(rates, strip, scratch)
        scan_strip(
            strip,
            strips,
            heads,
            groups,
            size,
            x,
            steps,
            rates,
            scratch,
            b,
            c,
            skip,
            states,
            source,
            target,
            tokens,
            out,
        )
