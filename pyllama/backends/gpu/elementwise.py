"""The steps that have a thread for each result."""

from collections.abc import Iterator, Sequence

from pyllama.backends.gpu import windows
from pyllama.backends.gpu.kernels import elementwise, gather
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.panels import goes_in_panels
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml import ops
from pyllama.ggml.ops.expert_ops import ToIndices
from pyllama.ggml.tensor import Add, Mul, Tensor


def combine(node: Tensor, op: Add | Mul, target: Target) -> Step:
    (x, y), multiplies = node.sources, isinstance(op, Mul)
    repeats = 1 if y.shape in (x.shape, x.shape[-1:]) else x.shape[-1]
    return elementwise.combine.for_each(
        node.size, target.features.threads, x=x, y=y, out=node, repeats=repeats, period=y.size, multiplies=multiplies
    )


def affine(node: Tensor, op: ops.Affine, target: Target) -> Step:
    return elementwise.affine.for_each(node.size, target.features.threads, x=node.sources[0], out=node, **vars(op))


def take_columns(node: Tensor, op: ops.Columns | ops.Concat, target: Target) -> Step:
    x, y, start = node.sources[0], node.sources[-1], op.start if isinstance(op, ops.Columns) else 0
    widths = {"width": node.shape[-1], "x_width": x.shape[-1], "y_width": y.shape[-1]}
    return elementwise.take_columns.for_each(
        node.size, target.features.threads, x=x, y=y, out=node, start=start, **widths
    )


def add_column_squares(node: Tensor, op: ops.AddColumnSquares, target: Target) -> Step:
    sums, x, *which = node.sources
    return elementwise.add_column_squares.for_each(
        x.shape[1], MIN_THREADS, sums=sums, x=x, which=which[0] if which else None, rows=x.shape[0]
    )


def activate(node: Tensor, op: ops.Activate, target: Target) -> Step:
    x, times, *_ = *node.sources, None
    return elementwise.activate.for_each(node.size, target.features.threads, x=x, times=times, out=node, **vars(op))


def to_indices(node: Tensor, op: ToIndices, target: Target) -> Step:
    return elementwise.to_indices.for_each(node.size, MIN_THREADS, x=node.sources[0], out=node, limit=node.limit)


def get_rows(nodes: Sequence[Tensor], target: Target) -> Iterator[Step]:
    [node] = nodes
    table, rows = node.sources
    count, own = node.size // ops.SPAN if goes_in_panels(table) else node.size, {"rows": rows, "out": node}
    for part in windows.parts_of(table, target.features.max_binding):
        yield gather.get_rows.for_each(
            count, MIN_THREADS, table=part.of(table), reach=part.reach, columns=table.shape[1], type=table.type, **own
        )
