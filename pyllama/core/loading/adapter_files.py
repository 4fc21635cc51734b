"""Reads LoRA adapters and control vectors from GGUF files, checking them against a model."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator

import numpy as np

from pyllama.core.adapters import Lora, LowRank, NormChange
from pyllama.core.architecture import Architecture
from pyllama.core.devices.backends import load_at
from pyllama.core.hparams import Hparams
from pyllama.core.model import Model
from pyllama.core.weights import TensorSpec
from pyllama.errors import ModelFileError, UnsupportedError, file_errors
from pyllama.files import StrPath
from pyllama.ggml import Backend, GgufFile, Tensor, constant
from pyllama.ggml.backend import Device
from pyllama.ggml.buffer import HostBuffer
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Floats, Shape

INVOCATION_KEY = "adapter.alora.invocation_tokens"


def _in_memory(tensor: Tensor) -> Tensor:
    """A checked copy. It has no name, so it is never taken for one of the model's weights."""
    if tensor.type not in FORMATS:
        raise UnsupportedError(f"the tensor {tensor.name} has type {tensor.type.name}, which is not supported")
    copy = stored(HostBuffer(tensor.storage.read()), tensor.shape, tensor.type)
    with np.errstate(invalid="ignore"):
        if not np.isfinite(copy.numpy()).all():
            raise ModelFileError(f"the tensor {tensor.name} holds NaN or infinity")
    return copy


def _require_a_lora(metadata: Metadata, architecture: Architecture) -> None:
    made_for = metadata.string("general.architecture", "")
    if metadata.string("general.type", "model") != "adapter":
        kind = "a control vector" if made_for == "controlvector" else f"of type {metadata.get('general.type', 'model')}"
        raise ModelFileError(f"this is {kind}, not a LoRA adapter")
    if (kind := metadata.string("adapter.type")) != "lora":
        raise UnsupportedError(f"adapter.type is {kind!r}, but only 'lora' is supported")
    if made_for != architecture.name:
        raise ModelFileError(f"this adapter is for the architecture {made_for!r}, but the model is {architecture.name}")


def _pairs(file: GgufFile) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name of each weight that is changed, with its two factors."""
    norms = {name for name in file.tensors if name.endswith("_norm.weight")}
    if others := [name for name in file.tensors if name not in norms and not name.endswith((".lora_a", ".lora_b"))]:
        raise ModelFileError(f"the tensor {others[0]} is neither a lora_a nor a lora_b")
    for name in sorted({name.rpartition(".")[0] for name in file.tensors.keys() - norms}):
        a, b = (file.tensors.get(f"{name}.lora_{factor}") for factor in "ab")
        if not a or not b:
            raise ModelFileError(f"the tensor {name}.lora_{'b' if a else 'a'} is missing")
        yield name, a, b


def _changed_norms(file: GgufFile, model: Model) -> dict[str, NormChange]:
    """The norms that differ from the model's. An adapter that was extracted from a finetuned model has them whole."""
    norms = {}
    for name in sorted(name for name in file.tensors if name.endswith("_norm.weight")):
        if name not in model.tensors or model.tensors[name].size != file.tensors[name].size:
            raise ModelFileError(f"the model has no norm {name} of that size: the adapter is another model's")
        values = _in_memory(file.tensors[name]).numpy().astype(np.float32).reshape(model.tensors[name].shape)
        if not np.array_equal(values, base := model.tensors[name].numpy().astype(np.float32)):
            norms[name] = NormChange(base, values - base)
    return norms


