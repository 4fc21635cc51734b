"""GPT-NeoX and Pythia: attention and feed-forward, usually side by side, and RoPE on part of each head."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class GptNeox(Classic):
    name = "gptneox"
    hf_classes = ("GPTNeoXForCausalLM",)
    hf_prefix = "gpt_neox."
    hf_ignored = (".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq")  # the first two are the mask
    usual_settings: ClassVar = {"partial_rotary_factor": 0.25}
    rope_style = "halves"
    centered_norms = norm_biases = True
    usual_activation = "gelu"
    hf_embedding, hf_output_norm = "embed_in", "final_layer_norm"
    has_own_output = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.parallel = metadata.flag("gptneox.use_parallel_residual")

    def attention_weights(self, layer: int) -> Weights:
        return fused_attention_weights(self.hparams, "attention.query_key_value", "attention.dense", grouped=True)

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h", bias=True)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        attended = x + self.self_attention(g, w, g.norm(x, w.attn_norm))
        return attended + self.feed_forward(g, w, g.norm(x if self.parallel else attended, w.ffn_norm))

    def declared_name(self, hf_name: str) -> str | None:
        return super().declared_name(hf_name.replace("embed_out.", "lm_head."))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {"use_parallel_residual": config.flag("use_parallel_residual", True)}
