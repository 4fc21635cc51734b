"""How a head's keys or values become the bytes of a cell, and back."""

import numpy as np

from pyllama.ggml.types import NUMPY_TYPES, Array, Bytes, Floats, GgmlType


def encode_cells(x: Array, type: GgmlType) -> Bytes:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(x, NUMPY_TYPES[type]).view(np.uint8)


def decode_cells(rows: Bytes, type: GgmlType) -> Floats:
    return rows.view(NUMPY_TYPES[type]).astype(np.float32)
