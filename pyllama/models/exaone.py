"""EXAONE 3.0, 3.5 and Deep: the Llama block, under other names."""

from typing import Any, ClassVar

from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Matrix, Weights
from pyllama.ggml.gguf.metadata import Metadata

_AS_LLAMA = {
    "num_layers": "num_hidden_layers",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
}


class Exaone(Transformer):
    name = "exaone"
    hf_classes = ("ExaoneForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500000.0}
    hf_prefix, hf_layers = "transformer.", "h"
    hf_embedding, hf_output_norm, hf_attn_norm, hf_ffn_norm = "wte", "ln_f", "ln_1", "ln_2"
    rope_style = "halves"

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope)

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        output = Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="attn.attention.out_proj")
        return attention_weights(hp, hf="attn.attention") | {"attn_output": output}

    def ffn_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "ffn_gate": Matrix(hp.n_ff, hp.n_embd, hf="mlp.c_fc_0"),
            "ffn_up": Matrix(hp.n_ff, hp.n_embd, hf="mlp.c_fc_1"),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="mlp.c_proj"),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(
            Metadata({**config, **{new: config[old] for old, new in _AS_LLAMA.items() if old in config}})
        )
