"""The steps that read weights."""

from pyllama.backends.gpu.panels import PANEL, goes_in_panels, matrix_nbytes
from pyllama.backends.gpu.source import Option
from pyllama.backends.gpu.steps import Argument, Call, Step
from pyllama.backends.gpu.tuning import Tuning
from pyllama.backends.products import Product
from pyllama.ggml import ops
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div

_TILE = 64
_BUSY_THREADS = 1 << 17  # enough to keep any card's memory busy


def _reading(name: str, matrix: Tensor, **options: Option) -> Call:
    return (
        Call(name, matrix.type, **options) if goes_in_panels(matrix) else Call(name, None, TYPE=matrix.type, **options)
    )


def _slices(blocks: int, threads: int) -> int:
    """The threads that share a row: as many as have work, until the device is busy without more."""
    slices = 1
    while slices < 16 and 3 * slices <= 2 * blocks and threads * slices < _BUSY_THREADS:
        slices *= 2
    return slices


def product(node: Tensor, op: Product, tuning: Tuning) -> Step:
    x, matrix, *rest = node.sources
    (tokens, rows), columns, in_panels = node.shape, matrix.shape[-1], goes_in_panels(matrix)
    present = {"experts": op.by_expert, "second": op.gate, "bias": op.bias, "residual": op.residual}
    arguments: dict[str, Argument] = {name: rest.pop(0) if is_there else None for name, is_there in present.items()}
    arguments |= {"x": x, "matrix": matrix, "out": node, "tokens": tokens, "rows": rows, "columns": columns}
    arguments["gate"] = ops.GATES.index(op.gate)
    arguments["expert_bytes"] = (
        matrix_nbytes(matrix.shape, matrix.type) if in_panels else matrix.type.nbytes(rows * columns)
    )
    if tokens > tuning.max_untiled and not (op.by_expert and tokens < tuning.min_tiled_run * matrix.shape[0]):
        return _reading("matmul.matmul", matrix).in_groups(ceil_div(tokens, _TILE) * ceil_div(rows, _TILE), **arguments)
    together = 1 if tokens == 1 or op.by_expert else tuning.tokens_together
    batches = ceil_div(tokens, together)
    if not in_panels:
        call = _reading("matvec_plain.matvec", matrix, TOKENS=together, UNROLLED=tuning.unroll or 4)
        return call.in_groups(batches * ceil_div(rows, 8), **arguments)
    slices = tuning.slices or _slices(columns // matrix.type.block_size, batches * rows)
    groups = batches * ceil_div(ceil_div(rows, PANEL) * slices, 256 // PANEL)
    is_small = matrix.type.block_size == ops.SPAN and together == 1  # one such block keeps too few reads in flight
    call = _reading("matvec.matvec", matrix, TOKENS=together, UNROLLED=tuning.unroll or 4 * is_small)
    return call.in_groups(groups, slices=slices, **arguments)


def get_rows(node: Tensor, op: ops.GetRows) -> Step:
    table, rows = node.sources
    count = node.size // ops.SPAN if goes_in_panels(table) else node.size
    return _reading("gather.get_rows", table).for_each(count, table=table, rows=rows, out=node, columns=table.shape[1])
