"""The graph pass that joins a matmul with the rounding before it and with what follows it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from pyllama.ggml import ops
from pyllama.ggml.graph import Graph
from pyllama.ggml.quants import FORMATS, Quant
from pyllama.ggml.tensor import Add, Op, Tensor
from pyllama.ggml.types import GgmlType


class SpanForm(Hashable, Protocol):
    """How a backend keeps a span of 8-bit activations."""

    @property
    def span_bytes(self) -> int: ...


Form = TypeVar("Form", bound=SpanForm)


@dataclass(frozen=True)
class Quantize(Op, Generic[Form]):
    """Rows to 8-bit spans. With `norm`, the sources are the norm's, and its result is never stored."""

    form: Form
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


class ProductFuser:
    """A rule for `Graph.rewrite`. `form_for` gives the activations that a format is multiplied by, if not floats."""

    def __init__(self, graph: Graph, form_for: Callable[[Quant], SpanForm] | None = None) -> None:
        self._form_for, self._uses = form_for, graph.uses()
        self._quantized: dict[tuple[Tensor, SpanForm], Tensor] = {}

    def __call__(self, old: Tensor, node: Tensor) -> Tensor:
        if isinstance(node.op, ops.Matmul):
            x, matrix, *experts = node.sources
            sources = (self._activations(x, matrix), matrix, *experts)
            return Tensor(node.shape, node.type, Product(by_expert=bool(experts)), sources)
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
        elif products in _BARE_PAIRS and node.op.function in ops.GATES:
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
        if not (self._form_for and isinstance(described, Quant)):
            return x
        form = self._form_for(described)
        if (x, form) not in self._quantized:
            shape = (x.shape[0], x.shape[1] // ops.SPAN * form.span_bytes)
            norm = x.op if isinstance(x.op, ops.Norm) else None
            self._quantized[x, form] = Tensor(shape, GgmlType.I8, Quantize(form, norm), x.sources if norm else (x,))
        return self._quantized[x, form]
