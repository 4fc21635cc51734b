"""PLM: latent attention, and a squared ReLU with no gate."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.latent import LatentTransformer
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Plm(LatentTransformer):
    name = "plm"
    absorbs = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(Metadata({**metadata, f"{self.name}.attention.q_lora_rank": 0}))

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {"ffn_up": Matrix(hp.n_ff, hp.n_embd), "ffn_down": Matrix(hp.n_embd, hp.n_ff)}

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.ffn(w, x, "relu_squared")
