"""Copies weights to a device, in few allocations."""

from collections.abc import Iterator, Sequence

import numpy as np

from pyllama.backends.gpu.buffers import GpuBuffer, GpuPanels
from pyllama.backends.gpu.kernels.gather import repack
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.library import Library
from pyllama.backends.gpu.panels import PANEL, goes_in_panels, matrix_nbytes, origins
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Bytes, round_up

_ALIGNMENT = 256
_SLAB_BYTES = 1 << 30
_PART_BYTES = 16 << 20  # of a file that are in memory at once


def _footprint(tensor: Tensor) -> int:
    if not goes_in_panels(tensor):
        return round_up(tensor.nbytes, _ALIGNMENT)
    count = tensor.shape[0] if len(tensor.shape) == 3 else 1
    return round_up(count * matrix_nbytes(tensor.shape, tensor.type), _ALIGNMENT)


def _slabs(tensors: Sequence[Tensor], limit: int) -> Iterator[tuple[list[Tensor], int]]:
    members: list[Tensor] = []
    nbytes = 0
    for tensor in tensors:
        if members and nbytes + _footprint(tensor) > limit:
            yield members, nbytes
            members, nbytes = [], 0
        members.append(tensor)
        nbytes += _footprint(tensor)
    if members:
        yield members, nbytes


def _whole_panels(matrix: Tensor, part_bytes: int) -> Iterator[Bytes]:
    """Its rows in order, some panels at a time, with the zero rows that fill them."""
    row_bytes = matrix.type.nbytes(matrix.shape[-1])
    run = matrix.shape[-2] * row_bytes if matrix.shape[-2] % PANEL else matrix.nbytes
    step = round_up(part_bytes, PANEL * row_bytes)
    for start in range(0, matrix.nbytes, run):
        for at in range(start, start + run, step):
            part = matrix.storage.read(at, min(at + step, start + run))
            yield np.pad(part, (0, lacking)) if (lacking := -part.size % (PANEL * row_bytes)) else part
            matrix.storage.release()


class Loader:
    def __init__(self, library: Library) -> None:
        self._library, self._driver = library, library.driver
        self._staging: tuple[Pointer, int] | None = None

    def load(self, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
        for members, nbytes in _slabs(tensors, min(_SLAB_BYTES, self._driver.largest_allocation)):
            with self._driver.session():
                pointer = self._driver.allocate(nbytes)
            for tensor in members:
                buffer = (self._repack if goes_in_panels(tensor) else self._copy)(tensor, pointer)
                yield Tensor(tensor.shape, tensor.type, tensor.op, (), buffer, tensor.name, tensor.limit)
                pointer = pointer.plus(_footprint(tensor))

    def _copy(self, tensor: Tensor, to: Pointer) -> GpuBuffer:
        for at in range(0, tensor.nbytes, _PART_BYTES):
            part = tensor.storage.read(at, min(at + _PART_BYTES, tensor.nbytes))
            with self._driver.session():
                self._driver.upload(to.plus(at), part)
            tensor.storage.release()
        return GpuBuffer(self._driver, to, tensor.nbytes, writable=tensor.storage.writable)

    def _repack(self, matrix: Tensor, start: Pointer) -> GpuBuffer:
        driver, type, to = self._driver, matrix.type, start
        (lanes, offsets), blocks = origins(type), matrix.shape[-1] // type.block_size
        order = lanes * np.int32(blocks * type.block_bytes) + offsets
        for part in _whole_panels(matrix, min(_PART_BYTES, driver.features.max_binding // 2)):
            with driver.session():
                staging = self._stage(order.nbytes + part.size)
                rows = staging.plus(order.nbytes)
                driver.upload(staging, order)
                driver.upload(rows, part)
                sizes = {"blocks": blocks, "block_bytes": type.block_bytes}
                out = to._replace(nbytes=part.size)
                step = repack.for_each(part.size // 4, MIN_THREADS, rows=rows, order=staging, out=out, **sizes)
                self._library.plan([step])()
            to = to.plus(part.size)
        return GpuPanels(driver, start, matrix.shape, type)

    def _stage(self, nbytes: int) -> Pointer:
        if self._staging is None or self._staging[1] < nbytes:
            self._staging = self._driver.allocate(nbytes), nbytes
        return self._staging[0]
