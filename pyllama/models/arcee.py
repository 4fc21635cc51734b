"""Arcee's AFM: the Llama block, with a squared ReLU and no gate."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import plain_ffn_weights
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Arcee(Transformer):
    name = "arcee"
    hf_classes = ("ArceeForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    rope_style = "interleaved"

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope)

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.up_proj", "mlp.down_proj")

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.ffn(w, x, "relu_squared")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "relu2")
        return standard_keys_from_hf(config)
