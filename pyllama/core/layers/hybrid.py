"""Models whose layers are of several kinds. A file gives no key heads to a layer that does not attend."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array

T = TypeVar("T")

ATTENTION_TYPES = ("attention", "full_attention")  # as config.json has named them
MAMBA_TYPES = ("mamba", "linear_attention")


def layer_kinds(config: Metadata, key: str, known: Sequence[str], count: int | None = None) -> Sequence[str]:
    """A list or a string, with an item for each layer."""
    kinds = config.get(key)
    if not isinstance(kinds, list | str) or not kinds or len(kinds) != (count or len(kinds)):
        raise ModelFileError(f"{key} must give the kind of each layer, but is {kinds!r:.80}")
    if unknown := [kind for kind in kinds if kind not in known]:
        raise UnsupportedError(f"{key} has layers of the kind {unknown[0]!r}, which is not supported")
    return kinds


def listed_layers(config: Metadata, key: str, count: int, usual: bool) -> list[bool]:
    """Whether each layer's number is in a list. Without the list, that is `usual` for all."""
    if key not in config:
        return [usual] * count
    if not isinstance(listed := config[key], list):
        raise ModelFileError(f"{key} must list the numbers of layers, but is {listed!r:.80}")
    return [layer in listed for layer in range(count)]


def layer_values(config: Metadata, key: str, count: int, read: Callable[[Metadata, str], T]) -> list[T]:
    """A setting with one value, or with a list that has one for each layer. `read` checks each; a null is 0."""
    values = config[key] if isinstance(config.get(key), list) else [read(config, key)] * count
    if len(values) < count:
        raise ModelFileError(f"{key} must have a value for each of {count} layers, but has {len(values)}")
    return [read(Metadata({key: 0 if value is None else value}), key) for value in values[:count]]


def periodic_layers(n_layer: int, period: int) -> list[bool]:
    """True for each layer but the last of each period. With a period of 0, for all."""
    return [not period or (layer + 1) % period != 0 for layer in range(n_layer)]


def in_layers(value: int, chosen: Sequence[bool]) -> Array:
    """A key's value for each layer: zero in those not chosen."""
    return np.array(chosen, np.int32) * value
