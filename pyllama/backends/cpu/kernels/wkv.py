"""RWKV's WKV scan. A lane is an element of the value. A head goes through all the tokens before the next starts."""

from pyllama.backends.cpu.kernels.common import TOKENS_AHEAD, share, state_of
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop, pieces
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.values import F32, Value, constant, load, prefetch, store, target
from pyllama.backends.cpu.specs import CACHE_LINE, WkvSpec

_TILE_VECTORS = 4  # of each of the values, what is erased and the sums, which all stay in registers


@staged
def scan_head(
    spec: WkvSpec,
    head: Value,
    heads: Value,
    r: Value,
    k: Value,
    v: Value,
    decay: Value,
    a: Value,
    b: Value,
    states: Value,
    sources: Value,
    targets: Value,
    tokens: Value,
    out: Value,
) -> None:
    row = 4 * spec.width
    for token in loop(0, tokens):
        before, after = (
            state_of(states, row * spec.width * heads, state_ids, token) + row * spec.width * head
            for state_ids in (sources, targets)
        )
        at = row * (heads * token + head)
        for line, _ in pieces(row, CACHE_LINE):
            for rows in (r, k, v, decay, out, *(a, b) * spec.erases):
                prefetch(rows + at + TOKENS_AHEAD * row * heads + line)
        for first, lanes in pieces(spec.width, _TILE_VECTORS * target().lanes):
            values = load(v + at + 4 * first, F32, lanes)
            erased, total = Var(constant(0, F32, lanes)), Var(constant(0, F32, lanes))
            for key in loop(0, spec.width) if spec.erases else ():
                old = load(before + row * key + 4 * first, F32, lanes)
                erased.value = fma(old, load(a + at + 4 * key, F32), erased.value)
            for key in loop(0, spec.width):
                own, old = at + 4 * key, load(before + row * key + 4 * first, F32, lanes)
                new = fma(values, load(k + own, F32), old * load(decay + own, F32))
                new = fma(-erased.value, load(b + own, F32), new) if spec.erases else new
                store(after + row * key + 4 * first, new)
                total.value = fma(new if spec.erases else old, load(r + own, F32), total.value)
            store(out + at + 4 * first, total.value)


@kernel
def wkv_scan(
    task: int,
    _: int,
    heads: int,
    per_task: int,
    r: int,
    k: int,
    v: int,
    decay: int,
    a: int,
    b: int,
    states: int,
    source: int,
    target: int,
    tokens: int,
    out: int,
) -> None:
    for head in share(task, per_task, heads):
        scan_head(head, heads, r, k, v, decay, a, b, states, source, target, tokens, out)
