"""The first Qwen: the Llama block, with one biased matrix for queries, keys and values."""

from typing import Any, ClassVar

from pyllama.core.layers.classic import Classic, fused_attention_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class Qwen(Classic):
    name = "qwen"
    hf_classes = ("QWenLMHeadModel",)
    hf_prefix, hf_layers = "transformer.", "h"
    usual_settings: ClassVar = {"rms_norm_eps": 1e-6}
    rope_style = "halves"
    hf_embedding, hf_output_norm = "wte", "ln_f"
    has_own_output = True

    def __init__(self, metadata: Metadata) -> None:
        # Some versions of llama.cpp's converter write the key that a layer norm would have.
        misnamed = metadata.number("qwen.attention.layer_norm_epsilon", 0.0)
        super().__init__(
            Metadata({"qwen.attention.layer_norm_rms_epsilon": misnamed, **metadata}) if misnamed else metadata
        )

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        width = hp.n_ff // 2  # the key counts the gate's rows too
        return {
            "attn_norm": Vector(hp.n_embd, hf="ln_1"),
            **fused_attention_weights(hp, "attn.c_attn", "attn.c_proj"),
            "ffn_norm": Vector(hp.n_embd, hf="ln_2"),
            "ffn_gate": Matrix(width, hp.n_embd, hf="mlp.w2"),
            "ffn_up": Matrix(width, hp.n_embd, hf="mlp.w1"),
            "ffn_down": Matrix(hp.n_embd, width, hf="mlp.c_proj"),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        require_setting(config, "kv_channels", keys["attention.key_length"])
        if config.get("use_dynamic_ntk") or config.get("use_logn_attn"):  # these start to act past seq_length
            keys["context_length"] = min(keys["context_length"], config.count("seq_length", keys["context_length"]))
        return keys
