"""RoPE and cache stores. Each becomes one node with what comes before it: a slice of columns, a norm, and RoPE."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pyllama.backends.gpu import rowwise
from pyllama.backends.gpu.kernels import heads
from pyllama.backends.gpu.kernels.floats import ALIGNED
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml import ops
from pyllama.ggml.ops.attention_ops import StoreCells, hadamard_size
from pyllama.ggml.tensor import Op, Reshape, Tensor

WIDEST_HEAD = 1280


class HeadSteps(NamedTuple):
    """The sources are the rows that hold the heads, any vectors of a norm, and any table of RoPE."""

    heads: int
    width: int
    start: int = 0  # of a token's heads in its row
    norm: ops.Norm | None = None
    rope: ops.Rope | None = None
    mixed: int = 1  # the size of a Hadamard transform


@dataclass(frozen=True)
class PrepareHeads(Op):
    steps: HeadSteps


@dataclass(frozen=True)
class StoreHeads(StoreCells):
    """The cache comes before the sources of the steps, and the cell ids after them."""

    steps: HeadSteps


def _steps_to(x: Tensor, *, takes_rope: bool = True) -> tuple[HeadSteps, tuple[Tensor, ...]]:
    """How the kernel can make heads x, and from what. If something else reads a step, that is done twice."""
    if takes_rope and isinstance(x.op, PrepareHeads) and x.op.steps.mixed == 1:
        return x.op.steps, x.sources
    steps, vectors = HeadSteps(x.shape[1], x.shape[2]), list[Tensor]()
    if isinstance(x.op, ops.Norm):
        steps, (x, *vectors) = steps._replace(norm=x.op), x.sources
    rows = x.sources[0] if isinstance(x.op, Reshape) else x
    if isinstance(rows.op, ops.Columns) and rows.shape == (x.shape[0], steps.heads * steps.width):
        steps, x = steps._replace(start=rows.op.start), rows.sources[0]
    return steps, (x, *vectors)


def fused_rope(node: Tensor, op: ops.Rope) -> Tensor:
    steps, sources = _steps_to(node.sources[0], takes_rope=False)
    return Tensor(node.shape, node.type, PrepareHeads(steps._replace(rope=op)), (*sources, node.sources[1]))


def mixed_for(x: Tensor, cache: Tensor, *, transposed: bool) -> Tensor:
    """Heads in the basis that a cache holds them in. The transform is its own inverse."""
    size = hadamard_size(cache.type, x.shape[2], transposed=transposed)
    if size == 1:
        return x
    steps, sources = _steps_to(x)
    return Tensor(x.shape, x.type, PrepareHeads(steps._replace(mixed=size)), sources)


def fused_store(node: Tensor, op: StoreCells) -> Tensor:
    cache, x, cell_ids = node.sources
    steps, sources = _steps_to(x)
    steps = steps._replace(mixed=hadamard_size(cache.type, steps.width, transposed=op.transposed))
    return replace(node, op=StoreHeads(op.transposed, steps), sources=(cache, *sources, cell_ids))


def prepare_heads(node: Tensor, op: PrepareHeads | StoreHeads, target: Target) -> Step:
    steps, store, (x, *vectors) = op.steps, None, node.sources
    if isinstance(op, StoreHeads):
        cache, x, *vectors, cell_ids = node.sources
        own = {"data": cache, "type": cache.type, "width": steps.width}
        store = {"cache": own, "cell_ids": cell_ids, "is_transposed": op.transposed}
    rotation = None
    if steps.rope:
        table = vectors.pop()
        rotation = {"table": table, "pairs": table.shape[2], "interleaved": steps.rope.interleaved}
        rotation["first"] = steps.width - 2 * table.shape[2] if steps.rope.trailing else 0
    tokens, pitch = x.shape[0], int(x.size) // int(x.shape[0])
    is_aligned = steps.start % ALIGNED == pitch % ALIGNED == steps.width % ALIGNED == 0
    return heads.prepare_heads.in_groups(
        tokens * steps.heads,
        max(MIN_THREADS, rowwise.team_for(steps.width, target)),
        x=rowwise.rows_of(x, steps.width, steps.norm, vectors, target, pitch=4, is_aligned=is_aligned),
        start=steps.start,
        heads=steps.heads,
        token_pitch=pitch,
        rotation=rotation,
        out=None if store else node,
        store=store,
        width=steps.width,
        mixed=steps.mixed,
    )


def rope_table(node: Tensor, op: ops.RopeTable, target: Target) -> Step:
    positions, frequencies = node.sources
    return heads.rope_table.for_each(
        node.size // 2,
        MIN_THREADS,
        positions=positions,
        frequencies=frequencies,
        out=node,
        pairs=frequencies.size,
        **vars(op),
    )
