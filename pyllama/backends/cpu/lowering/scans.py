"""Steps for the ops that carry a state from token to token."""

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.plan import KernelCall, Lowering, Rules
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.pooling_ops import SoftmaxPool
from pyllama.ggml.ops.scan_ops import DeltaRule
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div, round_up

_CONV_CHANNELS = range(256, 1025, 16)  # of a task: whole cache lines, worth handing out, and within the nearest cache


def _scan_arguments(node: Tensor) -> dict[str, int | Tensor]:
    """Those that every scan's kernel takes. Its task has some channels or heads of every token, in order."""
    states, source, target = node.sources[-3:]
    return {"states": states, "source": source, "target": target, "tokens": node.shape[0], "out": node}


def _causal_conv(to: Lowering, node: Tensor, op: scan_ops.CausalConv) -> KernelCall:
    x, weight, *bias = node.sources[:-3]
    channels, width = weight.shape
    per_task = round_up(to.share(channels), _CONV_CHANNELS.step)
    per_task = min(max(per_task, _CONV_CHANNELS[0]), _CONV_CHANNELS[-1])
    return to.call(
        "convolution.causal_conv",
        specs.ConvolutionSpec(width, bool(bias), op.then, op.dilation),
        ceil_div(channels, per_task),
        4 * width * per_task,
        x=x,
        weight=weight,
        bias=bias[0] if bias else None,
        channels=channels,
        per_task=per_task,
        **_scan_arguments(node),
    )


def _softmax_pool(to: Lowering, node: Tensor, op: SoftmaxPool) -> KernelCall:
    (values, scores, cells, bias, *_), channels = (*node.sources[:-3], None), node.shape[1]
    per_task = round_up(to.share(channels), 4 * specs.LINE_FLOATS)
    return to.call(
        "pooling.softmax_pool",
        specs.PoolSpec(op.overlaps, bias is not None),
        ceil_div(channels, per_task),
        values=values,
        scores=scores,
        cells=cells,
        bias=bias,
        ratio=op.ratio,
        channels=channels,
        per_task=per_task,
        **_scan_arguments(node),
    )


def _ssm_scan(to: Lowering, node: Tensor, op: scan_ops.SsmScan) -> KernelCall:
    _, steps, _, b, _, _, states = node.sources[:-2]
    (strips, size, strip), heads = states.shape[1:], steps.shape[1]
    spec, per_task = specs.SsmSpec(strip, size if heads == node.shape[1] else 0), to.share(strips)
    return to.call(
        "ssm_scan.ssm_scan",
        spec,
        ceil_div(strips, per_task),
        4 * spec.own_rates * strip,
        strips=strips,
        per_task=per_task,
        heads=heads,
        groups=b.shape[1],
        size=size,
        **dict(zip(("x", "steps", "rates", "b", "c", "skip"), node.sources, strict=False)),
        **_scan_arguments(node),
    )


def _wkv_scan(to: Lowering, node: Tensor, op: scan_ops.WkvScan) -> KernelCall:
    sources, (heads, width) = node.sources[:-3], node.shape[1:]
    places = dict(zip(("r", "k", "v", "decay", "a", "b"), (*sources, None, None), strict=False))
    return to.call(
        "wkv.wkv_scan",
        specs.WkvSpec(width, erases=len(sources) == 6),
        ceil_div(heads, to.share(heads)),
        heads=heads,
        per_task=to.share(heads),
        **places,
        **_scan_arguments(node),
    )


def _delta_rule(to: Lowering, node: Tensor, op: DeltaRule) -> KernelCall:
    (q, k, v, log_decays, rates), spec = node.sources[:-3], specs.DeltaSpec(op.state_shape[-1], op.by_channel)
    key_start, value_start = op.starts(q)
    return to.call(
        "delta_rule.delta_rule",
        spec,
        op.value_heads,
        4 * specs.DELTA_BLOCK * (specs.DELTA_NUMBERS + spec.vectors * op.key_width),
        **{size: getattr(op, size) for size in ("key_heads", "value_heads", "key_width", "value_width", "run")},
        queries=q,
        keys=to.address(k) + 4 * key_start,
        values=to.address(v) + 4 * value_start,
        key_stride=4 * k.shape[1],
        value_stride=4 * v.shape[1],
        log_decays=log_decays,
        rates=rates,
        **_scan_arguments(node),
    )


def _ngram_hash(to: Lowering, node: Tensor, op: scan_ops.NgramHash) -> KernelCall:
    spec = specs.NgramSpec(**vars(op))
    return to.call("ngram_hash.ngram_hash", spec, 1, ids=node.sources[0], **_scan_arguments(node))


RULES: Rules = {
    scan_ops.CausalConv: _causal_conv,
    SoftmaxPool: _softmax_pool,
    scan_ops.SsmScan: _ssm_scan,
    scan_ops.WkvScan: _wkv_scan,
    DeltaRule: _delta_rule,
    scan_ops.NgramHash: _ngram_hash,
}
