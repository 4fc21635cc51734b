"""How a head's keys or values become the bytes of a cell, and back. Kernels give the same bytes."""

import numpy as np

from pyllama.ggml.ops import BELOW_HALF
from pyllama.ggml.quants import dequantize
from pyllama.ggml.types import NUMPY_TYPES, Array, Bytes, Floats, GgmlType


def hadamard(x: Array, size: int) -> Array:
    """Sylvester's transform of each `size` elements, normalized so that it is its own inverse."""
    if size == 1:
        return x
    # With those elements on the first axis, NumPy's inner loops are long.
    mixed = np.ascontiguousarray(x.reshape(-1, size).T)
    for step in range(size.bit_length() - 1):
        pairs, mixed = mixed.reshape(size >> step + 1, 2, -1), np.empty_like(mixed)
        results = mixed.reshape(pairs.shape)
        np.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        np.subtract(pairs[:, 0], pairs[:, 1], out=results[:, 1])
    mixed *= size**-0.5
    return np.ascontiguousarray(mixed.T).reshape(x.shape)


@np.errstate(all="ignore")
def encode_cells(x: Array, type: GgmlType, mixed: int) -> Bytes:
    """Rounded as ggml rounds, after a Hadamard transform of size `mixed`."""
    x = hadamard(np.ascontiguousarray(x, np.float32), mixed)
    if type in NUMPY_TYPES:
        return x.astype(NUMPY_TYPES[type]).view(np.uint8)
    if type == GgmlType.BF16:
        bits = x.view(np.uint32)
        nearest = bits + 0x7FFF + (bits >> 16 & 1) >> 16
        return np.where(np.isnan(x), bits >> 16 | 0x40, nearest).astype(np.uint16).view(np.uint8)
    blocks = x.reshape(-1, type.block_size)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scale = np.abs(peak) / 127 if type == GgmlType.Q8_0 else peak / -8
    scaled = blocks * (1 / scale)
    scaled[~np.isfinite(scaled)] = 0  # the scale, being zero or not finite, says all there is
    if type == GgmlType.Q8_0:
        codes = (scaled + np.copysign(BELOW_HALF, scaled)).astype(np.int8).view(np.uint8)
    else:
        low, high = np.split(np.minimum(scaled + 8.5, 15).astype(np.uint8), 2, -1)
        codes = low | high << 4
    return np.concatenate([scale.astype(np.float16).view(np.uint8), codes], -1).reshape(*x.shape[:-1], -1)


@np.errstate(all="ignore")
def decode_cells(rows: Bytes, type: GgmlType, mixed: int) -> Floats:
    values = rows.view(NUMPY_TYPES[type]).astype(np.float32) if type in NUMPY_TYPES else dequantize(rows, type)
    return hadamard(values, mixed)
