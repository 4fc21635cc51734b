"""Matrices that keep a checkpoint's NVFP4 or FP8 codes, beside a `.scale` tensor."""

import re
from collections.abc import Sequence

import numpy as np

from pyllama.convert.hf.quantized import Native
from pyllama.core.weights import FromHf, TensorSpec
from pyllama.ggml import Tensor, constant
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Array, Bytes, Shape, ceil_div

# The matrices whose scale llama.cpp applies.
MAY_HAVE_SCALE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta)))\.weight"
)
_PROBE_WIDTH = 128


def row_order(arrange: FromHf | None, shape: Shape) -> Array | None:
    """The rows that `arrange` takes from a matrix, if it does no more than that."""
    if arrange is None:
        return np.arange(shape[0])
    width = min(shape[-1], _PROBE_WIDTH)
    places: Array = np.arange(shape[0] * width, dtype=np.float64).reshape(-1, width)
    try:
        result = arrange(places)
    except (ValueError, IndexError):  # it depends on the number of columns
        return None
    if result.shape[1:] != (width,):
        return None
    order = (result[:, 0] // width).astype(np.int64)
    return order if (result == order[:, None] * width + np.arange(width)).all() else None


class _NativeBuffer(Buffer):
    """Holds one matrix at a time."""

    def __init__(self, matrices: Sequence[Native], order: Array, row_bytes: int) -> None:
        self._matrices, self._order, self._step = matrices, order, len(order) * row_bytes
        self._held: tuple[int, Bytes] | None = None

    def _matrix(self, index: int) -> Bytes:
        if self._held is None or self._held[0] != index:
            self._held = index, self._matrices[index].read()[self._order].reshape(-1)
        return self._held[1]

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        step, span = self._step, range(len(self._matrices) * self._step)[start:stop]
        indices = range(span.start // step, ceil_div(span.stop, step))
        return np.concatenate(
            [self._matrix(at)[max(span.start - at * step, 0) : span.stop - at * step] for at in indices]
        )

    def release(self) -> None:
        self._held = None


def native_tensors(spec: TensorSpec, scale: TensorSpec, matrices: Sequence[Native], order: Array) -> list[Tensor]:
    """The weight and any scale. Empty if the codes do not fit the declaration."""
    type, (rows, columns) = matrices[0].type, spec.shape[-2:]
    if {one.type for one in matrices} != {type} or columns % type.block_size:
        return []
    if (len(matrices), len(order)) != (*scale.shape, rows):
        return []
    weight = stored(_NativeBuffer(matrices, order, type.nbytes(columns)), spec.shape, type, spec.name)
    with np.errstate(over="ignore"):  # the encoder refuses what is not finite
        factors = np.array([one.factor() for one in matrices], np.float32)
    return [weight] if (factors == 1).all() else [weight, constant(factors, name=scale.name)]
