"""Tensors' bytes in a device's memory."""

import math

import numpy as np

from pyllama.backends.gpu.driver import Driver
from pyllama.backends.gpu.language.kernel import Pointer
from pyllama.backends.gpu.panels import PANEL, origins
from pyllama.errors import ArgumentError
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.types import Bytes, GgmlType, Shape, round_up


class GpuBuffer(Buffer):
    """As in a file."""

    def __init__(self, driver: Driver, pointer: Pointer, nbytes: int, *, writable: bool = False) -> None:
        self.driver, self.pointer, self.nbytes, self.writable = driver, pointer, nbytes, writable

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        start, stop, _ = slice(start, stop).indices(self.nbytes)
        return self._read(start, stop) if start < stop else np.empty(0, np.uint8)

    def _read(self, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        with self.driver.session():
            self.driver.download(data, self.pointer.plus(start))
        return data

    def write(self, start: int, data: Bytes) -> None:
        if not self.writable:
            super().write(start, data)
        if not 0 <= start <= self.nbytes - data.size:
            raise ArgumentError(f"{data.size} bytes from byte {start} do not fit in a buffer of {self.nbytes}")
        if data.size:
            with self.driver.session():
                self.driver.upload(self.pointer.plus(start), np.ascontiguousarray(data))


class GpuPanels(GpuBuffer):
    """A matrix, or a stack of them, as panels.py says."""

    def __init__(self, driver: Driver, pointer: Pointer, shape: Shape, type: GgmlType) -> None:
        super().__init__(driver, pointer, type.nbytes(math.prod(shape)))
        self.shape, self._type = shape, type

    def serves_as(self, shape: Shape) -> bool:
        """Whether the same weights in that shape would have the same panels."""
        rows, own = shape[-2], self.shape[-2]
        return shape[-1] == self.shape[-1] and (rows == own or rows % PANEL == own % PANEL == 0)

    def _read(self, start: int, stop: int) -> Bytes:
        row_bytes, block_bytes = self._type.nbytes(self.shape[-1]), self._type.block_bytes
        matrix, row = np.divmod(np.arange(start // row_bytes, (stop - 1) // row_bytes + 1), self.shape[-2])
        panel, lane = np.divmod(matrix * round_up(self.shape[-2], PANEL) + row, PANEL)
        data = super()._read(int(panel[0]) * PANEL * row_bytes, int(panel[-1] + 1) * PANEL * row_bytes)
        lanes, offsets = origins(self._type)
        blocks = data.reshape(-1, PANEL * block_bytes).take(np.argsort(lanes * block_bytes + offsets), axis=1)
        rows: Bytes = blocks.reshape(-1, row_bytes // block_bytes, PANEL, block_bytes)[panel - panel[0], :, lane]
        return rows.reshape(-1)[start % row_bytes :][: stop - start]
