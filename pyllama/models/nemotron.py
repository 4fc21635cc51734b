"""Nemotron-4, Nemotron-Mini and Minitron: layer norms, RoPE on half of each head, a squared ReLU and no gate."""

from typing import ClassVar

from pyllama.core.layers.classic import Classic, plain_ffn_weights
from pyllama.core.weights import Weights


class Nemotron(Classic):
    name = "nemotron"
    hf_classes = ("NemotronForCausalLM",)
    usual_settings: ClassVar = {"max_position_embeddings": 4096, "partial_rotary_factor": 0.5}
    usual_activation = "relu2"
    rope_style = "halves"
    centered_norms = norm_biases = hf_norm_plus_one = True
    has_own_output = True

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.up_proj", "mlp.down_proj")
