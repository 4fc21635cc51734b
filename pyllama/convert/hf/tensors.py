"""Finds each tensor that an architecture declares in a checkpoint, and reads it as GGUF lays it out."""

import math
from functools import partial

import numpy as np

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.native import MAY_HAVE_SCALE, native_tensors, row_order
from pyllama.convert.hf.rotated import Manifest
from pyllama.core.architecture import Architecture
from pyllama.core.weights import EXPERT, ByColumns, FromHf, Origin, TensorSpec, transposed
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, Tensor, constant
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Array, Bytes, Shape, ceil_div


class CheckpointBuffer(Buffer):
    """Read along the first axis. What has to be rearranged is held whole or, in a stack, a matrix at a time."""

    def __init__(
        self, checkpoint: Checkpoint, names: list[str], spec: TensorSpec, arrange: FromHf | None, first_row: int
    ) -> None:
        self._checkpoint, self._names, self._arrange, self._first_row = checkpoint, names, arrange, first_row
        types = [GgmlType.I32 if spec.limit else checkpoint.stored_type(name) for name in names]
        self._shape, self.type, is_mixed = spec.shape, types[0], len(set(types)) > 1
        is_computed = arrange not in (None, transposed) and self.type.block_size == 1  # blocks move as whole rows
        if not spec.limit and (spec.role == "vector" or spec.keep_f32 or is_mixed or is_computed):
            self.type = GgmlType.F32
        self._own_shape = checkpoint.shapes[names[0]]
        is_one_stack = len(spec.shape) == 3 and (spec.role == "matrix" or self._own_shape[:-2] == spec.shape[:1])
        self._is_joined = any(origin.more for origin in spec.origins) and len(names) > 1
        self._is_stack = not self._is_joined and (is_one_stack or len(names) > 1)
        self._is_table = spec.role == "table"
        self._held: tuple[int, Bytes] | None = None

    def _bytes(self, values: Array) -> Bytes:
        if self.type == GgmlType.I32:
            values = values.clip(-1, 2**30).astype(np.int32)  # so that loading refuses what would have wrapped
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False) if self.type == GgmlType.F32 else values
            values = self._arrange(values) if self._arrange else values
            values = np.ascontiguousarray(values, np.float32 if self.type == GgmlType.F32 else None)
        return values.reshape(-1).view(np.uint8)

    def _part(self, index: int) -> Bytes:
        if self._held is None or self._held[0] != index:
            if self._is_joined:
                values = np.stack([self._checkpoint.read(name).astype(np.float32) for name in self._names])
            elif self._is_stack and len(self._names) == 1:  # along an axis of their own, or one above another
                rows = self._own_shape[0] // self._shape[0]
                values = self._checkpoint.read(self._names[0], slice(index * rows, (index + 1) * rows))
                values = values[0] if len(self._own_shape) == 3 else values
            else:
                values = self._checkpoint.read(self._names[index])
            self._held = index, self._bytes(values)
        return self._held[1]

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        step = self.type.nbytes(math.prod(self._shape[1:]))
        span = range(self._shape[0] * step)[start:stop]
        first, last = span.start // step, ceil_div(span.stop, step)
        if self._is_stack:
            parts = [
                self._part(at)[max(span.start - at * step, 0) : span.stop - at * step] for at in range(first, last)
            ]
            return np.concatenate(parts)
        if self._arrange:
            return self._part(0)[start:stop]
        return self._bytes(self._rows(self._first_row + first, self._first_row + last))[span.start % step :][
            : len(span)
        ]

    def _rows(self, first: int, last: int) -> Array:
        """A table that the checkpoint has for fewer tokens gives its first row to the others."""
        read, end = partial(self._checkpoint.read, self._names[0]), self._own_shape[0] if self._own_shape else last
        if last <= end or not self._is_table:
            return read(slice(first, last))
        padding = np.repeat(read(slice(0, 1)), last - max(first, end), axis=0)
        return np.concatenate([read(slice(first, end)), padding]) if first < end else padding

    def release(self) -> None:
        self._held = None


def _in_turn(first: FromHf | None, second: FromHf | None) -> FromHf | None:
    return (lambda values: second(first(values))) if first and second else first or second


def declared_names(spec: TensorSpec, origin: Origin) -> list[str]:
    if EXPERT not in origin.name:
        return [origin.name, *origin.more]
    return [origin.name.replace(EXPERT, str(expert)) for expert in range(spec.shape[0])]


