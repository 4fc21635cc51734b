"""Declarations of a model's weights. One declaration drives loading, shape checks and conversion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from pyllama.ggml import Tensor
from pyllama.ggml.types import Floats, Shape

FromHf = Callable[[Floats], Floats]
Role = Literal["matrix", "table", "vector"]  # multiplied; only looked up; float32 in every file


@dataclass(frozen=True)
class Slot:
    """One tensor of a file."""

    name: str
    shape: Shape
    role: Role
    required: bool
    hf_name: str | None
    transposed_in_hf: bool = False
    from_hf: FromHf | None = None
    keep_f32: bool = False


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A `.weight` tensor and its `.bias`, which is required if `bias`, and otherwise used when the file has one."""

    hf: str | None = None  # the module's name in a Hugging Face checkpoint
    bias: bool = False
    optional: bool = False
    from_hf: FromHf | None = None  # reorders the rows of the weight and of the bias

    def slots(self, name: str, hf_prefix: str) -> list[Slot]:
        raise NotImplementedError

    def _hf_name(self, prefix: str, suffix: str) -> str | None:
        return self.hf and f"{prefix}{self.hf}.{suffix}"

    def _bias(self, name: str, hf_prefix: str, width: int) -> Slot:
        return Slot(
            f"{name}.bias", (width,), "vector", self.bias, self._hf_name(hf_prefix, "bias"), False, self.from_hf
        )


@dataclass(frozen=True)
class Vector(Weight):
    width: int

    def slots(self, name: str, hf_prefix: str) -> list[Slot]:
        weight = Slot(f"{name}.weight", (self.width,), "vector", not self.optional, self._hf_name(hf_prefix, "weight"))
        return [weight, self._bias(name, hf_prefix, self.width)] if self.bias else [weight]


@dataclass(frozen=True)
class Matrix(Weight):
    rows: int
    columns: int
    transposed_in_hf: bool = False

    def slots(self, name: str, hf_prefix: str) -> list[Slot]:
        shape, hf_name = (self.rows, self.columns), self._hf_name(hf_prefix, "weight")
        weight = Slot(
            f"{name}.weight", shape, "matrix", not self.optional, hf_name, self.transposed_in_hf, self.from_hf
        )
        return [weight, self._bias(name, hf_prefix, self.rows)]


@dataclass(frozen=True)
class Table(Weight):
    """Embeddings."""

    rows: int
    columns: int
    keep_f32: bool = False

    def slots(self, name: str, hf_prefix: str) -> list[Slot]:
        shape, hf_name = (self.rows, self.columns), self._hf_name(hf_prefix, "weight")
        return [Slot(f"{name}.weight", shape, "table", not self.optional, hf_name, keep_f32=self.keep_f32)]


Weights = dict[str, Weight]


@dataclass(frozen=True)
class Parameter:
    weight: Tensor
    bias: Tensor | None


class Layer:
    """The loaded weights under one prefix, as attributes named as they were declared."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    def get(self, name: str) -> Parameter | None:
        weight = self._tensors.get(f"{self._prefix}{name}.weight")
        return Parameter(weight, self._tensors.get(f"{self._prefix}{name}.bias")) if weight else None

    def __getattr__(self, name: str) -> Parameter:
        parameter = self.get(name)
        if parameter is None:
            raise AttributeError(f"the model has no {self._prefix}{name}.weight")
        return parameter
