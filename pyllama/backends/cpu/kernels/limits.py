"""Loops that do nothing but read, or nothing but multiply, to find what the machine can do."""

import operator
from functools import reduce

from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop
from pyllama.backends.cpu.simd.forms import fma, pin, start_dot
from pyllama.backends.cpu.simd.values import F32, I32, Value, constant, load, prefetch, store, target
from pyllama.backends.cpu.specs import LIMIT_SUMS, LIMIT_TERMS


@staged
def read_span(streams: int, start: Value, nbytes: Value, out: Value) -> None:
    lanes, part = target().lanes, nbytes // streams
    seen = Var(constant(0, I32, lanes))
    for at in loop(start, start + part, 64):
        for stream in range(streams):
            prefetch(at + stream * part + target().prefetch_bytes)
            seen.value |= reduce(
                operator.or_, (load(at + stream * part + o, I32, lanes) for o in range(0, 64, 4 * lanes))
            )
    store(out, seen.value)


@kernel
def read(task: int, scratch: int, start: int, task_bytes: int) -> None:
    read_span(start + task * task_bytes, task_bytes, scratch)


@staged
def multiply_in_registers(in_bytes: bool, rounds: Value, scratch: Value) -> None:
    """Each round adds LIMIT_TERMS products to each of LIMIT_SUMS vectors. Bytes are 4-bit codes, the quickest."""
    lanes, element = target().lanes, I32 if in_bytes else F32
    sums = [Var(constant(0, element, lanes)) for _ in range(LIMIT_SUMS)]
    for _ in loop(0, rounds):
        for half in (sums[: LIMIT_SUMS // 2], sums[LIMIT_SUMS // 2 :]) if in_bytes else ():
            dots = [start_dot(total.value, 4) for total in half]
            for _ in range(LIMIT_TERMS):
                activations = load(scratch + 1024, I32)
                for at, dot in enumerate(dots):
                    dot.add(load(scratch + 64 * at, I32, lanes), activations)
            for total, dot in zip(half, dots, strict=True):
                total.value = dot.total()
        for _ in () if in_bytes else range(LIMIT_TERMS):
            factor = pin(constant(0, F32, lanes))
            for total in sums:
                total.value = pin(fma(factor, factor, total.value))
    store(scratch, reduce(operator.add, (total.value for total in sums)))


@kernel
def multiply(task: int, scratch: int, rounds: int) -> None:
    multiply_in_registers(rounds, scratch)
