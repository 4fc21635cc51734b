"""The scan that compresses each group of neighbouring tokens into one row, as DeepSeek-V4's compressors do."""

from dataclasses import dataclass

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, indexes, is_kind, require
from pyllama.ggml.ops.scan_ops import Scan, StateFlow
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Shape


@dataclass(frozen=True)
class SoftmaxPool(Scan):
    ratio: int  # tokens in a group
    overlaps: bool  # the first half of a token's channels go to the next group, and the second half to its own

    def state_shape(self, width: int) -> Shape:
        """A running softmax for the present group, and any for the next: its maximum, its sum, and its weighted sum."""
        return 3 * (1 + self.overlaps), width


def softmax_pool(
    values: Tensor, scores: Tensor, cells: Tensor, bias: Tensor | None, states: Tensor, flow: StateFlow, op: SoftmaxPool
) -> Tensor:
    """For each token, the mean of its group's values so far. In each channel, the softmax of the scores weighs them.

    A token's place in its group is `cell % ratio`, and that row of `bias` is added to its scores.
    """
    fits = is_kind(values, F32, 2) and scores.type == F32 and same(scores.shape, values.shape) and op.ratio > 0
    fits = fits and indexes(cells, 2**31) and same(cells.shape, values.shape[:1])
    fits = fits and (bias is None or (bias.type == F32 and bias.shape == (op.ratio, values.shape[1])))
    width, rest = divmod(values.shape[-1], 1 + op.overlaps)
    require(fits and not rest, "softmax_pool", f"F32 rows, cells and a bias that fit {op}", values, scores, cells, bias)
    flow.require_fit("softmax_pool", states, values.shape[0], op.state_shape(width))
    return Tensor((values.shape[0], width), F32, op, (values, scores, cells, *filter(None, [bias]), states, *flow))
