"""A graph as JSON. A stored tensor is named by the number of its buffer, and an op by its class and its fields."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cache
from typing import Any

from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType, Graph, Tensor, ops, tensor
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.extent import Extent
from pyllama.ggml.ops import attention_ops, candidate_ops, expert_ops, pooling_ops, scan_ops, stream_ops
from pyllama.ggml.tensor import Op

_MODULES = (attention_ops, candidate_ops, expert_ops, ops, pooling_ops, scan_ops, stream_ops, tensor)


@cache
def known_ops() -> dict[str, type[Op]]:
    classes = (value for module in _MODULES for value in vars(module).values() if isinstance(value, type))
    return {kind.__name__: kind for kind in classes if issubclass(kind, Op)}


def _described(extent: int) -> int | list[Any]:
    return [int(extent), extent.axes, extent.factor] if isinstance(extent, Extent) else extent


def describe(graph: Graph, number_of: Callable[[Buffer], int]) -> dict[str, Any]:
    place = {one: at for at, one in enumerate(graph.tensors)}

    def row(one: Tensor) -> list[Any]:
        if known_ops().get(name := type(one.op).__name__) is not type(one.op):
            raise UnsupportedError(f"the op {name} cannot be sent to another rank")
        parameters = [getattr(one.op, field.name) for field in fields(one.op)]
        sources, buffer = [place[source] for source in one.sources], number_of(one.buffer) if one.buffer else None
        extents = [*map(_described, one.shape), _described(one.limit)]
        return [extents, int(one.type), name, parameters, sources, buffer, one.name]

    return {
        "tensors": [row(one) for one in graph.tensors],
        "outputs": [place[one] for one in graph.outputs],
        "effects": [place[one] for one in graph.effects],
    }


def _parameters(kind: type[Op], values: list[Any]) -> Iterator[Any]:
    """JSON makes a list of a named tuple."""
    for field, value in zip(fields(kind), values, strict=True):
        yield field.type(*value) if isinstance(value, list) and isinstance(field.type, type) else value


def rebuild(description: dict[str, Any], buffer_of: Callable[[int], Buffer]) -> Graph:
    """Its inputs are in the order of the original's."""
    made: list[Tensor] = []
    for extents, type, op_name, values, sources, number, name in description["tensors"]:
        *shape, limit = (Extent(one[0], tuple(one[1]), one[2]) if isinstance(one, list) else one for one in extents)
        kind, buffer = known_ops()[op_name], None if number is None else buffer_of(number)
        op = kind(*_parameters(kind, values))
        made.append(Tensor(tuple(shape), GgmlType(type), op, tuple([made[at] for at in sources]), buffer, name, limit))
    return Graph([made[at] for at in description["outputs"]], [made[at] for at in description["effects"]])
