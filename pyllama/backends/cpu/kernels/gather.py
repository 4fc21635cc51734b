"""Decodes chosen rows of a matrix to float32."""

from pyllama.backends.cpu.kernels.blocks import SingleRowReader, blocks_of
from pyllama.backends.cpu.kernels.common import index_at, share
from pyllama.backends.cpu.kernels.repack import stored_row_bytes
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.values import F32, I8, I32, Value, store, target
from pyllama.backends.cpu.specs import Weights
from pyllama.ggml.quants import Plain, Quant


@staged
def decode_row(spec: Weights, table: Value, row: Value, width: Value, out: Value) -> None:
    lanes = target().lanes if spec.in_panels else 1
    panel = table + row // lanes * lanes * stored_row_bytes(spec, width)
    for described, column, offset in blocks_of(spec.described, width):
        block = SingleRowReader(described, panel, offset, row % lanes, lanes)
        if isinstance(described, Plain):
            for index in range(described.weights):
                store(out + 4 * (column + index), described.value(block, index))
        elif isinstance(described, Quant):
            for quad in range(described.weights // 4):
                group = 4 * quad // described.group
                codes = described.codes(block, quad).view(I8).to(I32, signed=False)
                weights = (codes - described.zero).to(F32) * described.scale(block, group)
                if described.has_offset:
                    weights += described.offset(block, group)
                store(out + 4 * (column + 4 * quad), weights)


@kernel
def get_rows(task: int, _: int, rows: int, per_task: int, table: int, indices: int, width: int, out: int) -> None:
    for row in share(task, per_task, rows):
        decode_row(table, index_at(indices, row), width, out + 4 * width * row)
