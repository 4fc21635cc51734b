"""Decodes any described format with NumPy."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from pyllama.errors import UnsupportedError
from pyllama.ggml.quants.description import Format, Items, Memoizing, Plain, Quant, Real, Word, byte, joined
from pyllama.ggml.quants.formats import FORMATS
from pyllama.ggml.types import Array, Bytes, Floats, GgmlType


class TensorBlocks(Memoizing):
    """All the blocks of a tensor, read as one."""

    def __init__(self, data: Bytes, described: Format) -> None:
        super().__init__()
        layout = [(name, f"<u{field.item_bytes}", (field.count,)) for name, field in described.fields.items()]
        self.records: Array = np.ascontiguousarray(data).reshape(-1).view(np.dtype(layout))

    def word(self, field: str, index: int = 0) -> Word:
        return self.records[field][:, index].astype(np.uint32)

    def half(self, field: str, index: int = 0) -> Real:
        return self.records[field][:, index].view(np.float16).astype(np.float32)

    def single(self, field: str, index: int = 0) -> Real:
        return self.from_bits(self.word(field, index))

    def real(self, integer: Word) -> Real:
        return integer.astype(np.float32)

    def from_bits(self, bits: Word) -> Real:
        return bits.view(np.float32)

    def from_half_bits(self, bits: Word) -> Real:
        return bits.astype(np.uint16).view(np.float16).astype(np.float32)

    def where(self, condition: Array, if_true: Word, if_false: Word) -> Word:
        return np.where(condition, if_true, if_false)

    def pick_bytes(self, word: Word, which: Sequence[int | None]) -> Word:
        return joined([0 if index is None else byte(word, index) for index in which], 8)

    def triple_bytes(self, word: Word) -> tuple[Word, Word]:
        high, low = np.divmod(3 * word.view(np.uint8).astype(np.uint16), 256)
        return high.astype(np.uint8).view(np.uint32), low.astype(np.uint8).view(np.uint32)

    def translate(self, indices: Word, table: Sequence[int]) -> Word:
        return np.array(table, np.uint8)[indices.view(np.uint8)].view(np.uint32)

    def lookups(self, table: Array, words: Sequence[Word], bits: int = 32) -> Callable[[int], Word]:
        return lambda at: table[words[at * bits // 32] >> at * bits % 32 & (1 << bits) - 1]


class _Watched(TensorBlocks):
    """One block of zeros, which notes the items that are read."""

    def __init__(self, described: Format) -> None:
        super().__init__(np.zeros(described.nbytes, np.uint8), described)
        self.seen: list[tuple[str, int]] = []

    def word(self, field: str, index: int = 0) -> Word:
        self.seen.append((field, index))
        return super().word(field, index)

    def half(self, field: str, index: int = 0) -> Real:
        self.seen.append((field, index))
        return super().half(field, index)


@cache
def streaming_items(described: Format) -> Items:
    """`described.items()`, for a block rearranged so that decoding its groups in turn reads it from front to back."""
    items, block = described.items(), _Watched(described)
    if isinstance(described, Quant):
        quads = range(described.weights // 4)
        # Runs must lie at even distances, so all their scales come first.
        for part in [quads] if described.period else [[quad] for quad in quads]:
            for quad in part:
                described.scale(block, 4 * quad // described.group)
                if described.has_offset:
                    described.offset(block, 4 * quad // described.group)
            for quad in part:
                described.codes(block, quad)
    order = list(dict.fromkeys([*block.seen, *items]))
    offsets = accumulate((items[item][1] for item in order), initial=0)
    return {item: (offset, items[item][1]) for item, offset in zip(order, offsets, strict=False)}


def dequantize(data: Bytes, type: GgmlType) -> Floats:
    """The weights that `data` encodes. Its last axis holds whole blocks."""
    described = FORMATS.get(type)
    if described is None:
        raise UnsupportedError(f"type {type.name} is not supported")
    blocks = TensorBlocks(data, described)
    weights: Floats
    if isinstance(described, Plain):
        weights = described.value(blocks, 0)
    else:
        quads = np.stack([described.codes(blocks, quad) for quad in range(described.weights // 4)], axis=1)
        weights = quads.view(np.uint8).reshape(len(quads), -1, described.group).astype(np.float32)
        weights -= described.zero
        for group in range(weights.shape[1]):
            weights[:, group] *= described.scale(blocks, group)[:, None]
            if described.has_offset:
                weights[:, group] += described.offset(blocks, group)[:, None]
    return weights.reshape(*data.shape[:-1], -1)