def _beside_rotation(manifest: Manifest, spec: TensorSpec, arrange: FromHf | None, shape: Shape) -> FromHf | None:
    """What of `arrange` is still done to a rotated weight."""
    if isinstance(arrange, ByColumns) and spec.name.endswith(".ssm_out.weight"):
        manifest.leave_columns(arrange, spec.shape[-1])
        return None
    if arrange and row_order(arrange, shape[-2:]) is None:
        raise UnsupportedError(f"{spec.name} cannot be rotated, as conversion changes its columns")
    return arrange


def checkpoint_tensors(
    checkpoint: Checkpoint,
    architecture: Architecture,
    *,
    needs_head: bool,
    keeps_fp8: bool = False,
    manifest: Manifest | None = None,
) -> list[Tensor]:
    """Refuses a checkpoint that lacks a tensor, or has one that is of no use. Models for embeddings need no head."""
    present = {known: name for name in checkpoint.shapes if (known := architecture.declared_name(name))}
    if checkpoint.config.get("tie_word_embeddings"):
        if not architecture.hf_claims_a_tie:
            present.pop("lm_head.weight", None)
    elif needs_head and "tie_word_embeddings" in checkpoint.config and "lm_head.weight" not in present:
        raise ModelFileError(f"{checkpoint.folder} does not tie its embeddings, but has no lm_head.weight")
    computed, unused = architecture.tensors_from_hf(checkpoint.config), set(present.values())
    first_rows, tensors = architecture.unused_hf_rows(checkpoint.config), []

    def lacks(name: str) -> ModelFileError:
        return ModelFileError(f"{checkpoint.folder} has no tensor {architecture.hf_prefix}{name}")

    def origin_of(spec: TensorSpec) -> Origin | None:
        """Where two layouts share a name, the shape tells them apart."""
        named = [one for one in spec.origins if one.name.replace(EXPERT, "0") in present]
        alike = (one for one in named if one.name == named[0].name and one.name in present)
        return next(
            (one for one in alike if checkpoint.shapes[present[one.name]] == one.shape), next(iter(named), None)
        )

    def as_published(spec: TensorSpec, names: list[str], arrange: FromHf | None) -> list[Tensor]:
        matrices = [one for one in map(checkpoint.native, names) if one and (keeps_fp8 or one.type.block_size > 1)]
        scale = scales.get(spec.name.removesuffix("weight") + "scale") if MAY_HAVE_SCALE.fullmatch(spec.name) else None
        if len(matrices) < len(names) or not scale or architecture.is_inert(scale.name):
            return []
        order = row_order(arrange, checkpoint.shapes[names[0]])
        return [] if order is None else native_tensors(spec, scale, matrices, order)

    specs = [*architecture.tensor_specs(), *architecture.mtp_tensor_specs()]
    scales = {spec.name: spec for spec in specs if spec.name.endswith(".scale") and not spec.origins}
    found = {spec.name for spec in specs if origin_of(spec)}
    for spec in specs:
        origin, required = origin_of(spec), spec.required and spec.replaced_by not in found
        if spec.name in computed:
            tensors.append(constant(computed[spec.name], name=spec.name))
        elif origin:
            first_row, declared = first_rows.get(spec.name, 0), declared_names(spec, origin)
            expected = origin.shape[1:] if EXPERT in origin.name else origin.shape
            expected = (first_row + expected[0], *expected[1:]) if first_row else expected
            for name in declared:
                if name not in present:
                    raise lacks(name)
                if (shape := checkpoint.shapes[present[name]]) != expected:
                    raise ModelFileError(f"{present[name]} has shape {shape}, but config.json means {expected}")
            names = [present[name] for name in declared]
            unused.difference_update(names)
            arrange = _in_turn(origin.arrange, architecture.hf_preparation(checkpoint.config, spec.name))
            if manifest and manifest.rotates(spec.name, declared):
                arrange = _beside_rotation(manifest, spec, arrange, expected)
            if published := as_published(spec, names, arrange):
                tensors += published
                continue
            buffer = CheckpointBuffer(checkpoint, names, spec, arrange, first_row)
            tensors.append(stored(buffer, spec.shape, buffer.type, spec.name))
        elif spec.origins and (required or (spec.name == "cls.output.weight" and architecture.labels)):
            raise lacks(spec.origins[0].name.replace(EXPERT, "0"))
    if homeless := computed.keys() - {tensor.name for tensor in tensors}:
        raise UnsupportedError(f"config.json calls for {min(homeless)}, which {architecture.name} does not support")
    if unused:
        raise UnsupportedError(
            f"{architecture.name} has no use for {len(unused)} of the tensors, such as {min(unused)}"
        )
    return tensors
