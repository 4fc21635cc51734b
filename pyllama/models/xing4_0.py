"""Xing 4.0: DeepSeek-V3's latent attention and experts, joined by hyper-connections."""

from dataclasses import replace

from pyllama.core.layers.hyper_connections import HyperConnections, HyperTransformer
from pyllama.core.layers.latent import LatentTransformer
from pyllama.core.layers.moe import MoeTransformer
from pyllama.core.layers.mtp import joining_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Xing4(HyperTransformer, LatentTransformer, MoeTransformer):
    name = "xing4_0"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        usual = HyperConnections.read(metadata, self.name)
        self.hyper = replace(usual, read_shift=0.0, rows_are_sources=False, limit=30.0)

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)
