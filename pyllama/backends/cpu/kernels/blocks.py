"""Readers of weight blocks, for format descriptions to run on. Each lane of a value is one row of the matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from llvmlite import ir

from pyllama.backends.cpu.kernels.arithmetic import VectorArithmetic
from pyllama.backends.cpu.simd.flow import loop, steps
from pyllama.backends.cpu.simd.forms import from_half
from pyllama.backends.cpu.simd.values import (
    F32,
    I32,
    Operand,
    Value,
    constant,
    join,
    load,
    prefetch,
    target,
)
from pyllama.backends.cpu.specs import CACHE_LINE
from pyllama.ggml.quants import Format, Plain
from pyllama.ggml.quants.codec import streaming_items
from pyllama.ggml.quants.description import Items, Memoizing

_CHUNK = 16  # bytes that are transposed together
_PLAIN_STEP = 8
_MANY_ITEMS = 8  # so many would not stay in registers, and loading one again is cheaper than spilling it


def blocks_of(described: Format, columns: Value) -> Iterator[tuple[Format, Value, Value]]:
    """Loop over a row's blocks, as (format, first column, byte offset). Floats come several to a block."""
    if isinstance(described, Plain):
        for column, count in steps(columns, max(_PLAIN_STEP, _CHUNK // described.item_bytes)):
            yield type(described)(count), column, column * described.item_bytes
    else:
        for index in loop(0, columns // described.weights):
            yield described, index * described.weights, index * described.nbytes


class BlockReader(VectorArithmetic, Memoizing, ABC):
    def __init__(self, described: Format, items: Items) -> None:
        super().__init__()
        self.described, self._items = described, items
        self._read: dict[tuple[str, int], Value] = {}
        self.upcoming: Value | None = None  # where as many bytes as these blocks have will be read later
        self.fetched_bytes = described.nbytes  # of each row

    def fetch_ahead(self, step: int, steps: int) -> None:
        """Prefetch one share of what is upcoming. Spread over the arithmetic, requests never fill their queue."""
        lines = range(0, self.fetched_bytes * target().lanes, CACHE_LINE)
        for line in lines[len(lines) * step // steps : len(lines) * (step + 1) // steps]:
            if self.upcoming is not None:
                prefetch(self.upcoming + line)

    @abstractmethod
    def item(self, offset: int, size: int) -> Value:
        """Integers of `size` bytes, from `offset` in each row's block."""

    def field(self, field: str, index: int) -> Value:
        if (field, index) not in self._read or self.described.fields[field].count >= _MANY_ITEMS:
            self._read[field, index] = self.item(*self._items[field, index])
        return self._read[field, index]

    def word(self, field: str, index: int = 0) -> Value:
        return self.field(field, index).to(I32, signed=False)

    def half(self, field: str, index: int = 0) -> Value:
        return from_half(self.field(field, index))

    def single(self, field: str, index: int = 0) -> Value:
        return self.field(field, index).view(F32)


class PanelReader(BlockReader):
    """A block of a panel (see panels.py), whose rows have it at `offset`."""

    def __init__(self, described: Format, panel: Value, offset: Value) -> None:
        super().__init__(described, streaming_items(described))
        self.address = panel + offset * target().lanes

    def item(self, offset: int, size: int) -> Value:
        return load(self.address + offset * target().lanes, ir.IntType(8 * size), target().lanes)


class RowsReader(BlockReader):
    """A block of each of a panel's worth of rows as the file has them, transposed in registers."""

    def __init__(self, described: Format, rows: Value, offset: Value, row_bytes: Value) -> None:
        super().__init__(described, described.items())
        self._blocks = [rows + offset + row * row_bytes for row in range(target().lanes)]
        self._chunks: dict[int, list[Value]] = {}

    def item(self, offset: int, size: int) -> Value:
        element = ir.IntType(8 * size)
        if self.described.nbytes < _CHUNK:
            gathered = constant(0, element, len(self._blocks))
            for lane, block in enumerate(self._blocks):
                gathered = gathered.with_lane(lane, load(block + offset, element))
            return gathered
        start = self._chunk_for(offset, size)
        word, byte = divmod(offset - start, 4)
        return (self._chunks[start][word] >> 8 * byte).to(element)

    def _chunk_for(self, offset: int, size: int) -> int:
        """Where a transposed chunk starts that holds this item within one word. No chunk leaves the block."""
        for start in self._chunks:
            if start <= offset < start + _CHUNK and (offset - start) % 4 + size <= 4:
                return start
        overhang = max(0, offset + _CHUNK - self.described.nbytes)
        start = offset - (overhang + size - 1) // size * size
        self._chunks[start] = self._transposed(start)
        return start

    def _transposed(self, start: int) -> list[Value]:
        """Four vectors: word 0 to 3 of the chunk, from every row. No shuffle crosses 128 bits."""
        loaded = [join([load(block + start, I32, 4) for block in self._blocks[first::4]]) for first in range(4)]
        lanes = len(self._blocks)

        def mix(a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
            return a.pick([base + i % 4 + i // 4 * lanes for base in range(0, lanes, 4) for i in pattern], b)

        words = []
        for pairs in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = mix(loaded[0], loaded[1], pairs), mix(loaded[2], loaded[3], pairs)
            words += [mix(upper, lower, (0, 1, 4, 5)), mix(upper, lower, (2, 3, 6, 7))]
        return words


class SingleRowReader(BlockReader):
    """A block of one row, as scalars. The row is `lane` of `lanes` interleaved rows; a file has lane 0 of 1."""

    def __init__(self, described: Format, panel: Value, offset: Value, lane: Operand, lanes: int) -> None:
        super().__init__(described, streaming_items(described) if lanes > 1 else described.items())
        self._block, self._lane, self._lanes = panel + offset * lanes, lane, lanes

    def item(self, offset: int, size: int) -> Value:
        return load(self._block + offset * self._lanes + self._lane * size, ir.IntType(8 * size))
