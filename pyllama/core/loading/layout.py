"""Presents a file in the layout that llama.cpp's converter writes, without copying a weight."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from pyllama.files import StrPath
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

log = logging.getLogger(__name__)

_ARCHITECTURE, TOKENS, TOKEN_TYPES = "general.architecture", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"


class Contents(Protocol):
    """A model's keys and tensors, and where they are from."""

    @property
    def path(self) -> StrPath: ...

    metadata: Metadata
    typed_keys: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass
class GivenContents:
    metadata: Metadata
    typed_keys: dict[str, Any]
    tensors: dict[str, Tensor]
    path: str = "the given model"


class Layout:
    """A file's keys and tensors, while they are mended. Keys without a family are the architecture's own."""

    def __init__(self, file: Contents, overrides: Mapping[str, Any]) -> None:
        for key in overrides.keys() - file.metadata.keys():
            log.warning("%s has no key %s to override, so it is added", file.path, key)
        self.path, self.typed_keys, self.tensors = file.path, {**file.typed_keys, **overrides}, dict(file.tensors)
        self.metadata = self.stored_metadata = Metadata({**file.metadata, **overrides})
        self.name = self.metadata.string(_ARCHITECTURE, "")
        self._in_file = file.metadata
        self.stored_names: dict[str, str] = {}  # of the tensors that were renamed

    def key(self, name: str) -> str:
        return name if name.startswith(("general.", "tokenizer.")) else f"{self.name}.{name}"

    def get(self, name: str) -> Any:
        return self.metadata.get(self.key(name))

    def in_file(self, name: str) -> Any:
        """A value that tells one layout from another, which an override must not."""
        return self._in_file.get(self.key(name))

    def set(self, values: Mapping[str, Any]) -> None:
        changes = {self.key(name): value for name, value in values.items()}
        self.typed_keys |= changes
        self.metadata = Metadata({**self.metadata, **changes})

    def assume(self, values: Mapping[str, Any]) -> None:
        self.set({name: value for name, value in values.items() if self.get(name) is None})

    def become(self, name: str) -> None:
        """Take another architecture's name."""
        prefix, self.name = self.key(""), name
        own = {key.removeprefix(prefix): value for key, value in self.typed_keys.items() if key.startswith(prefix)}
        self.set(own | {_ARCHITECTURE: name})

    def rename(self, pattern: str, new: str) -> None:
        for old in [*filter(re.compile(pattern).search, self.tensors)]:
            if (name := re.sub(pattern, new, old)) not in self.tensors:
                self.tensors[name] = replace(self.tensors.pop(old), name=name)
                self.stored_names[name] = old

    def keep_tokens(self, table: str) -> None:
        """Drop the tokens, such as those for images, that have no row in the table."""
        if table not in self.tensors or not isinstance(tokens := self.get(TOKENS), list):
            return
        if (rows := self.tensors[table].shape[0]) < len(tokens):
            lists = {key: self.get(key) for key in (TOKENS, "tokenizer.ggml.scores", TOKEN_TYPES)}
            self.set({key: each[:rows] for key, each in lists.items() if isinstance(each, list | np.ndarray)})
            if (own := self.tensors.get("token_embd.weight")) and own.shape[0] == len(tokens):
                self.tensors[own.name] = replace(own, shape=(rows, *own.shape[1:]))
