"""Graphs whose shapes have `Extent`s: checking them, resizing them, and running them on any backend."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pyllama.errors import ArgumentError
from pyllama.ggml.backend import Backend, Program, VaryingBackend, VaryingProgram
from pyllama.ggml.extent import Counts, Extent
from pyllama.ggml.graph import Feeds, Graph, OutputIndices
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Floats, GgmlType


def varies(tensor: Tensor) -> bool:
    return Extent in map(type, (*tensor.shape, tensor.limit))


def require_fixed_widths(graph: Graph) -> None:
    """Only the number of a tensor's rows may vary, unless it holds indices. The ops' own checks cover the rest."""
    for tensor in graph.tensors:
        if tensor.type != GgmlType.I32 and Extent in map(type, tensor.shape[1:] or tensor.shape):
            raise ArgumentError(f"the width of {tensor} varies, but only its rows may")


def resize(tensors: Iterable[Tensor], counts: Counts) -> dict[Tensor, Tensor]:
    """What stands for each of a graph's tensors at these counts. Sources must come before their readers."""
    sized: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        is_fixed = not (tensor.sources or varies(tensor))
        sized[tensor] = tensor if is_fixed else tensor.at(counts, tuple([sized[one] for one in tensor.sources]))
    return sized


def resized_feeds(feeds: Feeds, sized: Mapping[Tensor, Tensor]) -> Feeds:
    return {sized[tensor]: value for tensor, value in feeds.items() if tensor in sized}


class _Resized(NamedTuple):
    program: Program
    inputs: dict[Tensor, Tensor]

    def run(self, feeds: Feeds) -> list[Floats]:
        return self.program.run(resized_feeds(feeds, self.inputs))


class _Recompiling(NamedTuple):
    backend: Backend
    graph: Graph

    def at(self, counts: Counts, outputs: OutputIndices = None) -> Program:
        graph, sized = self.graph, resize(self.graph.tensors, counts)
        results = [sized[output] for output in graph.selected(outputs)]
        program = self.backend.compile(Graph(results, [sized[effect] for effect in graph.effects]))
        return _Resized(program, {tensor: sized[tensor] for tensor in graph.inputs})


def compile_varying(backend: Backend, graph: Graph) -> VaryingProgram:
    return backend.compile_varying(graph) if isinstance(backend, VaryingBackend) else _Recompiling(backend, graph)
