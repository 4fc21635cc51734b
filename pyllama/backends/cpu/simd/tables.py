"""Look-ups in constant tables, which are compiled into the kernel."""

import hashlib
from collections.abc import Sequence

from llvmlite import ir

from pyllama.backends.cpu.simd.values import I8, I32, I64, POINTER, Value, builder, constant, intrinsic, load, target
from pyllama.ggml.types import Array


def address_of(table: Array) -> Value:
    data, module = table.tobytes(), builder().module
    name = f"table_{hashlib.sha256(data).hexdigest()[:16]}"
    if name not in module.globals:
        kind = ir.ArrayType(I8, len(data))
        variable = ir.GlobalVariable(module, kind, name)
        variable.initializer, variable.global_constant, variable.align = kind(bytearray(data)), True, 64
    return Value(builder().ptrtoint(module.globals[name], I64))


def _one_by_one(start: Value, offsets: Value, element: ir.Type) -> Value:
    if offsets.lanes is None:
        return load(start + offsets.to(I64, signed=False), element)
    result = constant(0, element, offsets.lanes)
    for lane in range(offsets.lanes):
        result = result.with_lane(lane, _one_by_one(start, offsets[lane], element))
    return result


def lookup(table: Array, index: Value) -> Value:
    """`table[index]` in each lane, from 32-bit entries."""
    start, lanes = address_of(table), index.lanes
    if target().machine != "x86_64" or lanes != target().lanes:
        return _one_by_one(start, index * 4, I32)
    base, empty = builder().inttoptr(start.raw, POINTER), constant(0, I32, lanes).raw
    if lanes == 16:
        name, mask, scale = "llvm.x86.avx512.mask.gather.dpi.512", constant(1, ir.IntType(1), lanes), I32(4)
    else:
        name, mask, scale = "llvm.x86.avx2.gather.d.d.256", constant(-1, I32, lanes), I8(4)
    return Value(intrinsic(name, index.raw.type, empty, base, index.raw, mask.raw, scale))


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
    return Value(builder().bitcast(result.raw, indices.raw.type))
