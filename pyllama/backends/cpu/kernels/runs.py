"""Reads a wide block of a panel in a run-time loop.

Written out whole, its tile outgrows the CPU's cache of decoded instructions, and runs a sixth slower.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from llvmlite import ir

from pyllama.backends.cpu.kernels.blocks import PanelReader
from pyllama.backends.cpu.simd.flow import loop, stack_slot
from pyllama.backends.cpu.simd.values import F32, Value, load, store, target
from pyllama.ggml.quants import Quant


class _RunReader(PanelReader):
    """Reads a later run's codes as if they were the first's. Its scales and offsets are floats at `factors`."""

    def __init__(self, whole: PanelReader, run: "RunFormat", index: Value, factors: Value) -> None:
        super().__init__(whole.described, whole.address, index * run.stride)
        self.factors = factors + index * run.groups * _factor_bytes()
        self.fetched_bytes = -(-whole.described.nbytes // run.count)
        if whole.upcoming is not None:
            self.upcoming = whole.upcoming + index * self.fetched_bytes * target().lanes


def _factor_bytes() -> int:
    """A group's scale and offset."""
    return 2 * 4 * target().lanes


class RunFormat(Quant):
    """One run of another format, which has a `period`."""

    def __init__(self, source: Quant) -> None:
        assert source.period
        self.group, self.bits, self.zero, self.has_offset = source.group, source.bits, source.zero, source.has_offset
        self.weights, self._source = source.period, source
        self.count, self.groups = source.weights // source.period, source.period // source.group
        self.stride = source.period * source.bits // 8

    def codes(self, block: Any, quad: int) -> Value:
        codes: Value = self._source.codes(block, quad)
        return codes

    def scale(self, block: Any, group: int) -> Value:
        return load(block.factors + group * _factor_bytes(), F32, target().lanes)

    def offset(self, block: Any, group: int) -> Value:
        return load(block.factors + group * _factor_bytes() + _factor_bytes() // 2, F32, target().lanes)

    def each(self, blocks: Sequence[PanelReader]) -> Iterator[tuple[list[PanelReader], Value]]:
        """Loop over the runs of these blocks, as (readers, first column)."""
        source, groups = self._source, self.count * self.groups
        tables = [stack_slot(ir.ArrayType(ir.VectorType(F32, target().lanes), 2 * groups)) for _ in blocks]
        for (block, table), group in product(zip(blocks, tables, strict=True), range(groups)):
            store(table + group * _factor_bytes(), source.scale(block, group))
            if self.has_offset:
                store(table + group * _factor_bytes() + _factor_bytes() // 2, source.offset(block, group))
        for index in loop(0, self.count):
            pairs = zip(blocks, tables, strict=True)
            yield [_RunReader(block, self, index, table) for block, table in pairs], index * self.weights
