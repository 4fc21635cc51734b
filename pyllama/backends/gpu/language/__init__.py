"""The language of GPU kernels: staged Python, which runs once to leave a `Routine` that a renderer prints."""

from pyllama.backends.gpu.language.features import Features
from pyllama.backends.gpu.language.flow import Var, barrier, cases, forever, loop, otherwise, stop_if, when
from pyllama.backends.gpu.language.kernel import Early, Float, Int, Operands, kernel
from pyllama.backends.gpu.language.memory import Buffer, copy_async, prefetch, shared, table, wait_for_copies
from pyllama.backends.gpu.language.routine import F32, I32, U32, allow_registers, features, threads
from pyllama.backends.gpu.language.values import (
    Operand,
    Value,
    ceil_div,
    fma,
    group,
    item,
    literal,
    maximum,
    minimum,
    thread,
    where,
)

__all__ = [
    "F32",
    "I32",
    "U32",
    "Buffer",
    "Early",
    "Features",
    "Float",
    "Int",
    "Operand",
    "Operands",
    "Value",
    "Var",
    "allow_registers",
    "barrier",
    "cases",
    "ceil_div",
    "copy_async",
    "features",
    "fma",
    "forever",
    "group",
    "item",
    "kernel",
    "literal",
    "loop",
    "maximum",
    "minimum",
    "otherwise",
    "prefetch",
    "shared",
    "stop_if",
    "table",
    "thread",
    "threads",
    "wait_for_copies",
    "when",
    "where",
]
