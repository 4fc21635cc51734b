"""Declarations of a model's weights. One declaration drives loading, shape checks and conversion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from pyllama.ggml import Tensor
from pyllama.ggml.types import Floats, Shape

FromHf = Callable[[Floats], Floats]
Role = Literal["matrix", "table", "vector"]  # multiplied; only looked up; float32 in every file
EXPERT = "{expert}"  # in a checkpoint's name, stands for the number of each matrix of a stack


class Origin(NamedTuple):
    """Where a tensor is in a Hugging Face checkpoint. `arrange` takes a stack's matrices one at a time."""

    name: str
    shape: Shape
    arrange: FromHf | None
    more: tuple[str, ...] = ()  # others of that shape; `arrange` then takes them all, along a new first axis


class TensorSpec(NamedTuple):
    """The declaration of one tensor of a file."""

    name: str
    shape: Shape
    role: Role
    required: bool
    origins: tuple[Origin, ...] = ()  # the first that a checkpoint has is taken
    keep_f32: bool = False
    replaced_by: str | None = None  # a tensor that makes this one needless
    any_shape: bool = False  # a file may have its numbers in another shape
    limit: int = 0  # if set, it holds indices below this
    may_be_flat: bool = False  # a file may have a stack's matrices one above another


@dataclass(eq=False, repr=False, kw_only=True)
class Weight:
    """The declaration of a weight.

    A `.weight` tensor and its `.bias`, which is required if `bias`, and otherwise used when the file has one.
    """

    hf: str | None = None  # the module's name in a Hugging Face checkpoint
    hf_suffix: str = ".weight"  # empty for a parameter that is no module's weight, and so has no bias there
    hf_shape: Shape | None = None  # if `from_hf` changes it
    from_hf: FromHf | None = None  # rearranges the weight, and a matrix's bias
    hf_more: tuple[str, ...] = ()  # further modules, whose weights `from_hf` gets stacked behind the first's
    otherwise: Weight | None = None  # how other checkpoints hold it
    bias: bool = False
    optional: bool = False
    replaced_by: str | None = None  # another weight of its layer, which a file may have in its place
    keep_f32: bool = False

    def tensor_specs(self, prefix: str, name: str, hf_prefix: str) -> list[TensorSpec]:
        specs = self._specs(prefix + name, hf_prefix)
        if self.replaced_by:
            specs = [spec._replace(replaced_by=f"{prefix}{self.replaced_by}.weight") for spec in specs]
        if self.otherwise:
            others = {spec.name: spec.origins for spec in self.otherwise.tensor_specs(prefix, name, hf_prefix)}
            specs = [spec._replace(origins=spec.origins + others.get(spec.name, ())) for spec in specs]
        return specs

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        raise NotImplementedError

    def _weight(self, name: str, hf_prefix: str, shape: Shape, role: Role) -> TensorSpec:
        first, *more = (f"{hf_prefix}{module}{self.hf_suffix}" for module in (self.hf, *self.hf_more))
        origin = Origin(first, self.hf_shape or shape, self.from_hf, tuple(more))
        return TensorSpec(name, shape, role, not self.optional, (origin,) if self.hf else (), self.keep_f32)

    def _bias(self, name: str, hf_prefix: str, shape: Shape, hf_shape: Shape, from_hf: FromHf | None) -> TensorSpec:
        has_one = self.hf and self.hf_suffix and not self.hf_more
        origins = (Origin(f"{hf_prefix}{self.hf}.bias", hf_shape, from_hf),) if has_one else ()
        return TensorSpec(f"{name}.bias", shape, "vector", self.bias and not self.optional, origins)

    def _scales(self, name: str, count: int) -> list[TensorSpec]:
        """NVFP4 files, and BitNet's older ones, keep each matrix's factor apart.

        `input_scale` is for hardware that rounds the activations to four bits, and has no effect here.
        """
        ends = () if self.keep_f32 else ("scale", "input_scale")
        return [TensorSpec(f"{name}.{end}", (count,), "vector", False) for end in ends]


@dataclass(eq=False, repr=False)
class Vector(Weight):
    """A norm's weights, or the like. `from_hf` leaves its bias alone."""

    width: int

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        shape = (self.width,)
        weight = self._weight(f"{name}.weight", hf_prefix, shape, "vector")
        return [weight, self._bias(name, hf_prefix, shape, shape, None)] if self.bias else [weight]


