"""What changes a model's results without changing its weights: LoRA adapters and control vectors."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pyllama.ggml import Tensor, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats


class LowRank(NamedTuple):
    """A matrix gains `scale * b @ a`. A table's `a` has a row for each of its own, so it gains `scale * a @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float


class NormChange(NamedTuple):
    base: Floats
    difference: Floats


@dataclass(frozen=True, eq=False)
class Lora:
    """A LoRA adapter: its changes, by the name of the model's tensor. A tied embedding is a table and a matrix."""

    metadata: Metadata
    invocation: Sequence[int]  # the tokens that an activated LoRA starts at
    matrices: Mapping[str, LowRank]
    tables: Mapping[str, LowRank]
    norms: Mapping[str, NormChange]
    digest: bytes  # of the changes


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters and control vectors that a context applies."""

    loras: tuple[tuple[Lora, float], ...] = ()  # with their scales
    directions: Mapping[int, Tensor] = field(default_factory=dict)  # added to the output of that layer

    @cached_property
    def norms(self) -> Mapping[str, Tensor]:
        """By name, the weights that stand in for the model's norms."""
        weights: dict[str, Floats] = {}
        for lora, scale in self.loras:
            for name, (base, difference) in lora.norms.items():
                weights[name] = weights.get(name, base) + scale * difference
        return {name: constant(values) for name, values in weights.items()}

    @cached_property
    def fingerprint(self) -> bytes:
        """Equal for adapters that compute alike, whichever files they came from. Empty if there are none."""
        parts = [b"L" + lora.digest + struct.pack("<f", scale) for lora, scale in self.loras]
        parts += [b"C" + struct.pack("<I", at) + row.numpy().tobytes() for at, row in sorted(self.directions.items())]
        return hashlib.sha256(b"".join(parts)).digest() if parts else b""