def _factors(spec: TensorSpec, a: Tensor, b: Tensor) -> list[Tensor]:
    """A stack of matrices has a stack of each factor."""
    (*stack, rows, columns), rank = spec.shape, b.shape[-1]
    shapes: list[Shape] = [(*stack, rank, columns), (*stack, rows, rank)]
    # llama.cpp's converter writes Jina v3's token types as it would a matrix.
    is_as_matrix = spec.role == "table" and a.shape == (rank, columns) != (rows, rank)
    if spec.role == "table" and not is_as_matrix:
        shapes = [(rows, rank), (columns, rank)]
    for factor, shape in zip((a, b), shapes, strict=True):
        if shape not in (factor.shape, (1, *factor.shape)):  # one row may have lost its axis
            raise ModelFileError(
                f"the tensor {factor.name} has shape {factor.shape}, not {shape}: the adapter is another model's"
            )
    a, b = (stored(_in_memory(t).storage, shape, t.type) for t, shape in zip((a, b), shapes, strict=True))
    return [b, constant(np.ascontiguousarray(a.numpy().T, np.float32))] if is_as_matrix else [a, b]


def load_lora(path: StrPath, model: Model, host: Backend) -> Lora:
    """Load a LoRA adapter. Each change goes to the device of its weight."""
    architecture, weights, placed = model.architecture, set(model.tensors), model.placement
    sites: dict[Tensor, Device | None] = {}
    specs = {
        s.name: s for s in architecture.tensor_specs() if s.role != "vector" and s.name in {*weights, "output.weight"}
    }
    matrices: dict[str, LowRank] = {}
    tables: dict[str, LowRank] = {}
    digest = hashlib.sha256()
    if os.path.isdir(path):
        raise ModelFileError(f"{path} is a folder, not a GGUF adapter; convert a PEFT adapter with llama-convert")
    file = GgufFile(path, use_mmap=False)  # so that the file can be replaced while it is in use
    with file_errors(path):
        _require_a_lora(file.metadata, architecture)
        alpha = file.metadata.number("adapter.lora.alpha", 0.0)
        for name, *pair in _pairs(file):
            if name not in specs:
                raise ModelFileError(f"the model has no matrix {name}: the adapter is another model's")
            a, b = _factors(specs[name], *pair)
            scale = alpha / b.shape[-1] if alpha else 1.0
            digest.update(name.encode() + struct.pack("<fIII", scale, b.shape[-1], a.type, b.type))
            for factor in (a, b):
                digest.update(factor.storage.read().data)
            is_table = specs[name].role == "table"
            sites[a] = sites[b] = placed.tensors.get(name) if name in weights else placed.head
            (tables if is_table else matrices)[name if name in weights else "token_embd.weight"] = LowRank(a, b, scale)
        norms = _changed_norms(file, model)
        for name, change in norms.items():
            digest.update(name.encode() + change.difference.tobytes())
        if not matrices and not tables and not norms:
            raise ModelFileError("this adapter changes no weight")
        invocation = file.metadata.numbers(INVOCATION_KEY, np.zeros(0)).astype(int).tolist()
    loaded = load_at(sites, sites.keys() - {change.a for change in tables.values()}, host)
    for changes in (matrices, tables):
        changes.update({name: LowRank(loaded[one.a], loaded[one.b], one.scale) for name, one in changes.items()})
    return Lora(file.metadata, invocation, matrices, tables, norms, digest.digest())


def read_control_vector(path: StrPath, hp: Hparams) -> Floats:
    """Read a control vector: (n_layer, n_embd), with a row for each layer from 1 on. Missing rows are zero."""
    directions = np.zeros((hp.n_layer, hp.n_embd), np.float32)
    file = GgufFile(path, use_mmap=False)  # so that the file can be replaced while it is in use
    with file_errors(path):
        if not file.tensors:
            raise ModelFileError("this is not a control vector: it has no tensors")
        for name, tensor in file.tensors.items():
            if not (match := re.match(r"direction\.(\d{1,9})\b", name, re.ASCII)):
                raise ModelFileError(f"this is not a control vector: its tensor {name} is not named direction.LAYER")
            if not 1 <= int(match[1]) <= hp.n_layer:
                raise ModelFileError(f"it has {name}, but this model takes directions 1 to {hp.n_layer}")
            if not tensor.size == tensor.shape[-1] == hp.n_embd:
                raise ModelFileError(f"{name} has shape {tensor.shape}, but the model is {hp.n_embd} wide")
            directions[int(match[1]) - 1] += _in_memory(tensor).numpy().reshape(-1)
    return directions
