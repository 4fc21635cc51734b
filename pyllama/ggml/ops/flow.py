"""How the ops that carry state from token to token find it."""

from typing import NamedTuple

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, indexes, require
from pyllama.ggml.tensor import Tensor


class StateFlow(NamedTuple):
    """Which recurrent state each token reads and writes.

    Tokens are taken in order. Token i starts from `states[source[i]]`, and leaves its state in `states[target[i]]`.

    The two may be equal. Where they differ the source stays as it was, which gives snapshots and copies for nothing.
    """

    source: Tensor  # (tokens,)
    target: Tensor  # (tokens,)

    def require_fit(self, op: str, states: Tensor, tokens: int, shape: tuple[int, ...]) -> None:
        """`shape` is that of one state."""
        fits = (
            states.type == F32
            and states.shape[1:] == shape
            and bool(states.base.buffer and states.base.buffer.writable)
        )
        fits = fits and all(
            indexes(one, states.shape[0]) and same(one.shape, (tokens,)) for one in (self.source, self.target)
        )
        require(fits, op, f"writable F32 states of {shape}, and two of them a token", states, self.source, self.target)
