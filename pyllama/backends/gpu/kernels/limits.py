"""Loads that do next to nothing but read or multiply: the limits that other kernels are measured against."""

import operator
from functools import reduce

from pyllama.backends.gpu.language import (
    F32,
    U32,
    Buffer,
    Int,
    Value,
    Var,
    features,
    fma,
    group,
    item,
    kernel,
    loop,
    thread,
    threads,
    when,
)
from pyllama.backends.gpu.language.functions import dot_bytes
from pyllama.backends.gpu.language.matrices import RESULTS, Fragment, multiply

THREAD_BYTES = 128  # that `fill` and `read_through` take
FLOAT_PRODUCTS, BYTE_PRODUCTS = 64, 512  # of a thread in a turn
_CHAINS = 2 * RESULTS  # sums that do not wait for each other


def _hashed(number: Value) -> Value:
    x = number.view(U32)
    x = (x ^ x >> 16) * 0x45D9F3B
    return (x ^ x >> 16) * 0x45D9F3B + 1


@kernel
def fill(data: Buffer) -> None:
    """With noise. Zeros draw less power, and so may run at a higher clock."""
    for turn in loop("turn", 0, THREAD_BYTES // 4):
        at = (group() * (THREAD_BYTES // 4) + turn) * threads() + thread()
        data.words[at] = _hashed(at)


@kernel
def read_through(data: Buffer, out: Buffer) -> None:
    quads = [
        data.quads[(group() * (THREAD_BYTES // 16) + at) * threads() + thread()] for at in range(THREAD_BYTES // 16)
    ]
    bits = reduce(operator.or_, (word for one in quads for word in one.words))
    with when(bits.equals(0x5EED)):
        out.words[0] = bits


@kernel
def multiply_floats(out: Buffer, turns: Int) -> None:
    factor = fma((_hashed(item()) >> 8).to(F32), 2.0**-26, 0.5)
    sums = [Var("sum", (thread() + at).to(F32)) for at in range(_CHAINS)]
    for _ in loop("turn", 0, turns):
        for total in sums * (FLOAT_PRODUCTS // _CHAINS):
            total.value = fma(total.value, -factor, factor)
    out.floats[item()] = reduce(Value.__add__, (total.value for total in sums))


@kernel
def multiply_bytes(out: Buffer, turns: Int) -> None:
    """By the instructions that matmul's tiles use."""
    words, sums = [_hashed(4 * item() + at) for at in range(4)], [Var("sum", at) for at in range(_CHAINS)]
    for _ in loop("turn", 0, turns):
        if "s8" in features().matrix_elements:
            for own, right in ((sums[:RESULTS], words), (sums[RESULTS:], words[::-1])):
                results = multiply(Fragment("s8", [words]), Fragment("s8", [right]), [total.value for total in own])
                for total, result in zip(own, results, strict=True):
                    total.value = result
        else:  # a sum is its own next factor, or the compiler would compute the products once
            for at, total in enumerate(sums * (BYTE_PRODUCTS // 4 // _CHAINS)):
                total.value = dot_bytes(words[at // _CHAINS % 4], total.value.view(U32), at)
    out.words[item()] = reduce(Value.__xor__, (total.value for total in sums)).view(U32)
