"""The language model of Qwen3-VL: Qwen3 with interleaved M-RoPE.

An image's embeddings have further columns (deepstack), which are added to the results of the first layers.
"""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import section
from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.core.weights import Layer
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen3 import Qwen3


def deepstack_layers(vision_config: Metadata) -> list[int]:
    """Those of the vision encoder whose results go to the language model."""
    layers = vision_config.get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(layers, list) or any(type(one) is not int for one in layers) or layers != sorted(set(layers)):
        raise ModelFileError(f"deepstack_visual_indexes must list layers in order, but is {layers!r:.60}")
    return layers


class Qwen3Vl(Qwen3):
    name = "qwen3vl"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration",)
    hf_defaults = {"max_position_embeddings": 128000, "rope_theta": 5e5}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mrope = MRope.read(metadata, self.name, interleaved=True)
        self._n_deepstack = metadata.integer(key := f"{self.name}.n_deepstack_layers", 0)
        if not 0 <= self._n_deepstack <= self.hparams.n_layer:
            raise ModelFileError(f"{key} is {self._n_deepstack}, but there are {self.hparams.n_layer} layers")
        self.n_embd_inp *= 1 + self._n_deepstack

    def _given(self, g: GraphBuilder, part: int) -> Tensor:
        return ops.columns(g.inputs.embeddings, part * self.hparams.n_embd, (part + 1) * self.hparams.n_embd)

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return self._given(g, 0) if g.takes_embeddings else super().embed(g, w)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = super().block(g, w, x)
        return x + self._given(g, g.layer + 1) if g.takes_embeddings and g.layer < self._n_deepstack else x

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        return [False] * n_layer

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        own = {"n_deepstack_layers": len(deepstack_layers(section(config, "vision_config")))}
        return super().keys_from_hf(config) | mrope_keys_from_hf(config, (24, 20, 20)) | own
