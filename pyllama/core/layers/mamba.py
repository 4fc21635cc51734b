"""The mixers of Mamba 1 and 2: a short convolution, and then a selective scan."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.weights import Layer, Matrix, Parameter, Values, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import scan_ops
from pyllama.ggml.types import Floats, Shape


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Neighbouring runs of columns."""
    return [ops.columns(x, sum(widths[:at]), sum(widths[: at + 1])) for at in range(len(widths))]


def conv_weights(name: str, channels: int, width: int, hf: str) -> Weights:
    return {
        f"{name}.weight": Values((channels, width), hf=hf, hf_shape=(channels, 1, width)),
        f"{name}.bias": Values((channels,), hf=hf, hf_suffix=".bias", optional=True),
    }


def convolve(g: GraphBuilder, conv: Parameter, x: Tensor, then: ops.Activation | None = None) -> Tensor:
    """The layer must have a state named `conv`."""
    return g.carried(scan_ops.causal_conv(x, conv.weight, conv.bias, g.state("conv"), g.flow, then))


def _rates(logarithms: Floats) -> Floats:
    return -np.exp(logarithms)


def selective_scan(g: GraphBuilder, w: Layer, x: Tensor, steps: Tensor, b: Tensor, c: Tensor, groups: int) -> Tensor:
    rates, skip = w.values("ssm_a").reshape(steps.shape[1], -1), w.values("ssm_d")
    b, c = (shared.reshape(x.shape[0], groups, -1) for shared in (b, c))
    steps = ops.activate(steps, "softplus")
    return g.carried(scan_ops.ssm_scan(x, steps, rates, b, c, skip.reshape(-1), g.state("scan"), g.flow))


