"""The graph pass that gives the CPU its own, larger nodes. None of them changes a bit of the result."""

from dataclasses import dataclass, replace

from pyllama.backends.cpu.isa import Isa
from pyllama.backends.cpu.specs import (
    ATTENTION_CHUNK,
    GATES,
    SPAN,
    TASKS_PER_THREAD,
    Activations,
    Heads,
    activations_for,
)
from pyllama.ggml import ops
from pyllama.ggml.graph import Graph
from pyllama.ggml.quants import FORMATS, Quant
from pyllama.ggml.tensor import Add, Op, Tensor
from pyllama.ggml.types import GgmlType, ceil_div


@dataclass(frozen=True)
class Quantize(Op):
    """Rows to 8-bit spans. With `norm`, the sources are the norm's, and its result is never stored."""

    form: Activations
    norm: ops.Norm | None


@dataclass(frozen=True)
class Product(Op):
    """A matmul and what follows it.

    The sources are the activations, the matrix, any experts, and then either a second matrix (`gate(first) * second`)
    or the bias and the residual, where present.
    """

    gate: ops.Activation | None = None
    bias: bool = False
    residual: bool = False
    by_expert: bool = False


_BARE_PAIRS = ([Product()] * 2, [Product(by_expert=True)] * 2)


@dataclass(frozen=True)
class AttendChunks(ops.Attention):
    """Attention's first step, where heads alone are too few to share out: a partial for each row and chunk."""


@dataclass(frozen=True)
class MergeChunks(ops.Attention):
    """Its second step. The last source is the first's result."""


def _along_the_context(node: Tensor, op: ops.Attention, threads: int) -> Tensor:
    queries, keys, values, tables, *_ = node.sources
    (tokens, heads, width), slots = queries.shape, ceil_div(tables.shape[1] * ops.PAGE_CELLS, ATTENTION_CHUNK)
    if threads == 1 or slots <= 2 or tokens * keys.shape[1] >= TASKS_PER_THREAD * threads:
        return node
    shape = (tokens * heads * slots, Heads(width, values.shape[3]).partial_bytes)
    partials = Tensor(shape, GgmlType.I8, AttendChunks(**vars(op)), node.sources)
    return Tensor(node.shape, node.type, MergeChunks(**vars(op)), (*node.sources, partials))


class _Fuser:
    def __init__(self, graph: Graph, isa: Isa, threads: int) -> None:
        self._isa, self._threads, self._uses = isa, threads, graph.uses()
        self._quantized: dict[tuple[Tensor, Activations], Tensor] = {}

    def __call__(self, old: Tensor, node: Tensor) -> Tensor:
        if isinstance(node.op, ops.Matmul):
            x, matrix, *experts = node.sources
            sources = (self._activations(x, matrix), matrix, *experts)
            return Tensor(node.shape, node.type, Product(by_expert=bool(experts)), sources)
        if isinstance(node.op, ops.Attention):
            return _along_the_context(node, node.op, self._threads)
        if not isinstance(node.op, Add | ops.Activate):
            return node
        # A product can absorb only its sole reader.
        products = [
            new.op if isinstance(new.op, Product) and not new.op.gate and self._uses[was] == 1 else None
            for was, new in zip(old.sources, node.sources, strict=True)
        ]
        if isinstance(node.op, Add):
            for op, product, term in zip(products, node.sources, node.sources[::-1], strict=True):
                is_bias = term.shape != node.shape
                fits = product.shape == node.shape and term.shape in (node.shape, node.shape[-1:])
                if op and fits and not op.residual and not (is_bias and op.bias):
                    grown = replace(op, bias=True) if is_bias else replace(op, residual=True)
                    return Tensor(node.shape, node.type, grown, (*product.sources, term))
        elif products in _BARE_PAIRS and node.op.function in GATES:
            (x, first, *experts), (other_x, second, *others) = (source.sources for source in node.sources)
            alike = (first.shape, first.type, type(first.base.buffer)) == (
                second.shape,
                second.type,
                type(second.base.buffer),
            )
            if x is other_x and experts == others and alike:
                gated = Product(gate=node.op.function, by_expert=bool(experts))
                return Tensor(node.shape, node.type, gated, (x, first, *experts, second))
        return node

    def _activations(self, x: Tensor, matrix: Tensor) -> Tensor:
        described = FORMATS[matrix.type]
        if not isinstance(described, Quant):
            return x
        form = activations_for(described, self._isa)
        if (x, form) not in self._quantized:
            shape = (x.shape[0], x.shape[1] // SPAN * form.span_bytes)
            norm = x.op if isinstance(x.op, ops.Norm) else None
            self._quantized[x, form] = Tensor(shape, GgmlType.I8, Quantize(form, norm), x.sources if norm else (x,))
        return self._quantized[x, form]


def fuse(graph: Graph, isa: Isa, threads: int) -> Graph:
    return graph.rewrite(_Fuser(graph, isa, threads))
