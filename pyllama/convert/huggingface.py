"""Converts a checkpoint by following its architecture's declarations."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.checkpoint import Checkpoint, read_config
from pyllama.convert.choice import QuantizeOptions
from pyllama.convert.quantize import Quantization
from pyllama.convert.recipes import Recipe
from pyllama.convert.sentence_transformers import read_pooling
from pyllama.convert.source import Entry, Source, checkpoint_paths
from pyllama.convert.vocabulary import vocabulary_keys
from pyllama.core.architecture import Architecture
from pyllama.core.weights import Slot
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, Tensor, constant
from pyllama.ggml.buffer import Buffer
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Array, Bytes, ceil_div
from pyllama.models import find_hf_architecture


class _CheckpointBuffer(Buffer):
    """A tensor as GGUF lays it out. It is read by rows, unless it has to be rearranged as a whole."""

    def __init__(self, checkpoint: Checkpoint, name: str, slot: Slot, first_row: int) -> None:
        self._checkpoint, self._name, self._slot, self._first_row = checkpoint, name, slot, first_row
        own_type = checkpoint.stored_type(name)
        self.type = GgmlType.F32 if slot.role == "vector" or slot.keep_f32 or slot.from_hf else own_type
        self._whole: Bytes | None = None

    def _bytes(self, values: Array) -> Bytes:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, np.float32 if self.type == GgmlType.F32 else None)
        return values.reshape(-1).view(np.uint8)

    def read(self, start: int = 0, stop: int | None = None) -> Bytes:
        slot, row_bytes = self._slot, self.type.nbytes(math.prod(self._slot.shape[1:]))
        span = range(slot.shape[0] * row_bytes)[start:stop]
        if not slot.transposed_in_hf and not slot.from_hf:
            rows = slice(self._first_row + span.start // row_bytes, self._first_row + ceil_div(span.stop, row_bytes))
            return self._bytes(self._checkpoint.read(self._name, rows))[span.start % row_bytes :][: len(span)]
        if self._whole is None:
            values = self._checkpoint.read(self._name)
            values = values.T if slot.transposed_in_hf else values
            self._whole = self._bytes(slot.from_hf(values.astype(np.float32)) if slot.from_hf else values)
        return self._whole[start:stop]

    def release(self) -> None:
        self._whole = None


def convert(folder: Path, target: Path, recipe: Recipe, name: str) -> None:
    Quantization(checkpoint_source(folder, name), QuantizeOptions(recipe)).write(target)


def open_source(path: Path) -> Source:
    """A Hugging Face folder, or else a GGUF file."""
    return checkpoint_source(path, path.resolve().name) if path.is_dir() else Source.from_gguf(path)


def folder_architecture(folder: Path) -> type[Architecture]:
    classes = read_config(folder / "config.json").get("architectures")
    if not isinstance(classes, list) or not classes:
        raise ModelFileError(f"{folder / 'config.json'}: it names no model class under architectures")
    return find_hf_architecture(str(classes[0]))


def architecture_keys(folder: Path, config: Metadata) -> dict[str, Any]:
    """The GGUF keys that the folder's config.json means."""
    kind = folder_architecture(folder)
    try:
        own_keys = kind.keys_from_hf(config)
    except ModelFileError as error:
        raise ModelFileError(f"{folder / 'config.json'}: {error}") from None
    keys = {key if key.startswith("tokenizer.") else f"{kind.name}.{key}": value for key, value in own_keys.items()}
    return {"general.architecture": kind.name} | keys


def checkpoint_source(folder: Path, name: str) -> Source:
    checkpoint, kind = Checkpoint(folder), folder_architecture(folder)
    keys: dict[str, Any] = {"general.architecture": kind.name, "general.type": "model", "general.name": name}
    keys |= architecture_keys(folder, checkpoint.config)
    if pooling := read_pooling(folder):
        keys[f"{kind.name}.pooling_type"] = int(pooling)
    keys |= vocabulary_keys(checkpoint)
    entries = [Entry(tensor, tensor.name) for tensor in _tensors(checkpoint, kind(Metadata(keys)))]
    return Source(keys, entries, checkpoint_paths(folder))


def _tensors(checkpoint: Checkpoint, architecture: Architecture) -> list[Tensor]:
    unused = {declared: name for name in checkpoint.shapes if (declared := architecture.declared_name(name))}
    if checkpoint.config.get("tie_word_embeddings"):
        unused.pop("lm_head.weight", None)
    elif architecture.generates and "tie_word_embeddings" in checkpoint.config and "lm_head.weight" not in unused:
        raise ModelFileError(f"{checkpoint.folder} does not tie its embeddings, but has no lm_head.weight")
    computed = architecture.tensors_from_hf(checkpoint.config)
    first_rows, tensors = architecture.unused_hf_rows(checkpoint.config), []
    for slot in architecture.slots():
        if slot.name in computed:
            tensors.append(constant(computed[slot.name], name=slot.name))
        elif source := unused.pop(slot.hf_name or "", None):
            first_row = first_rows.get(slot.name, 0)
            expected = slot.shape[::-1] if slot.transposed_in_hf else (first_row + slot.shape[0], *slot.shape[1:])
            if checkpoint.shapes[source] != expected:
                raise ModelFileError(
                    f"{source} has shape {checkpoint.shapes[source]}, but config.json means {expected}"
                )
            buffer = _CheckpointBuffer(checkpoint, source, slot, first_row)
            tensors.append(stored(buffer, slot.shape, buffer.type, slot.name))
        elif slot.required or (slot.name == "cls.output.weight" and architecture.labels):
            raise ModelFileError(f"{checkpoint.folder} has no tensor {architecture.hf_prefix}{slot.hf_name}")
    if left := sorted(unused.values()):
        raise UnsupportedError(f"{architecture.name} has no use for {len(left)} of the tensors, such as {left[0]}")
    return tensors
