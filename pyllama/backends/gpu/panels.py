"""How a quantized matrix lies on a GPU.

A panel is 16 rows. Each block of it holds the first piece of every row's block, then the second piece, and so on,
so that 16 threads with a row each read neighbouring bytes. Pieces have 16 bytes, except for a block's last few.
Each matrix of a stack fills its last panel with zero rows.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pyllama.ggml.quants import FORMATS, Quant
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Array, GgmlType, Shape, round_up

PANEL = 16


class Place(NamedTuple):
    """Of one item of a block. Lane l's piece is at `PANEL * piece_start + l * piece_bytes`."""

    piece_start: int
    piece_bytes: int
    within: int


@cache
def places(type: GgmlType) -> dict[tuple[str, int], Place]:
    """Fields that fill whole pieces come first, and then wide items before narrow ones, so that none is cut."""
    described = FORMATS[type]
    fields = sorted(described.fields.items(), key=lambda f: (f[1].item_bytes * f[1].count % 16 > 0, -f[1].item_bytes))
    found, at, start, size = {}, 0, 0, 0
    for name, field in fields:
        for index in range(field.count):
            if at == start + size:
                start, size = at, min(16, 1 << (described.nbytes - at).bit_length() - 1)
            found[name, index] = Place(start, size, at - start)
            at += field.item_bytes
    return found


@cache
def origins(type: GgmlType) -> tuple[Array, Array]:
    """For each byte of a panel's block, its row and its offset in that row's block."""
    lanes, offsets = np.empty((2, PANEL * type.block_bytes), np.int32)
    for item, (offset, size) in FORMATS[type].items().items():
        start, piece_bytes, within = places(type)[item]
        lane, byte = np.mgrid[:PANEL, :size]
        at = PANEL * start + lane * piece_bytes + within + byte
        lanes[at], offsets[at] = lane, offset + byte
    return lanes, offsets


def goes_in_panels(tensor: Tensor) -> bool:
    return isinstance(FORMATS.get(tensor.type), Quant) and len(tensor.shape) in (2, 3)


def matrix_nbytes(shape: Shape, type: GgmlType) -> int:
    """Of one matrix, in panels."""
    return round_up(shape[-2], PANEL) * type.nbytes(shape[-1])
