"""The base of every model module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from pyllama.core.hparams import Hparams
from pyllama.core.layers.rope import Rope, RopeStyle
from pyllama.core.weights import Layer, Slot, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Floats

if TYPE_CHECKING:
    from pyllama.core.builder import GraphBuilder


class Architecture(ABC):
    """A subclass declares its weights and writes one block. This class owns the embedding, the loop and the head."""

    name: ClassVar[str]  # general.architecture
    hf_classes: ClassVar[tuple[str, ...]] = ()
    hf_prefix: ClassVar[str] = "model."  # of the body's tensors; a checkpoint of the bare body has none
    hf_layers: ClassVar[str] = "layers"
    hf_ignored: ClassVar[tuple[str, ...]] = ()  # endings of tensor names that hold no weights
    rope_style: ClassVar[RopeStyle | None] = None
    centered_norms: ClassVar[bool] = False  # layer norm rather than RMS norm

    def __init__(self, metadata: Metadata) -> None:
        self.hparams = Hparams.read(metadata, self.name)
        if not metadata.flag(f"{self.name}.attention.causal", True):
            raise UnsupportedError(f"{self.name}.attention.causal is false, but only causal attention is supported")
        kind = "layer_norm" if self.centered_norms else "layer_norm_rms"
        self.norm_epsilon = metadata.number(f"{self.name}.attention.{kind}_epsilon")
        self.attention_scale = metadata.number(f"{self.name}.attention.scale", 0.0) or self.hparams.head_dim**-0.5
        self.rope = Rope.read(metadata, self.name, self.hparams) if self.rope_style else None

    @property
    def n_positions(self) -> int:
        """Positions must be below this."""
        return 2**31 - 1

    @abstractmethod
    def model_weights(self) -> Weights:
        """At least `token_embd`, `output_norm` and `output`. A file without `output` ties it to `token_embd`."""

    @abstractmethod
    def layer_weights(self, layer: int) -> Weights: ...

    @abstractmethod
    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor: ...

    @classmethod
    @abstractmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """The GGUF keys for a config.json, without the architecture's prefix."""

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        """Tensors that are computed from a config.json, and not found in the checkpoint."""
        return {}

    def slots(self) -> Iterator[Slot]:
        """Every tensor that a file of this model may have. Hugging Face names lack `hf_prefix`."""
        for name, weight in self.model_weights().items():
            yield from weight.slots(name, "")
        for layer in range(self.hparams.n_layer):
            for name, weight in self.layer_weights(layer).items():
                yield from weight.slots(f"blk.{layer}.{name}", f"{self.hf_layers}.{layer}.")

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return ops.get_rows(w.token_embd.weight, g.inputs.tokens)

    def head(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.linear(g.norm(x, w.output_norm), w.get("output") or w.token_embd)

    def forward(self, g: GraphBuilder) -> Tensor:
        """The logits of every token. The context computes only the rows that were asked for."""
        x = self.embed(g, g.weights)
        for layer in g.layers():
            x = self.block(g, layer, x)
        return self.head(g, g.weights, x)
