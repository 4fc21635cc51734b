"""Every weight format, by its type. Each is described once; decoders, encoders and kernels are built from that."""

from typing import Any

from pyllama.ggml.quants import grids, linear, nonlinear
from pyllama.ggml.quants.description import Block, FileFormat, Plain, Real
from pyllama.ggml.types import GgmlType


class F32(Plain):
    item_bytes = 4

    def value(self, block: Block, index: int) -> Real:
        return block.single("x", index)


class F16(Plain):
    item_bytes = 2

    def value(self, block: Block, index: int) -> Real:
        return block.half("x", index)


class BF16(Plain):
    item_bytes = 2

    def value(self, block: Block, index: int) -> Real:
        return block.from_bits(block.word("x", index) << 16)


_CLASSES: dict[str, Any] = {"F32": F32, "F16": F16, "BF16": BF16} | vars(linear) | vars(nonlinear) | vars(grids)
FORMATS: dict[GgmlType, Plain | FileFormat] = {
    type: _CLASSES[type.name]() for type in GgmlType if type.name in _CLASSES
}
