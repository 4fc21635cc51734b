"""ChatGLM 2 and 3, GLM-4-9B, GLM-Edge and CodeGeeX4: RoPE on half of each head, and the gate within `ffn_up`."""

from typing import ClassVar

from pyllama.core.layers.standard import attention_weights, gate_up_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Weights


class ChatGlm(Transformer):
    name = "chatglm"
    hf_classes = ("GlmForCausalLM",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7,
    }
    rope_style = "interleaved"  # in the checkpoint too
    partial_rope = True

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, hf="self_attn")

    def ffn_weights(self, layer: int) -> Weights:
        return gate_up_ffn_weights(self.hparams, hf="mlp")
