"""The launches of a fused graph, sorted into classes, so that new counts cost a lowering of each class alone.

Layers repeat, so a thousand launches fall into a few dozen classes, whose members differ only in where their operands
lie. A backend lowers one sample of each class, and copies its steps to the members with their own addresses.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from pyllama.ggml.extent import Counts, signature
from pyllama.ggml.graph import Graph, OutputIndices, producer
from pyllama.ggml.scheduling.allocator import ALIGNMENT, Packing, lay_out
from pyllama.ggml.tensor import Input, Stored, Tensor
from pyllama.ggml.types import round_up
from pyllama.ggml.varying import varies

Group = tuple[Tensor, ...]  # nodes of one level that share a launch
_OPAQUE = Stored()  # the op of a sample's source that is no input: the class does not depend on its own


class Member(NamedTuple):
    nodes: Group
    level: int
    sample: int  # the index of its class
    homes: list[int]  # of its operands: an index of `GraphSchedule.stored`, or beyond those, of a span of the arena


class Sample(NamedTuple):
    """A class's first member at some counts. Its sources have no sources of their own."""

    nodes: Group
    operands: dict[Tensor, int]  # where each of the nodes and their sources is in a member's `homes`


class Sized(NamedTuple):
    samples: list[Sample]
    offsets: list[int]  # of each span of the arena
    sizes: list[int]  # likewise, without padding
    nbytes: int


def _operands(nodes: Group) -> list[Tensor]:
    return [operand for node in nodes for operand in (node, *node.sources)]


class _Class:
    """Makes samples. Operands of one form have one shape, which is worked out once for all classes."""

    def __init__(self, nodes: Group, forms: Mapping[Tensor, int]) -> None:
        self._places = {operand: at for at, operand in enumerate(_operands(nodes))}  # of repeats, any one will do
        self._nodes = [(node, forms[node]) for node in nodes]
        self._sources = [(one, forms[one], _origin(one), one.base.buffer) for one in self._places if one not in nodes]

    def sample(self, forms: Sequence[Tensor]) -> Sample:
        """`forms` has a tensor of each form, at the counts."""
        sized = {}
        for source, form, op, buffer in self._sources:
            like = forms[form]
            sized[source] = Tensor(like.shape, like.type, op, (), buffer, source.name, like.limit)
        for node, form in self._nodes:
            like, sources = forms[form], tuple([sized[source] for source in node.sources])
            sized[node] = Tensor(like.shape, like.type, node.op, sources, None, node.name, like.limit)
        operands = {sized[operand]: at for operand, at in self._places.items()}
        return Sample(tuple([sized[node] for node, _ in self._nodes]), operands)


class GraphSchedule:
    """A graph's launches in order, and where its temporaries lie.

    `grouped` divides a level into launches. `guard` leaves that many spare bytes after each temporary.
    """

    def __init__(
        self,
        graph: Graph,
        guard: int = 0,
        alignment: int = ALIGNMENT,
        grouped: Callable[[list[Tensor]], Sequence[Group]] | None = None,
    ) -> None:
        self.graph, self._guard, levels = graph, guard, graph.levels()
        self._alignment = alignment
        self.stored = [tensor for tensor in graph.tensors if tensor.buffer]
        self._homes = {tensor: at for at, tensor in enumerate(self.stored)}
        self._classes: list[_Class] = []
        self._owners: list[tuple[int, int]] = []  # for each span after the inputs', a class and which of its nodes
        layout = lay_out(graph, levels, guard)
        spans: list[tuple[int, int]] = []

        def new_span(tensor: Tensor) -> int:
            spans.append((start := layout.offsets[tensor], start + tensor.nbytes))
            return len(self.stored) + len(spans) - 1

        self._homes |= {tensor: new_span(tensor) for tensor in graph.inputs}
        numbers: dict[Hashable, int] = {}
        forms = {one: numbers.setdefault(_form(one), len(numbers)) for one in graph.tensors}
        self._forms = list({form: one for one, form in forms.items()}.values())  # a tensor of each
        self._input_forms = [forms[one] for one in graph.inputs]
        classes: dict[Hashable, int] = {}
        shared: dict[tuple[int, int, int], int] = {}  # layers mostly reuse the same spans
        self.members: list[Member] = []
        for depth, level in enumerate(levels):
            for nodes in grouped(level) if grouped else zip(level):
                operands = _operands(nodes)
                key = (*[(node.op, len(node.sources)) for node in nodes], *map(forms.get, operands))
                sample = classes.setdefault((key, *map(operands.index, operands)), len(classes))
                if sample == len(self._classes):
                    self._classes.append(_Class(nodes, forms))
                for at, node in enumerate(nodes):
                    if node in layout.offsets:
                        if (place := (sample, at, layout.offsets[node])) not in shared:
                            shared[place] = new_span(node)
                            self._owners.append((sample, at))
                        self._homes[node] = shared[place]
                self.members.append(Member(nodes, depth, sample, [self._homes[one.base] for one in operands]))
        self._packing = Packing(spans)

    def members_for(self, outputs: OutputIndices) -> list[Member]:
        """Those that the graph's effects and these outputs need. A launch runs whole, or not at all."""
        if outputs is None:
            return self.members
        needed, kept = set(map(producer, (*self.graph.effects, *self.graph.selected(outputs)))), []
        for member in reversed(self.members):
            if not needed.isdisjoint(member.nodes):
                kept.append(member)
                needed.update([producer(source) for node in member.nodes for source in node.sources])
        return kept[::-1]

    def at(self, counts: Counts, nbytes_of: Callable[[Tensor], int] = lambda node: node.nbytes) -> Sized:
        """`nbytes_of` gives the memory that a sample's node needs."""
        forms = [one.at(counts) if varies(one) else one for one in self._forms]
        samples = [one.sample(forms) for one in self._classes]
        of_nodes = [[int(nbytes_of(node)) for node in sample.nodes] for sample in samples]
        sizes = [forms[form].nbytes for form in self._input_forms]
        sizes += [of_nodes[sample][at] for sample, at in self._owners]
        offsets, nbytes = self._packing.pack([round_up(size + self._guard, self._alignment) for size in sizes])
        return Sized(samples, offsets, sizes, nbytes)

    def offset(self, temporary: Tensor, offsets: Sequence[int]) -> int:
        """Its place in the arena, given `Sized.offsets`."""
        return offsets[self._homes[temporary.base] - len(self.stored)]

    def offsets_by_tensor(self, offsets: Sequence[int]) -> dict[Tensor, int]:
        return {tensor: self.offset(tensor, offsets) for tensor in self._homes if not tensor.buffer}


def _origin(tensor: Tensor) -> Input | Stored:
    return op if isinstance(op := tensor.base.op, Input) else _OPAQUE


def _form(tensor: Tensor) -> tuple[object, ...]:
    """All that a lowering may know of an operand."""
    buffer = tensor.base.buffer
    kind = type(_origin(tensor)), type(buffer), buffer and buffer.writable
    return signature((*tensor.shape, tensor.limit)), tensor.type, *kind
