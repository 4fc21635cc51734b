"""A graph that is compiled a segment at a time. What crosses between segments passes through this process's memory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pyllama.ggml.backend import Backend, Program, QueuedProgram, VaryingProgram
from pyllama.ggml.extent import Counts
from pyllama.ggml.graph import Feeds, Graph, OutputIndices, checked_feed, with_sources
from pyllama.ggml.scheduling.segments import Segment, divide, portable, written
from pyllama.ggml.tensor import Alias, Input, Reshape, Tensor
from pyllama.ggml.types import Array, Shape
from pyllama.ggml.varying import compile_varying

log = logging.getLogger(__name__)

Copies = dict[tuple[Backend, Tensor], Tensor]  # of the weights that were needed on a second backend


class _CompiledSegment(NamedTuple):
    program: VaryingProgram
    has_effects: bool
    takes: list[Tensor]
    gives: list[Tensor]  # what its results are fed as


def _inside(tensor: Tensor, local: dict[Tensor, Tensor], crossing: Mapping[Tensor, Tensor]) -> Tensor:
    """What stands for a tensor in a segment. A closure would refer to itself, and so delay freeing the weights."""
    if tensor not in local:
        if isinstance(tensor.op, Alias):  # a reshape, or state that an earlier segment wrote
            local[tensor] = _inside(tensor.sources[0], local, crossing).reshape(*tensor.shape)
        elif tensor in crossing:
            local[tensor] = crossing[tensor]
        else:
            local[tensor] = with_sources(tensor, tuple([_inside(one, local, crossing) for one in tensor.sources]))
    return local[tensor]


def _cut_out(segment: Segment, crossing: Mapping[Tensor, Tensor]) -> tuple[Graph, list[Tensor]]:
    """The segment as a graph, and its outputs as inputs. `crossing` has the input that stands for each such node."""
    local: dict[Tensor, Tensor] = {}
    for node in segment.nodes:
        local[node] = with_sources(node, tuple([_inside(source, local, crossing) for source in node.sources]))
    gives = [node for node in segment.nodes if node in crossing]
    effects = [local[node] for node in segment.nodes if written(node)]
    return Graph([local[node] for node in gives], effects), [crossing[node] for node in gives]


def _held(graph: Graph, backend: Backend, constants: set[Tensor], copies: Copies) -> Graph:
    """The same graph, over copies of the stored tensors that the backend cannot read."""
    foreign = [tensor for tensor in graph.tensors if tensor.buffer and not backend.holds(tensor.buffer)]
    if not foreign:
        return graph
    own = {tensor: copies[backend, tensor] for tensor in foreign if (backend, tensor) in copies}
    new = [tensor for tensor in foreign if tensor not in own]
    for tensor, copy in zip(new, backend.load(new) if new else (), strict=True):
        own[tensor] = replace(copy, shape=tensor.shape, limit=tensor.limit)
        if tensor not in constants:
            log.debug("%s is also needed on %s, and is copied there", tensor, backend.name)
            copies[backend, tensor] = own[tensor]
    return graph.rewrite(lambda _, node: with_sources(node, tuple([own.get(s, s) for s in node.sources])))


def compile_across(graph: Graph, backends: Sequence[Backend], copies: Copies) -> VaryingProgram:
    first, constants = backends[0], portable(graph)
    lacks = {tensor for tensor in graph.tensors if tensor.buffer and not first.holds(tensor.buffer)}
    if lacks <= constants and lacks.isdisjoint(output.base for output in graph.outputs):
        working = (node for node in graph.nodes if not isinstance(node.op, Reshape))
        if all(map(first.supports, working)):
            return compile_varying(first, _held(graph, first, constants, copies))
    return _SplitGraph(graph, divide(graph, backends), constants, copies)


class _SplitGraph:
    def __init__(self, graph: Graph, segments: list[Segment], constants: set[Tensor], copies: Copies) -> None:
        run_of = {node: at for at, segment in enumerate(segments) for node in segment.nodes}
        read = [s.base for node, at in run_of.items() for s in node.sources if run_of.get(s.base, at) != at]
        read += [output.base for output in graph.outputs if output.base in run_of]
        crossing = {node: Tensor(node.shape, node.type, Input(), name=node.name, limit=node.limit) for node in read}
        self._graph, self._crossing = graph, crossing
        self._parts = []
        for segment in segments:
            part, gives = _cut_out(segment, crossing)
            program = compile_varying(segment.backend, _held(part, segment.backend, constants, copies))
            self._parts.append(_CompiledSegment(program, bool(part.effects), part.inputs, gives))

    def at(self, counts: Counts, outputs: OutputIndices = None) -> Program:
        results = [(self._crossing.get(one.base, one.base), one) for one in self._graph.selected(outputs)]
        needed, parts = {tensor for tensor, _ in results}, []
        for part in reversed(self._parts):
            indices = tuple([at for at, tensor in enumerate(part.gives) if tensor in needed])
            if indices or part.has_effects:
                needed.update(part.takes)
                parts.append((part.program.at(counts, indices), [part.gives[at] for at in indices]))
        sized = [(tensor, tensor.at(counts), output.at(counts).shape) for tensor, output in results]
        return _SplitProgram(parts[::-1], sized, set(self._crossing.values()))


class _SplitProgram(NamedTuple):
    parts: list[tuple[Program, list[Tensor]]]  # each with what its results are fed as
    results: list[tuple[Tensor, Tensor, Shape]]  # what each is fed as, that at these counts, and its own shape
    fresh: set[Tensor]  # the values that nobody else holds

    def run(self, feeds: Feeds) -> list[Array]:
        values = dict(feeds)
        for program, gives in self.parts:
            made = program.start(values) if isinstance(program, QueuedProgram) else program.run(values)
            values.update(zip(gives, made, strict=True))
        results, unused = [], self.fresh.copy()
        for tensor, sized, shape in self.results:
            value = sized.numpy() if tensor.buffer else checked_feed(tensor, values, sized)
            results.append((value if tensor in unused else value.copy()).reshape(shape))
            unused.discard(tensor)
        return results
