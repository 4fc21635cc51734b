"""Loads a GGUF file as a model, checking every tensor against its architecture's declarations."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.devices.placement import Offload
from pyllama.core.hparams import require_setting
from pyllama.core.loading.layout import Layout
from pyllama.core.model import Model
from pyllama.core.tokenizer import Vocab
from pyllama.core.weights import TensorSpec
from pyllama.errors import LlamaError, ModelFileError, UnsupportedError, file_errors
from pyllama.ggml import Backend, GgmlType, Tensor, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.quants import FORMATS, dequantize
from pyllama.ggml.types import Shape

if TYPE_CHECKING:
    from pyllama.core.hadamard import HadamardRotation

log = logging.getLogger(__name__)

_OTHER_KINDS = {
    "adapter": "an adapter",
    "controlvector": "a control vector, which is an adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a vision projector",
    "clip": "a vision projector",
}


@dataclass(frozen=True)
class LoadOptions:
    vocab_only: bool = False
    check_tensors: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    progress: Callable[[float], bool] | None = None  # returns False to cancel
    offload: Offload = Offload()  # noqa: RUF009 - a tuple


def load_model(
    file: Layout, find_architecture: Callable[[str], type[Architecture]], backend: Backend, options: LoadOptions
) -> Model:
    started = time.perf_counter()
    metadata = Metadata({**file.metadata, **options.overrides})  # again, as they outrank what was mended
    with file_errors(file.path):
        _require_a_model(metadata)
        architecture = None
        if not options.vocab_only:
            kind = find_architecture(metadata.string("general.architecture"))
            metadata = with_tensor_keys(kind, metadata, file.tensors)
            architecture = kind(metadata)
        vocab = Vocab(metadata)
        typed_keys = {**file.typed_keys, **options.overrides}
        model = Model(metadata, typed_keys, file.stored_metadata, vocab, architecture, {}, {}, 0.0)
        if architecture:
            model = _with_weights(model, file, backend, options)
    return replace(model, load_seconds=time.perf_counter() - started)


def _require_a_model(metadata: Metadata) -> None:
    for key in ("general.type", "general.architecture"):
        if kind := _OTHER_KINDS.get(metadata.string(key, "")):
            raise ModelFileError(f"this is {kind}, not a model")


def find_tensors(
    tensors: Mapping[str, Tensor], specs: Iterable[TensorSpec], options: LoadOptions
) -> tuple[list[Tensor], set[Tensor]]:
    """Find and check the tensors of the specs. Returns them, and the matrices among them."""
    found: list[Tensor] = []
    matrices: set[Tensor] = set()
    for spec in specs:
        if spec.name in tensors:
            found.append(_checked(tensors[spec.name], spec, options))
            if spec.role == "matrix":
                matrices.add(found[-1])
        elif spec.required and spec.replaced_by not in tensors:
            raise ModelFileError(f"the tensor {spec.name} is missing")
    return found, matrices


def find_rotations(metadata: Metadata, tensors: Mapping[str, Tensor]) -> "dict[str, HadamardRotation]":
    """The rotations of a file's weights, by name. Most files have none."""
    if not any(key.startswith("prism.hadamard.") for key in metadata):
        return {}
    from pyllama.core.hadamard import read_rotations

    return read_rotations(metadata, tensors)


def with_tensor_keys(kind: type[Architecture], metadata: Metadata, tensors: Mapping[str, Tensor]) -> Metadata:
    """A file's keys, and those that only its tensors show."""
    shown = kind.keys_from_tensors(metadata, tensors)
    return Metadata({**metadata, **{f"{kind.name}.{key}": value for key, value in shown.items()}})


