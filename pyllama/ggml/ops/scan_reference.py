"""What each scan does with one token, in plain NumPy.

A rule takes the op, the token's index, its state, and the whole of each source. It gives a row and the next state.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.delta_rule import LENGTH_EPSILON, DeltaRule
from pyllama.ggml.types import Array


def _causal_conv(op: scan_ops.CausalConv, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    x, weight, *bias = sources
    window = np.concatenate([state, x[at, None]])
    return (window * weight.T).sum(axis=0) + sum(bias), window[1:]


def _ssm_scan(op: scan_ops.SsmScan, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    x, steps, rates, b, c, skip = sources

    def by_channel(shared: Array) -> Array:
        return shared.repeat(x.shape[1] // len(shared), axis=0)

    strips, size, strip = state.shape
    step, h = by_channel(steps[at])[:, None], state.swapaxes(1, 2).reshape(-1, size)
    h = h * np.exp(step * by_channel(rates)) + step * x[at, :, None] * by_channel(b[at])
    y = (h * by_channel(c[at])).sum(axis=1) + by_channel(skip) * x[at]
    return y, h.reshape(strips, strip, size).swapaxes(1, 2)


def _wkv_scan(op: scan_ops.WkvScan, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    r, k, v, decay, *erase = (source[at, :, :, None] for source in sources)
    new = decay * state + k * v.swapaxes(1, 2)
    if erase:
        new -= erase[1] * (erase[0] * state).sum(axis=1, keepdims=True)
    return (r * (new if erase else state)).sum(axis=1), new


def _delta_rule(op: DeltaRule, at: int, state: Array, *sources: Array) -> tuple[Array, Array]:
    qkv, log_decay, rate = (source[at] for source in sources)
    qk, v = qkv[: 2 * op.n_keys].reshape(2, op.key_heads, -1), qkv[2 * op.n_keys :].reshape(op.value_heads, 1, -1)
    qk = qk / np.sqrt((qk * qk).sum(-1, keepdims=True) + LENGTH_EPSILON)
    q, k = qk[:, np.arange(op.value_heads) // op.run % op.key_heads, None]
    s = state.swapaxes(1, 2).reshape(op.value_heads, op.key_width, -1) * np.exp(log_decay)[:, None, None]
    s += k.swapaxes(1, 2) * rate[:, None, None] * (v - k @ s)
    return q @ s / np.sqrt(op.key_width), s.reshape(state.swapaxes(1, 2).shape).swapaxes(1, 2)


_RULES: dict[type[scan_ops.Scan], Callable[..., tuple[Array, Array]]] = {
    scan_ops.CausalConv: _causal_conv,
    scan_ops.SsmScan: _ssm_scan,
    scan_ops.WkvScan: _wkv_scan,
    DeltaRule: _delta_rule,
}


def run_scan(op: scan_ops.Scan, args: Sequence[Array]) -> Array:
    """Writes the states, in place."""
    *sources, states, starts, ends = args
    sources, rows = [source.astype(np.float64) for source in sources], []
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        row, states[end] = _RULES[type(op)](op, at, states[start].astype(np.float64), *sources)
        rows.append(row)
    return np.stack(rows)
