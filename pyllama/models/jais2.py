"""Jais 2: the Llama block with layer norms and biases, a squared ReLU and no gate."""

from typing import ClassVar

from pyllama.core.layers.classic import Classic, plain_ffn_weights
from pyllama.core.weights import Weights


class Jais2(Classic):
    name = "jais2"
    hf_classes = ("Jais2ForCausalLM",)
    usual_settings: ClassVar = {"max_position_embeddings": 8192}
    usual_activation = "relu2"
    rope_style = "halves"
    centered_norms = norm_biases = True

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.up_proj", "mlp.down_proj")
