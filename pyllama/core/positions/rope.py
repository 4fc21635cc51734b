"""Rotary position embedding: its frequencies, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pyllama.core.hparams import Hparams
from pyllama.core.weights import Vector, Weights
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

RopeStyle = Literal["interleaved", "halves"]

DIVISORS = "rope_freqs.weight"
# LongRoPE's, for contexts up to the original length and for longer ones.
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_STANDSTILL = 1e30  # the divisor of a pair that does not rotate
_MIN_FACTOR = 1e-6  # far below any that is used, and far above those whose angles overflow float32
_ALSO_AT_THE_TOP = ("rope_theta", "partial_rotary_factor")


def _yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1.0))


def read_base(metadata: Metadata, key: str, default: float) -> float:
    if (base := metadata.number(key, default)) <= 1:
        raise ModelFileError(f"{key} is {base:g}, but RoPE's base must be above 1")
    return base


def read_width(metadata: Metadata, key: str, head_dim: int) -> int:
    """How many elements of a head are rotated: by default, all."""
    if (width := metadata.count(key, head_dim)) % 2 or width > head_dim:
        raise ModelFileError(f"{key} is {width}, but must be even and at most {head_dim}")
    return width


def _checked_factor(key: str, factor: float) -> float:
    if factor < _MIN_FACTOR:
        raise ModelFileError(f"{key} is {factor:g}, but must be above 0, and at least {_MIN_FACTOR:g}")
    return factor


@dataclass(frozen=True)
class RopeConfig:
    """RoPE's width and base, with any scaling such as YaRN."""

    width: int
    base: float
    scaling: str  # none, linear, yarn or longrope
    freq_scale: float  # the inverse of the factor by which the context grows
    original_context: int
    ext_factor: float  # how far YaRN's fast frequencies stay unscaled; negative means 1 for yarn, and else 0
    beta_fast: float
    beta_slow: float
    truncate: bool
    attn_factor: float  # multiplies the magnitude
    yarn_magnitude: float  # stands in for the one that YaRN derives, unless it is 0
    divisors: str | None = DIVISORS  # a tensor that the frequencies are divided by, if the model has it
    yarn_damping: float = 0.0  # YaRN's magnitude is divided by the one that this weight gives

    def __post_init__(self) -> None:
        if self.scaling not in ("none", "linear", "yarn", "longrope"):
            raise UnsupportedError(f"RoPE scaling of type {self.scaling!r} is not supported")
        for name, floor in (
            ("base", 1),
            ("freq_scale", 0),
            ("original_context", 0),
            ("beta_fast", 0),
            ("beta_slow", 0),
        ):
            if not floor < getattr(self, name) < math.inf:
                raise ArgumentError(f"RoPE's {name} must be above {floor}, but is {getattr(self, name)}")
        if self.freq_scale > 1 / _MIN_FACTOR:
            raise ArgumentError(f"RoPE's freq_scale must be at most {1 / _MIN_FACTOR:g}, but is {self.freq_scale:g}")

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams) -> Self:
        key = f"{arch}.rope.scaling"
        width = read_width(metadata, f"{arch}.rope.dimension_count", hp.head_dim)
        factor_key = f"{key}.factor" if f"{key}.factor" in metadata else f"{arch}.rope.scale_linear"
        return cls(
            width=width,
            base=read_base(metadata, f"{arch}.rope.freq_base", 10000.0),
            scaling=metadata.string(f"{key}.type", "linear"),
            freq_scale=1 / _checked_factor(factor_key, metadata.number(factor_key, 0.0) or 1.0),
            original_context=metadata.integer(f"{key}.original_context_length", 0) or hp.n_ctx_train,
            ext_factor=metadata.number(f"{key}.yarn_ext_factor", -1.0),
            beta_fast=metadata.number(f"{key}.yarn_beta_fast", 32.0),
            beta_slow=metadata.number(f"{key}.yarn_beta_slow", 1.0),
            truncate=metadata.flag(f"{key}.yarn_truncate", True),
            attn_factor=metadata.number(f"{key}.attn_factor", 1.0),
            yarn_magnitude=metadata.number(f"{key}.yarn_attn_factor", 0.0),
        )

    def with_long_factors(self, n_ctx: int) -> Self:
        """LongRoPE's are chosen once, by the size of the context, so that cached keys stay valid."""
        return replace(self, divisors=LONG_FACTORS if n_ctx > self.original_context else SHORT_FACTORS)

    @property
    def _yarn_mix(self) -> float:
        return self.ext_factor if self.ext_factor >= 0 else float(self.scaling == "yarn")

    @property
    def _scale(self) -> float:
        return 1.0 if self.scaling == "none" else self.freq_scale

    def unscaled_frequencies(self) -> NDArray[np.float64]:
        """Radians a position, for each pair."""
        return self.base ** (-np.arange(0, self.width, 2, dtype=np.float64) / self.width)

    def frequencies(self) -> NDArray[np.float64]:
        """The scaled frequencies. YaRN keeps pairs that turn `beta_fast` times in the original context, and ramps."""
        first, last = (
            self.width * math.log(self.original_context / (turns * math.tau)) / (2 * math.log(self.base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        ramp = np.clip((np.arange(self.width // 2) - first) / max(last - first, 1e-3), 0, 1)
        kept: NDArray[np.float64] = self._yarn_mix * (1 - ramp)
        return self.unscaled_frequencies() * (kept + (1 - kept) * self._scale)

    def divided(self, weights: Mapping[str, Tensor]) -> NDArray[np.float64]:
        """The frequencies that are used."""
        divisors = weights.get(self.divisors or "")
        return self.frequencies() / (divisors.numpy()[: self.width // 2] if divisors else 1)

    def magnitude(self) -> float:
        derived = _yarn_magnitude(1 / self._scale) / _yarn_magnitude(1 / self._scale, self.yarn_damping)
        return self.attn_factor * ((self.yarn_magnitude or derived) if self._yarn_mix else 1)


def divisor_weights(rope: RopeConfig | None, *names: str) -> Weights:
    """Declares the tensors of those whole names, each as optional. By default, those that its scaling uses."""
    assert rope
    names = names or ((LONG_FACTORS, SHORT_FACTORS) if rope.scaling == "longrope" else (DIVISORS,))
    return {name.removesuffix(".weight"): Vector(rope.width // 2, optional=True) for name in names}


@dataclass(frozen=True, eq=False)
class KShift:
    """The K-shift: moves keys that RoPE has already rotated to other positions. Their magnitude stays as it is."""

    frequencies: Floats
    interleaved: bool

    @classmethod
    def of(cls, rope: RopeConfig, style: RopeStyle | None, weights: Mapping[str, Tensor]) -> Self:
        return cls(rope.divided(weights).astype(np.float32), style == "interleaved")

    def by(self, deltas: Sequence[int]) -> Callable[[Floats], Floats]:
        """What rotates keys (cells, heads, width) in place, each by its change of position."""
        angles = np.array(deltas, np.float64)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def rotate(keys: Floats) -> Floats:
            rotated = keys[..., : 2 * self.frequencies.size]
            first, second = (rotated[..., ::2], rotated[..., 1::2]) if self.interleaved else np.split(rotated, 2, -1)
            with np.errstate(all="ignore"):  # a key that overflowed is reported by the decode that reads it
                first[:], second[:] = first * cos - second * sin, first * sin + second * cos
            return keys

        return rotate


def hf_rope_parameters(config: Metadata, layer_type: str = "full_attention") -> tuple[str, Metadata]:
    """The kind of RoPE, and its settings.

    transformers 5 keeps them in rope_parameters, perhaps by type of layer. Before it there was rope_scaling, and some
    were at the top.
    """
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    given = given.get(layer_type) or given if isinstance(given, dict) else given
    if not isinstance(given, dict):
        raise ModelFileError(f"the RoPE parameters must be an object, but are {given!r}")
    outer = {"rope_theta": 10000.0} | {key: config[key] for key in _ALSO_AT_THE_TOP if key in config}
    parameters = Metadata(outer | {key: value for key, value in given.items() if value is not None})
    if "long_factor" in parameters:  # Phi-3 has also called it su, and yarn
        return "longrope", parameters
    kind = parameters.string("rope_type", parameters.string("type", "default"))
    return "default" if kind == "mrope" else kind, parameters  # which says only that it is M-RoPE


def rotated_width(config: Metadata, head_dim: int) -> int:
    """For the models that obey partial_rotary_factor."""
    return int(head_dim * hf_rope_parameters(config)[1].number("partial_rotary_factor", 1.0))


def ntk_base(base: float, alpha: float, head_dim: int) -> float:
    """RoPE's base under NTK-aware scaling. An `alpha` of 0 means none."""
    return float(base * alpha ** (head_dim / max(head_dim - 2, 1))) if alpha > 0 else base


def with_ntk_alpha(config: Metadata) -> Metadata:
    """A config.json with Hunyuan's NTK-aware scaling, "dynamic" with an alpha, as the larger base that it means."""
    kind, given = hf_rope_parameters(config)
    if kind != "dynamic" or not given.number("alpha", 0.0):
        return config
    width = config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))
    base = ntk_base(given.number("rope_theta"), _checked_factor("RoPE's alpha", given.number("alpha")), width)
    return Metadata({**config, "rope_parameters": {"rope_theta": base}})


def _longrope_keys(config: Metadata, given: Metadata) -> dict[str, Any]:
    longest, key = config.count("max_position_embeddings"), "original_max_position_embeddings"
    original = config.count(key, given.count(key, longest))
    growth = math.log(max(given.number("factor", longest / original), 1.0)) / math.log(max(original, 2))
    return {
        "rope.scaling.type": "longrope",
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": given.number("attention_factor", math.sqrt(1 + growth)),
    }


def rope_keys_from_hf(config: Metadata, damping: float = 0.0) -> dict[str, Any]:
    """`damping` is the `RopeConfig.yarn_damping` that the model will have."""
    kind, given = hf_rope_parameters(config)
    keys: dict[str, Any] = {"rope.freq_base": given.number("rope_theta")}
    if kind in ("default", "llama3", "proportional"):  # the last two are stored as a tensor
        return keys
    if kind == "dynamic" and "alpha" not in given:  # changes nothing within max_position_embeddings
        return keys
    if kind == "longrope":
        return keys | _longrope_keys(config, given)
    if kind not in ("linear", "yarn"):
        raise UnsupportedError(f"RoPE scaling of type {kind!r} is not supported")
    factor = given.number("factor")
    scaling: dict[str, Any] = {"type": kind, "factor": factor}
    if kind == "yarn":
        longest = config.count("max_position_embeddings", 2048)
        scaling["original_context_length"] = given.count("original_max_position_embeddings", longest)
        scaling |= {f"yarn_{key}": given.number(key) for key in ("beta_fast", "beta_slow") if key in given}
        if "truncate" in given:
            scaling["yarn_truncate"] = given.flag("truncate")
        magnitude = _yarn_magnitude(factor)
        usual = magnitude / _yarn_magnitude(factor, damping)
        if given.get("mscale") and given.get("mscale_all_dim"):
            above, below = (_yarn_magnitude(factor, given.number(key)) for key in ("mscale", "mscale_all_dim"))
            magnitude = above / below
        if (magnitude := given.number("attention_factor", magnitude)) != usual:
            scaling["attn_factor"] = magnitude / usual  # the one key for this that llama.cpp reads too
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _llama3_divisors(given: Metadata, rope: RopeConfig) -> NDArray[np.float64]:
    """Llama 3 divides slow frequencies by `factor`, keeps fast ones, and blends those between."""
    low, high = given.number("low_freq_factor", 1.0), given.number("high_freq_factor", 4.0)
    turns = given.count("original_max_position_embeddings", 8192) * rope.unscaled_frequencies() / math.tau
    kept: NDArray[np.float64] = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / _factor(given, 8.0))


def _proportional_divisors(given: Metadata, rope: RopeConfig) -> NDArray[np.float64]:
    """Only the first pairs rotate, but with the frequencies that they have in the whole head."""
    n_rotated = int(given.number("partial_rotary_factor", 1.0) * rope.width / 2)
    return np.where(np.arange(rope.width // 2) < n_rotated, _factor(given, 1.0), _STANDSTILL)


def _factor(given: Metadata, default: float) -> float:
    return _checked_factor("the RoPE scaling factor", given.number("factor", default))


def _listed_divisors(given: Metadata, key: str, rope: RopeConfig) -> Floats:
    listed, pairs = given.get(key), rope.width // 2
    fits = isinstance(listed, list) and len(listed) == pairs
    if not fits or not all(type(one) in (int, float) and _MIN_FACTOR <= one < _STANDSTILL for one in given[key]):
        raise ModelFileError(f"{key} must list {pairs} numbers above 0, but is {listed!r:.60}")
    return np.array(listed, np.float32)


def rope_tensors_from_hf(config: Metadata, rope: RopeConfig) -> dict[str, Floats]:
    """The divisors, for the kinds of RoPE that have them."""
    kind, given = hf_rope_parameters(config)
    if kind == "longrope":
        keys = {LONG_FACTORS: "long_factor", SHORT_FACTORS: "short_factor"}
        return {name: _listed_divisors(given, key, rope) for name, key in keys.items()}
    divisors = {"llama3": _llama3_divisors, "proportional": _proportional_divisors}.get(kind)
    return {DIVISORS: divisors(given, rope).astype(np.float32)} if divisors else {}
