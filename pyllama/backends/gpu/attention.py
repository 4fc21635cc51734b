"""Attention and cache stores: the nodes that they become, and those nodes' steps."""

import math
from dataclasses import dataclass

from pyllama.backends.gpu.steps import Call, Step
from pyllama.backends.gpu.tuning import Tuning
from pyllama.ggml import ops
from pyllama.ggml.attention_ops import Attention, StoreCells, hadamard_size
from pyllama.ggml.graph import with_sources
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import ceil_div

_STAGED_QUERIES = 5120  # floats; with the rest, a group stays under the 32 KiB that any OpenCL device has
WIDEST_HEAD = _STAGED_QUERIES // 4


@dataclass(frozen=True)
class Hadamard(Op):
    size: int


@dataclass(frozen=True)
class AttendPages(Op):
    """Gives (rows, splits, value width + 2): see attention.c. The sources are those of `whole`."""

    whole: Attention
    rows: int  # that the kernel is compiled for
    tile_rows: int  # that a group takes


class MergePartials(Op):
    """The second source, if there is one, is the sinks."""


def _mixed(x: Tensor, cache: Tensor, *, transposed: bool) -> Tensor:
    size = hadamard_size(cache.type, cache.shape[2 if transposed else 3], transposed=transposed)
    return x if size == 1 else Tensor(x.shape, x.type, Hadamard(size), (x,))


def expanded_store(node: Tensor, op: StoreCells) -> Tensor:
    cache, x, slots = node.sources
    return with_sources(node, (cache, _mixed(x, cache, transposed=op.transposed), slots))


def expanded_attention(node: Tensor, op: Attention, units: int, tuning: Tuning) -> Tensor:
    queries, keys, values, tables, *_ = node.sources
    (tokens, heads, width), (sequences, pages), kv_heads = queries.shape, tables.shape, keys.shape[1]
    sharing, fitting = heads // kv_heads, [rows for rows in (4, 8, 16, 32) if rows * width <= _STAGED_QUERIES]
    if tokens <= max(sequences, 4):  # each may be of another sequence, so a group keeps to one token
        rows = min(tuning.attention_rows or (4 if sharing <= 4 else 8), fitting[-1])
        tile_rows = sharing if sharing <= rows else rows
    else:
        rows = tile_rows = min(tuning.attention_rows or fitting[-1], fitting[-1])
    groups = ceil_div(tokens * sharing, tile_rows) * kv_heads
    splits = min(ceil_div(tuning.groups_per_unit * units, groups), pages, tuning.max_splits)
    sources = (_mixed(queries, keys, transposed=True), *node.sources[1:])
    shape = (tokens * heads, splits, values.shape[3] + 2)
    partials = Tensor(shape, node.type, AttendPages(op, rows, tile_rows), sources)
    merged = Tensor(node.shape, node.type, MergePartials(), (partials, *filter(None, op.optional(sources)[1:])))
    return _mixed(merged, values, transposed=False)


def attend_pages(node: Tensor, op: AttendPages) -> Step:
    queries, keys, values, tables, table, last, *_ = node.sources
    (tokens, heads, width), kv_heads, splits = queries.shape, keys.shape[1], node.shape[1]
    bias, query_positions, cell_positions = op.whole.bias(node.sources) or (None, None, None)
    call = Call(
        "attention.attend",
        KEY_TYPE=keys.type,
        KEY_WIDTH=width,
        KEY_STEP=math.gcd(width, 32 if keys.type.block_size > 1 else 16),
        VALUE_TYPE=values.type,
        VALUE_WIDTH=values.shape[3],
        ROWS=op.rows,
    )
    return call.in_groups(
        ceil_div(tokens * heads // kv_heads, op.tile_rows) * kv_heads * splits,
        queries=queries,
        keys=keys,
        values=values,
        tables=tables,
        table=table,
        last=last,
        first=op.whole.optional(node.sources)[0],
        bias=bias,
        query_positions=query_positions,
        cell_positions=cell_positions,
        partials=node,
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        table_pages=tables.shape[1],
        tile_rows=op.tile_rows,
        splits=splits,
        reach=bias.shape[0] // 2 if bias and len(bias.shape) == 2 else -1,
        scale=op.whole.scale,
        soft_cap=op.whole.soft_cap,
    )


def merge_partials(node: Tensor, op: MergePartials) -> Step:
    partials, sinks, *_ = *node.sources, None
    rows, splits, pitch = partials.shape
    return Call("merge.merge_partials").for_each(
        node.size, partials=partials, sinks=sinks, out=node, heads=rows // node.shape[0], width=pitch - 2, splits=splits
    )


def hadamard(node: Tensor, op: Hadamard) -> Step:
    chunk = max(op.size, 512)
    return Call("hadamard.hadamard", SIZE=op.size, CHUNK=chunk).in_groups(
        ceil_div(node.size, chunk), x=node.sources[0], out=node, count=node.size, factor=op.size**-0.5
    )


def store_cells(node: Tensor, op: StoreCells) -> Step:
    (cache, x, slots), block = node.sources, node.type.block_size
    return Call("cells.store_cells", TYPE=node.type, BLOCK=block, BELOW_HALF=ops.BELOW_HALF).for_each(
        x.size // block, cache=cache, x=x, slots=slots, heads=x.shape[1], width=x.shape[2], transposed=op.transposed
    )
