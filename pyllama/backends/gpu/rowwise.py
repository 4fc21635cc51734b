"""The steps of norms and softmax, and the operands of kernels that apply a norm as they read."""

from collections.abc import Sequence
from typing import Any

from pyllama.backends.gpu.kernels import rowwise
from pyllama.backends.gpu.kernels.floats import ALIGNED
from pyllama.backends.gpu.language.kernel import Step, Window
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml import ops
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div


def team_for(width: int, target: Target) -> int:
    """The threads that share a row. A matvec's group may have only half of the device's."""
    return min(target.tuning.norm_team or (32 if width <= 512 else 128), target.features.threads // 2)


def rows_of(
    data: Tensor | Window, width: int, norm: ops.Norm | None, vectors: Sequence[Tensor], target: Target, **others: Any
) -> dict[str, Any]:
    """A kernel's `Rows`. `vectors` are the norm's weight and any bias."""
    own: dict[str, Any] = {
        "data": data,
        "pitch": 4 * width,
        "width": width,
        "is_aligned": width % ALIGNED == 0,
        "norm": None,
    }
    if norm:
        weight, bias, *_ = *vectors, None
        own["norm"] = {"weight": weight, "bias": bias, "team": team_for(width, target), **vars(norm)}
    return own | others


def in_teams(kernel: Any, rows: int, width: int, target: Target, /, **arguments: Any) -> Step:
    """For a kernel with a team for each of `rows`."""
    team, threads = team_for(width, target), target.features.threads // 2
    step: Step = kernel.in_groups(ceil_div(rows * team, threads), threads, rows=rows, team=team, **arguments)
    return step


def normalize(node: Tensor, op: ops.Norm, target: Target) -> Step:
    (x, *vectors), width = node.sources, node.shape[-1]
    return in_teams(
        rowwise.normalize_rows, x.size // width, width, target, x=rows_of(x, width, op, vectors, target), out=node
    )


def softmax(node: Tensor, op: expert_ops.Softmax, target: Target) -> Step:
    rows, width = node.shape
    return in_teams(rowwise.softmax, rows, width, target, x=node.sources[0], out=node, width=width)
