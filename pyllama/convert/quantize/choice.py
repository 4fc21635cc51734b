"""Decides each tensor's type and importance, and checks all that can be checked before anything is written."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import regex

from pyllama.convert.quantize import quantization_mix
from pyllama.convert.quantize.recipes import Recipe
from pyllama.convert.source import Entry, SourceModel, layer_of
from pyllama.core.architecture import Architecture
from pyllama.errors import PATTERN_FAULTS, ArgumentError, UnsupportedError
from pyllama.ggml import GgmlType, Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.types import Floats
from pyllama.models import find_architecture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizeOptions:
    recipe: Recipe | None  # None copies every tensor
    pure: bool = False
    allow_requantize: bool = False
    leave_output: bool = False
    output_type: GgmlType | None = None
    embedding_type: GgmlType | None = None
    tensor_types: Sequence[tuple[str, GgmlType]] = ()  # by regular expression; the first that matches
    importance: Mapping[str, Floats] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    pruned_layers: Collection[int] = ()
    keep_split: bool = False
    threads: int = 0


@dataclass(frozen=True)
class TypeChoice:
    entry: Entry
    type: GgmlType
    fell_back: bool = False
    importance: Floats | None = None
    lacks_importance: bool = False

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.entry.tensor.size)


def _first_layers(source: SourceModel, name: str, default: int) -> int:
    """The value of a key that may have one for each layer."""
    key = source.model_key(name)
    value = source.keys.get(key, default)
    return Metadata({key: value[0] if isinstance(value, np.ndarray) and value.size else value}).integer(key)


def _architecture(source: SourceModel) -> type[Architecture]:
    try:
        return find_architecture(Metadata(source.keys).string("general.architecture"))
    except UnsupportedError:  # a model that cannot be run can still be quantized
        return Architecture


def _compiled(pattern: str) -> regex.Pattern[str]:
    try:
        return regex.compile(pattern, regex.IGNORECASE)
    except (regex.error, *PATTERN_FAULTS) as error:
        raise ArgumentError(f"the tensor pattern {pattern!r:.80} is no regular expression: {error}") from None


class _Chooser:
    """Takes the tensors in order of layer. `n_layers` is the count before any pruning."""

    def __init__(self, source: SourceModel, n_layers: int, recipe: Recipe, options: QuantizeOptions) -> None:
        self._recipe, self._options, self._n_layers = recipe, options, n_layers
        self._patterns = [(_compiled(pattern), type) for pattern, type in options.tensor_types]
        self._totals = Counter(quantization_mix.role_of(entry.name) for entry in source.entries)
        self._seen: Counter[str] = Counter()
        heads = _first_layers(source, "attention.head_count", 0)
        key_heads = _first_layers(source, "attention.head_count_kv", heads)
        self._sharing = heads // key_heads if key_heads else 0
        self._experts = _first_layers(source, "expert_count", 0)
        kind = _architecture(source)
        self._lean, self._unquantized, self._at_least_q8 = kind.lean_recipes, kind.unquantized, kind.at_least_q8
        self.unused = {f"the pattern {pattern}" for pattern, _ in options.tensor_types}
        self.unused |= {"the output type"} if options.output_type is not None else set()
        self.unused |= {"leaving output.weight"} if options.leave_output and not self._totals["output"] else set()

    def choose(self, entry: Entry) -> TypeChoice:
        tensor, options = entry.tensor, self._options
        is_sensitive = self._recipe.base.block_size > 1 and any(part in entry.name for part in self._unquantized)
        if (
            is_sensitive
            or not quantization_mix.may_quantize(tensor)
            or (options.leave_output and entry.name == "output.weight")
        ):
            return TypeChoice(entry, tensor.type)
        preferred = self._preferred(entry)
        type = quantization_mix.fitted(preferred, tensor.shape[-1])
        is_asked_for = options.allow_requantize or any(pattern.search(entry.name) for pattern, _ in self._patterns)
        is_quantized = tensor.type.block_size > 1 or tensor.type == GgmlType.F8_E4M3
        if entry.is_original and is_quantized and not is_asked_for:
            return TypeChoice(entry, tensor.type)
        if type == tensor.type:
            return TypeChoice(entry, type, type != preferred)
        if tensor.type not in FORMATS:
            raise UnsupportedError(f"the tensor {tensor.name} has type {tensor.type.name}, which cannot be converted")
        if tensor.type.block_size > 1 and not options.allow_requantize:
            raise ArgumentError(
                f"{tensor.name} is already {tensor.type.name}, and quantizing it again loses more; "
                "start from an F16 file, or allow that with --allow-requantize"
            )
        importance = _checked_importance(tensor, options.importance) if type.block_size > 1 else None
        lacking = importance is None and quantization_mix.needs_importance(self._recipe, entry.name, type)
        return TypeChoice(entry, type, type != preferred, importance, lacking)

    def _preferred(self, entry: Entry) -> GgmlType:
        options, role = self._options, quantization_mix.role_of(entry.name)
        if role == "embedding" and options.embedding_type is not None:
            return options.embedding_type
        matching = [(pattern, type) for pattern, type in self._patterns if pattern.search(entry.name)]
        if role == "embedding" and not self._totals["output"] and not matching:  # the two are tied
            role = "output"
        if role == "output" and options.output_type is not None:
            self.unused.discard("the output type")
            return options.output_type
        if matching:
            self.unused.discard(f"the pattern {matching[0][0].pattern}")
            return matching[0][1]
        if options.pure or self._recipe.base.block_size == 1:
            return self._recipe.base
        if any(part in entry.name for part in self._at_least_q8):
            return GgmlType.Q8_0
        return quantization_mix.mixed_type(self._recipe, entry.tensor, self._place(entry, role))

    def _place(self, entry: Entry, role: str) -> quantization_mix.TensorPlace:
        self._seen[role] += 1
        by_layer = role != "value" and self._experts > 1  # such a layer has several tensors in one role
        return quantization_mix.TensorPlace(
            role,
            index=layer_of(entry.name) if by_layer else self._seen[role] - 1,
            count=self._totals[role] if role == "value" else self._n_layers,
            grouped=self._sharing >= 4,
            experts=self._experts,
            is_70b=self._n_layers == 80 and self._sharing > 1 and not self._lean,
            has_importance=bool(self._options.importance),
            lean=self._lean,
        )


def _checked_importance(tensor: Tensor, matrix: Mapping[str, Floats]) -> Floats | None:
    values = matrix.get(tensor.name)
    if values is None:
        return None
    expected = tensor.size // tensor.shape[-2]
    if values.size != expected:
        if tensor.name == "token_embd.weight":  # old matrices have such an entry, which means nothing
            return None
        raise ArgumentError(
            f"the importance matrix has {values.size} values for {tensor.name}, which needs {expected}: "
            "it is another model's"
        )
    if not (np.isfinite(values) & (values >= 0)).all():
        raise ArgumentError(f"the importance matrix has NaN, infinite or negative values for {tensor.name}")
    if not values.any():
        log.warning("the importance matrix has only zeros for %s, so all its columns count alike", tensor.name)
    return values


def _order(entry: Entry) -> tuple[int, str]:
    """llama.cpp's, on which the quantization mixes depend. It takes encoder and decoder layers by name alone."""
    return layer_of(entry.name) if entry.name.startswith("blk.") else -1, entry.name


def choose_types(source: SourceModel, n_layers: int, options: QuantizeOptions) -> list[TypeChoice]:
    entries = sorted(source.entries, key=_order)
    if options.recipe is None:
        return [TypeChoice(entry, entry.tensor.type) for entry in entries]
    chooser = _Chooser(source, n_layers, options.recipe, options)
    choices = [chooser.choose(entry) for entry in entries]
    for option in sorted(chooser.unused):
        log.warning("%s applies to no tensor", option)
    if options.importance:
        _warn_of_unguided([choice for choice in choices if quantization_mix.uses_importance(choice.type)])
    return choices


def _warn_of_unguided(choices: list[TypeChoice]) -> None:
    if all(choice.importance is None for choice in choices):
        log.warning("the importance matrix applies to no tensor")
    elif unguided := [c.entry.tensor.name for c in choices if c.importance is None and layer_of(c.entry.name) >= 0]:
        log.warning("the importance matrix has no entry for %d tensors, such as %s", len(unguided), unguided[0])
