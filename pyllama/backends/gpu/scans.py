"""The steps of scans."""

from pyllama.backends.gpu.steps import Argument, Call, Step
from pyllama.ggml import delta_rule, ops, scan_ops
from pyllama.ggml.tensor import Tensor


def activation_function(name: ops.Activation | None) -> str:
    """In activations.h."""
    return {None: "unchanged", "exp": "flat_exp"}.get(name, str(name))


def _scan(call: Call, node: Tensor, inputs: str, **arguments: Argument) -> Step:
    """A thread for each channel. `inputs` names the sources before the states; those that it lacks are null."""
    *own, states, source, target = node.sources
    names, tokens = inputs.split(), node.shape[0]
    arguments |= dict.fromkeys(names) | dict(zip(names, own, strict=False))
    return call.in_threads(
        node.size // tokens, states=states, source=source, target=target, out=node, tokens=tokens, **arguments
    )


def causal_conv(node: Tensor, op: scan_ops.CausalConv) -> Step:
    call = Call("convolution.causal_conv", SIZE=node.sources[1].shape[1] - 1, ACTIVATION=activation_function(op.then))
    return _scan(call, node, "x weight bias", channels=node.shape[1])


def selective_scan(node: Tensor, op: scan_ops.SelectiveScan) -> Step:
    channels, heads, (groups, size) = node.shape[1], node.sources[1].shape[1], node.sources[3].shape[1:]
    call, strip = Call("selective.selective_scan", SIZE=size, BY_CHANNEL=heads == channels), node.sources[-3].shape[-1]
    return _scan(call, node, "x steps rates b c skip", channels=channels, heads=heads, groups=groups, strip=strip)


def key_value_scan(node: Tensor, op: scan_ops.KeyValueScan) -> Step:
    call = Call("key_value.key_value_scan", SIZE=node.shape[2], ERASES=len(node.sources[:-3]) > 4)
    return _scan(call, node, "r k v decay a b", channels=node.shape[1] * node.shape[2])


def gated_delta_rule(node: Tensor, op: delta_rule.DeltaRule) -> Step:
    return _scan(
        Call("delta_rule.delta_rule", SIZE=op.key_width, LENGTH_EPSILON=delta_rule.LENGTH_EPSILON),
        node,
        "qkv log_decays rates",
        key_heads=op.key_heads,
        value_heads=op.value_heads,
        value_width=op.value_width,
        run=op.run,
        strip=op.state_shape[-1],
    )
