"""RWKV 7, or Goose: each token erases some of the state before it writes, and recalls the first layer's value."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.rwkv import Rwkv, rwkv_keys
from pyllama.core.layers.standard import embedding_weights, require_setting
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights, transposed
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata

_INPUTS = "rwkvag"  # of the time mix, in the order of their stack
# Each low-rank pair's name in a file's keys and in config.json, and its usual rank: a factor, and a power of the width.
_RANKS = {
    "w": ("decay", "decay", 1.8, 0.5),
    "a": ("iclr", "a", 1.8, 0.5),
    "v": ("value_residual_mix", "v", 1.3, 0.5),
    "g": ("gate", "gate", 0.6, 0.8),
}
# From the authors' names to flash-linear-attention's, where the shapes agree. The others are declared as `otherwise`.
_RENAMED = {
    r"\bblocks\.": "layers.",
    r"^head\.": "lm_head.",
    r"\bpre_ln\.": "layers.0.pre_norm.",
    r"\bln_out\.": "norm.",
    r"\.ln1\.": ".attn_norm.",
    r"\.ln2\.": ".ffn_norm.",
    r"\.feed_forward\.(key|value)\.": r".ffn.\1.",
    r"\.attention\.ln_x\.": ".attn.g_norm.",
    r"\.attention\.(x_.|r_k)$": r".attn.\1",
    r"\.attention\.([rkvo])(eceptance|ey|alue|utput)\.": r".attn.\1_proj.",
}
_UNUSED = re.compile(r"layers\.0\.(attn\.v_lora|attention\.v[012]$)")


def _low_rank(rows: int, columns: int, hf: str, own: str, keep_f32: bool) -> Matrix:
    swapped = Matrix(rows, columns, hf=own, hf_suffix="", hf_shape=(columns, rows), from_hf=transposed)
    return Matrix(rows, columns, hf=hf, hf_suffix="", keep_f32=keep_f32, otherwise=swapped)


def _row(width: int, hf: str, own: str) -> Vector:
    nested = Vector(width, hf=own, hf_suffix="", hf_shape=(1, 1, width), from_hf=np.ravel)
    return Vector(width, hf=hf, hf_suffix="", otherwise=nested)


class Rwkv7(Rwkv):
    name = "rwkv7"
    hf_classes = ("RWKV7ForCausalLM", "Rwkv7ForCausalLM")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        keys = {part: f"{self.name}.attention.{key}_lora_rank" for part, (key, *_) in _RANKS.items()}
        self.ranks = {
            part: metadata.count(key) for part, key in keys.items() if part != "g" or metadata.integer(key, 0)
        }

    def model_weights(self) -> Weights:
        hp = self.hparams
        return embedding_weights(hp, "embeddings") | {
            "token_embd_norm": Vector(hp.n_embd, hf="layers.0.pre_norm", bias=True),
            "output_norm": Vector(hp.n_embd, hf="norm", bias=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        n, n_ff, pairs = self.hparams.n_embd, self.hparams.n_ff, Weights()
        for part in self.ranks:
            like = "a" if (part, layer) == ("v", 0) else part  # it has no use there, and files hold a copy of another
            hf, own, rank = f"attn.{like}_lora.lora", f"attention.{like}", self.ranks[like]
            pairs[f"time_mix_{part}1"] = _low_rank(rank, n, f"{hf}.0.weight", f"{own}1", part == "w")
            pairs[f"time_mix_{part}2"] = _low_rank(n, rank, f"{hf}.2.weight", f"{own}2", part == "w")
            pairs |= {f"time_mix_{part}0": _row(n, f"{hf}.2.bias", f"{own}0")} if part != "g" else {}
        row, apart = Vector(n, hf_suffix=""), Values((2 + len(self.ranks), 1, 1, n), hf="attn.x.{expert}", hf_suffix="")
        return {
            "attn_norm": Vector(n, hf="attn_norm", bias=True),
            "time_mix_lerp_fused.weight": replace(apart, otherwise=replace(apart, hf="attn.x_x", hf_shape=(6, n))),
            **pairs,
            **{f"time_mix_{part}": _row(n, f"attn.{part}", f"attention.{part}") for part in ("k_k", "k_a")},
            "time_mix_r_k": replace(row, hf="attn.r_k", hf_shape=(self.heads, self.head_size), from_hf=np.ravel),
            **{
                f"time_mix_{part}": Matrix(n, n, hf=f"attn.{part[0]}_proj")
                for part in ("receptance", "key", "value", "output")
            },
            "time_mix_ln": Vector(n, hf="attn.g_norm", bias=True),
            "attn_norm_2": Vector(n, hf="ffn_norm", bias=True),
            "channel_mix_lerp_k": _row(n, "ffn.x_k", "feed_forward.x_k"),
            "channel_mix_key": Matrix(n_ff, n, hf="ffn.key"),
            "channel_mix_value": Matrix(n, n_ff, hf="ffn.value"),
        }

    def time_mix(self, g: GraphBuilder, w: Layer, x: Tensor, back: Tensor) -> Tensor:
        def low_rank(part: str, x: Tensor, between: ops.Activation | None = None) -> Tensor:
            narrow = g.linear(x, getattr(w, f"time_mix_{part}1"))
            wide = g.linear(ops.activate(narrow, between) if between else narrow, getattr(w, f"time_mix_{part}2"))
            return wide + bias.weight if (bias := w.get(f"time_mix_{part}0")) else wide

        xr, xw, xk, xv, xa, *xg = (x + back * share for share in self.fused_shares(w))
        r, k, v = g.linear(xr, w.time_mix_receptance), g.linear(xk, w.time_mix_key), g.linear(xv, w.time_mix_value)
        if (first := g.kept.setdefault("first values", v)) is not v:
            v = v + ops.activate(low_rank("v", xv), "sigmoid", first + ops.affine(v, -1))
        decay = ops.activate(ops.affine(ops.activate(low_rank("w", xw, "tanh"), "sigmoid"), -math.exp(-0.5)), "exp")
        rate, erased = ops.activate(low_rank("a", xa), "sigmoid"), self._unit_heads(k * w.time_mix_k_k.weight)
        k = k * ops.affine(ops.affine(rate, 1, -1) * w.time_mix_k_a.weight, 1, 1)
        y = self.scan(g, r, k, v, decay, erased, erased * rate)
        y = (self.head_norm(w, y) if w.get("time_mix_ln") else y) + self.bonus(r, k, v, w.time_mix_r_k.weight)
        return g.linear(y * low_rank("g", xg[0], "sigmoid") if xg else y, w.time_mix_output)

    def _unit_heads(self, x: Tensor) -> Tensor:
        scale = constant(np.full(self.head_size, self.head_size**-0.5, np.float32))
        return ops.rms_norm(self.in_heads(x), scale, 1e-24 / self.head_size).reshape(*x.shape)

    def declared_name(self, hf_name: str) -> str | None:
        for pattern, name in _RENAMED.items():
            hf_name = re.sub(pattern, name, hf_name)
        numbered = re.sub(rf"(?<=attn\.x)_([{_INPUTS}])$", lambda match: f".{_INPUTS.index(match[1])}", hf_name)
        return None if _UNUSED.search(hf_name) else super().declared_name(numbered)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for key, only in {"hidden_act": "sqrelu", "attn": None, "norm_first": True, "norm_bias": True}.items():
            require_setting(config, key, only)
        require_setting(config, "wkv_has_gate", True)
        n, head_size = config.count("hidden_size"), config.count("head_size", config.count("head_dim", 64))
        keys = rwkv_keys(config, head_size, 4 * n, config.number("layer_norm_epsilon", config.number("norm_eps", 1e-5)))
        for key, hf, factor, power in _RANKS.values():
            usual = 32 * max(1, round(factor * n**power / 32))
            keys[f"attention.{key}_lora_rank"] = config.count(
                f"lora_rank_{key}", config.count(f"{hf}_low_rank_dim", usual)
            )
        return keys
