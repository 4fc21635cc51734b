"""Converts a matrix between formats, by way of float32 panels."""

from collections.abc import Iterator
from functools import cache

from llvmlite import ir

from pyllama.backends.cpu.kernels.arithmetic import VectorArithmetic
from pyllama.backends.cpu.kernels.blocks import BlockReader
from pyllama.backends.cpu.kernels.common import lanes
from pyllama.backends.cpu.kernels.encoding.rules import rule_for
from pyllama.backends.cpu.kernels.encoding.search import Search
from pyllama.backends.cpu.kernels.encoding.workspace import Vectors, Workspace, half_bits
from pyllama.backends.cpu.kernels.repack import stream, whole_panel
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop
from pyllama.backends.cpu.simd.values import F32, I32, Value, constant, fold, maximum, store, target, where
from pyllama.backends.cpu.specs import EncodeSpec, Weights
from pyllama.ggml.quants import FORMATS, FileFormat, Plain, Quant
from pyllama.ggml.quants.description import Word, byte
from pyllama.ggml.quants.packing import pack
from pyllama.ggml.types import GgmlType


def _weights(block: BlockReader) -> Iterator[Value]:
    described = block.described
    if isinstance(described, Plain):
        yield from (described.value(block, index) for index in range(described.weights))
    elif isinstance(described, Quant):
        for quad in range(described.weights // 4):
            group, codes = 4 * quad // described.group, described.codes(block, quad)
            for at in range(4):
                weight = (byte(codes, at) - described.zero).to(F32) * described.scale(block, group)
                yield weight + described.offset(block, group) if described.has_offset else weight


@staged
def widen_panel(spec: Weights, panel: Value, columns: Value, out: Value, largest: Value) -> None:
    magnitude = Var(constant(0, I32, target().lanes))  # compared as integers, a NaN is the largest
    for block, column, _ in stream(spec, panel, columns):
        block.fetch_ahead(0, 1)
        for index, weight in enumerate(_weights(block)):
            Vectors(out)[column + index] = weight
            magnitude.value = maximum(magnitude.value, abs(weight).view(I32))
    store(largest, fold(magnitude.value, maximum))


@kernel
def widen(task: int, scratch: int, matrix: int, rows: int, columns: int, out: int, largest: int) -> None:
    """Task i writes panel i, and its largest magnitude."""
    panel = whole_panel(matrix, rows, columns, task, scratch)
    widen_panel(panel, columns, out + 4 * task * lanes() * columns, largest + 4 * task)


def _store_in_rows(first_row: Value, row_bytes: Value, size: int, items: Value) -> None:
    for lane in range(len(items)):
        store(first_row + lane * row_bytes, items[lane].to(ir.IntType(8 * size)))


def _float_bits(x: Value, type: GgmlType) -> Value:
    bits = x.view(I32)
    if type == GgmlType.BF16:
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16  # ties go to even
    if type == GgmlType.F8_E4M3:
        size = abs(x)
        normal = (size.view(I32) + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        subnormal = (size + 2.0**14).view(I32) & 0xF  # there, a float's step is this format's smallest
        return where(size < 2.0**-6, subnormal, normal) | bits >> 24 & 0x80
    return half_bits(x) if type == GgmlType.F16 else bits


def _encode_block(spec: EncodeSpec, work: Workspace, importance: Value) -> Iterator[tuple[int, int, Value]]:
    described = work.described
    if rule := rule_for(spec.type, spec.has_importance):
        rule(work)
    else:
        Search(work, importance if spec.has_importance else None).run()

    @cache
    def part(name: str, index: int) -> Word:
        if name in work.parts:
            return work.parts[name][index].view(I32)
        return described.code_part(name, index, lambda at: work.levels[at].to(I32) + described.zero, VectorArithmetic())

    return pack(described, part)


@staged
def encode_panel(
    spec: EncodeSpec, panels: Value, index: Value, columns: Value, importance: Value, out: Value, scratch: Value
) -> None:
    described, n_lanes = FORMATS[spec.type], target().lanes
    row_bytes = columns // described.weights * described.nbytes
    for block in loop(0, columns // described.weights):
        column, at = block * described.weights, out + index * n_lanes * row_bytes + block * described.nbytes
        source = panels + (index * columns + column) * 4 * n_lanes
        if isinstance(described, FileFormat):
            work = Workspace(described, source, scratch)
            for offset, size, items in _encode_block(spec, work, importance + 4 * column):
                _store_in_rows(at + offset, row_bytes, size, items)
        else:
            _store_in_rows(at, row_bytes, described.nbytes, _float_bits(Vectors(source)[0], spec.type))


@kernel
def encode(task: int, scratch: int, panels: int, columns: int, importance: int, out: int) -> None:
    """Task i writes the rows of panel i, as a file has them. `out` has space for whole panels."""
    encode_panel(panels, task, columns, importance, out, scratch)
