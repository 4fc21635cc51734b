"""The steps of scans."""

from typing import Any

from pyllama.backends.gpu.kernels import scans
from pyllama.backends.gpu.language.kernel import StagedKernel, Step
from pyllama.backends.gpu.language.matrices import WARP
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.pooling_ops import SoftmaxPool
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div


def _scan(kernel: StagedKernel, node: Tensor, inputs: str, **arguments: Any) -> Step:
    """A thread for each channel. `inputs` names the sources before the states; those that it lacks are None."""
    *own, states, source, target = node.sources
    names, (size, strip), channels = inputs.split(), states.shape[-2:], int(node.size) // int(node.shape[0])
    flow = {"states": states, "source": source, "target": target, "out": node}
    sizes = {"tokens": node.shape[0], "channels": channels, "strip": strip, "size": size}
    arguments |= dict.fromkeys(names) | dict(zip(names, own, strict=False))
    return kernel.in_groups(ceil_div(channels, WARP), WARP, flow=flow | sizes, **arguments)


def causal_conv(node: Tensor, op: scan_ops.CausalConv, target: Target) -> Step:
    return _scan(scans.causal_conv, node, "x weight bias", then=op.then, dilation=op.dilation)


def softmax_pool(node: Tensor, op: SoftmaxPool, target: Target) -> Step:
    return _scan(scans.softmax_pool, node, "values scores cells bias", ratio=op.ratio)


def ssm_scan(node: Tensor, op: scan_ops.SsmScan, target: Target) -> Step:
    heads, groups = node.sources[1].shape[1], node.sources[3].shape[1]
    by_channel = heads == node.shape[1]
    return _scan(scans.ssm_scan, node, "x steps rates b c skip", heads=heads, groups=groups, by_channel=by_channel)


def wkv_scan(node: Tensor, op: scan_ops.WkvScan, target: Target) -> Step:
    return _scan(scans.wkv_scan, node, "r k v decay a b")


def gated_delta_rule(node: Tensor, op: scan_ops.DeltaRule, target: Target) -> Step:
    (q, k, v, *_), heads = node.sources, {"key_heads": op.key_heads, "value_heads": op.value_heads, "run": op.run}
    layout = dict(zip(("key_start", "value_start"), op.starts(q), strict=True))
    layout |= {"key_stride": k.shape[1], "value_stride": v.shape[1]}
    return _scan(scans.delta_rule, node, "q k v log_decays rates", by_channel=op.by_channel, **heads, **layout)


def ngram_hash(node: Tensor, op: scan_ops.NgramHash, target: Target) -> Step:
    return _scan(scans.ngram_hash, node, "ids", op=op)