def _with_weights(model: Model, file: Layout, backend: Backend, options: LoadOptions) -> Model:
    arch = model.architecture
    specs = arch.tensor_specs()
    has_matrix = any(
        name.startswith("dense_") or name.removesuffix(".weight") == arch.projection for name in file.tensors
    )
    if has_matrix or f"{arch.name}.dense_steps" in model.metadata:
        from pyllama.core.dense_modules import DenseModules

        dense = DenseModules.read(model.metadata, arch.name, arch.n_embd_out, file.tensors, arch.projection)
        model, specs = replace(model, dense=dense), chain(specs, dense.specs)
    found, matrices = find_tensors(file.tensors, specs, options)
    if arch.generates and "output.weight" not in file.tensors:
        matrices |= {tensor for tensor in found if tensor.name == "token_embd.weight"}
    if unknown := sorted(filterfalse(arch.skips, file.tensors.keys() - {tensor.name for tensor in found})):
        raise UnsupportedError(f"{arch.name} has no use for {len(unknown)} of the tensors, such as {unknown[0]}")

    if inert := [tensor for tensor in found if arch.is_inert(tensor.name) and _is_needless(tensor.name, file.tensors)]:
        log.warning("as in llama.cpp, %d biases and scales have no effect, such as %s", len(inert), inert[0].name)
        found = [tensor for tensor in found if tensor not in inert]

    arch.check_keys()
    require_setting(
        model.metadata, f"{arch.name}.embedding_length_out", *sorted({0, arch.n_embd_out, model.n_embd_out})
    )
    arch.rotations = find_rotations(model.metadata, file.tensors)
    tensors = {tensor.name: tensor for tensor in found}
    model = replace(model, unread={name: tensor for name, tensor in file.tensors.items() if name not in tensors})

    def report(share: float) -> None:
        if options.progress and not options.progress(share):
            raise LlamaError(f"the progress callback cancelled the loading of {file.path}")

    if options.offload.candidates:
        from pyllama.core.devices.loading import load_on_devices

        return load_on_devices(replace(model, tensors=tensors), matrices, backend, options.offload, report)
    done, total = 0, sum(tensor.nbytes for tensor in found)
    for tensor in backend.load(found, matrices):
        tensors[tensor.name] = tensor
        done += tensor.nbytes
        report(done / total)
    return replace(model, tensors=tensors)


def _is_needless(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """A matrix that was rounded, as to NVFP4, is wrong without its scale."""
    stem, _, part = name.rpartition(".")
    return part == "bias" or getattr(tensors.get(f"{stem}.weight"), "type", None) == GgmlType.F32


def _padded(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def _checked_indices(tensor: Tensor, limit: int) -> Tensor:
    if tensor.type != GgmlType.I32 or not 0 <= (values := tensor.numpy()).min() <= values.max() < limit:
        raise ModelFileError(f"the tensor {tensor.name} must have type I32, and hold numbers from 0 to {limit - 1}")
    return constant(values.astype(np.float32), name=tensor.name)


def _checked(tensor: Tensor, spec: TensorSpec, options: LoadOptions) -> Tensor:
    is_alike = _padded(tensor.shape) == _padded(spec.shape)  # to llama.cpp, leading axes of one make no difference
    if is_alike or (spec.any_shape and tensor.size == math.prod(spec.shape)):
        tensor = replace(tensor, shape=spec.shape)
    if spec.may_be_flat and tensor.shape == (spec.shape[0] * spec.shape[1], spec.shape[2]):
        tensor = replace(tensor, shape=spec.shape)
    if tensor.shape != spec.shape:
        raise ModelFileError(f"the tensor {spec.name} has shape {tensor.shape}, but the keys call for {spec.shape}")
    if spec.limit:
        return _checked_indices(tensor, spec.limit)
    if tensor.type not in FORMATS:
        known = ", ".join(type.name for type in FORMATS)
        raise UnsupportedError(f"the tensor {spec.name} has type {tensor.type.name}; the types that run are {known}")
    if options.check_tensors:
        step = tensor.type.block_bytes << 16
        for start in range(0, tensor.nbytes, step):
            with np.errstate(invalid="ignore"):
                if not np.isfinite(dequantize(tensor.storage.read(start, start + step), tensor.type)).all():
                    raise ModelFileError(f"the tensor {spec.name} holds NaN or infinity")
    if spec.role == "vector" and tensor.type != GgmlType.F32:
        return constant(tensor.numpy().astype(np.float32), name=tensor.name)
    return tensor
