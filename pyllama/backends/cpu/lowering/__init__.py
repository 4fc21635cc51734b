"""Turns each node into a step: a kernel, its arguments, and its division into tasks."""

from functools import cache

from pyllama.backends.cpu.lowering import attention, rows
from pyllama.backends.cpu.plan import KernelCall, Lowering, Rules
from pyllama.ggml import ops
from pyllama.ggml.tensor import Op, Tensor

_RULES = rows.RULES | attention.RULES


@cache
def _rarer_rules() -> Rules:
    """Those that a dense transformer starts without."""
    from pyllama.backends.cpu.lowering import routing, scans, streams

    return routing.RULES | scans.RULES | streams.RULES


def lower(to: Lowering, node: Tensor) -> KernelCall:
    kind = type(node.op)
    return (_RULES.get(kind) or _rarer_rules()[kind])(to, node, node.op)


def can_lower(op: Op) -> bool:
    return type(op) in _RULES or isinstance(op, ops.Matmul) or type(op) in _rarer_rules()
