"""A loaded model. It never changes, so any number of contexts and threads can share it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pyllama.core.adapters import Adapters
from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphConfig
from pyllama.core.devices.placement import ModelPlacement
from pyllama.core.hparams import Hparams
from pyllama.core.positions.rope import RopeConfig
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError
from pyllama.files.watched import FileStamp
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

if TYPE_CHECKING:
    from pyllama.core.dense_modules import DenseModules


@dataclass(frozen=True)
class Model:
    """A file's metadata, vocabulary, architecture and weights."""

    metadata: Metadata
    typed_keys: Mapping[str, Any]  # the same, as they would be written
    stored_keys: Mapping[str, Any]  # the file's and any overrides, without what loading mends or infers
    vocab: Vocab
    loaded_architecture: Architecture | None  # None if only the vocabulary was asked for
    tensors: Mapping[str, Tensor]
    unread: Mapping[str, Tensor]  # those that the architecture skips, which are still in the file
    load_seconds: float
    placement: ModelPlacement = ModelPlacement()  # noqa: RUF009 - a tuple
    tied_head: Tensor | None = None  # the token embeddings again, if they are multiplied on another device
    files: Mapping[Path, FileStamp | None] = field(default_factory=dict)  # as loaded; None if too new to stamp
    dense: "DenseModules | None" = None  # if its embeddings are projected after pooling

    @property
    def architecture(self) -> Architecture:
        if self.loaded_architecture is None:
            raise ArgumentError("this model was loaded with vocab_only, so it has no weights or sizes")
        return self.loaded_architecture

    @property
    def hparams(self) -> Hparams:
        return self.architecture.hparams

    @property
    def n_embd_out(self) -> int:
        """The width of its embeddings."""
        return self.dense.width if self.dense else self.architecture.n_embd_out

    @property
    def encoder(self) -> "Model":
        """The part that gives embeddings: the encoder ahead of a decoder, or else the whole."""
        encoder = self.architecture.encoder
        return replace(self, loaded_architecture=encoder) if encoder else self

    def graph_config(self, ropes: tuple[RopeConfig | None, ...] = ()) -> GraphConfig:
        return GraphConfig(self.architecture, self.tensors, self.tied_head, ropes, Adapters())

    @property
    def classifies(self) -> bool:
        name = self.architecture.classifier
        return f"{name}.weight" in self.tensors and name != self.architecture.projection

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def n_params(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())
