"""Steps for matmuls, norms and the other ops that treat each row alone."""

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.panels import PanelBuffer
from pyllama.backends.cpu.plan import MIN_TASK, KernelCall, Lowering, Rules
from pyllama.backends.products import Product, Quantize
from pyllama.ggml import ops
from pyllama.ggml.ops.candidate_ops import TopCandidates, checked_rows
from pyllama.ggml.tensor import Add, Mul, Tensor
from pyllama.ggml.types import ceil_div, round_up

_SMALLEST_STREAM = 32 << 10  # bytes of weights; each task starts its streams cold
_STAGING_BYTES = 256 << 10  # unpacked weights should stay in a core's second-level cache


def _weights(matrix: Tensor) -> specs.Weights:
    return specs.Weights(matrix.type, isinstance(matrix.base.buffer, PanelBuffer))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(to: Lowering, node: Tensor, op: Product) -> KernelCall:
    x, matrix, *rest = node.sources
    experts = rest.pop(0) if op.by_expert else None
    (rows, columns), tokens, lanes = matrix.shape[-2:], node.shape[0], to.kernels.isa.lanes
    weights, row_bytes = _weights(matrix), matrix.type.nbytes(columns)
    # A tile takes a panel from each of two streams: the gate's matrices, or else the halves of one.
    pairs = ceil_div(rows, lanes if op.gate else 2 * lanes)
    second_row = 0 if op.gate else pairs * lanes
    second = rest[0] if op.gate else to.address(matrix) + second_row * row_bytes
    staged_pair = 2 * lanes * weights.staged_row_bytes(columns)
    together = max(1, _STAGING_BYTES // staged_pair)
    worthwhile = min(ceil_div(_SMALLEST_STREAM, lanes * row_bytes), ceil_div(pairs, to.threads))
    is_direct = tokens <= weights.max_direct_tokens
    share = min(pairs, to.share(pairs * min(tokens, matrix.shape[0]))) if experts else to.share(pairs)
    per_task = max(share, worthwhile) if is_direct else min(together, share)
    return to.call(
        "matmul.matmul",
        weights,
        ceil_div(pairs, per_task) * (tokens if experts else 1),
        specs.RESULT_BYTES + 2 * lanes * row_bytes + 64 + together * staged_pair,
        first=matrix,
        second=second,
        second_row=second_row,
        rows=rows,
        columns=columns,
        pairs=pairs,
        per_task=per_task,
        x=x,
        x_stride=x.nbytes // tokens,
        tokens=tokens,
        out=node,
        gate=ops.GATES.index(op.gate),
        bias=rest[0] if op.bias else None,
        residual=rest[-1] if op.residual else None,
        experts=experts,
    )


def _norm_or_quantize(to: Lowering, node: Tensor, op: ops.Norm | Quantize[specs.ActivationFormat]) -> KernelCall:
    norm, form = (op, None) if isinstance(op, ops.Norm) else (op.norm, op.form)
    x = _as_rows(node.sources[0])
    weight, bias = (*node.sources[1:], None, None)[:2]
    return to.over_rows(
        "rowwise.transform_rows",
        specs.RowwiseSpec(norm is not None, norm is not None and norm.centered, form),
        x,
        4 * x.shape[1],
        x=x,
        width=x.shape[1],
        out=node,
        out_stride=node.nbytes // x.shape[0],
        weight=weight,
        bias=bias,
        epsilon=norm.epsilon if norm else 0.0,
    )


def _elementwise(to: Lowering, node: Tensor, op: Add | Mul | ops.Activate | ops.Columns) -> KernelCall:
    x, y = node.sources[0], (*node.sources, None)[1]
    function = op.function if isinstance(op, ops.Activate) else None
    width = node.shape[-1]
    by_row = y is not None and y.shape not in (node.shape, (width,))
    return to.over_rows(
        "elementwise.map_rows",
        specs.ElementwiseSpec(function, "add" if isinstance(op, Add) else "mul" if y else None, by_row),
        _as_rows(node),
        x=to.address(x) + (4 * op.start if isinstance(op, ops.Columns) else 0),
        x_stride=4 * x.shape[-1],
        y=y,
        y_stride=4 if by_row else 4 * width if y and y.shape == node.shape else 0,
        width=width,
        out=node,
    )


def _affine(to: Lowering, node: Tensor, op: ops.Affine) -> KernelCall:
    [x] = node.sources
    return to.over_rows("elementwise.affine", None, _as_rows(node), x=x, width=node.shape[-1], out=node, **vars(op))


def _concat(to: Lowering, node: Tensor, op: ops.Concat) -> KernelCall:
    x, y = node.sources
    sizes = {"x_bytes": 4 * x.shape[-1], "y_bytes": 4 * y.shape[-1]}
    return to.over_rows("elementwise.concat", None, _as_rows(node), x=x, y=y, out=node, **sizes)


def _get_rows(to: Lowering, node: Tensor, op: ops.GetRows) -> KernelCall:
    table, indices = node.sources
    return to.over_rows(
        "gather.get_rows", _weights(table), node, table=table, indices=indices, width=node.shape[1], out=node
    )


def _add_column_squares(to: Lowering, node: Tensor, op: ops.AddColumnSquares) -> KernelCall:
    sums, x, which = *node.sources[:2], (*node.sources, None)[2]
    rows, width = x.shape
    per_task = round_up(max(to.share(width), ceil_div(MIN_TASK, rows)), specs.LINE_FLOATS)
    sizes = {"rows": rows, "width": width, "per_task": per_task}
    return to.call("squares.add_column_squares", None, ceil_div(width, per_task), sums=sums, which=which, x=x, **sizes)


def _top_candidates(to: Lowering, node: Tensor, op: TopCandidates) -> KernelCall:
    (x, store), k = checked_rows(node).sources, node.shape[2]
    return to.over_rows(
        "candidates.top_candidates", None, node, 4 * (k + 1), width=x.shape[1], k=k, x=x, kept=store, out=node
    )


RULES: Rules = {
    Product: _product,
    Quantize: _norm_or_quantize,
    ops.Norm: _norm_or_quantize,
    Add: _elementwise,
    Mul: _elementwise,
    ops.Activate: _elementwise,
    ops.Columns: _elementwise,
    ops.Affine: _affine,
    ops.Concat: _concat,
    ops.GetRows: _get_rows,
    ops.AddColumnSquares: _add_column_squares,
    TopCandidates: _top_candidates,
}
