"""StarCoder and SantaCoder: GPT-2 with one key and value head."""

from typing import Any, ClassVar

from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gpt2 import Gpt2


class Starcoder(Classic, Gpt2):
    name = "starcoder"
    hf_classes = ("GPTBigCodeForCausalLM",)
    usual_settings: ClassVar = {"max_position_embeddings": 1024}
    usual_activation = "gelu_pytorch_tanh"

    def attention_weights(self, layer: int) -> Weights:
        return fused_attention_weights(self.hparams, "attn.c_attn", "attn.c_proj", grouped=True, bias=True)

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.c_fc", "mlp.c_proj", bias=True)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "scale_attn_weights", True)
        keys = super().keys_from_hf(config)
        kv_heads = 1 if config.flag("multi_query", True) else keys["attention.head_count"]
        return keys | {"attention.head_count_kv": kv_heads}
