"""Gated DeltaNet, which stands in for attention: a short convolution, the gated delta rule, and a gated norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams, per_layer
from pyllama.core.layers.hybrid import layer_kinds, periodic_layers
from pyllama.core.weights import ByColumns, Layer, Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.ops.scan_ops import DeltaRule, delta_rule
from pyllama.ggml.types import Floats, Shape

_KINDS = ("linear_attention", "full_attention", "indexed_attention")


def _cut(x: Tensor, first: int, groups: int = 1) -> tuple[Tensor, Tensor]:
    """The `first` columns of each of a row's equal groups, and the others."""
    tokens, x = x.shape[0], x.reshape(x.shape[0], groups, -1)
    return ops.columns(x, 0, first).reshape(tokens, -1), ops.columns(x, first, x.shape[2]).reshape(tokens, -1)


@dataclass(frozen=True)
class DeltaNet:
    """Checkpoints group value heads by key head. Where a file's are not `grouped`, conversion deals them out."""

    heads: DeltaRule
    taps: int  # of the convolution
    layers: frozenset[int]
    gate: ops.Activation = "silu"  # of the output

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams, grouped: bool) -> Self:
        keys = ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
        key_heads, value_heads, key_width, n_values, taps = (metadata.count(f"{arch}.ssm.{key}") for key in keys)
        if value_heads % key_heads or n_values % value_heads:
            raise ModelFileError(f"{value_heads} value heads cannot share {key_heads} key heads and {n_values} values")
        recurrent: Sequence[int] = periodic_layers(hp.n_layer, metadata.count(f"{arch}.full_attention_interval", 4))
        if (key := f"{arch}.attention.recurrent_layers") in metadata:
            recurrent = per_layer(metadata, key, hp.n_layer)
        heads = DeltaRule(key_heads, value_heads, key_width, n_values // value_heads, grouped)
        return cls(heads, taps, frozenset(compress(range(hp.n_layer), recurrent)))

    @property
    def _channels(self) -> int:
        return 2 * self.heads.n_keys + self.heads.n_values

    def states(self) -> dict[str, Shape]:
        return {"conv": (self.taps - 1, self._channels), "delta": self.heads.state_shape}

    def weights(self, n_embd: int) -> Weights:
        heads, channels, hf = self.heads, self._channels, "linear_attn"
        each: dict[str, Any] = {"shape": (heads.value_heads,), "hf_suffix": ""}
        return {
            **(self._joint_inputs if heads.grouped else self._separate_inputs)(n_embd, f"{hf}.in_proj"),
            "ssm_conv1d.weight": Values(
                (channels, self.taps),
                hf=f"{hf}.conv1d",
                hf_shape=(channels, 1, self.taps),
                from_hf=self._dealt_channels,
            ),
            "ssm_dt.bias": Values(hf=f"{hf}.dt_bias", from_hf=self._dealt, **each),
            "ssm_a": Values(hf=f"{hf}.A_log", from_hf=lambda logs: -np.exp(self._dealt(logs)), **each),
            "ssm_norm": Vector(heads.value_width, hf=f"{hf}.norm"),
            "ssm_out": Matrix(n_embd, heads.n_values, hf=f"{hf}.out_proj", from_hf=ByColumns(self._dealt)),
        }

    def _separate_inputs(self, n_embd: int, hf: str) -> Weights:
        """Newer files join them in pairs."""
        heads, channels = self.heads, self._channels
        by_head = Matrix(heads.value_heads, n_embd, from_hf=self._dealt, replaced_by="ssm_beta_alpha")
        return {
            "attn_qkv": Matrix(
                channels, n_embd, hf=f"{hf}_qkv", from_hf=self._dealt_channels, replaced_by="attn_qkv_gate"
            ),
            "attn_gate": Matrix(heads.n_values, n_embd, hf=f"{hf}_z", from_hf=self._dealt, replaced_by="attn_qkv_gate"),
            "attn_qkv_gate": Matrix(channels + heads.n_values, n_embd, optional=True),
            "ssm_beta": replace(by_head, hf=f"{hf}_b"),
            "ssm_alpha": replace(by_head, hf=f"{hf}_a"),
            "ssm_beta_alpha": Matrix(2 * heads.value_heads, n_embd, optional=True),
        }

    def _joint_inputs(self, n_embd: int, hf: str) -> Weights:
        """`ssm_ba`, and the `ssm_in` of older files, are as in a checkpoint: all the rows of one key head together."""
        heads, rows = self.heads, self._channels + self.heads.n_values
        joint: dict[str, Any] = {"hf": f"{hf}_qkvz", "hf_shape": (rows, n_embd), "replaced_by": "ssm_in"}
        return {
            "attn_qkv": Matrix(self._channels, n_embd, from_hf=lambda all: np.vstack(self._parts(all)[:3]), **joint),
            "attn_gate": Matrix(heads.n_values, n_embd, from_hf=lambda all: self._parts(all)[3], **joint),
            "ssm_in": Matrix(rows, n_embd, optional=True),
            "ssm_ba": Matrix(2 * heads.value_heads, n_embd, hf=f"{hf}_ba"),
        }

    def _parts(self, rows: Floats) -> list[Floats]:
        """Those for queries, keys, values and gates."""
        heads, columns = self.heads, rows.shape[1]
        ends = np.cumsum([heads.key_width, heads.key_width, heads.n_values // heads.key_heads])
        return [part.reshape(-1, columns) for part in np.split(rows.reshape(heads.key_heads, -1, columns), ends, 1)]

    def _dealt(self, rows: Floats) -> Floats:
        """Rows by value head, in the file's order of heads."""
        heads = self.heads
        groups = rows.reshape(heads.key_heads, heads.value_heads // heads.key_heads, -1)
        return rows if heads.grouped else groups.swapaxes(0, 1).reshape(rows.shape)

    def _dealt_channels(self, rows: Floats) -> Floats:
        return np.concatenate([rows[: 2 * self.heads.n_keys], self._dealt(rows[2 * self.heads.n_keys :])])

    def mix(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        qkv, gate = self._channels_and_gate(g, w, x)
        beta, alpha = self._by_head(g, w, x)
        taps = w.values("ssm_conv1d.weight")
        qkv = g.carried(scan_ops.causal_conv(qkv, taps, None, g.state("conv"), g.flow, then="silu"))
        log_decays = ops.activate(alpha + w.values("ssm_dt.bias"), "softplus") * w.values("ssm_a")
        y = g.carried(delta_rule(qkv, log_decays, ops.activate(beta, "sigmoid"), g.state("delta"), g.flow, self.heads))
        return g.linear(ops.activate(gate, self.gate, g.norm(y, w.ssm_norm).reshape(*gate.shape)), w.ssm_out)

    def _channels_and_gate(self, g: GraphBuilder, w: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.heads
        if joined := w.get("attn_qkv_gate"):
            return _cut(g.linear(x, joined), self._channels)
        if joined := w.get("ssm_in"):
            qk, rest = _cut(g.linear(x, joined), 2 * heads.key_width, heads.key_heads)
            v, gate = _cut(rest, heads.n_values // heads.key_heads, heads.key_heads)
            return ops.concat(ops.concat(*_cut(qk, heads.key_width, heads.key_heads)), v), gate
        return g.linear(x, w.attn_qkv), g.linear(x, w.attn_gate)

    def _by_head(self, g: GraphBuilder, w: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        """What sets each head's rate, and its decay."""
        heads = self.heads
        if joined := w.get("ssm_beta_alpha"):
            return _cut(g.linear(x, joined), heads.value_heads)
        if joined := w.get("ssm_ba"):
            return _cut(g.linear(x, joined), heads.run, heads.key_heads)
        return g.linear(x, w.ssm_beta), g.linear(x, w.ssm_alpha)


def delta_keys_from_hf(config: Metadata, n_mtp_layers: int) -> dict[str, Any]:
    value_heads, n_layer = config.count("linear_num_value_heads", 32), config.count("num_hidden_layers")
    recurrent = periodic_layers(n_layer, config.count("full_attention_interval", 4))
    if "layer_types" in config:
        recurrent = [kind == "linear_attention" for kind in layer_kinds(config, "layer_types", _KINDS, n_layer)]
    return {
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
        "ssm.state_size": config.count("linear_key_head_dim", 128),
        "ssm.group_count": config.count("linear_num_key_heads", 16),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * config.count("linear_value_head_dim", 128),
        "attention.recurrent_layers": np.array(recurrent + [False] * n_mtp_layers),
        "full_attention_interval": [*recurrent, False].index(False) + 1,  # all that older readers go by
    }
