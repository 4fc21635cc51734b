"""The scans: ops that carry state from token to token. reference.py says what each does with one token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, I32, Activation, indexes, is_kind, is_writable, require
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import Shape

MAX_UNROLLED = 256  # the limit of sizes that kernels are compiled for
MAX_TOKEN = 1 << 24  # a state holds tokens as float32
LENGTH_EPSILON = 1e-6  # added to the squared length of a query or key


class StateFlow(NamedTuple):
    """Which recurrent state each token reads and writes.

    Tokens are taken in order. Token i starts from `states[source[i]]`, and leaves its state in `states[target[i]]`.

    The two may be equal. Where they differ the source stays as it was, which gives snapshots and copies for nothing.
    """

    source: Tensor  # (tokens,)
    target: Tensor  # (tokens,)

    def require_fit(self, op: str, states: Tensor, tokens: int, shape: tuple[int, ...]) -> None:
        """`shape` is that of one state."""
        fits = states.type == F32 and states.shape[1:] == shape and is_writable(states)
        fits = fits and all(
            indexes(one, states.shape[0]) and same(one.shape, (tokens,)) for one in (self.source, self.target)
        )
        require(fits, op, f"writable F32 states of {shape}, and two of them a token", states, self.source, self.target)


class Scan(Op):
    """Gives a row for each token, and writes states as a side effect. The last sources are the states and the flow."""


def _scan(op: Scan, shape: Shape, sources: tuple[Tensor, ...], states: Tensor, flow: StateFlow) -> Tensor:
    return Tensor(shape, F32, op, (*sources, states, flow.source, flow.target))


@dataclass(frozen=True)
class CausalConv(Scan):
    then: Activation | None
    dilation: int = 1


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    flow: StateFlow,
    then: Activation | None = None,
    dilation: int = 1,
) -> Tensor:
    """Each channel of `x` (tokens, channels) by its own row of `weight` (channels, width), and `then` an activation.

    A row's last weight is for the token itself, and the others for tokens `dilation` apart. A state holds the tokens
    before, oldest first: ((width - 1) * dilation, channels).
    """
    fits = is_kind(x, F32, 2) and is_kind(weight, F32, 2) and same(weight.shape[:1], x.shape[1:])
    kept = (weight.shape[-1] - 1) * dilation
    fits = fits and 1 <= kept < MAX_UNROLLED
    fits = fits and (bias is None or (bias.type == F32 and bias.shape == x.shape[1:]))
    require(fits, "causal_conv", f"F32 rows, and F32 weights that span 2 to {MAX_UNROLLED} tokens", x, weight, bias)
    flow.require_fit("causal_conv", states, x.shape[0], (kept, x.shape[1]))
    return _scan(CausalConv(then, dilation), x.shape, (x, weight, *filter(None, [bias])), states, flow)


class SsmScan(Scan):
    """Mamba's selective scan."""


