"""Look-ups in constant tables, which are compiled into the kernel."""

import hashlib
from collections.abc import Callable, Sequence

from llvmlite import ir

from pyllama.backends.cpu.simd.flow import stack_slot
from pyllama.backends.cpu.simd.values import I8, I32, I64, Value, builder, constant, intrinsic, load, store, target
from pyllama.ggml.types import Array


def address_of(table: Array) -> Value:
    data, module = table.tobytes(), builder().module
    name = f"table_{hashlib.sha256(data).hexdigest()[:16]}"
    if name not in module.globals:
        kind = ir.ArrayType(I8, len(data))
        variable = ir.GlobalVariable(module, kind, name)
        variable.initializer, variable.global_constant, variable.align = kind(bytearray(data)), True, 64
    return Value(builder().ptrtoint(module.globals[name], I64))


def lookups(table: Array, words: Sequence[Value], bits: int) -> Callable[[int], Value]:
    """A function from i to the 32-bit entry at index i, where `words` are filled with indices of `bits` bits.

    Single loads beat the gather instructions, which many CPUs microcode; but only if the indices reach memory well
    before they are read back, so all of them are stored first.
    """
    start, lanes = address_of(table), words[0].lanes
    element, per_word = ir.IntType(bits), 32 // bits

    def entry(index: Value) -> Value:
        return load(start + 4 * index.to(I64, signed=False), I32)

    if lanes is None:
        return lambda at: entry((words[at // per_word] >> at % per_word * bits).to(element))
    slots = stack_slot(ir.ArrayType(words[0].raw.type, len(words)))
    for at, word in enumerate(words):
        store(slots + 4 * lanes * at, word)
    hidden = Value(builder().asm(ir.FunctionType(I64, [I64]), "", "=r,0", [slots.raw], False))  # or LLVM skips memory

    def entries(at: int) -> Value:
        found, first = constant(0, I32, lanes), hidden + at // per_word * 4 * lanes + at % per_word * bits // 8
        for lane in range(lanes):
            found = found.with_lane(lane, entry(load(first + 4 * lane, element)))
        return found

    return entries


def translate(indices: Value, table: Sequence[int]) -> Value:
    """Each byte of `indices`, which is under 16, replaced by that entry of `table`."""
    small = indices.view(I8)
    entries = Value(ir.VectorType(I8, 16)(list(table)))
    if target().is_portable or indices.lanes != target().lanes:
        result = small
        for lane in range(len(small)):  # LLVM knows this for a byte shuffle, where the CPU has one
            result = result.with_lane(lane, Value(builder().extract_element(entries.raw, small[lane].raw)))
    else:
        name = {16: "llvm.aarch64.neon.tbl1.v16i8", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"}[
            len(small)
        ]
        repeated = entries.pick([lane % 16 for lane in range(len(small))])
        result = Value(intrinsic(name, small.raw.type, repeated.raw, small.raw))
    return result.cast(indices.raw.type)