@dataclass(eq=False, repr=False)
class Values(Weight):
    """Float32 of any shape, declared under its whole name, such as `exp_probs_b.bias`."""

    shape: Shape
    any_shape: bool = field(default=False, kw_only=True)

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        return [self._weight(name, hf_prefix, self.shape, "vector")._replace(any_shape=self.any_shape)]


@dataclass(eq=False, repr=False)
class Indices(Weight):
    """Integers in `range(limit)`, declared under their whole name. A file has them as I32, and a model as float32."""

    shape: Shape
    limit: int

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        return [self._weight(name, hf_prefix, self.shape, "vector")._replace(limit=self.limit)]


def plus_one(values: Floats) -> Floats:
    """For a norm whose weights a checkpoint has as their difference from one."""
    return values + 1


def row_part(index: int, count: int) -> FromHf:
    """Takes one of `count` matrices that a checkpoint holds one above another."""
    return lambda rows: np.split(rows, count)[index]


def transposed(values: Floats) -> Floats:
    return values.T


@dataclass(frozen=True)
class ByColumns:
    """Does to a matrix's columns what `arrange` does to rows."""

    arrange: FromHf

    def __call__(self, values: Floats) -> Floats:
        return self.arrange(values.T).T


@dataclass(eq=False, repr=False)
class Matrix(Weight):
    rows: int
    columns: int

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        hf_rows = self.hf_shape[0] if self.hf_shape and self.from_hf is not transposed else self.rows
        weight = self._weight(f"{name}.weight", hf_prefix, (self.rows, self.columns), "matrix")
        return [weight, self._bias(name, hf_prefix, (self.rows,), (hf_rows,), self.from_hf), *self._scales(name, 1)]


@dataclass(eq=False, repr=False)
class ExpertStack(Weight):
    """A stack of matrices. `hf` names one tensor for them all or, with EXPERT in it, one for each."""

    count: int
    rows: int
    columns: int
    hf_scale: str | None = field(default=None, kw_only=True)  # a parameter with a factor for each matrix
    may_be_flat: bool = field(default=False, kw_only=True)

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        weight = self._weight(f"{name}.weight", hf_prefix, (self.count, self.rows, self.columns), "matrix")
        scales = self._scales(name, self.count)
        if self.hf_scale:
            scales[0] = scales[0]._replace(origins=(Origin(hf_prefix + self.hf_scale, (self.count,), None),))
        return [weight._replace(may_be_flat=self.may_be_flat), *scales]


@dataclass(eq=False, repr=False)
class Table(Weight):
    """Embeddings."""

    rows: int
    columns: int

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        return [self._weight(f"{name}.weight", hf_prefix, (self.rows, self.columns), "table")]


Weights = dict[str, Weight]


@dataclass(frozen=True)
class Parameter:
    """A loaded weight, with its bias and scale."""

    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None  # a factor for a matrix, or for each of a stack

    @property
    def factor(self) -> float:
        """Of a single matrix."""
        return float(self.scale.numpy().item()) if self.scale else 1.0


class Layer:
    """The loaded weights under one prefix, as attributes named as they were declared."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
        self._tensors, self._prefix = tensors, prefix

    def tensor(self, name: str) -> Tensor | None:
        """By its whole name, as `Values` are declared."""
        return self._tensors.get(self._prefix + name)

    def values(self, name: str) -> Tensor:
        """The same, for one that is required."""
        return self._tensors[self._prefix + name]

    def with_tensors(self, others: Mapping[str, Tensor | None]) -> Layer:
        """This layer, with other tensors under some whole names. None removes one."""
        own = {
            name.removeprefix(self._prefix): one for name, one in self._tensors.items() if name.startswith(self._prefix)
        }
        return Layer({name: one for name, one in {**own, **others}.items() if one})

    def get(self, name: str) -> Parameter | None:
        weight = self.tensor(f"{name}.weight")
        return Parameter(weight, self.tensor(f"{name}.bias"), self.tensor(f"{name}.scale")) if weight else None

    def __getattr__(self, name: str) -> Parameter:
        parameter = self.get(name)
        if parameter is None:
            raise AttributeError(f"the model has no {self._prefix}{name}.weight")
        return parameter
