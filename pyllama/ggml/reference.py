"""What each op means, in plain NumPy. Slow, and the standard for every other backend."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from pyllama.errors import UnsupportedError
from pyllama.ggml import ops
from pyllama.ggml.buffer import Buffer, HostBuffer
from pyllama.ggml.graph import Feeds, Graph, checked_feed
from pyllama.ggml.paged import PagedCache, runs_of
from pyllama.ggml.tensor import Add, Mul, Reshape, Tensor, host_zeros, on_host
from pyllama.ggml.types import Array, Floats, GgmlType, Shape

_ACTIVATIONS: dict[ops.Activation, Callable[[Array], Array]] = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc)(-x / np.sqrt(2)),
    "tanh": np.tanh,
}


def evaluate(node: Tensor, value: Callable[[Tensor], Array]) -> Array:
    """The value of `node`, from those of its sources. Arithmetic is float64."""
    if isinstance(node.op, ops.Attention):
        queries, keys, values, *sees = node.sources
        caches = PagedCache(keys, transposed=True), PagedCache(values, transposed=False)
        return _attention(value(queries).astype(np.float64) * node.op.scale, *caches, *map(value, sees)).astype(
            np.float32
        )
    args = [value(source) for source in node.sources]
    if isinstance(node.op, Reshape):
        return args[0].reshape(node.shape)
    if isinstance(node.op, ops.AddColumnSquares):
        args[0][...] += np.square(args[1], dtype=np.float64).sum(axis=0)
        return args[0]
    return _compute(node, [a.astype(np.float64) if a.dtype == np.float32 else a for a in args]).astype(np.float32)


def _compute(node: Tensor, args: Sequence[Array]) -> Array:
    x, *rest = args
    result: Array
    match node.op:
        case Add():
            result = x + rest[0]
        case Mul():
            result = x * rest[0]
        case ops.Matmul():
            result = x @ rest[0].T
        case ops.GetRows():
            result = x[rest[0]]
        case ops.Columns(start):
            result = x[..., start : start + node.shape[-1]]
        case ops.Activate(function):
            result = _ACTIVATIONS[function](x) * (rest[0] if rest else 1)
        case ops.Norm(epsilon, centered):
            x = x - x.mean(-1, keepdims=True) if centered else x
            result = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * rest[0] + sum(rest[1:])
        case ops.RopeTable(magnitude):
            angles = x[:, None] * rest[0]
            result = magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        case ops.Rope(interleaved):
            result = _rope(x, rest[0], interleaved)
        case _:
            raise UnsupportedError(f"{node} has no reference")
    return result


def _rope(x: Array, table: Array, interleaved: bool) -> Array:
    pairs = table.shape[2]
    cos, sin = table[:, :1], table[:, 1:]
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def _attention(queries: Array, keys: PagedCache, values: PagedCache, tables: Array, table: Array, last: Array) -> Array:
    rows = []
    for query, pages, count in zip(queries, tables[table], last + 1, strict=True):
        page, cell = np.divmod(np.arange(count), ops.PAGE_CELLS)
        seen = runs_of(pages[page] * ops.PAGE_CELLS + cell)
        scores = np.einsum("hgd,chd->hgc", query.reshape(keys.heads, -1, keys.width), keys.read_floats(seen))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        rows.append(np.einsum("hgc,chd->hgd", weights, values.read_floats(seen)).ravel())
    return np.stack(rows)


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, feeds: Feeds) -> list[Floats]:
        values = {tensor: checked_feed(tensor, feeds) for tensor in self._graph.inputs}

        def value(tensor: Tensor) -> Array:
            return values[tensor] if tensor in values else tensor.base.numpy().reshape(tensor.shape)

        for node in self._graph.nodes:
            if isinstance(node.op, ops.StoreCells):
                cache, x, slots = node.sources
                PagedCache(cache, transposed=node.op.transposed).write_floats(runs_of(value(slots)), value(x))
            else:
                values[node] = evaluate(node, value)
        return [value(output).copy() for output in self._graph.outputs]


class ReferenceBackend:
    name = "Reference"

    def load(self, tensors: Sequence[Tensor], matrices: Collection[Tensor] = ()) -> Iterator[Tensor]:
        return map(on_host, tensors)

    def zeros(self, shape: Shape, type: GgmlType) -> Tensor:
        return host_zeros(shape, type)

    def holds(self, buffer: Buffer) -> bool:
        return isinstance(buffer, HostBuffer)

    def supports(self, node: Tensor) -> bool:
        return True

    def compile(self, graph: Graph) -> ReferenceProgram:
        return ReferenceProgram(graph)
