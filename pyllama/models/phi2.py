"""Phi-1, 1.5 and 2: attention and feed-forward side by side behind one layer norm, and RoPE on part of each head."""

from typing import Any, ClassVar

from pyllama.core.layers.classic import ParallelResidual, own_output, plain_ffn_weights
from pyllama.core.layers.standard import attention_weights, require_setting
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class Phi2(ParallelResidual):
    name = "phi2"
    hf_classes = ("PhiForCausalLM",)
    usual_settings: ClassVar = {"partial_rotary_factor": 0.5}
    rope_style = "halves"
    centered_norms = norm_biases = True
    usual_activation = "gelu_new"
    hf_output_norm = "final_layernorm"

    def model_weights(self) -> Weights:
        return super().model_weights() | {"output": own_output(self.hparams, self.hf_embedding, bias=True)}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm", bias=True),
            **attention_weights(hp, hf="self_attn"),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="self_attn.dense", bias=True),
            **plain_ffn_weights(hp, "mlp.fc1", "mlp.fc2", bias=True),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "qk_layernorm", False)
        return super().keys_from_hf(config)
