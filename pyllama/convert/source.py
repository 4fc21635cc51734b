"""A model that is about to be rewritten, and the edits that need no arithmetic."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from pyllama.errors import ArgumentError
from pyllama.files import StrPath
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.shards import Shards

_LAYER = re.compile(r"\bblk\.(\d{1,9})\.", re.ASCII)

TEMPLATE_FOLDER = "additional_chat_templates"  # in a checkpoint


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    match = _LAYER.search(name)
    return int(match[1]) if match else -1


@dataclass(frozen=True)
class Entry:
    tensor: Tensor  # under its original name
    name: str
    shard: int = 0
    is_original: bool = False  # if it is quantized, its authors published it so, and there is no better source


@dataclass(frozen=True)
class SourceModel:
    """A model to be written. Tensors are read only when they are written."""

    keys: Mapping[str, Any]
    entries: list[Entry]
    files: list[Path]
    n_shards: int = 1

    @classmethod
    def from_gguf(cls, path: StrPath) -> Self:
        shards = Shards([path], use_mmap=False)  # mapped pages would count as this process's memory
        entries = [Entry(t, name, at) for at, file in enumerate(shards.files) for name, t in file.tensors.items()]
        return cls(shards.typed_keys, entries, [file.path for file in shards.files], len(shards.files))

    def model_key(self, name: str) -> str:
        return f"{Metadata(self.keys).string('general.architecture')}.{name}"

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """An integer keeps the width that its key has, if it fits. A new one is uint32 where it can be."""
        keys = dict(self.keys)
        for key, value in overrides.items():
            if key.startswith("split."):
                raise ArgumentError(f"{key} cannot be overridden: it describes the files, not the model")
            old = Metadata(keys).get(key, value)
            value = float(value) if (type(old), type(value)) == (float, int) else value
            if type(value) is not type(old) and not (isinstance(old, np.ndarray) and type(value) in (int, float)):
                raise ArgumentError(f"{key} is of type {type(old).__name__}, so it cannot be set to {value!r:.40}")
            if type(value) is int:
                own = [type(keys[key])] if isinstance(keys.get(key), np.integer) else []
                widths = [
                    w for w in (*own, np.uint32, np.int32, np.int64) if np.iinfo(w).min <= value <= np.iinfo(w).max
                ]
                value = widths[0](value) if widths else value
            keys[key] = value
        return replace(self, keys=keys)

    def without_layers(self, pruned: Collection[int]) -> Self:
        """The others are numbered anew, and arrays with a value for each layer are cut to match."""
        if not pruned:
            return self
        count = Metadata(self.keys).count(self.model_key("block_count"))
        if outside := [layer for layer in pruned if not 0 <= layer < count]:
            raise ArgumentError(f"cannot prune layer {outside[0]}: the layers are 0 to {count - 1}")
        kept = sorted(({layer_of(entry.name) for entry in self.entries} - {-1}) - set(pruned))
        if not kept:
            raise ArgumentError(f"cannot prune all {count} layers")
        numbers = {old: new for new, old in enumerate(kept)}
        entries = [
            replace(entry, name=_LAYER.sub(lambda match: f"blk.{numbers[int(match[1])]}.", entry.name, 1))
            for entry in self.entries
            if layer_of(entry.name) not in pruned
        ]
        keys = {**self.keys, self.model_key("block_count"): len(kept)}
        for key, value in self.keys.items():
            of_layers = key.startswith(self.model_key("")) and ".rope." not in key
            if of_layers and isinstance(value, np.ndarray) and len(value) == count:
                keys[key] = np.delete(value, list(pruned))
        return replace(self, keys=keys, entries=entries)


def checkpoint_paths(folder: Path) -> list[Path]:
    """The files of a Hugging Face folder that conversion may read, and so that no output may replace."""
    suffixes = (".safetensors", ".json", ".model", ".txt", ".jinja")
    paths = [*folder.glob("*"), *folder.glob(f"{TEMPLATE_FOLDER}/*"), *folder.glob("[0-9]*_*/*")]
    return [path for path in sorted(paths) if path.suffix in suffixes]
