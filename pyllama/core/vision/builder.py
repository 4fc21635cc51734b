"""Builds the graph that encodes one tile. Projector modules are written against this."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import add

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
        return (self.under(f"v.blk.{layer}") for layer in range(count))

    def under(self, prefix: str) -> Layer:
        return Layer(self._tensors, f"{prefix}.")

    def __getitem__(self, name: str) -> Parameter:
        """A weight outside the layers, with any bias, such as `g["mm.0"]`."""
        parameter: Parameter = getattr(self.weights, name)
        return parameter

    def linear(self, x: Tensor, parameter: Parameter) -> Tensor:
        """With any bounds that the file has for the matrix's input and output."""
        name = parameter.weight.name.removesuffix("weight")
        y = ops.affine(ops.matmul(self._clamped(x, f"{name}input"), parameter.weight), parameter.factor)
        return self._clamped(y + parameter.bias if parameter.bias else y, f"{name}output")

    def _clamped(self, x: Tensor, name: str) -> Tensor:
        low, high = (self._tensors.get(f"{name}_{end}") for end in ("min", "max"))
        return ops.affine(x, 1, 0, low.numpy().item() if low else -math.inf, high.numpy().item() if high else math.inf)

    def loaded(self, values: Array) -> Tensor:
        """A constant beside the weights. A large one that was not would draw its work to the CPU."""
        return next(self._backend.load([constant(np.ascontiguousarray(values, np.float32))]))

    def plain_norm(self, x: Tensor, epsilon: float) -> Tensor:
        """An RMS norm without weights."""
        return ops.rms_norm(x, constant(np.ones(x.shape[-1], np.float32)), epsilon)

    def resized(self, table: Tensor, shares: Callable[[int, int], Array]) -> Tensor:
        """A square table of positions, with a row for each patch. `shares(count, side)` interpolates along an axis."""
        side = math.isqrt(table.shape[0])
        by_row, by_column = (shares(count, side).astype(np.float32) for count in self.grid)
        rows = (by_row @ table.numpy().reshape(side, -1)).reshape(self.grid[0], side, -1)
        return self.loaded((by_column @ rows).reshape(-1, table.shape[1]))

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
        """A table for `ops.rope`, from the angles of (tokens, pairs)."""
        return self.loaded(np.stack([np.cos(angles), np.sin(angles)], axis=1))

    def convolved(self, x: Tensor, kernel: Parameter, stride: int = 1) -> Tensor:
        """The convolution of a square of rows, with zeros beyond its edges. The kernel's columns go by tap first."""
        taps = _taps(math.isqrt(x.shape[0]), math.isqrt(kernel.weight.shape[1] // x.shape[1]), stride, None)
        padded = with_row(x, constant(np.zeros(x.shape[1], np.float32)))
        return self.linear(self.take(padded, taps).reshape(len(taps), -1), kernel)

    def depthwise(self, x: Tensor, kernel: Tensor, stride: int = 1, before: int | None = None) -> Tensor:
        """As `convolved`, but of each channel by its own kernel, which is arranged by `by_tap`.

        There are `before` rows of zeros above and to the left; by default the lesser half of all that are needed.
        """
        width, size = x.shape[1], math.isqrt(kernel.size // x.shape[1])
        taps, zeros = _taps(math.isqrt(x.shape[0]), size, stride, before), constant(np.zeros(width, np.float32))
        terms: list[Tensor] = []
        for first in range(0, size**2, size):
            padded = with_row(x, zeros)
            for tap in range(first, first + size):
                terms.append(self.take(padded, taps[:, tap]) * ops.columns(kernel, tap * width, (tap + 1) * width))
            terms = [reduce(add, terms)]
            # The next row of taps waits for this one's sum. Otherwise all would run at once, and take memory at once.
            zeros = ops.affine(self.take(terms[0], np.zeros(1)), 0)
        return terms[0]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, runs: Array | None = None, scale: float = 0.0, stops: Array | None = None
    ) -> Tensor:
        """Each of (tokens, heads, width) sees all, or those of its own run, where `runs` are their lengths in order.

        With `stops`, each sees the tokens before its own stop.
        Layers take turns with one cache: a layer's keys follow from the attention before, so that is done by then.
        """
        tokens, heads, width = k.shape
        pages = ceil_div(tokens, PAGE_CELLS)
        if k.shape not in self._caches:
            keys = self._backend.zeros((pages, heads, width, PAGE_CELLS), GgmlType.F16)
            values = self._backend.zeros((pages, heads, PAGE_CELLS, width), GgmlType.F16)
            cell_ids, tables = self.indices(np.arange(tokens), tokens), index_constant(np.arange(pages)[None], pages)
            self._caches[k.shape] = keys, values, cell_ids, tables
        keys, values, cell_ids, tables = self._caches[k.shape]
        if stops is None:
            stops = np.full(q.shape[0], tokens) if runs is None else np.repeat(np.cumsum(runs), runs)
        first = None if runs is None else self.indices(stops - np.repeat(runs, runs), tokens)
        sees = Visibility(tables, self.indices(np.zeros_like(stops), 1), self.indices(stops - 1, tokens), first)
        keys, values = store_keys(keys, k, cell_ids), store_values(values, v, cell_ids)
        return attention(q, keys, values, sees, scale or width**-0.5)


def with_row(x: Tensor, row: Tensor) -> Tensor:
    """With one more row at the end."""
    return ops.concat(x.reshape(1, -1), row.reshape(1, -1)).reshape(-1, x.shape[1])


def _taps(side: int, size: int, stride: int, before: int | None) -> Array:
    """The rows of a square under each place of a kernel: (places, taps). Beyond the edges is the row after its last."""
    padding = max((ceil_div(side, stride) - 1) * stride + size - side, 0)
    before = padding // 2 if before is None else before
    rows = np.arange(side**2, dtype=np.int32).reshape(side, side)
    rows = np.pad(rows, (before, padding - before), constant_values=side**2)
    return np.lib.stride_tricks.sliding_window_view(rows, (size, size))[::stride, ::stride].reshape(-1, size**2)


def squares(grid: tuple[int, int], side: int) -> Array:
    """The patches' numbers, as (rows of squares, columns of squares, side, side)."""
    rows, columns = grid
    return np.arange(rows * columns).reshape(rows // side, side, columns // side, side).swapaxes(1, 2)


def by_tap(kernel: Array) -> Array:
    """A depthwise convolution's kernel, which has its channels first, as one row with the channels last."""
    return kernel.reshape(len(kernel), -1).T.reshape(-1)


def channels_last(matrix: Array, channels: int) -> Array:
    """A convolution's matrix, whose columns go by channel first, for rows that lie side by side."""
    return matrix.reshape(len(matrix), channels, -1).swapaxes(1, 2).reshape(matrix.shape)


def channels_first(values: Array) -> Array:
    """Along the last axis, from pixels of three colours to a plane for each, as `patches` has them."""
    return values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
