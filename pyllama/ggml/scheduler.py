"""Runs one graph on several backends, copying tensors where it crosses from one to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from pyllama.errors import UnsupportedError
from pyllama.ggml.backend import Backend, Program
from pyllama.ggml.graph import Feeds, Graph, checked_feed, with_sources
from pyllama.ggml.scan_ops import Scan
from pyllama.ggml.tensor import Alias, Input, Reshape, Tensor, placeholder
from pyllama.ggml.types import Array, Floats


@dataclass(frozen=True)
class _Segment:
    program: Program
    takes: dict[Tensor, Tensor]  # its input, and the tensor of the whole graph that feeds it
    gives: list[Tensor]


class _SplitProgram:
    def __init__(self, graph: Graph, segments: list[_Segment]) -> None:
        self._graph, self._segments = graph, segments

    def run(self, feeds: Feeds) -> list[Floats]:
        values: dict[Tensor, Array] = {tensor: checked_feed(tensor, feeds) for tensor in self._graph.inputs}
        for segment in self._segments:
            results = segment.program.run({inner: values[outer] for inner, outer in segment.takes.items()})
            values.update(zip(segment.gives, results, strict=True))
        bases = [(output.shape, output.base) for output in self._graph.outputs]
        return [(base.numpy() if base.buffer else values[base]).reshape(shape).copy() for shape, base in bases]


def _working(graph: Graph) -> list[Tensor]:
    return [node for node in graph.nodes if not isinstance(node.op, Reshape)]


def _written(node: Tensor) -> Tensor | None:
    """The stored tensor that a working node changes."""
    return node.sources[-3].base if isinstance(node.op, Scan) else node.base if isinstance(node.op, Alias) else None


class Scheduler:
    """`backends` are in order of preference. The last one takes what the others cannot."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = list(backends)
        self._copies: dict[tuple[Backend, Tensor], Tensor] = {}

    def compile(self, graph: Graph) -> Program:
        first = self.backends[0]
        if all(first.holds(t.buffer) for t in graph.tensors if t.buffer) and all(map(first.supports, _working(graph))):
            return first.compile(graph)
        homes = self.place(graph)
        runs = [(backend, list(nodes)) for backend, nodes in groupby(homes, homes.__getitem__)]
        run_of = {node: index for index, (_, nodes) in enumerate(runs) for node in nodes}
        crossing = {s.base for node, at in run_of.items() for s in node.sources if run_of.get(s.base, at) != at}
        crossing.update(output.base for output in graph.outputs)
        return _SplitProgram(graph, [self._segment(backend, nodes, crossing) for backend, nodes in runs])

    def place(self, graph: Graph) -> dict[Tensor, Backend]:
        """A node runs where its stored sources are. One that has none stays with what it reads."""
        homes: dict[Tensor, Backend] = {}
        for node in _working(graph):
            buffers = [source.base.buffer for source in node.sources if source.base.buffer]
            nearby = [] if buffers else [homes[source.base] for source in node.sources if source.base in homes]
            able = (b for b in nearby + self.backends if b.supports(node) and all(map(b.holds, buffers)))
            home = homes[node] = next(able, self.backends[-1])
            if not home.supports(node) or ((written := _written(node)) and not home.holds(written.storage)):
                raise UnsupportedError(f"no backend can compute {node} from {node.sources}")
        return homes

    def _segment(self, backend: Backend, nodes: list[Tensor], crossing: set[Tensor]) -> _Segment:
        local: dict[Tensor, Tensor] = {}
        takes: dict[Tensor, Tensor] = {}

        def inside(tensor: Tensor) -> Tensor:
            if tensor not in local:
                if isinstance(tensor.op, Alias):  # a reshape, or state that an earlier segment wrote
                    local[tensor] = inside(tensor.sources[0]).reshape(*tensor.shape)
                elif tensor.buffer:
                    local[tensor] = tensor if backend.holds(tensor.buffer) else self._copy(backend, tensor)
                else:
                    local[tensor] = tensor if isinstance(tensor.op, Input) else placeholder(tensor.shape)
                    takes[local[tensor]] = tensor
            return local[tensor]

        for node in nodes:
            local[node] = with_sources(node, tuple(map(inside, node.sources)))
        gives = [node for node in nodes if node in crossing]
        effects = [local[node] for node in nodes if _written(node)]
        return _Segment(backend.compile(Graph([local[node] for node in gives], effects)), takes, gives)

    def _copy(self, backend: Backend, tensor: Tensor) -> Tensor:
        if (backend, tensor) not in self._copies:
            [self._copies[backend, tensor]] = backend.load([tensor])
        return self._copies[backend, tensor]
