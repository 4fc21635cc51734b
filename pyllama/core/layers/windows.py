"""Which layers attend only within a sliding window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyllama.core.hparams import layer_count, per_layer
from pyllama.core.layers.hybrid import layer_kinds, periodic_layers
from pyllama.core.positions.rope import hf_rope_parameters, read_base
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata

_SLIDES = {"sliding_attention": True, "full_attention": False}


def read_windows(
    metadata: Metadata, arch: str, n_layer: int, period: int | None, size: int | None = 0, *, full_first: bool = False
) -> list[int]:
    """Each layer's window, or 0. `period` and `size` are the defaults, for keys that the file lacks.

    The layer without a window is the last of each period, or else the first.
    """
    size, key = metadata.integer(f"{arch}.attention.sliding_window", size), f"{arch}.attention.sliding_window_pattern"
    if isinstance(metadata.get(key), np.ndarray):
        return [size if slides else 0 for slides in per_layer(metadata, key, n_layer)]
    pattern = periodic_layers(n_layer, period := metadata.integer(key, period))
    return [size if slides else 0 for slides in ([not period, *pattern[:-1]] if full_first else pattern)]


def read_rope_layers(metadata: Metadata, arch: str, usual: Sequence[int]) -> Sequence[int]:
    """Whether each layer has RoPE: by attention.rope_pattern, or else as is `usual` for the architecture."""
    key = f"{arch}.attention.rope_pattern"
    return per_layer(metadata, key, len(usual)) if key in metadata else usual


def read_window_base(metadata: Metadata, arch: str, default: float = 0.0) -> float:
    """RoPE's base in the layers with a window. 0 stands for the model's."""
    return read_base(metadata, key, default) if (key := f"{arch}.rope.freq_base_swa") in metadata else default


def window_pattern_keys(config: Metadata, slides: Sequence[bool]) -> dict[str, Any]:
    """For the architectures whose files list the kind of each layer."""
    size = config.count("sliding_window") if any(slides) else config.integer("sliding_window", 0)
    return {"attention.sliding_window": size, "attention.sliding_window_pattern": np.array(slides)}


def window_rope_keys(config: Metadata, head_dim: int) -> dict[str, Any]:
    """For a config.json that gives the layers with a window a RoPE of their own, which cannot be scaled."""
    kind, given = hf_rope_parameters(config, "sliding_attention")
    if kind != "default":
        raise UnsupportedError(f"RoPE scaling of type {kind!r} is not supported in layers with a sliding window")
    width = int(head_dim * given.number("partial_rotary_factor", 1.0))
    return {"rope.freq_base_swa": given.number("rope_theta"), "rope.dimension_count_swa": width}


def sliding_layers(config: Metadata, period: int) -> list[bool]:
    """From a config.json's layer_types or, in an older one, from its period: a number, or letters such as LLLG."""
    n_layer, key = layer_count(config, "num_hidden_layers"), "sliding_window_pattern"
    if "layer_types" not in config and isinstance(config.get(key), str):
        letters = layer_kinds(config, key, "LG")  # local and global
        return [letters[layer % len(letters)] == "L" for layer in range(n_layer)]
    return typed_layers(config) or periodic_layers(n_layer, config.count(key, period))


def typed_layers(config: Metadata) -> list[bool]:
    """Whether each layer has a window, by a config.json's layer_types. Empty if it has none."""
    if "layer_types" not in config:
        return []
    kinds = layer_kinds(config, "layer_types", list(_SLIDES), config.count("num_hidden_layers"))
    return [_SLIDES[kind] for kind in kinds]


def window_keys_from_hf(config: Metadata, period: int) -> dict[str, Any]:
    """The pattern is left out if it is the architecture's usual one, of `period`."""
    slides = sliding_layers(config, period)
    keys: dict[str, Any] = {"attention.sliding_window": config.integer("sliding_window", 0) if any(slides) else 0}
    if any(slides) and slides != periodic_layers(len(slides), period):
        own = slides.index(False) + 1 if not all(slides) else 0
        is_periodic = slides == periodic_layers(len(slides), own)  # older builds of llama.cpp read only a period
        keys["attention.sliding_window_pattern"] = own if is_periodic else np.array(slides)
    return keys


def read_listed_windows(metadata: Metadata, arch: str, n_layer: int) -> list[int]:
    """Each layer's window, or 0, in an architecture that llama.cpp runs without windows.

    Other writers may give such a file a `sliding_window` that the model does not use. So it counts only beside
    `sliding_layers`, which our conversion writes.
    """
    if (key := f"{arch}.attention.sliding_layers") not in metadata:
        return [0] * n_layer
    size = metadata.count(f"{arch}.attention.sliding_window")
    return [size if slides else 0 for slides in per_layer(metadata, key, n_layer)]


def listed_window_keys(config: Metadata, slides: Sequence[bool]) -> dict[str, Any]:
    """The keys that `read_listed_windows` reads. There are none for a config.json without a `sliding_window`."""
    if not (any(slides) and config.integer("sliding_window", 0)):
        return {}
    return {"attention.sliding_window": config.count("sliding_window"), "attention.sliding_layers": np.array(slides)}


def listed_rope_bases(config: Metadata, usual: list[float]) -> list[float]:
    """A config.json's layer_rope_theta, which is 0 for a layer without RoPE."""
    bases = config.get("layer_rope_theta", usual)
    if not isinstance(bases, list) or len(bases) != len(usual):
        raise ModelFileError(f"layer_rope_theta must have a number for each layer, but is {bases!r:.60}")
    return [Metadata({"layer_rope_theta": base or 0}).number("layer_rope_theta") for base in bases]


def kv_source(windows: Sequence[int], layer: int, first_sharing: int) -> int | None:
    """From `first_sharing` on, a layer reads the keys and values of the last one of its own kind before that."""
    if layer < first_sharing:
        return None
    if not (alike := [at for at in range(first_sharing) if windows[at] == windows[layer]]):
        raise ModelFileError(f"shared_kv_layers leaves layer {layer} no earlier one of its kind to read")
    return alike[-1]
