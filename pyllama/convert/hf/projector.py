"""Converts a checkpoint's vision encoder and projector to an mmproj file."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.tensors import CheckpointBuffer
from pyllama.convert.hf.vocabulary import vocabulary_keys
from pyllama.convert.json_files import read_config, read_json
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import Recipe
from pyllama.convert.source import Entry, SourceModel, checkpoint_paths
from pyllama.core.layers.classic import section
from pyllama.core.tokenizer.vocab import Vocab
from pyllama.core.vision.projector import HfConfigs, Projector
from pyllama.core.weights import TensorSpec
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import stored
from pyllama.ggml.types import Array
from pyllama.models.vision import all_projectors, find_hf_projector, find_projector


def convert_projector(folder: Path, target: Path, recipe: Recipe, name: str) -> None:
    source = projector_source(folder, name)
    fixed = tuple(find_projector(source.keys["clip.projector_type"]).fixed_types.items())
    Quantization(source, QuantizeOptions(recipe, pure=True, tensor_types=fixed)).write(target)


def folder_projector(folder: Path) -> type[Projector] | None:
    """None if the model does not see, or does so in a way that is not supported."""
    return find_hf_projector(read_config(folder / "config.json"))


def _tower_folder(checkpoint: Checkpoint) -> Path:
    """Where the encoder's settings are. Yi-VL has a folder for them inside its own."""
    inner = checkpoint.folder / checkpoint.config.string("mm_vision_tower", "")
    is_inside = inner.is_relative_to(checkpoint.folder) and ".." not in inner.relative_to(checkpoint.folder).parts
    return inner if is_inside and os.path.isfile(inner / "config.json") else checkpoint.folder


def _configs(checkpoint: Checkpoint, kind: type[Projector]) -> HfConfigs:
    tower = _tower_folder(checkpoint)
    own = checkpoint.config if tower == checkpoint.folder else read_config(tower / "config.json")
    processor = Metadata(read_json(checkpoint.folder / "processor_config.json"))
    settings = read_json(tower / "preprocessor_config.json") | dict(section(processor, "image_processor"))
    vision = {**kind.hf_defaults, **(section(own, "vision_config") or ({} if own is checkpoint.config else own))}
    return HfConfigs(
        checkpoint.config, Metadata(vision), Metadata({k: v for k, v in settings.items() if v is not None})
    )


def _token_rows(checkpoint: Checkpoint, spec: TensorSpec, texts: tuple[str | int, ...]) -> Tensor:
    vocab = Vocab(Metadata(vocabulary_keys(checkpoint)))

    def row(text: str | int) -> Array:
        tokens = [text] if isinstance(text, int) else vocab.encode_fragments(vocab.split_special(text, True), False)
        for name, shape in checkpoint.shapes.items():
            is_table = name.endswith("embed_tokens.weight") and shape[1:] == spec.shape[-1:]
            if is_table and len(tokens) == 1 and 0 <= tokens[0] < shape[0]:
                return checkpoint.read(name, slice(tokens[0], tokens[0] + 1))
        raise ModelFileError(f"{checkpoint.folder} has no embedding for the token {text}")

    return constant(np.vstack([row(text) for text in texts]).astype(np.float32).reshape(spec.shape), name=spec.name)


def _tensors(checkpoint: Checkpoint, projector: Projector) -> list[Tensor]:
    present = {known: name for name in checkpoint.shapes if (known := projector.declared_name(name))}
    unused, tensors = set(present.values()), []
    for spec in projector.tensor_specs():
        if origin := next((one for one in spec.origins if one.name in present), None):
            if (shape := checkpoint.shapes[name := present[origin.name]]) != origin.shape:
                raise ModelFileError(f"{name} has shape {shape}, but config.json means {origin.shape}")
            buffer = CheckpointBuffer(checkpoint, [name], spec, origin.arrange, 0)
            tensors.append(stored(buffer, spec.shape, buffer.type, spec.name))
            unused.discard(name)
        elif texts := projector.token_rows_from_hf(checkpoint.config).get(spec.name):
            tensors.append(_token_rows(checkpoint, spec, texts))
        elif spec.origins and spec.required:
            raise ModelFileError(f"{checkpoint.folder} has no tensor {spec.origins[0].name}")
    if unused:
        raise UnsupportedError(f"{projector.name} has no use for {len(unused)} of the tensors, such as {min(unused)}")
    return tensors


def projector_source(folder: Path, name: str) -> SourceModel:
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
        projector = kind(Metadata(keys), kind.shapes_from_hf(checkpoint.shapes))
    except ValueError as error:
        raise ModelFileError(f"the config.json or preprocessor_config.json of {folder}: {error}") from None
    entries = [Entry(tensor, tensor.name, is_original=True) for tensor in _tensors(checkpoint, projector)]
    return SourceModel(keys, entries, checkpoint_paths(folder))
