"""Converts a checkpoint's vision encoder and projector to an mmproj file."""

from pathlib import Path
from typing import Any

from pyllama.convert.checkpoint import Checkpoint, read_config, read_json
from pyllama.convert.choice import QuantizeOptions
from pyllama.convert.quantize import Quantization
from pyllama.convert.recipes import Recipe
from pyllama.convert.source import Entry, Source, checkpoint_paths
from pyllama.convert.tensors import CheckpointBuffer
from pyllama.core.layers.classic import section
from pyllama.core.vision.projector import HfConfigs, Projector
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.tensor import stored
from pyllama.models.vision import all_projectors, find_hf_projector


def convert_projector(folder: Path, target: Path, recipe: Recipe, name: str) -> None:
    Quantization(projector_source(folder, name), QuantizeOptions(recipe, pure=True)).write(target)


def folder_projector(folder: Path) -> type[Projector] | None:
    """None if the model does not see, or does so in a way that is not supported."""
    return find_hf_projector(read_config(folder / "config.json"))


def _configs(checkpoint: Checkpoint, kind: type[Projector]) -> HfConfigs:
    processor = Metadata(read_json(checkpoint.folder / "processor_config.json"))
    settings = read_json(checkpoint.folder / "preprocessor_config.json") | dict(section(processor, "image_processor"))
    vision = {**kind.hf_defaults, **section(checkpoint.config, "vision_config")}
    return HfConfigs(
        checkpoint.config, Metadata(vision), Metadata({k: v for k, v in settings.items() if v is not None})
    )


def _tensors(checkpoint: Checkpoint, projector: Projector) -> list[Tensor]:
    present = {known: name for name in checkpoint.shapes if (known := projector.declared_name(name))}
    unused, tensors = set(present.values()), []
    for slot in projector.slots():
        if origin := next((one for one in slot.origins if one.name in present), None):
            if (shape := checkpoint.shapes[name := present[origin.name]]) != origin.shape:
                raise ModelFileError(f"{name} has shape {shape}, but config.json means {origin.shape}")
            buffer = CheckpointBuffer(checkpoint, [name], slot, origin.arrange, 0)
            tensors.append(stored(buffer, slot.shape, buffer.type, slot.name))
            unused.discard(name)
        elif slot.origins and slot.required:
            raise ModelFileError(f"{checkpoint.folder} has no tensor {slot.origins[0].name}")
    if unused:
        raise UnsupportedError(f"{projector.name} has no use for {len(unused)} of the tensors, such as {min(unused)}")
    return tensors


def projector_source(folder: Path, name: str) -> Source:
    if (kind := folder_projector(folder)) is None:
        known = ", ".join(dict.fromkeys(name for kind in all_projectors() for name in kind.hf_classes))
        raise UnsupportedError(
            f"{folder} has no vision encoder that can be converted; those of these classes can: {known}"
        )
    checkpoint = Checkpoint(folder)
    keys: dict[str, Any] = {"general.architecture": "clip", "general.type": "mmproj", "general.name": name}
    keys |= {"clip.has_vision_encoder": True, "clip.projector_type": kind.name}
    try:
        keys |= {f"clip.{key}": value for key, value in kind.keys_from_hf(_configs(checkpoint, kind)).items()}
        projector = kind(Metadata(keys), {})
    except ValueError as error:
        raise ModelFileError(f"the config.json or preprocessor_config.json of {folder}: {error}") from None
    entries = [Entry(tensor, tensor.name, is_original=True) for tensor in _tensors(checkpoint, projector)]
    return Source(keys, entries, checkpoint_paths(folder))
