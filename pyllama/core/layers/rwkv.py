"""What RWKV 6 and 7 share. A layer has a time mix, which scans, and a channel mix. Both also see the token before."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.mamba import split
from pyllama.core.layers.standard import embedding_weights, gated_ffn_weights, require_setting
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.types import Shape

_HEAD_EPSILON = 64e-5


class Rwkv(Architecture):
    centered_norms = True
    sizes_vary = True
    n_shifts: ClassVar[int] = 2  # the mixes that see the token before

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.head_size = metadata.count(f"{self.name}.wkv.head_size")
        self.heads, rest = divmod(self.hparams.n_embd, self.head_size)
        if rest:
            raise ModelFileError(f"{self.hparams.n_embd} channels cannot form heads of {self.head_size}")
        require_setting(metadata, f"{self.name}.token_shift_count", self.n_shifts)

    def states(self, layer: int) -> dict[str, Shape]:
        token = (1, self.hparams.n_embd)
        return {"time": token, "channel": token, "scan": (self.heads, self.head_size, self.head_size)}

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(g.tokens(w.token_embd), w.token_embd_norm)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + self.time_mix(g, w, *self.shifted(g, g.norm(x, w.attn_norm), "time"))
        return x + self.channel_mix(g, w, *self.shifted(g, g.norm(x, w.attn_norm_2), "channel"))

    def shifted(self, g: GraphBuilder, x: Tensor, state: str) -> tuple[Tensor, Tensor]:
        """`x`, and what leads from it back to the token before."""
        return x, g.carried(scan_ops.causal_conv(x, self._difference, None, g.state(state), g.flow))

    @cached_property
    def _difference(self) -> Tensor:
        return constant(np.tile(np.array([1, -1], np.float32), (self.hparams.n_embd, 1)))

    @abstractmethod
    def time_mix(self, g: GraphBuilder, w: Layer, x: Tensor, back: Tensor) -> Tensor:
        """`x + back` is the token before."""

    def channel_mix(self, g: GraphBuilder, w: Layer, x: Tensor, back: Tensor) -> Tensor:
        keys = g.linear(x + back * w.channel_mix_lerp_k.weight, w.channel_mix_key)
        return g.linear(ops.activate(keys, "relu_squared"), w.channel_mix_value)

    def fused_shares(self, w: Layer) -> list[Tensor]:
        """How much of the token before goes into each input of the time mix."""
        fused = w.time_mix_lerp_fused.weight
        return split(fused.reshape(-1), *[self.hparams.n_embd] * fused.shape[0])

    def in_heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.heads, self.head_size)

    def scan(self, g: GraphBuilder, *rows: Tensor) -> Tensor:
        r, k, v, decay, *erase = map(self.in_heads, rows)
        y = scan_ops.wkv_scan(r, k, v, decay, (erase[0], erase[1]) if erase else None, g.state("scan"), g.flow)
        return g.carried(y).reshape(*rows[0].shape)

    def bonus(self, r: Tensor, k: Tensor, v: Tensor, weights: Tensor) -> Tensor:
        """What a token reads of its own value: in each head, `v * sum(r * k * weights)`."""
        terms = (r * k * weights.reshape(-1)).reshape(-1, self.head_size)
        sums = ops.matmul(terms, constant(np.ones((1, self.head_size), np.float32)))
        return (v.reshape(*terms.shape) * sums).reshape(*v.shape)

    def head_norm(self, w: Layer, x: Tensor) -> Tensor:
        normed = ops.layer_norm(self.in_heads(x), constant(np.ones(self.head_size, np.float32)), None, _HEAD_EPSILON)
        scaled, bias = normed.reshape(*x.shape) * w.time_mix_ln.weight, w.time_mix_ln.bias
        return scaled + bias if bias else scaled


class DistilledRwkv(Rwkv):
    """A transformer whose attention was replaced by a time mix. It is named before the RWKV that lends the mix."""

    centered_norms = False
    n_shifts = 1

    def attention(self, layer: int) -> None:
        return None

    def states(self, layer: int) -> dict[str, Shape]:
        return {name: shape for name, shape in super().states(layer).items() if name != "channel"}

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams)

    def around(self, rwkv: Weights) -> Weights:
        """A layer's weights, with the time mix of an RWKV layer's."""
        time_mix = {name: weight for name, weight in rwkv.items() if name.startswith("time_mix")}
        norms = dict.fromkeys(("attn_norm", "ffn_norm"), Vector(self.hparams.n_embd))
        return time_mix | norms | gated_ffn_weights(self.hparams, "mlp")

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.tokens(w.token_embd)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + self.time_mix(g, w, *self.shifted(g, g.norm(x, w.attn_norm), "time"))
        return x + g.gated_ffn(w, g.norm(x, w.ffn_norm), "silu")


def rwkv_keys(config: Metadata, head_size: int, n_ff: int, epsilon: float) -> dict[str, Any]:
    return {
        "block_count": config.count("num_hidden_layers"),
        "context_length": 1 << 20,  # it has no limit
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size", n_ff),
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": epsilon,
        "wkv.head_size": head_size,
    }
