"""Matrices repacked into panels.

A panel is `lanes` rows, interleaved one field item at a time, so that one vector load reads the same item of each row.
Within a block, items lie in the order in which they are first needed, so that prefetching stays ahead of every read.
The last panel is filled with zero rows. Generation is a quarter to a half faster from panels than from a file's rows.
"""

import numpy as np

from pyllama.backends.cpu.specs import PANEL_FORMATS
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.quants import FORMATS, FileFormat
from pyllama.ggml.quants.codec import TensorBlocks, streaming_items
from pyllama.ggml.quants.packing import converted
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Bytes, round_up


def fits_panels(tensor: Tensor, lanes: int) -> bool:
    """A stack is repacked as one tall matrix, so each of its own must fill whole panels."""
    return tensor.type in FORMATS and (
        len(tensor.shape) == 2 or (len(tensor.shape) == 3 and tensor.shape[1] % lanes == 0)
    )


def panel_nbytes(matrix: Tensor, lanes: int) -> int:
    return round_up(matrix.size // matrix.shape[-1], lanes) * matrix.type.nbytes(matrix.shape[-1])


class PanelBuffer(Buffer):
    def __init__(self, data: Bytes, matrix: Tensor, lanes: int) -> None:
        self.data, self.lanes = data, lanes
        self.address: int = data.ctypes.data
        self._type, self._shape, self._nbytes = matrix.type, matrix.shape, matrix.nbytes

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        """Undo the repacking, of the panels that those bytes are in."""
        lanes, block_bytes = self.lanes, self._type.block_bytes
        start, stop, _ = slice(start, stop).indices(self._nbytes)
        panel_bytes = lanes * self._type.nbytes(self._shape[-1])
        first = start // panel_bytes * panel_bytes
        panels = self.data[first : max(round_up(stop, panel_bytes), first)]
        panels = panels.reshape(-1, self._shape[-1] // self._type.block_size, lanes * block_bytes)
        rows = np.empty((len(panels), lanes, panels.shape[1], block_bytes), np.uint8)
        described, own = PANEL_FORMATS[self._type], FORMATS[self._type]
        for item, (offset, size) in described.items().items():
            at = streaming_items(described)[item][0] * lanes
            items = panels[:, :, at : at + size * lanes].reshape(*panels.shape[:2], lanes, size)
            rows[..., offset : offset + size] = items.swapaxes(1, 2)
        if isinstance(described, FileFormat) and isinstance(own, FileFormat) and described is not own:
            records = TensorBlocks(rows, own).records  # the same memory
            for (field, index), value in converted(TensorBlocks(rows, described), described, own).items():
                records[field][:, index] = value
        return rows.reshape(-1)[start - first : stop - first]
