"""How cells lie in a paged cache, and moving them about outside a graph.

A cell's id is `page * PAGE_CELLS + its place in the page`; vLLM calls that its slot.

A head page is one head's part of one page. A cell's row in it is what a GGUF tensor of the cache's type would hold.
In a value cache the rows follow each other. A key cache is transposed: each item of each block (an element, a
scale, or a byte of codes) is followed by the same item of the page's other cells.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyllama.ggml.ops import BELOW_HALF
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, hadamard_size
from pyllama.ggml.quants import dequantize
from pyllama.ggml.tensor import Tensor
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
    """Cells' bytes, as kernels give them too: rounded as ggml rounds, after a Hadamard transform of size `mixed`."""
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


class CellRun(NamedTuple):
    """Neighbouring cells of one page, and where they are in a list of cell ids."""

    page: int
    cells: slice
    listed: slice


def runs_of(cell_ids: Sequence[int] | Array) -> list[CellRun]:
    pages, cells = np.divmod(np.asarray(cell_ids, np.int64), PAGE_CELLS)
    starts = np.flatnonzero((np.diff(pages, prepend=-1) != 0) | (np.diff(cells, prepend=0) != 1)).tolist()
    return [
        CellRun(int(pages[start]), slice(int(cells[start]), int(cells[stop - 1]) + 1), slice(start, stop))
        for start, stop in zip(starts, [*starts[1:], len(pages)], strict=False)
    ]


def _block_dtype(type: GgmlType, cells: int) -> np.dtype[Any]:
    if type.block_size == 1:
        return np.dtype([("element", f"<u{type.block_bytes}", (1, cells))])
    return np.dtype([("scale", "<u2", (1, cells)), ("codes", "u1", (type.block_bytes - 2, cells))])


class PagedCache:
    """The rows of a stored cache. They travel as bytes: (cells, heads, row bytes)."""

    def __init__(self, tensor: Tensor, *, transposed: bool) -> None:
        self.tensor, self.transposed, self._buffer = tensor, transposed, tensor.base.storage
        self.heads, self.width = tensor.shape[1], tensor.shape[2 if transposed else 3]
        self.row_bytes, self.page_bytes = tensor.type.nbytes(self.width), tensor.nbytes // tensor.shape[0]
        self.mixed = hadamard_size(tensor.type, self.width, transposed=transposed)
        self._row_block, self._page_block = _block_dtype(tensor.type, 1), _block_dtype(tensor.type, PAGE_CELLS)

    def read(self, runs: Sequence[CellRun]) -> Bytes:
        rows = np.empty((runs[-1].listed.stop if runs else 0, self.heads, self.row_bytes), np.uint8)
        listed = self._row_fields(rows)
        for run in runs:
            for target, source in zip(listed, self._page_fields(self._page(run.page)), strict=True):
                target[run.listed] = source[run.cells]
        return rows

    def write(self, runs: Sequence[CellRun], rows: Bytes) -> None:
        listed = self._row_fields(rows)
        for run in runs:
            page = self._page(run.page)
            for target, source in zip(self._page_fields(page), listed, strict=True):
                target[run.cells] = source[run.listed]
            self._buffer.write(run.page * self.page_bytes, page)

    def read_floats(self, runs: Sequence[CellRun]) -> Floats:
        """(cells, heads, width)."""
        return decode_cells(self.read(runs), self.tensor.type, self.mixed)

    def write_floats(self, runs: Sequence[CellRun], x: Array) -> None:
        self.write(runs, encode_cells(x, self.tensor.type, self.mixed))

    def fill_page(self, page: int, runs: Sequence[CellRun]) -> None:
        """Copy cells of other pages to the start of `page`."""
        filled = self._page(page)
        targets = self._page_fields(filled)
        for run in runs:
            for target, source in zip(targets, self._page_fields(self._page(run.page)), strict=True):
                target[run.listed] = source[run.cells]
        self._buffer.write(page * self.page_bytes, filled)

    def _page(self, page: int) -> Bytes:
        return self._buffer.read(page * self.page_bytes, (page + 1) * self.page_bytes)

    def _page_fields(self, page: Bytes) -> list[Array]:
        """Views with the cell as their first axis, which match those of `_row_fields`."""
        if not self.transposed:
            return [page.reshape(self.heads, PAGE_CELLS, -1).swapaxes(0, 1)]
        blocks: Array = page.reshape(self.heads, -1).view(self._page_block)
        return [blocks[name].transpose(3, 0, 1, 2) for name in self._page_block.names or ()]

    def _row_fields(self, rows: Bytes) -> list[Array]:
        if not self.transposed:
            return [rows]
        blocks: Array = rows.view(self._row_block)
        return [blocks[name][..., 0] for name in self._row_block.names or ()]
