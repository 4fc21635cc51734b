"""The scratch in which one block of each lane's row is encoded."""

from collections.abc import Iterator

from pyllama.backends.cpu.simd.flow import loop
from pyllama.backends.cpu.simd.forms import to_half
from pyllama.backends.cpu.simd.values import F32, I32, Operand, Value, alike, constant, load, store, target
from pyllama.backends.cpu.specs import ENCODER_VECTORS
from pyllama.ggml.quants import FileFormat


def zeros() -> Value:
    return constant(0, F32, target().lanes)


def half_bits(x: Value) -> Value:
    return to_half(x).to(I32, signed=False)


class Vectors:
    """An array of float32 vectors. Integers can be kept as their bits."""

    def __init__(self, address: Value) -> None:
        self._address = address

    def __getitem__(self, index: Operand) -> Value:
        return load(self._address + index * 4 * target().lanes, F32, target().lanes)

    def __setitem__(self, index: Operand, value: Value) -> None:
        store(self._address + index * 4 * target().lanes, value)


class Workspace:
    """An encoder reads `source`, and leaves `levels` and the format's scale `parts`."""

    def __init__(self, described: FileFormat, source: Value, scratch: Value) -> None:
        self.described, self.source = described, Vectors(source)
        self._scratch, self._used = scratch, 0
        self.levels = self.array(described.weights)
        self.parts = {name: self.array(part.count) for name, part in described.scale_parts().items()}

    def array(self, count: int) -> Vectors:
        start, self._used = self._used, self._used + count
        assert self._used <= ENCODER_VECTORS
        return Vectors(self._scratch + start * 4 * target().lanes)

    def whole_block(self) -> Iterator[Value]:
        return loop(0, self.described.weights)

    def members(self, group: Operand) -> Iterator[Value]:
        first = alike(group)[0] * self.described.group
        return loop(first, first + self.described.group)
