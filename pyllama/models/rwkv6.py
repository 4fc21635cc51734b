"""RWKV 6, or Finch: the token decides how much of the one before is mixed in, and how fast the state decays."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.mamba import split
from pyllama.core.layers.rwkv import Rwkv, rwkv_keys
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import ExpertStack, Layer, Matrix, Table, Values, Vector, Weight, Weights, transposed
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import row_constant

_INPUTS = "wkvrg"  # of the time mix, in the order of their stacks


class Rwkv6(Rwkv):
    name = "rwkv6"
    hf_classes = ("Rwkv6ForCausalLM",)
    hf_prefix = "rwkv."
    hf_layers = "blocks"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mix_rank, self.decay_rank = (
            metadata.count(f"{self.name}.time_{key}_extra_dim") for key in ("mix", "decay")
        )
        self.halving_period = metadata.integer(f"{self.name}.rescale_every_n_layers", 0)  # keeps activations within F16

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="embeddings"),
            "token_embd_norm": Vector(hp.n_embd, hf="blocks.0.pre_ln", bias=True),
            "output_norm": Vector(hp.n_embd, hf="ln_out", bias=True),
            "output": Matrix(hp.n_vocab, hp.n_embd, hf="head"),
        }

    def layer_weights(self, layer: int) -> Weights:
        n, n_ff = self.hparams.n_embd, self.hparams.n_ff
        halvings = layer // self.halving_period if self.halving_period > 0 else 0
        halved = (lambda rows: np.ldexp(rows, -halvings)) if halvings else None
        row = Vector(n, hf_suffix="", hf_shape=(1, 1, n), from_hf=np.ravel)

        def low_rank(kind: type[Matrix | ExpertStack], hf: str, *shape: int) -> Weight:
            swapped = (*shape[:-2], shape[-1], shape[-2])
            return kind(*shape, hf=f"attention.{hf}", hf_suffix="", hf_shape=swapped, from_hf=transposed, keep_f32=True)

        fused = Values((5, 1, 1, n), hf="attention.time_maa.{expert}", hf_suffix="", optional=True)
        return {
            "attn_norm": Vector(n, hf="ln1", bias=True),
            "time_mix_lerp_x": replace(row, hf="attention.time_maa_x"),
            "time_mix_lerp_fused.weight": fused,
            **{f"time_mix_lerp_{part}": Vector(n, replaced_by="time_mix_lerp_fused") for part in _INPUTS},
            "time_mix_w1": low_rank(Matrix, "time_maa_w1", 5 * self.mix_rank, n),
            "time_mix_w2": low_rank(ExpertStack, "time_maa_w2", 5, n, self.mix_rank),
            "time_mix_decay": replace(row, hf="attention.time_decay"),
            "time_mix_decay_w1": low_rank(Matrix, "time_decay_w1", self.decay_rank, n),
            "time_mix_decay_w2": low_rank(Matrix, "time_decay_w2", n, self.decay_rank),
            "time_mix_first.weight": Values((self.heads, self.head_size), hf="attention.time_faaaa", hf_suffix=""),
            **{
                f"time_mix_{one}": Matrix(n, n, hf=f"attention.{one}") for one in ("receptance", "key", "value", "gate")
            },
            "time_mix_ln": Vector(n, hf="attention.ln_x", bias=True),
            "time_mix_output": Matrix(n, n, hf="attention.output", from_hf=halved),
            "attn_norm_2": Vector(n, hf="ln2", bias=True),
            **{f"channel_mix_lerp_{part}": replace(row, hf=f"feed_forward.time_maa_{part}") for part in "kr"},
            "channel_mix_key": Matrix(n_ff, n, hf="feed_forward.key"),
            "channel_mix_value": Matrix(n, n_ff, hf="feed_forward.value", from_hf=halved),
            "channel_mix_receptance": Matrix(n, n, hf="feed_forward.receptance"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        halves = self.halving_period > 0 and (g.layer + 1) % self.halving_period == 0
        return ops.affine(super().block(g, w, x), 0.5 if halves else 1)

    def time_mix(self, g: GraphBuilder, w: Layer, x: Tensor, back: Tensor) -> Tensor:
        narrow = ops.activate(g.linear(x + back * w.time_mix_lerp_x.weight, w.time_mix_w1), "tanh")
        apart = [one.weight for part in _INPUTS if (one := w.get(f"time_mix_lerp_{part}"))]
        shares = self.fused_shares(w) if w.get("time_mix_lerp_fused") else apart
        xw, xk, xv, xr, xg = (
            x + back * (g.stacked_linear(part, w.time_mix_w2, _each(x, at)) + shares[at])
            for at, part in enumerate(split(narrow, *[self.mix_rank] * 5))
        )
        r, k, v = g.linear(xr, w.time_mix_receptance), g.linear(xk, w.time_mix_key), g.linear(xv, w.time_mix_value)
        speed = g.linear(ops.activate(g.linear(xw, w.time_mix_decay_w1), "tanh"), w.time_mix_decay_w2)
        decay = ops.activate(ops.affine(ops.activate(speed + w.time_mix_decay.weight, "exp"), -1), "exp")
        return g.linear(self.recall(g, w, (r, k, v), decay, g.linear(xg, w.time_mix_gate)), w.time_mix_output)

    def recall(self, g: GraphBuilder, w: Layer, rkv: Sequence[Tensor], decay: Tensor, gate: Tensor) -> Tensor:
        """What each token reads from the state, gated."""
        r, k, v = rkv
        y = self.head_norm(w, self.scan(g, r, k, v, decay) + self.bonus(r, k, v, w.time_mix_first.weight))
        return ops.activate(gate, "silu", y)

    def channel_mix(self, g: GraphBuilder, w: Layer, x: Tensor, back: Tensor) -> Tensor:
        gate = g.linear(x + back * w.channel_mix_lerp_r.weight, w.channel_mix_receptance)
        return ops.activate(gate, "sigmoid", super().channel_mix(g, w, x, back))

    def declared_name(self, hf_name: str) -> str | None:
        numbered = re.sub(rf"(?<=attention\.time_maa)_([{_INPUTS}])$", lambda m: f".{_INPUTS.index(m[1])}", hf_name)
        return super().declared_name(numbered)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "head_size_divisor", 8)
        n, epsilon = config.count("hidden_size"), config.number("layer_norm_epsilon", 1e-5)
        return rwkv_keys(config, config.count("head_size", 64), n * 7 // 64 * 32, epsilon) | {
            "rescale_every_n_layers": max(config.integer("rescale_every", 6), 0),
            "time_mix_extra_dim": 64 if n == 4096 else 32,
            "time_decay_extra_dim": 128 if n == 4096 else 64,
        }


def _each(x: Tensor, matrix: int) -> Tensor:
    """The same one of the stack for each row."""
    return row_constant(np.full(x.shape[0], matrix), x.shape[0], len(_INPUTS))
