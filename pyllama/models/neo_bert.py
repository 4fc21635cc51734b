"""NeoBERT: the Llama block as an encoder, with joined matrices, for embeddings and ranking."""

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.encoder import HEAD_ACTIVATIONS, class_scores, classifier_weights, read_activation
from pyllama.core.layers.standard import gate_up_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Table, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class NeoBert(Transformer):
    name = "neo-bert"
    rope_style = "interleaved"
    generates = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.head_activation = read_activation(metadata, f"{self.name}.classifier.activation", HEAD_ACTIVATIONS, "tanh")

    def model_weights(self) -> Weights:
        hp = self.hparams
        weights: Weights = {"token_embd": Table(hp.n_vocab, hp.n_embd), "enc.output_norm": Vector(hp.n_embd)}
        return weights | classifier_weights(self)

    def ffn_weights(self, layer: int) -> Weights:
        return gate_up_ffn_weights(self.hparams, hf="ffn")

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, getattr(w, "enc.output_norm"))

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return class_scores(g, w, x, self.head_activation)
