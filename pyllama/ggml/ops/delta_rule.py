"""The gated delta rule: linear attention whose state is a fading map from keys to values, corrected at each token."""

import math
from dataclasses import dataclass

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, is_kind, require
from pyllama.ggml.ops.flow import StateFlow
from pyllama.ggml.ops.scan_ops import Scan, scan
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import Shape

LENGTH_EPSILON = 1e-6  # added to the squared length of a query or key


@dataclass(frozen=True)
class DeltaRule(Scan):
    """If `grouped`, a key head serves neighbouring value heads. Otherwise value heads take the key heads in turn."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    grouped: bool

    @property
    def state_shape(self) -> Shape:
        """A head's matrix (key, value) lies in strips of columns, which are independent and fit the nearest cache."""
        strip = math.gcd(self.value_width, 32)
        return self.value_heads, self.value_width // strip, self.key_width, strip

    @property
    def n_keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def n_values(self) -> int:
        return self.value_heads * self.value_width

    @property
    def run(self) -> int:
        """Value head h has the key head `h // run % key_heads`."""
        return self.value_heads // self.key_heads if self.grouped else 1


def delta_rule(
    qkv: Tensor, log_decays: Tensor, rates: Tensor, states: Tensor, flow: StateFlow, heads: DeltaRule
) -> Tensor:
    """A row of `qkv` has the queries, the keys and then the values. The next two have a number for each value head.

    With q and k scaled to a length of one, a head's matrix S is multiplied by `exp(log_decay)`, and then gains
    `outer(k, rate * (v - k @ S))`. The result is `q @ S / sqrt(key_width)`: (tokens, value heads, value width).
    """
    fits = min(heads.key_heads, heads.value_heads, heads.key_width, heads.value_width) > 0
    fits = fits and heads.value_heads % heads.key_heads == 0
    fits = fits and is_kind(qkv, F32, 2) and qkv.shape[1] == 2 * heads.n_keys + heads.n_values
    tokens = qkv.shape[0]
    by_head = tokens, heads.value_heads
    fits = fits and all(one.type == F32 and same(one.shape, by_head) for one in (log_decays, rates))
    require(fits, "delta_rule", f"F32 rows that fit {heads}", qkv, log_decays, rates)
    flow.require_fit("delta_rule", states, tokens, heads.state_shape)
    return scan(heads, (tokens, heads.value_heads, heads.value_width), (qkv, log_decays, rates), states, flow)
