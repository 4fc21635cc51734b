"""Rotary position embedding: its frequencies, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pyllama.core.hparams import Hparams
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Floats

RopeStyle = Literal["interleaved", "halves"]


def _yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1.0))


@dataclass(frozen=True)
class Rope:
    width: int
    base: float
    scaling: str  # none, linear or yarn
    freq_scale: float  # the inverse of the factor by which the context grows
    original_context: int
    ext_factor: float  # how far YaRN's fast frequencies stay unscaled; negative means 1 for yarn, and else 0
    beta_fast: float
    beta_slow: float
    truncate: bool
    attn_factor: float  # multiplies the magnitude
    yarn_magnitude: float  # stands in for the one that YaRN derives, unless it is 0
    divisors: str | None = "rope_freqs.weight"  # a tensor that the frequencies are divided by, if the model has it

    def __post_init__(self) -> None:
        if self.scaling not in ("none", "linear", "yarn"):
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

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams) -> Self:
        key = f"{arch}.rope.scaling"
        width = metadata.count(f"{arch}.rope.dimension_count", hp.head_dim)
        if width % 2 or width > hp.head_dim:
            raise ModelFileError(f"{arch}.rope.dimension_count is {width}, but must be even and at most {hp.head_dim}")
        factor = metadata.number(f"{key}.factor", metadata.number(f"{arch}.rope.scale_linear", 0.0))
        return cls(
            width=width,
            base=metadata.number(f"{arch}.rope.freq_base", 10000.0),
            scaling=metadata.string(f"{key}.type", "linear"),
            freq_scale=1 / (factor or 1),
            original_context=metadata.integer(f"{key}.original_context_length", 0) or hp.n_ctx_train,
            ext_factor=metadata.number(f"{key}.yarn_ext_factor", -1.0),
            beta_fast=metadata.number(f"{key}.yarn_beta_fast", 32.0),
            beta_slow=metadata.number(f"{key}.yarn_beta_slow", 1.0),
            truncate=metadata.flag(f"{key}.yarn_truncate", True),
            attn_factor=metadata.number(f"{key}.attn_factor", 1.0),
            yarn_magnitude=metadata.number(f"{key}.yarn_attn_factor", 0.0),
        )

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
        """YaRN keeps the pairs that turn `beta_fast` times in the original context, and ramps to full scaling."""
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
        return self.frequencies() / (divisors.numpy() if divisors else 1)

    def magnitude(self) -> float:
        return self.attn_factor * ((self.yarn_magnitude or _yarn_magnitude(1 / self._scale)) if self._yarn_mix else 1)


@dataclass(frozen=True, eq=False)
class KeyRotation:
    """Moves keys that RoPE has already rotated to other positions. Their magnitude stays as it is."""

    frequencies: Floats
    interleaved: bool

    @classmethod
    def of(cls, rope: Rope, style: RopeStyle | None, weights: Mapping[str, Tensor]) -> Self:
        return cls(rope.divided(weights).astype(np.float32), style == "interleaved")

    def by(self, distances: Sequence[int]) -> Callable[[Floats], Floats]:
        """What turns keys (cells, heads, width), each by its distance, in place."""
        angles = np.array(distances, np.float64)[:, None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def turn(keys: Floats) -> Floats:
            rotated = keys[..., : 2 * self.frequencies.size]
            first, second = (rotated[..., ::2], rotated[..., 1::2]) if self.interleaved else np.split(rotated, 2, -1)
            with np.errstate(all="ignore"):  # a key that overflowed is reported by the decode that reads it
                first[:], second[:] = first * cos - second * sin, first * sin + second * cos
            return keys

        return turn


def hf_rope_parameters(config: Metadata) -> tuple[str, Metadata]:
    """transformers 5 keeps everything in rope_parameters. Before it there were rope_theta and rope_scaling."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(given, dict):
        raise ModelFileError(f"the RoPE parameters must be an object, but are {given!r}")
    outer = {"rope_theta": config.number("rope_theta", 10000.0)}
    parameters = Metadata(outer | {key: value for key, value in given.items() if value is not None})
    return parameters.string("rope_type", parameters.string("type", "default")), parameters


def rope_keys_from_hf(config: Metadata) -> dict[str, Any]:
    kind, given = hf_rope_parameters(config)
    keys: dict[str, Any] = {"rope.freq_base": given.number("rope_theta")}
    if kind in ("default", "llama3"):  # the second is stored as a tensor
        return keys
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
        magnitude = usual = _yarn_magnitude(factor)
        if given.get("mscale") and given.get("mscale_all_dim"):
            above, below = (_yarn_magnitude(factor, given.number(key)) for key in ("mscale", "mscale_all_dim"))
            magnitude = above / below
        if (magnitude := given.number("attention_factor", magnitude)) != usual:
            scaling["attn_factor"] = magnitude / usual  # the one key for this that llama.cpp reads too
    return keys | {f"rope.scaling.{key}": value for key, value in scaling.items()}


def llama3_divisors(config: Metadata, rope: Rope) -> Floats | None:
    """Llama 3 divides slow frequencies by `factor`, keeps fast ones, and blends those between."""
    kind, given = hf_rope_parameters(config)
    if kind != "llama3":
        return None
    low, high = given.number("low_freq_factor", 1.0), given.number("high_freq_factor", 4.0)
    turns = given.count("original_max_position_embeddings", 8192) * rope.unscaled_frequencies() / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    if (factor := given.number("factor", 8.0)) <= 0:
        raise ModelFileError(f"the RoPE scaling factor must be above 0, but is {factor}")
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)
