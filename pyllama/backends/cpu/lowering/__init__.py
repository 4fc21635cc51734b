"""Turns each node into a step: a kernel, its arguments, and its division into tasks."""

from pyllama.backends.cpu.lowering import attention, routing, rows, scans
from pyllama.backends.cpu.plan import KernelCall, Lowering
from pyllama.ggml import ops
from pyllama.ggml.tensor import Op, Tensor

_RULES = rows.RULES | attention.RULES | routing.RULES | scans.RULES


def lower(to: Lowering, node: Tensor) -> KernelCall:
    return _RULES[type(node.op)](to, node, node.op)


def can_lower(op: Op) -> bool:
    return type(op) in _RULES or isinstance(op, ops.Matmul)
