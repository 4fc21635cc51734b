"""The steps that carry state. A task takes some channels or heads of every token, in order."""

from collections.abc import Callable
from typing import Any

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.plan import Address, KernelCall, Lowering
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.delta_rule import DeltaRule
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import ceil_div, round_up

_CONV_CHANNELS = range(256, 1025, 16)  # of a task: whole cache lines, worth handing out, and within the nearest cache


def scan_arguments(to: Lowering, node: Tensor) -> dict[str, int | Address]:
    """Those that every scan's kernel takes."""
    states, source, target = map(to.address, node.sources[-3:])
    return {"states": states, "source": source, "target": target, "tokens": node.shape[0], "out": to.address(node)}


def _causal_conv(to: Lowering, node: Tensor, op: scan_ops.CausalConv) -> KernelCall:
    x, weight, *bias = node.sources[:-3]
    channels, width = weight.shape
    per_task = round_up(to.share(channels), _CONV_CHANNELS.step)
    per_task = min(max(per_task, _CONV_CHANNELS[0]), _CONV_CHANNELS[-1])
    return to.call(
        "convolution.causal_conv",
        specs.ConvolutionSpec(width, bool(bias), op.then),
        ceil_div(channels, per_task),
        4 * width * per_task,
        x=to.address(x),
        weight=to.address(weight),
        bias=to.address(bias[0] if bias else None),
        channels=channels,
        per_task=per_task,
        **scan_arguments(to, node),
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
        **dict(zip(("x", "steps", "rates", "b", "c", "skip"), map(to.address, node.sources), strict=False)),
        **scan_arguments(to, node),
    )


def _wkv_scan(to: Lowering, node: Tensor, op: scan_ops.WkvScan) -> KernelCall:
    sources, (heads, width) = node.sources[:-3], node.shape[1:]
    places = dict(zip(("r", "k", "v", "decay", "a", "b"), map(to.address, (*sources, None, None)), strict=False))
    return to.call(
        "wkv.wkv_scan",
        specs.WkvSpec(width, erases=len(sources) == 6),
        ceil_div(heads, to.share(heads)),
        heads=heads,
        per_task=to.share(heads),
        **places,
        **scan_arguments(to, node),
    )


def _delta_rule(to: Lowering, node: Tensor, op: DeltaRule) -> KernelCall:
    return to.call(
        "delta_rule.delta_rule",
        op.state_shape[-1],
        op.value_heads,
        4 * specs.DELTA_BLOCK * (specs.DELTA_NUMBERS + 2 * op.key_width),
        **{size: getattr(op, size) for size in ("key_heads", "value_heads", "key_width", "value_width", "run")},
        **dict(zip(("qkv", "log_decays", "rates"), map(to.address, node.sources), strict=False)),
        **scan_arguments(to, node),
    )


RULES: dict[type[Op], Callable[[Lowering, Tensor, Any], KernelCall]] = {
    scan_ops.CausalConv: _causal_conv,
    scan_ops.SsmScan: _ssm_scan,
    scan_ops.WkvScan: _wkv_scan,
    DeltaRule: _delta_rule,
}
