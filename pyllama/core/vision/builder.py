"""Builds the graph that encodes one tile. Projector modules are written against this."""

from collections.abc import Iterator, Mapping

import numpy as np

from pyllama.core.weights import Layer, Parameter
from pyllama.ggml import Backend, GgmlType, Tensor, constant, ops, placeholder
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Visibility, attention, store_keys, store_values
from pyllama.ggml.tensor import index_constant
from pyllama.ggml.types import Array, ceil_div


class VisionBuilder:
    """The graph builder of an image encoder.

    `patches` has a row for each patch of a `grid` of them, row after row: its channels, each a square of pixels.
    """

    def __init__(self, tensors: Mapping[str, Tensor], backend: Backend, grid: tuple[int, int], patch: int) -> None:
        self._tensors, self._backend = tensors, backend
        self.grid, self.weights = grid, Layer(tensors)
        self.patches = placeholder((grid[0] * grid[1], 3 * patch * patch), "patches")
        self._caches: dict[tuple[int, ...], tuple[Tensor, Tensor, Tensor, Tensor]] = {}
        self._indices: dict[tuple[bytes, int], Tensor] = {}

    def layers(self, count: int) -> Iterator[Layer]:
        return (Layer(self._tensors, f"v.blk.{layer}.") for layer in range(count))

    def __getitem__(self, name: str) -> Parameter:
        """A weight outside the layers, with any bias, such as `g["mm.0"]`."""
        parameter: Parameter = getattr(self.weights, name)
        return parameter

    def linear(self, x: Tensor, parameter: Parameter) -> Tensor:
        y = ops.affine(ops.matmul(x, parameter.weight), parameter.factor)
        return y + parameter.bias if parameter.bias else y

    def indices(self, values: Array, limit: int) -> Tensor:
        values = np.asarray(values, np.int32).reshape(-1)
        if (key := (values.tobytes(), limit)) not in self._indices:
            self._indices[key] = index_constant(values, limit)
        return self._indices[key]

    def take(self, x: Tensor, rows: Array) -> Tensor:
        return ops.get_rows(x, self.indices(rows, x.shape[0]))

    def merged(self, x: Tensor, side: int) -> Tensor:
        """A row for each square of patches: their rows side by side, in reading order."""
        return self.take(x, squares(self.grid, side)).reshape(-1, side * side * x.shape[1])

    def of_patches(self, x: Tensor) -> Tensor:
        """Without the row of a class token."""
        extra = x.shape[0] - self.patches.shape[0]
        return self.take(x, np.arange(extra, x.shape[0])) if extra else x

    def summed(self, x: Tensor, count: int) -> Tensor:
        """Of the `count` equal parts of each row. It goes by halves, so that hundreds take few ops."""
        width = x.shape[1] // count
        while count > 1:
            half, whole = count // 2 * width, x
            x = ops.columns(whole, 0, half) + ops.columns(whole, half, 2 * half)
            if count % 2:
                x = ops.concat(x, ops.columns(whole, 2 * half, count * width))
            count = ceil_div(count, 2)
        return x

    def averaged(self, x: Tensor, groups: Array) -> Tensor:
        """A row for each row of `groups`, which lists rows of `x`."""
        count = groups.shape[1]
        return ops.affine(self.summed(self.take(x, groups).reshape(len(groups), -1), count), 1 / count)

    def rotation(self, angles: Array) -> Tensor:
        """A table for `ops.rope`, from the angles of (tokens, pairs). A large constant would be used on the CPU."""
        table = constant(np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32))
        return next(self._backend.load([table]))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, runs: Array | None = None) -> Tensor:
        """Each of (tokens, heads, width) sees all, or those of its own run, where `runs` are their lengths in order.

        Layers take turns with one cache: a layer's keys follow from the attention before, so that is done by then.
        """
        tokens, heads, width = k.shape
        pages, lengths = ceil_div(tokens, PAGE_CELLS), np.array([tokens]) if runs is None else runs
        if k.shape not in self._caches:
            keys = self._backend.zeros((pages, heads, width, PAGE_CELLS), GgmlType.F16)
            values = self._backend.zeros((pages, heads, PAGE_CELLS, width), GgmlType.F16)
            cell_ids, tables = self.indices(np.arange(tokens), tokens), index_constant(np.arange(pages)[None], pages)
            self._caches[k.shape] = keys, values, cell_ids, tables
        keys, values, cell_ids, tables = self._caches[k.shape]
        stops = np.repeat(np.cumsum(lengths), lengths)
        first = None if runs is None else self.indices(stops - np.repeat(lengths, lengths), tokens)
        sees = Visibility(tables, self.indices(np.zeros(tokens), 1), self.indices(stops - 1, tokens), first)
        return attention(q, store_keys(keys, k, cell_ids), store_values(values, v, cell_ids), sees, width**-0.5)


def squares(grid: tuple[int, int], side: int) -> Array:
    """The patches' numbers, as (rows of squares, columns of squares, side, side)."""
    rows, columns = grid
    return np.arange(rows * columns).reshape(rows // side, side, columns // side, side).swapaxes(1, 2)
