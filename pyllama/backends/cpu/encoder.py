"""Encodes matrices in any weight format, on all cores, a few rows at a time."""

from collections.abc import Iterator

import numpy as np

from pyllama.backends.cpu.backend import CpuBackend
from pyllama.backends.cpu.plan import KernelCall
from pyllama.backends.cpu.specs import ENCODER_VECTORS, EncodeSpec, Weights
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.quants.formats import F8_E4M3
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import LARGEST_HALF, Bytes, Floats, GgmlType, ceil_div, round_up

_WEIGHTS_PER_THREAD = 1 << 20  # in one piece: it stays in cache as float32, and Ctrl-C never waits long
_MIN_IMPORTANCE = 1e-9  # of the greatest; at zero, a group's sums would give no scale
_LARGEST = {GgmlType.F32: 3.4028e38, GgmlType.BF16: 3.3895e38, GgmlType.MXFP4: 3.4028e38}
_LARGEST |= {GgmlType.F8_E4M3: F8_E4M3.largest, GgmlType.NVFP4: 6 * F8_E4M3.largest}


def _relative(importance: Floats) -> Floats:
    greatest = importance.max(axis=-1, keepdims=True)
    scaled: Floats = np.maximum(importance / np.where(greatest > 0, greatest, 1), _MIN_IMPORTANCE)
    return np.ascontiguousarray(scaled, np.float32)


def encode(backend: CpuBackend, tensor: Tensor, type: GgmlType, importance: Floats | None = None) -> Iterator[Bytes]:
    """The bytes of a stored tensor in another type. Each piece is valid until the next is asked for.

    `importance` weighs the errors: one value for each column of each matrix in the tensor.
    """
    if unknown := {tensor.type, type} - FORMATS.keys():
        raise UnsupportedError(f"{tensor} cannot be converted: type {unknown.pop().name} is not supported")
    columns = tensor.shape[-1]
    rows, lanes = tensor.shape[-2] if len(tensor.shape) > 1 else 1, backend.isa.lanes
    n_matrices = tensor.size // (rows * columns)
    if columns % type.block_size or (importance is not None and importance.size != n_matrices * columns):
        raise ArgumentError(f"{tensor} does not fit the blocks of {type.name}, or its importance")
    if len(tensor.shape) > 3 and importance is None:  # a convolution's kernels are too small to take one at a time
        rows, columns, n_matrices = tensor.shape[0], tensor.size // tensor.shape[0], 1
    widen = backend.kernels.get("encode.widen", Weights(tensor.type, in_panels=False))
    narrow = backend.kernels.get("encode.encode", EncodeSpec(type, importance is not None))
    weighing = _relative(
        np.ones((n_matrices, 1), np.float32) if importance is None else importance.reshape(-1, columns)
    )

    row_bytes = tensor.type.nbytes(columns)
    piece_rows = min(round_up(rows, lanes), backend.threads * round_up(ceil_div(_WEIGHTS_PER_THREAD, columns), lanes))
    panels, out = np.empty((piece_rows, columns), np.float32), np.empty((piece_rows, type.nbytes(columns)), np.uint8)
    for matrix in range(n_matrices):
        for row in range(0, rows, piece_rows):
            count, first = min(piece_rows, rows - row), matrix * rows + row
            data = tensor.storage.read(first * row_bytes, (first + count) * row_bytes)
            largest = np.empty(ceil_div(count, lanes), np.float32)
            to_floats = widen.pack(
                matrix=data.ctypes.data,
                rows=count,
                columns=columns,
                out=panels.ctypes.data,
                largest=largest.ctypes.data,
            )
            backend.run_step(KernelCall(widen, largest.size, to_floats, lanes * row_bytes))
            if not np.isfinite(largest).all():
                raise ModelFileError(f"the tensor {tensor.name} holds NaN or infinity; the model may be damaged")
            if largest.max() > _LARGEST.get(type, LARGEST_HALF):
                raise ModelFileError(
                    f"the tensor {tensor.name} holds {largest.max():g}, which {type.name} cannot store as a weight"
                )
            to_type = narrow.pack(
                panels=panels.ctypes.data, columns=columns, importance=weighing[matrix].ctypes.data, out=out.ctypes.data
            )
            backend.run_step(KernelCall(narrow, largest.size, to_type, 4 * lanes * ENCODER_VECTORS))
            yield out[:count].reshape(-1)
    tensor.storage.release()
