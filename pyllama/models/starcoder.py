"""StarCoder and SantaCoder: GPT-2 with one key and value head."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import (
    Classic,
    fused_attention_weights,
    plain_ffn_weights,
)
from pyllama.core.layers.standard import (
    require_setting,
)
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata


class Starcoder(Classic):
    name = "starcoder"
    hf_classes = ("GPTBigCodeForCausalLM",)
    hf_prefix, hf_layers = "transformer.", "h"
    usual_settings: ClassVar = {"max_position_embeddings": 1024}
    centered_norms = True
    usual_activation = "gelu_pytorch_tanh"

    @property
    def n_positions(self) -> int:
        return self.hparams.n_ctx_train

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {
            "token_embd": Table(hp.n_vocab, hp.n_embd, hf="wte"),
            "position_embd": Table(hp.n_ctx_train, hp.n_embd, keep_f32=True, hf="wpe"),
            "output_norm": Vector(hp.n_embd, hf="ln_f", bias=True),
            "output": Matrix(hp.n_vocab, hp.n_embd, hf="lm_head", optional=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="ln_1", bias=True),
            **fused_attention_weights(hp, "attn.c_attn", "attn.c_proj", grouped=True, bias=True),
            "ffn_norm": Vector(hp.n_embd, hf="ln_2", bias=True),
            **plain_ffn_weights(hp, "mlp.c_fc", "mlp.c_proj", bias=True),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return super().embed(g, w) + g.lookup(w.position_embd, g.inputs.positions)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "scale_attn_weights", True)
        keys = super().keys_from_hf(config)
        kv_heads = 1 if config.flag("multi_query", True) else keys["attention.head_count"]
        return keys | {"attention.head_count_kv": kv_heads}
