"""Nanbeige 4.2: a looped Llama, which runs its layers several times, with a KV cache for each pass."""

from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import MAX_LAYERS
from pyllama.core.weights import Layer
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.llama import Llama


class Nanbeige(Llama):
    name = "nanbeige"
    hf_classes = ()

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._loop = self.hparams.n_layer
        n_loops = metadata.count("nanbeige.num_loops", 1, limit=MAX_LAYERS // self._loop)
        self._norms_between = not metadata.flag("nanbeige.skip_loop_final_norm", False)
        self.hparams, self.windows = replace(self.hparams, n_layer=n_loops * self._loop), ()

    def stored_layer(self, layer: int) -> int:
        return layer % self._loop

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        starts_again = g.layer > 0 and g.layer % self._loop == 0
        return super().block(g, w, self.final_norm(g, g.weights, x) if starts_again and self._norms_between else x)
