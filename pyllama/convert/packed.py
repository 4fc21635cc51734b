"""The two kinds of checkpoint that are published only in quantized form: gpt-oss's MXFP4, and FP8 in scaled tiles."""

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