def ssm_state_shape(channels: int, heads: int, size: int) -> Shape:
    """(strips, size, channels of a strip). A strip lies within one head, unless each channel is a head."""
    strip = math.gcd(32, channels if heads == channels else channels // heads)
    return channels // strip, size, strip


def ssm_scan(
    x: Tensor, steps: Tensor, rates: Tensor, b: Tensor, c: Tensor, skip: Tensor, states: Tensor, flow: StateFlow
) -> Tensor:
    """The SSM scan. A channel's state h becomes `h * exp(step * rate) + step * x * b`, and gives `h @ c + skip * x`.

    Neighbouring channels of `x` (tokens, channels) form heads, which share `steps` (tokens, heads), `skip` (heads,)
    and `rates` (heads, 1). Neighbouring heads form groups, which share `b` and `c` (tokens, groups, size).
    Where each channel is a head there is one group, and `rates` are (heads, size).
    """
    sources = (x, steps, rates, b, c, skip)
    fits = all(is_kind(source, F32, axes) for source, axes in zip(sources, (2, 2, 2, 3, 3, 1), strict=True))
    require(fits, "ssm_scan", "F32 tensors of 2, 2, 2, 3, 3 and 1 axes", *sources)
    (tokens, channels), (heads,), (groups, size) = x.shape, skip.shape, b.shape[1:]
    fits = same(steps.shape, (tokens, heads)) and all(same(one.shape, (tokens, groups, size)) for one in (b, c))
    fits = fits and channels % heads == heads % groups == 0
    fits = fits and same(rates.shape, (heads, size if heads == channels else 1))
    fits = fits and (heads < channels or (groups == 1 and size <= MAX_UNROLLED))
    require(fits, "ssm_scan", "channels in equal heads, in equal groups", *sources)
    flow.require_fit("ssm_scan", states, tokens, ssm_state_shape(channels, heads, size))
    return _scan(SsmScan(), x.shape, sources, states, flow)


class WkvScan(Scan):
    """RWKV's WKV recurrence."""


def wkv_scan(
    r: Tensor, k: Tensor, v: Tensor, decay: Tensor, erase: tuple[Tensor, Tensor] | None, states: Tensor, flow: StateFlow
) -> Tensor:
    """The WKV scan, of heads (tokens, heads, width). A state S is (heads, key width, value width).

    S becomes `decay[:, None] * S + outer(k, v)`, and the result is `r @ S` from before that, as in version 6.
    With `erase` (a, b), as in version 7, S also loses `outer(b, a @ S)`, and the result is from after.
    """
    sources = (r, k, v, decay, *(erase or ()))
    fits = all(is_kind(source, F32, 3) and same(source.shape, r.shape) for source in sources)
    require(fits and r.shape[2] <= MAX_UNROLLED, "wkv_scan", f"like F32 heads of at most {MAX_UNROLLED}", *sources)
    flow.require_fit("wkv_scan", states, r.shape[0], (*r.shape[1:], r.shape[2]))
    return _scan(WkvScan(), r.shape, sources, states, flow)


@dataclass(frozen=True)
class DeltaRule(Scan):
    """The gated delta rule: linear attention whose state is a fading map from keys to values, corrected at each token.

    If `grouped`, a key head serves neighbouring value heads. Otherwise value heads take the key heads in turn.
    """

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    grouped: bool
    by_channel: bool = False  # each channel of a key has its own decay, as in Kimi Delta Attention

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

    @property
    def n_decays(self) -> int:
        return self.value_heads * (self.key_width if self.by_channel else 1)

    def starts(self, queries: Tensor) -> tuple[int, int]:
        """The first columns of the keys and of the values, in their sources."""
        return (0, 0) if queries.shape[1] == self.n_keys else (self.n_keys, 2 * self.n_keys)


def delta_rule(
    qkv: Tensor | Sequence[Tensor], log_decays: Tensor, rates: Tensor, states: Tensor, flow: StateFlow, heads: DeltaRule
) -> Tensor:
    """`qkv` has the queries, the keys and the values, side by side or as three tensors. `rates` are by value head.

    With q and k scaled to a length of one, the rows of a head's matrix S are multiplied by `exp(log_decay)`. It then
    gains `outer(k, rate * (v - k @ S))`. The result is `q @ S / sqrt(key_width)`: (tokens, value heads, value width).
    """
    widths = [heads.n_keys, heads.n_keys, heads.n_values]
    if isinstance(qkv, Tensor):
        qkv, widths = [qkv] * 3, [sum(widths)] * 3
    sources, widths, tokens = (*qkv, log_decays, rates), [*widths, heads.n_decays, heads.value_heads], rates.shape[0]
    fits = min(heads.key_heads, heads.value_heads, heads.key_width, heads.value_width) > 0
    fits = fits and heads.value_heads % heads.key_heads == 0 and len(qkv) == 3
    fits = fits and all(x.type == F32 and same(x.shape, (tokens, n)) for x, n in zip(sources, widths, strict=True))
    require(fits, "delta_rule", f"F32 rows that fit {heads}", *sources)
    flow.require_fit("delta_rule", states, tokens, heads.state_shape)
    return _scan(heads, (tokens, heads.value_heads, heads.value_width), sources, states, flow)


@dataclass(frozen=True)
class NgramHash(Scan):
    """Hashes of the n-grams that end at each token, from bigrams up. Each length has as many heads as the others."""

    multipliers: tuple[int, ...]  # for the token itself, and then for each one before it
    separator: int  # a token that also stands for all that precede it, and for those before the first
    sizes: tuple[int, ...]  # each head's rows in a table
    offsets: tuple[int, ...]  # and the first of them
    resets: bool = True  # if not, the separator stands only for the tokens before the first

    @property
    def state_shape(self) -> Shape:
        """The tokens before, latest first and less the separator, once for each head."""
        return len(self.multipliers) - 1, len(self.sizes)

    @property
    def n_rows(self) -> int:
        return max(size + offset for size, offset in zip(self.sizes, self.offsets, strict=True))


def ngram_hash(tokens: Tensor, states: Tensor, flow: StateFlow, op: NgramHash) -> Tensor:
    """Rows of a table, as (tokens, heads).

    A head's hash is the exclusive or of each token times its multiplier, in 64 bits, modulo its size.
    """
    kept, heads = op.state_shape
    fits = indexes(tokens, MAX_TOKEN) and 0 <= op.separator < MAX_TOKEN and 1 <= kept <= heads <= MAX_UNROLLED
    fits = fits and all(0 <= one < 2**64 for one in op.multipliers) and len(op.offsets) == heads and heads % kept == 0
    fits = fits and min(op.sizes) > 0 and min(op.offsets) >= 0 and op.n_rows < 2**31
    require(fits, "ngram_hash", f"tokens, and fewer than 2**31 rows in the heads of {op}", tokens)
    flow.require_fit("ngram_hash", states, tokens.shape[0], op.state_shape)
    return Tensor((tokens.shape[0], heads), I32, op, (tokens, states, *flow), limit=op.n_rows)
