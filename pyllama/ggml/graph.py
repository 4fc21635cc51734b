"""The graph: everything that some outputs depend on, in an order that can run."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from pyllama.errors import ArgumentError
from pyllama.ggml.tensor import Input, Reshape, Tensor
from pyllama.ggml.types import NUMPY_TYPES, Array, GgmlType

Feeds = Mapping[Tensor, ArrayLike]
OutputIndices = tuple[int, ...] | None  # the indices of some of a graph's outputs, or None for all


def ancestry(roots: Iterable[Tensor]) -> list[Tensor]:
    """`roots` and all that they depend on, sources first."""
    seen: set[Tensor] = set()
    order: list[Tensor] = []
    stack = [(root, False) for root in reversed(list(roots))]  # no recursion: graphs are thousands deep
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend([(source, False) for source in reversed(tensor.sources) if source not in seen])
    return order


def producer(tensor: Tensor) -> Tensor:
    """The tensor before any reshaping."""
    while isinstance(tensor.op, Reshape):
        tensor = tensor.sources[0]
    return tensor


class Graph:
    """A compute graph. `outputs` are computed and returned. `effects`, such as cache stores, are only computed."""

    def __init__(self, outputs: Sequence[Tensor], effects: Sequence[Tensor] = ()) -> None:
        self.outputs, self.effects = tuple(outputs), tuple(effects)
        for output in self.outputs:
            if output.type not in (GgmlType.F32, GgmlType.I32):
                raise ArgumentError(f"the outputs of a graph must be F32 or I32, unlike {output}")
        self.tensors = ancestry(self.effects + self.outputs)
        self.inputs = [tensor for tensor in self.tensors if isinstance(tensor.op, Input)]
        self.nodes = [tensor for tensor in self.tensors if tensor.sources]

    def selected(self, outputs: OutputIndices) -> Sequence[Tensor]:
        return self.outputs if outputs is None else [self.outputs[at] for at in outputs]

    def levels(self) -> list[list[Tensor]]:
        """The nodes that do work, grouped so that each needs only earlier groups. A group may run at once."""
        depth = dict.fromkeys(self.tensors, 0)
        levels: list[list[Tensor]] = []
        for node in self.nodes:
            depth[node] = ready = max([depth[source] for source in node.sources])
            if not isinstance(node.op, Reshape):
                depth[node] += 1
                if ready == len(levels):
                    levels.append([])
                levels[ready].append(node)
        return levels

    def uses(self) -> Counter[Tensor]:
        """How often each tensor is read, by a node or as a result."""
        return Counter([*(source for node in self.nodes for source in node.sources), *self.outputs, *self.effects])

    def rewrite(self, rule: Callable[[Tensor, Tensor], Tensor]) -> "Graph":
        """A new graph. `rule` gets each node, and that node over rewritten sources, and returns what stands for it."""
        new: dict[Tensor, Tensor] = {}
        for node in self.nodes:
            new[node] = rule(node, with_sources(node, tuple([new.get(source, source) for source in node.sources])))
        return Graph([new.get(t, t) for t in self.outputs], [new.get(t, t) for t in self.effects])


def with_sources(node: Tensor, sources: tuple[Tensor, ...]) -> Tensor:
    if sources == node.sources:
        return node
    return Tensor(node.shape, node.type, node.op, sources, name=node.name, limit=node.limit)


def checked_feed(tensor: Tensor, feeds: Feeds, sized: Tensor | None = None) -> Array:
    """The value given for an input, in its own type. Indices are within their limit.

    `sized` has the input's shape and limit in this run, if they vary.
    """
    if tensor not in feeds:
        raise ArgumentError(f"no value was given for {tensor}")
    given, tensor = feeds[tensor], sized or tensor
    try:
        value = np.asarray(given)
    except ValueError:
        raise ArgumentError(f"{tensor} was given rows of unequal length") from None
    if value.shape != tensor.shape or value.dtype.kind not in ("iu" if tensor.type == GgmlType.I32 else "iuf"):
        raise ArgumentError(f"{tensor} was given an array of {value.dtype} with shape {value.shape}")
    if tensor.type == GgmlType.I32:
        smallest, largest = (value.item(),) * 2 if value.size == 1 else (value.min(), value.max())
        if smallest < 0 or largest >= tensor.limit:
            raise ArgumentError(f"{tensor} takes integers from 0 to {tensor.limit - 1}, not {smallest} to {largest}")
    return value.astype(NUMPY_TYPES[tensor.type], copy=False)
