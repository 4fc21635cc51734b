"""Look-ups in constant tables, which are compiled into the kernel."""

import hashlib
from collections.abc import Sequence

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


def lookup(table: Array, index: Value) -> Value:
    """`table[index]` in each lane, from 32-bit entries.

    Gather instructions are microcoded on many CPUs. Single loads, with the indices passed through memory, are quicker.
    """
    start = address_of(table)
    if index.lanes is None:
        return load(start + 4 * index.to(I64, signed=False), I32)
    slot = stack_slot(index.raw.type)
    store(slot, index)
    kind = ir.FunctionType(I64, [I64])
    hidden = Value(builder().asm(kind, "", "=r,0", [slot.raw], side_effect=False))  # or LLVM would skip the memory
    entries = constant(0, I32, index.lanes)
    for lane in range(index.lanes):
        entries = entries.with_lane(lane, lookup(table, load(hidden + 4 * lane, I32)))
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
