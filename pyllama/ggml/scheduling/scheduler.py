"""Runs one graph on several backends, copying tensors where it crosses from one to another."""

from collections.abc import Sequence

from pyllama.ggml.backend import Backend, Program, VaryingProgram
from pyllama.ggml.graph import Graph
from pyllama.ggml.tensor import Reshape, Tensor
from pyllama.ggml.varying import compile_varying, require_fixed_widths


class BackendScheduler:
    """Splits a graph among backends.

    `backends` are in order of preference. The last one takes what the others cannot.

    A node runs where its weights or its state are. If they are apart, the smaller are copied, once for all programs.
    """

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = list(backends)
        self._copies: dict[tuple[Backend, Tensor], Tensor] = {}

    def compile(self, graph: Graph) -> Program:
        return self.compile_varying(graph).at({})

    def compile_varying(self, graph: Graph) -> VaryingProgram:
        """For a graph whose shapes have `Extent`s."""
        require_fixed_widths(graph)
        first, working = self.backends[0], (node for node in graph.nodes if not isinstance(node.op, Reshape))
        if all(first.holds(t.buffer) for t in graph.tensors if t.buffer) and all(map(first.supports, working)):
            return compile_varying(first, graph)
        from pyllama.ggml.scheduling.split_program import compile_across  # a run on the CPU alone starts without it

        return compile_across(graph, self.backends, self._copies)

    def place(self, graph: Graph) -> dict[Tensor, Backend]:
        """Where each node runs, in order. Those that any segment computes for itself are left out."""
        from pyllama.ggml.scheduling.segments import divide

        return {node: segment.backend for segment in divide(graph, self.backends) for node in segment.nodes}
