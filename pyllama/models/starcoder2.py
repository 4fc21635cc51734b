"""StarCoder 2: layer norms, biases and a plain feed-forward, with RoPE, GQA and a window in every layer."""

from typing import Any, ClassVar

from pyllama.core.layers.classic import Classic, plain_ffn_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata


class Starcoder2(Classic):
    name = "starcoder2"
    hf_classes = ("Starcoder2ForCausalLM",)
    usual_settings: ClassVar = {"num_key_value_heads": 2, "max_position_embeddings": 4096}
    rope_style = "halves"
    centered_norms = norm_biases = True
    usual_activation = "gelu_pytorch_tanh"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = [metadata.integer("starcoder2.attention.sliding_window", 0)] * self.hparams.n_layer

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.c_fc", "mlp.c_proj")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        window = config.integer("sliding_window", 0)
        return super().keys_from_hf(config) | ({"attention.sliding_window": window} if window else {})