@dataclass(frozen=True)
class Mamba1Mixer:
    inner: int
    conv_width: int
    size: int  # of each channel's state
    rank: int  # of the projection to steps
    bare_norm_epsilon: float | None = None  # Falcon-Mamba normalizes the steps, B and C, with no weights

    @classmethod
    def read(cls, metadata: Metadata, arch: str) -> Self:
        keys = ("inner_size", "conv_kernel", "state_size", "time_step_rank")
        mixer = cls(*(metadata.count(f"{arch}.ssm.{key}") for key in keys))
        if not metadata.flag(f"{arch}.ssm.dt_b_c_rms", False):
            return mixer
        usual = metadata.number(f"{arch}.attention.layer_norm_rms_epsilon")
        return replace(mixer, bare_norm_epsilon=metadata.number(f"{arch}.ssm.dt_b_c_rms_epsilon", usual))

    def weights(self, n_embd: int, hf: str) -> Weights:
        return {
            "ssm_in": Matrix(2 * self.inner, n_embd, hf=f"{hf}.in_proj"),
            **conv_weights("ssm_conv1d", self.inner, self.conv_width, f"{hf}.conv1d"),
            "ssm_x": Matrix(self.rank + 2 * self.size, self.inner, hf=f"{hf}.x_proj"),
            "ssm_dt": Matrix(self.inner, self.rank, hf=f"{hf}.dt_proj", bias=True),
            "ssm_a": Values((self.inner, self.size), hf=f"{hf}.A_log", hf_suffix="", from_hf=_rates),
            "ssm_d": Values((self.inner,), hf=f"{hf}.D", hf_suffix=""),
            "ssm_out": Matrix(n_embd, self.inner, hf=f"{hf}.out_proj"),
        }

    def states(self) -> dict[str, Shape]:
        scan = scan_ops.ssm_state_shape(self.inner, self.inner, self.size)
        return {"conv": (self.conv_width - 1, self.inner), "scan": scan}

    def __call__(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x, gate = split(g.linear(x, w.ssm_in), self.inner, self.inner)
        x = convolve(g, w.ssm_conv1d, x, "silu")
        parts = zip(split(g.linear(x, w.ssm_x), self.rank, self.size, self.size), ("dt", "b", "c"), strict=True)
        steps, b, c = (self._normed(g, part, w.get(f"ssm_{name}_norm")) for part, name in parts)
        y = selective_scan(g, w, x, g.linear(steps, w.ssm_dt), b, c, groups=1)
        return g.linear(ops.activate(gate, "silu", y), w.ssm_out)

    def _normed(self, g: GraphBuilder, x: Tensor, norm: Parameter | None) -> Tensor:
        if norm or self.bare_norm_epsilon is None:
            return g.norm(x, norm) if norm else x
        return ops.rms_norm(x, constant(np.ones(x.shape[1], np.float32)), self.bare_norm_epsilon)


@dataclass(frozen=True)
class Mamba2Mixer:
    inner: int
    conv_width: int
    size: int  # of each channel's state
    heads: int
    groups: int
    norm_epsilon: float = 0.0  # if it is not the model's

    @classmethod
    def read(cls, metadata: Metadata, arch: str) -> Self:
        keys = ("inner_size", "conv_kernel", "state_size", "time_step_rank", "group_count")
        mixer = cls(*(metadata.count(f"{arch}.ssm.{key}") for key in keys))
        if mixer.inner % mixer.heads or mixer.heads % mixer.groups:
            raise ModelFileError(f"{mixer.inner} channels cannot form {mixer.heads} heads in {mixer.groups} groups")
        return replace(mixer, norm_epsilon=metadata.number(f"{arch}.ssm.norm_epsilon", 0.0))

    @property
    def _convolved(self) -> int:
        return self.inner + 2 * self.groups * self.size

    def weights(self, n_embd: int, hf: str) -> Weights:
        by_head = Values((self.heads, 1), hf_suffix="", hf_shape=(self.heads,))
        by_group = (self.groups, self.inner // self.groups)
        return {
            "ssm_in": Matrix(self.inner + self._convolved + self.heads, n_embd, hf=f"{hf}.in_proj"),
            **conv_weights("ssm_conv1d", self._convolved, self.conv_width, f"{hf}.conv1d"),
            "ssm_dt.bias": Values((self.heads,), hf=f"{hf}.dt_bias", hf_suffix=""),
            "ssm_a": replace(by_head, hf=f"{hf}.A_log", from_hf=_rates),
            "ssm_d": replace(by_head, hf=f"{hf}.D"),
            "ssm_norm.weight": Values(by_group, hf=f"{hf}.norm", hf_shape=(self.inner,), from_hf=np.ravel),
            "ssm_out": Matrix(n_embd, self.inner, hf=f"{hf}.out_proj"),
        }

    def states(self) -> dict[str, Shape]:
        scan = scan_ops.ssm_state_shape(self.inner, self.heads, self.size)
        return {"conv": (self.conv_width - 1, self._convolved), "scan": scan}

    def __call__(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        gate, x, steps = split(g.linear(x, w.ssm_in), self.inner, self._convolved, self.heads)
        x, b, c = split(convolve(g, w.ssm_conv1d, x, "silu"), self.inner, *[self.groups * self.size] * 2)
        y = ops.activate(gate, "silu", selective_scan(g, w, x, steps + w.values("ssm_dt.bias"), b, c, self.groups))
        if not w.get("ssm_norm"):  # as in the smallest Falcon-H1
            return g.linear(y, w.ssm_out)
        scales = w.ssm_norm.weight.reshape(-1)
        if self.norm_epsilon > 0:
            ones = constant(np.ones(self.inner // self.groups, np.float32))
            normed = ops.rms_norm(y.reshape(y.shape[0], self.groups, -1), ones, self.norm_epsilon)
            return g.linear(normed.reshape(*y.shape) * scales, w.ssm_out)
        if self.groups == 1:
            return g.linear(g.norm(y, Parameter(scales, None)), w.ssm_out)
        return g.linear(g.norm(y.reshape(y.shape[0], self.groups, -1), None).reshape(*y.shape) * scales, w.ssm_out)


def mixer_keys(mixer: Mamba1Mixer | Mamba2Mixer) -> dict[str, Any]:
    keys = {"inner_size": mixer.inner, "conv_kernel": mixer.conv_width, "state_size": mixer.size}
    if isinstance(mixer, Mamba1Mixer):
        keys["time_step_rank"] = mixer.rank
    else:
        keys |= {"time_step_rank": mixer.heads, "group_count": mixer.groups}
    return {f"ssm.{key}": value for key, value in keys.items()}


def step_rank_from_hf(config: Metadata, key: str) -> int:
    return math.ceil(config.count("hidden_size") / 16) if config.get(key, "auto") == "auto" else config.count(key)


def require_unlimited_steps(config: Metadata) -> None:
    """transformers spells infinity in two ways."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        if config.get(key, [0, math.inf]) not in ([0, math.inf], [0, {"__float__": "Infinity"}]):
            raise UnsupportedError(f"{key} is {config[key]!r}, but only 0 to infinity is supported")
