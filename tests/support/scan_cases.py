"""The op cases of scans. Each returns its states too, so that what was written is compared."""

from functools import partial

import numpy as np

from pyllama.ggml import constant, ops
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.pooling_ops import SoftmaxPool, softmax_pool
from pyllama.ggml.ops.scan_ops import DeltaRule, StateFlow, delta_rule

# Pairs of source and target: one token; then two sequences in turns, with a snapshot, a fork and an unread state.
FLOWS = ([(3, 3)], [(0, 1), (1, 1), (2, 2), (1, 1), (1, 4), (2, 2), (4, 4), (1, 2), *[(4, 4)] * 5])


def flows(c, state_shape):
    """The number of tokens, random states and a flow, for each of FLOWS."""
    for pairs in FLOWS:
        yield (
            len(pairs),
            c.vector((5, *state_shape)),
            StateFlow(*(c.indices(ids, 5) for ids in zip(*pairs, strict=True))),
        )


def causal_conv(c, width, biased, then, dilation=1):
    """The most channels are divided among tasks."""
    results = []
    for channels in (3, 601):
        for tokens, states, flow in flows(c, ((width - 1) * dilation, channels)):
            weight, bias = c.vector((channels, width)), c.vector(channels) if biased else None
            x = c.floats(tokens, channels)
            results += [scan_ops.causal_conv(x, weight, bias, states, flow, then, dilation), states]
    return results


def pooled(c, ratio, overlaps):
    """The states hold sums of a softmax, or are empty. Some scores are far apart."""
    results, op = [], SoftmaxPool(ratio, overlaps)
    for width in (3, 150):
        for tokens, states, flow in flows(c, op.state_shape(width)):
            held = c.rng.standard_normal(states.shape).astype(np.float32)
            held[:, 1::3], held[0] = 1 + abs(held[:, 1::3]), 0
            states.storage.write(0, held.reshape(-1).view(np.uint8))
            shape = tokens, width * (1 + overlaps)
            scores = c.floats(*shape, values=c.rng.standard_normal(shape) * c.rng.choice([1, 1, 10], shape[1]))
            cells, bias = c.indices(np.arange(tokens) + 6, 64), c.vector((ratio, shape[1])) if overlaps else None
            results += [softmax_pool(c.floats(*shape), scores, cells, bias, states, flow, op), states]
    return results


def ssm_scan(c, channels, heads, groups, size):
    results = []
    for tokens, states, flow in flows(c, scan_ops.ssm_state_shape(channels, heads, size)):
        shape = (heads, size if heads == channels else 1)
        x, rates = c.floats(tokens, channels), c.floats(*shape, values=-np.exp(2 * c.rng.standard_normal(shape)))
        steps = ops.activate(c.floats(tokens, heads), "softplus")
        shared = (c.floats(tokens, groups, size) for _ in range(2))
        results += [scan_ops.ssm_scan(x, steps, rates, *shared, c.vector(heads), states, flow), states]
    return results


def wkv_scan(c, width, erases):
    results = []
    for tokens, states, flow in flows(c, (11, width, width)):
        r, k, v, decay, a, b = (c.floats(tokens, 11, width) for _ in range(6))
        erase = (ops.affine(a, 1 / width), b) if erases else None
        results += [scan_ops.wkv_scan(r, k, v, ops.activate(decay, "sigmoid"), erase, states, flow), states]
    return results


def gated_delta_rule(c, heads):
    """Also more tokens than are prepared at once."""
    results, long = [], StateFlow(*(c.indices([0, 1] * 35, 2) for _ in range(2)))
    for tokens, states, flow in (*flows(c, heads.state_shape), (70, c.vector((2, *heads.state_shape)), long)):
        qkv, each = c.floats(tokens, 2 * heads.n_keys + heads.n_values), (tokens, heads.value_heads)
        if heads.by_channel:
            qkv = [c.floats(tokens, width) for width in (heads.n_keys, heads.n_keys, heads.n_values)]
        decays = tokens, heads.n_decays
        log_decays = c.floats(*decays, values=-np.exp(3 * c.rng.standard_normal(decays) - 2))
        rates = c.floats(*each, values=c.rng.random(each))
        results += [delta_rule(qkv, log_decays, rates, states, flow, heads), states]
    return results


def ngram_hash(c, resets=True):
    """Products pass 64 bits, and the separator is among the tokens. The rows show in a table's values."""
    sizes, offsets = (97, 1, 101, 64, 103, 70_001), (0, 97, 98, 199, 263, 366)
    op = scan_ops.NgramHash((2**64 - 59, 0x9E3779B97F4A7C15, 2**45 + 1, 3), 7, sizes, offsets, resets)
    table, results = c.vector((op.n_rows, 1)), []
    for tokens, _, flow in flows(c, (3, 6)):
        states = next(c.backend.load([constant(c.rng.integers(-7, 1000, (5, 3, 6)).astype(np.float32))]))
        ids = c.indices([2**24 - 1, 0, 5, 7, 150_000, 7, 7, 9, 3, 7, 1, 2, 250_000][:tokens], 2**24)
        results += [ops.get_rows(table, scan_ops.ngram_hash(ids, states, flow, op).reshape(-1)), states]
    return results


CASES = {
    "softmax_pool-overlapping": partial(pooled, ratio=4, overlaps=True),
    "softmax_pool": partial(pooled, ratio=3, overlaps=False),
    "ngram_hash": ngram_hash,
    "ngram_hash-without-resets": partial(ngram_hash, resets=False),
    "delta_rule-by-channel": partial(gated_delta_rule, heads=DeltaRule(2, 2, 32, 32, False, by_channel=True)),
    "delta_rule-by-channel-odd": partial(gated_delta_rule, heads=DeltaRule(2, 4, 21, 12, True, by_channel=True)),
    "causal_conv-dilated": partial(causal_conv, width=4, biased=False, then="silu", dilation=3),
    "delta_rule": partial(gated_delta_rule, heads=DeltaRule(2, 6, 128, 96, grouped=False)),
    "delta_rule-grouped-odd": partial(gated_delta_rule, heads=DeltaRule(2, 4, 21, 12, grouped=True)),
    "wkv_scan": partial(wkv_scan, width=32, erases=False),
    "wkv_scan-erasing": partial(wkv_scan, width=44, erases=True),
    "causal_conv-4": partial(causal_conv, width=4, biased=True, then="silu"),
    "causal_conv-3": partial(causal_conv, width=3, biased=False, then=None),
    "ssm_scan-by-channel": partial(ssm_scan, channels=352, heads=352, groups=1, size=16),
    "ssm_scan-by-channel-odd": partial(ssm_scan, channels=6, heads=6, groups=1, size=6),
    "ssm_scan-by-head": partial(ssm_scan, channels=384, heads=6, groups=2, size=19),
    "ssm_scan-by-head-narrow": partial(ssm_scan, channels=144, heads=3, groups=3, size=8),
}
