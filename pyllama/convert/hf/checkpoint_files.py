"""The files of a Hugging Face checkpoint that conversion reads: those to download, and to watch for changes."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from pyllama.convert.json_files import parse_json, read_json
from pyllama.convert.source import TEMPLATE_FOLDER
from pyllama.errors import LlamaError

CONFIG, MODULES, INDEX = "config.json", "modules.json", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODULE_WEIGHTS = "model.safetensors"  # in the folder of a Dense module
VISION_ADAPTER = "vision-lora"  # a folder, needed unless config.json has the settings of an adapter among the weights
SETTINGS = (
    CONFIG,
    MODULES,
    INDEX,
    "README.md",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "hadamard_packing.json",
    "hf_quant_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "qwen.tiktoken",
    "hy.tiktoken",
    "rwkv_vocab_v20230424.txt",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def is_setting(name: str) -> bool:
    """Older releases of sentence-transformers put the model's family in place of "bert"."""
    return name in SETTINGS or (name.startswith("sentence_") and name.endswith("_config.json"))


def _modules(folder: Path) -> list[dict[str, Any]]:
    with suppress(LlamaError):  # here and below, conversion reports what is wrong with the file
        if isinstance(modules := parse_json(folder / MODULES), list):
            return [module for module in modules if isinstance(module, dict)]
    return []


def _vision_adapter(folder: Path) -> list[str]:
    with suppress(LlamaError):
        if not read_json(folder / CONFIG).get("vision_lora"):
            return [f"{VISION_ADAPTER}/{name}" for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    return []


def _subfolders(folder: Path) -> set[str]:
    """Those that the checkpoint names: its sentence-transformers modules, and its vision tower."""
    named = [module.get("path") for module in _modules(folder)]
    with suppress(LlamaError):
        named.append(read_json(folder / CONFIG).get("mm_vision_tower"))
    paths = [PurePosixPath(name) for name in named if isinstance(name, str)]
    return {str(path) for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts}


def setting_files(folder: Path, files: Collection[str]) -> list[str]:
    """All but the weights, among `files`. `folder` need only hold config.json and modules.json."""
    folders = {".", *_subfolders(folder)}
    return [
        str(path)
        for path in map(PurePosixPath, files)
        if (str(path.parent) in folders and is_setting(path.name))
        or (str(path.parent), path.suffix) == (TEMPLATE_FOLDER, ".jinja")
    ]


def _unindexed_weights(files: Collection[str]) -> list[str]:
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file and file != ADAPTER_WEIGHTS]
    return sorted([file for file in weights if file.startswith("model")] or weights)


def weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """The files that the index in `folder` names, which may be missing; or else the weights among `files`.

    Those of Dense modules, and of an adapter for images, come last.
    """
    paths = [
        f"{one.get('path')}/{MODULE_WEIGHTS}" for one in _modules(folder) if str(one.get("type")).endswith("Dense")
    ]
    others = [path for path in paths + _vision_adapter(folder) if path in files]
    with suppress(LlamaError):
        if isinstance(index := read_json(folder / INDEX).get("weight_map"), dict) and index:
            return sorted(set(map(str, index.values()))) + others
    return _unindexed_weights(files) + others


def has_checkpoint(files: Collection[str]) -> bool:
    return CONFIG in files and bool(_unindexed_weights(files))


def checkpoint_files(folder: Path) -> list[str]:
    """Those that `folder` has. Other subfolders are not entered: a training run keeps whole checkpoints in them."""
    files = {name for name in os.listdir(folder) if os.path.isfile(folder / name)}
    for inner in {TEMPLATE_FOLDER, VISION_ADAPTER, *_subfolders(folder)}:
        if os.path.isdir(folder / inner):
            files |= {f"{inner}/{name}" for name in os.listdir(folder / inner) if os.path.isfile(folder / inner / name)}
    return sorted(files.intersection([*setting_files(folder, files), *weight_files(folder, files)]))
