"""nomic-embed-text-v2-moe: BERT with RoPE, and with experts that have no gate in every other layer."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import PostNormEncoder
from pyllama.core.layers.experts import Routing, mixture, router_weight, ungated_expert_weights
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class NomicBertMoe(PostNormEncoder):
    name = "nomic-bert-moe"
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._period = metadata.integer(f"{self.name}.moe_every_n_layers", 0)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=False) if self._period else None

    def ffn_weights(self, layer: int) -> Weights:
        if not (self.routing and layer % self._period == 1):
            return super().ffn_weights(layer)
        router = router_weight(self.routing, self.hparams.n_embd, "")
        return {"ffn_gate_inp": router, **ungated_expert_weights(self.routing, self.hparams.n_embd, "")}

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self.routing and w.get("ffn_gate_inp"):
            return mixture(g, w, x, self.routing, self.activation)
        return super().feed_forward(g, w, x)
