"""Checkpoints that are published in quantized form: gpt-oss's MXFP4, FP8 in scaled tiles, and BitNet's trits."""

import ml_dtypes
import numpy as np

from pyllama.ggml.types import Array, Bytes, Floats

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def mxfp4_rows(blocks: Bytes, exponents: Bytes) -> Bytes:
    """From (..., blocks, 16) and (..., blocks), with the same values.

    A checkpoint's byte holds two neighbours. ggml's holds weights i and i + 16, and follows the block's exponent.
    """
    first, second = blocks[..., :8], blocks[..., 8:]
    out = np.empty((*exponents.shape, 17), np.uint8)
    out[..., 0], out[..., 1::2], out[..., 2::2] = exponents, (first & 15) | (second << 4), (first >> 4) | (second & 240)
    return out.reshape(*exponents.shape[:-1], -1)


def fp8_rows(codes: Bytes, first_row: int, scales: Array, tile: tuple[int, int]) -> Floats:
    """Some rows of a matrix. `scales` has a number for each tile of the whole."""
    rows, columns = np.arange(first_row, first_row + len(codes)) // tile[0], np.arange(codes.shape[1]) // tile[1]
    values: Floats = _FP8_VALUES[codes] * scales.astype(np.float32)[rows][:, columns]
    return values


def ternary_rows(packed: Bytes, rows: slice) -> Floats:
    """Some rows of a matrix of -1, 0 and 1. Each quarter of its rows has two bits of every byte, from the lowest."""
    quarters, places = np.divmod(np.arange(4 * len(packed))[rows], len(packed))
    codes = (packed[places] >> (2 * quarters).astype(np.uint8)[:, None]) & 3
    values: Floats = codes.astype(np.float32) - 1
    return values
