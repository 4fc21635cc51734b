"""Divides a graph into as few runs of nodes as its stored tensors allow, each for one backend."""

from collections.abc import Sequence
from typing import NamedTuple

from pyllama.errors import UnsupportedError
from pyllama.ggml.backend import Backend
from pyllama.ggml.graph import Graph, producer
from pyllama.ggml.ops.candidate_ops import TopCandidates
from pyllama.ggml.ops.scan_ops import Scan
from pyllama.ggml.tensor import Alias, Constant, Reshape, Tensor
from pyllama.ggml.types import GgmlType
from pyllama.ggml.varying import varies

_LARGEST_PORTABLE = 1 << 20  # bytes; a larger constant counts as a weight, unless it holds indices or rows for tokens


class Segment(NamedTuple):
    backend: Backend
    nodes: list[Tensor]


def written(node: Tensor) -> Tensor | None:
    """The stored tensor that a node changes."""
    if isinstance(node.op, Scan):
        return node.sources[-3].base
    return node.base if isinstance(node.op, Alias) and not isinstance(node.op, Reshape) else None


def portable(graph: Graph) -> set[Tensor]:
    """The constants that are copied to wherever they are read."""
    constants = (tensor for tensor in graph.tensors if isinstance(tensor.op, Constant))
    small = {one for one in constants if one.nbytes <= _LARGEST_PORTABLE or one.type == GgmlType.I32 or varies(one)}
    return small.difference(map(written, graph.nodes))


def _choices(graph: Graph, backends: Sequence[Backend]) -> dict[Tensor, list[Backend]]:
    """The backends that may run each node. One that follows from inputs and constants alone is left out."""
    constants, states = portable(graph), set(map(written, graph.nodes))
    states |= {node.sources[1] for node in graph.nodes if isinstance(node.op, TopCandidates)}  # written only if wanted
    results = set(map(producer, graph.outputs))
    choices: dict[Tensor, list[Backend]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Reshape):
            continue
        able = [backend for backend in backends if backend.supports(node)]
        stored = [source.base for source in node.sources if source.base.buffer and source.base not in constants]
        if stored:
            able = [b for b in able if all(b.holds(tensor.storage) for tensor in stored if tensor in states)]
            holders = [b for b in able if all(b.holds(tensor.storage) for tensor in stored)]
            largest = max(stored, key=lambda tensor: tensor.nbytes)
            able = holders[:1] or [b for b in able if b.holds(largest.storage)][:1] or able[-1:]
        if not able:
            raise UnsupportedError(f"no backend can compute {node} from {node.sources}")
        is_local = len(able) == len(backends) and not any(producer(source) in choices for source in node.sources)
        if stored or node in results or not is_local:
            choices[node] = able
    return choices


def divide(graph: Graph, backends: Sequence[Backend]) -> list[Segment]:
    """A backend goes on until nothing is ready that it may run. Then the earliest waiting node chooses the next."""
    choices = _choices(graph, backends)
    needs = {node: {source for source in map(producer, node.sources) if source in choices} for node in choices}
    readers: dict[Tensor, list[Tensor]] = {node: [] for node in choices}
    for node, sources in needs.items():
        for source in sources:
            readers[source].append(node)
    order = {node: at for at, node in enumerate(choices)}
    missing = {node: len(sources) for node, sources in needs.items()}
    waiting = [node for node in choices if not missing[node]]
    runs: list[Backend] = []
    run_of: dict[Tensor, int] = {}
    while waiting:
        runs.append(choices[min(waiting, key=order.__getitem__)][0])
        ready, waiting = waiting, []
        while ready:
            if runs[-1] not in choices[node := ready.pop()]:
                waiting.append(node)
                continue
            run_of[node] = len(runs) - 1
            for reader in readers[node]:
                missing[reader] -= 1
                if not missing[reader]:
                    ready.append(reader)

    # A node that is larger than what it reads, such as the rows for each expert, is made where it is needed.
    for node in reversed(choices):
        later = {run_of[reader] for reader in readers[node]}
        can_move = len(later) == 1 and runs[min(later)] in choices[node]
        if can_move and len(choices[node]) > 1 and node.nbytes > sum(source.nbytes for source in needs[node]):
            run_of[node] = min(later)
    segments = [Segment(backend, []) for backend in runs]
    for node in choices:
        segments[run_of[node]].nodes.append(node)
    return [segment for segment in segments if segment.nodes]
