"""Packs a block from its parts, by undoing the description of how they are read."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import or_

import numpy as np

from pyllama.ggml.quants.codec import TensorBlocks
from pyllama.ggml.quants.description import Block, FileFormat, Word

Item = tuple[str, int]  # of a field, or of a part


@cache
def _moves(described: FileFormat) -> tuple[dict[Item, int], dict[int, dict[tuple[Item, int], int]]]:
    """The bits of each part that are stored inverted; and for each byte offset, {(part, left shift): mask}.

    They are found by reading an empty block, and then blocks with one bit set.
    """
    n_bits = 8 * described.nbytes
    probes = TensorBlocks(np.packbits(np.eye(n_bits + 1, n_bits, -1, np.uint8), axis=1, bitorder="little"), described)
    starts = [offset for offset, size in described.items().values() for _ in range(8 * size)]
    inverted: dict[Item, int] = {}
    moves: dict[int, dict[tuple[Item, int], int]] = defaultdict(lambda: defaultdict(int))
    for name, part in (described.scale_parts() | described.code_parts()).items():
        for index in range(part.count):
            values = part.read(probes, index)
            inverted[name, index], changes = int(values[0]), values[1:] ^ values[0]
            for bit in np.flatnonzero(changes).tolist():
                change, place = int(changes[bit]), bit - 8 * starts[bit]
                own_bit = (change & -change).bit_length() - 1  # any higher one is a parity bit, or a copy
                moves[starts[bit]][(name, index), place - own_bit] |= 1 << place
    return inverted, moves


def pack(described: FileFormat, part: Callable[[str, int], Word]) -> Iterator[tuple[int, int, Word]]:
    """The (offset, size, value) of each item of the block in which the parts have these values."""
    inverted, moves = _moves(described)
    for offset, size in described.items().values():
        pieces = []
        for (item, shift), mask in moves[offset].items():
            value = part(*item) ^ inverted[item]
            pieces.append((value << shift if shift > 0 else value >> -shift) & mask)
        yield offset, size, reduce(or_, pieces)


def converted(block: Block, source: FileFormat, to: FileFormat) -> dict[Item, Word]:
    """Each item of the block that has the same numbers in another layout."""
    parts = source.scale_parts() | source.code_parts()
    packed = pack(to, lambda name, index: block.once(parts[name].read, index))
    return {item: value for item, (_, _, value) in zip(to.items(), packed, strict=True)}
