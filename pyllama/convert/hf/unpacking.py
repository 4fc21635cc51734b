"""The arithmetic of quantized checkpoints: from their codes to floats, or to ggml's blocks."""

from collections.abc import Sequence

import numpy as np

from pyllama.ggml.quants import dequantize
from pyllama.ggml.types import Array, Bytes, Floats, GgmlType


def _halved(packed: Bytes, group: int) -> Bytes:
    """(..., groups, group / 2). A checkpoint's byte holds two neighbours, and ggml's one of each half of a group."""
    first, second = np.split(packed.reshape(*packed.shape[:-1], -1, group // 2), 2, axis=-1)
    pairs = np.stack([(first & 15) | (second << 4), (first >> 4) | (second & 240)], axis=-1)
    return pairs.reshape(*first.shape[:-1], -1)


def mxfp4_rows(packed: Bytes, exponents: Bytes) -> Bytes:
    """ggml's blocks, with the same values."""
    rows = exponents.shape[:-1]
    return np.concatenate([exponents[..., None], _halved(packed.reshape(*rows, -1), 32)], axis=-1).reshape(*rows, -1)


def nvfp4_rows(packed: Bytes, scales: Bytes) -> Bytes:
    """ggml's blocks, with the same values. A last one that is part full is padded with zeros."""
    spare = -scales.shape[1] % 4
    codes, scales = _halved(np.pad(packed, ((0, 0), (0, 8 * spare))), 16), np.pad(scales, ((0, 0), (0, spare)))
    parts = scales.reshape(len(scales), -1, 4) & 0x7F, codes.reshape(len(scales), -1, 32)
    blocks: Array = np.concatenate(parts, axis=-1)
    return blocks.reshape(len(scales), -1)


def nvfp4_floats(packed: Bytes, scales: Bytes) -> Floats:
    return dequantize(nvfp4_rows(packed, scales), GgmlType.NVFP4)[:, : 2 * packed.shape[1]]


def scaled_rows(codes: Array, scales: Floats, tile: Sequence[int], rows: slice) -> Floats:
    """Some of a tensor, along its first axis. `scales` has a number for each tile of the whole."""
    scales = scales[np.arange(len(codes))[rows] // tile[0]]
    for axis in range(1, codes.ndim):
        scales = scales.take(np.arange(codes.shape[axis]) // tile[axis], axis)
    values: Floats = codes[rows].astype(np.float32) * scales
    return values


def ternary_rows(packed: Bytes, rows: slice) -> Floats:
    """Some rows of a matrix of -1, 0 and 1. Each quarter of its rows has two bits of every byte, from the lowest."""
    quarters, places = np.divmod(np.arange(4 * len(packed))[rows], len(packed))
    codes = (packed[places] >> (2 * quarters).astype(np.uint8)[:, None]) & 3
    values: Floats = codes.astype(np.float32) - 1
    return values


def unpacked(words: Array, bits: int, places: Array) -> Floats:
    """The codes at these places of each row. A 32-bit word holds as many as fit, the first lowest."""
    index, within = np.divmod(places, 32 // bits)
    codes: Array = words[:, index].view(np.uint32) >> (bits * within).astype(np.uint32) & (1 << bits) - 1
    return codes.astype(np.float32)
