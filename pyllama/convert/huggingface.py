"""Converts a checkpoint by following its architecture's declarations."""

from functools import partial
from pathlib import Path
from typing import Any

from pyllama.convert.checkpoint import Checkpoint
from pyllama.convert.file_types import FILE_TYPES
from pyllama.convert.vocabulary import vocabulary_keys
from pyllama.convert.writer import PlannedTensor, encode, write_gguf
from pyllama.core.architecture import Architecture
from pyllama.core.weights import Slot
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Array
from pyllama.models import find_hf_architecture

_QUANTIZATION_VERSION = 2


def convert(folder: Path, target: Path, type: GgmlType, name: str) -> None:
    """Write the checkpoint in `folder` to `target`. Matrices get `type` where their rows allow."""
    checkpoint = Checkpoint(folder)
    if target.exists() and any(path.exists() and target.samefile(path) for path in _inputs(folder)):
        raise ArgumentError(f"{target} is one of the checkpoint's own files")
    try:
        classes = checkpoint.config.get("architectures")
        if not isinstance(classes, list) or not classes:
            raise ModelFileError("it names no model class under architectures")
        kind = find_hf_architecture(str(classes[0]))
        own_keys = kind.keys_from_hf(checkpoint.config)
    except ModelFileError as error:
        raise ModelFileError(f"{folder / 'config.json'}: {error}") from None
    keys: dict[str, Any] = {
        "general.architecture": kind.name,
        "general.type": "model",
        "general.name": name,
        "general.file_type": FILE_TYPES[type],
        "general.quantization_version": _QUANTIZATION_VERSION,
        **{f"{kind.name}.{key}": value for key, value in own_keys.items()},
        **vocabulary_keys(checkpoint),
    }
    write_gguf(target, keys, _plan(checkpoint, kind(Metadata(keys)), type))


def _inputs(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix != ".gguf"]


def _plan(checkpoint: Checkpoint, architecture: Architecture, type: GgmlType) -> list[PlannedTensor]:
    unused = {name.removeprefix(architecture.hf_prefix): name for name in checkpoint.shapes}
    if checkpoint.config.get("tie_word_embeddings"):
        unused.pop("lm_head.weight", None)
    elif "tie_word_embeddings" in checkpoint.config and "lm_head.weight" not in unused:
        raise ModelFileError(f"{checkpoint.folder} does not tie its embeddings, but has no lm_head.weight")
    computed = architecture.tensors_from_hf(checkpoint.config)
    planned = []
    for slot in architecture.slots():
        if slot.name in computed:
            planned.append(PlannedTensor(slot.name, slot.shape, GgmlType.F32, computed[slot.name].copy))
        elif source := unused.pop(slot.hf_name or "", None):
            expected = slot.shape[::-1] if slot.transposed_in_hf else slot.shape
            if checkpoint.shapes[source] != expected:
                raise ModelFileError(
                    f"{source} has shape {checkpoint.shapes[source]}, but config.json means {expected}"
                )
            own_type = _type_for(slot, type)
            planned.append(
                PlannedTensor(slot.name, slot.shape, own_type, partial(_data, checkpoint, source, slot, own_type))
            )
        elif slot.required:
            raise ModelFileError(f"{checkpoint.folder} has no tensor {architecture.hf_prefix}{slot.hf_name}")
    if left := sorted(name for name in unused.values() if not name.endswith(architecture.hf_ignored)):
        raise UnsupportedError(f"{architecture.name} has no use for {len(left)} of the tensors, such as {left[0]}")
    return planned


def _type_for(slot: Slot, wanted: GgmlType) -> GgmlType:
    if slot.role == "vector" or slot.keep_f32:
        return GgmlType.F32
    return GgmlType.F16 if slot.shape[-1] % wanted.block_size else wanted


def _data(checkpoint: Checkpoint, source: str, slot: Slot, type: GgmlType) -> Array:
    values = checkpoint.read(source)
    values = values.T if slot.transposed_in_hf else values
    return encode(source, slot.from_hf(values) if slot.from_hf else values, type)
