"""Converts a checkpoint by following its architecture's declarations."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pyllama.convert.hf.checkpoint import Checkpoint
from pyllama.convert.hf.reranker import answer_head, is_reranker, reranker_keys
from pyllama.convert.hf.rotated import MANIFEST, Manifest
from pyllama.convert.hf.sentence_transformers import Modules, apply_text_settings, read_modules
from pyllama.convert.hf.tensors import checkpoint_tensors
from pyllama.convert.hf.vocabulary import vocabulary_keys
from pyllama.convert.json_files import read_config
from pyllama.convert.quantize.choice import QuantizeOptions
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import Recipe
from pyllama.convert.source import Entry, SourceModel, checkpoint_paths
from pyllama.core.architecture import Architecture
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array
from pyllama.models import find_architecture, find_hf_architecture

# Where GGUF's name is not a config.json's model_type.
_TEXT_TYPES = dict.fromkeys(("mistral", "llava", "llava_llama", "llava_mistral", "mobilevlm"), "llama")
_TEXT_TYPES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "lfm2_moe": "lfm2moe"}
_TEXT_TYPES["nemotron_h"] = "nemotron_h_moe"  # whose `for_config` tells the two apart


def convert(folder: Path, target: Path, recipe: Recipe, name: str, *, keeps_fp8: bool = False) -> None:
    Quantization(checkpoint_source(folder, name, keeps_fp8=keeps_fp8), QuantizeOptions(recipe)).write(target)


def open_source(path: Path) -> SourceModel:
    """A Hugging Face folder, or else a GGUF file."""
    return checkpoint_source(path, path.resolve().name) if os.path.isdir(path) else SourceModel.from_gguf(path)


def folder_architecture(folder: Path) -> type[Architecture]:
    config = read_config(folder / "config.json")
    classes = config.get("architectures")
    if not isinstance(classes, list) or not classes:
        raise ModelFileError(f"{folder / 'config.json'}: it names no model class under architectures")
    try:
        return find_hf_architecture(str(classes[0])).for_config(config)
    except UnsupportedError:
        from pyllama.models.vision import find_hf_projector

        if not find_hf_projector(config):
            raise
    # A class that also sees may hold any language model, which its text_config names.
    kind = config.string("model_type", "")
    return find_architecture(_TEXT_TYPES.get(kind, kind)).for_config(config)


def require_convertible(folder: Path) -> None:
    """Refuse a checkpoint whose settings show that it is unsupported, before its weights are downloaded."""
    kind = folder_architecture(folder)
    with suppress(ModelFileError):  # of the missing weights
        Checkpoint(folder, kind.hf_defaults)


def architecture_keys(folder: Path, config: Metadata) -> dict[str, Any]:
    """The GGUF keys that the folder's config.json means."""
    kind = folder_architecture(folder)
    try:
        own_keys = kind.keys_from_hf(config)
    except (ModelFileError, OverflowError) as error:  # the second, of a size that an array of int32 cannot hold
        raise ModelFileError(f"{folder / 'config.json'}: {error}") from None
    shared = ("tokenizer.", "general.")
    keys = {key if key.startswith(shared) else f"{kind.name}.{key}": value for key, value in own_keys.items()}
    return {"general.architecture": kind.name} | keys


def _read(checkpoint: Checkpoint, name: str) -> Array:
    if name not in checkpoint.shapes:
        raise ModelFileError(f"{checkpoint.folder} has no tensor {name}")
    return checkpoint.read(name)


def checkpoint_source(folder: Path, name: str, *, keeps_fp8: bool = False) -> SourceModel:
    """With `keeps_fp8`, a matrix that has one scale stays F8_E4M3."""
    kind = folder_architecture(folder)
    checkpoint = Checkpoint(folder, kind.hf_defaults)
    keys: dict[str, Any] = {"general.architecture": kind.name, "general.type": "model", "general.name": name}
    keys |= architecture_keys(folder, Metadata({**checkpoint.config, **kind.settings_from_hf_names(checkpoint.shapes)}))
    keys |= kind.keys_from_hf_tensors(checkpoint.config, checkpoint.shapes, partial(_read, checkpoint))
    ranks = is_reranker(kind, checkpoint, name)
    modules = Modules() if ranks else read_modules(folder)
    if modules.pooling:
        keys[f"{kind.name}.pooling_type"] = int(modules.pooling)
    keys |= vocabulary_keys(checkpoint, keys.get(f"{kind.name}.vocab_size_unpadded"))
    if ranks:
        keys |= reranker_keys(kind)
    architecture = kind(Metadata(keys))
    manifest = Manifest(folder, architecture) if (folder / MANIFEST).exists() else None
    needs_head = kind.generates and not modules.embeds
    tensors = checkpoint_tensors(
        checkpoint, architecture, needs_head=needs_head, keeps_fp8=keeps_fp8, manifest=manifest
    )
    keys |= manifest.keys(keys, tensors) if manifest else {}
    if modules.embeds:
        modules.require_width(architecture.n_embd_out)
        keys |= {key: value for key, value in modules.dense_keys(kind.name).items() if key not in keys}
        tensors += modules.tensors
        apply_text_settings(folder, keys, tensors)
    if ranks and manifest:
        raise UnsupportedError(f"a reranker cannot have rotated weights ({MANIFEST})")
    if ranks:
        tensors.append(answer_head(architecture.labels, keys["tokenizer.ggml.tokens"], tensors))
    entries = [Entry(tensor, tensor.name, is_original=True) for tensor in tensors]
    return SourceModel(keys, entries, checkpoint_paths(folder))
