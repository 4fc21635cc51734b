"""Images that a model reads by cross-attention, as cells of the KV cache.

Such an image is a cell for each patch and then one for its token, all at one position. So a patch is a cell whose
position the next cell has too, and an image is shared, saved, moved and removed as any cells are. A patch has keys and
values in the cross-attention layers, a token has them in the others, and each has zeros elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pyllama.core.memory.pages import Cell
from pyllama.ggml import Tensor, constant, index_input, placeholder
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, PositionBias, Visibility, attention
from pyllama.ggml.types import Array

_HIDDEN = -1e9  # added to a score


class ImageCells(NamedTuple):
    """What a micro-batch's tokens see, if any of their sequences has an image."""

    is_patch: Array  # (tables, cells)
    tables: Array  # without the pages that hold only patches, which self-attention then does not read
    table: Array
    last: Array  # in those tables
    hidden: Array  # `is_patch`, for those tables
    spans: Array  # (2, tokens): the first and last patch that each sees, or -1

    @classmethod
    def of(cls, sequences: Sequence[Sequence[Cell]], tables: Array, table: Array, last: Array) -> ImageCells | None:
        """`sequences` are the cells of each of the tables. The rest are as in `Visibility`."""
        is_patch = np.zeros((len(tables), tables.shape[1] * PAGE_CELLS), bool)
        for row, cells in enumerate(sequences):
            is_patch[row, : len(cells) - 1] = np.diff([cell.position for cell in cells]) == 0
        if not is_patch.any():
            return None
        by_page = is_patch.reshape(*tables.shape, PAGE_CELLS)
        is_skipped = by_page.all(axis=2)
        order = np.arange(len(tables))[:, None], np.argsort(is_skipped, axis=1, kind="stable")
        own_last = last - PAGE_CELLS * is_skipped.cumsum(axis=1)[table, last // PAGE_CELLS]
        hidden = by_page[order].reshape(is_patch.shape)
        return cls(is_patch, tables[order], table, own_last, hidden, _spans(is_patch)[:, table, last])


def _spans(is_patch: Array) -> Array:
    """For each cell, the first and last patch of the latest images before it that have no text between them."""
    before = np.pad(is_patch, ((0, 0), (2, 0)))
    starts = is_patch & ~before[:, 1:-1] & ~before[:, :-2]
    return np.maximum.accumulate(np.where([starts, is_patch], np.arange(is_patch.shape[1]), -1), axis=2)


class ImageInputs:
    """The graph's inputs for `ImageCells`. Cells are hidden by a position bias, to which they are at distance 1."""

    def __init__(self, sees: Visibility) -> None:
        (n_tables, n_pages), each_token = sees.tables.shape, sees.last.shape
        last, *span = (index_input(each_token, sees.last.limit, name) for name in ("last token", "patch", "last patch"))
        self._tables = index_input((n_tables * n_pages,), sees.tables.limit, "page tables of text")
        self._text = Visibility(self._tables.reshape(n_tables, n_pages), sees.table, last)
        self._first_patch, self._patches = span[0], Visibility(sees.tables, sees.table, span[1], span[0])
        self._zeros = index_input(each_token, 1, "origins")
        self._hidden = [
            index_input((n_tables, n_pages * PAGE_CELLS), 2, f"hidden {one}") for one in ("patches", "text")
        ]
        self.has_image = placeholder((*each_token, 1), "has an image")  # 1 or 0

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, scale: float, *, to_patches: bool) -> Tensor:
        """Attention over text alone, or over patches alone. The second means nothing without `has_image`."""
        terms = constant(np.repeat(np.array([[0], [0], [_HIDDEN]], np.float32), q.shape[1], axis=1))
        bias = PositionBias(terms, self._zeros, self._hidden[to_patches])
        return attention(q, keys, values, self._patches if to_patches else self._text, scale, bias=bias)

    def feeds(self, cells: ImageCells) -> dict[Tensor, ArrayLike]:
        first, last = cells.spans.clip(0)
        return {
            self._tables: cells.tables.ravel(),
            self._text.last: cells.last,
            self._first_patch: first,
            self._patches.last: last,
            self._zeros: np.zeros_like(last),
            self._hidden[0]: cells.hidden.astype(np.int32),
            self._hidden[1]: (~cells.is_patch).astype(np.int32),
            self.has_image: (cells.spans[1:].T >= 0).astype(np.float32),
        }
