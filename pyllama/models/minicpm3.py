"""MiniCPM3: latent attention with LongRoPE, and scaled embeddings, residuals and logits."""

import math
from typing import Any, ClassVar

from pyllama.core.layers.latent import LatentTransformer
from pyllama.core.positions.rope import LONG_FACTORS, SHORT_FACTORS, RopeConfig, divisor_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

# The published model's, which llama.cpp assumes. Our conversion writes a key for any that differs.
_SCALES = {"scale_emb": 12.0, "scale_depth": 1.4, "dim_model_base": 256.0}


class MiniCpm3(LatentTransformer):
    name = "minicpm3"
    hf_classes = ("MiniCPM3ForCausalLM",)
    hf_defaults: ClassVar = _SCALES | {
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "q_lora_rank": 768,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
    }
    rope_style = "halves"
    absorbs = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.embedding_scale, depth, base = (metadata.number(f"{self.name}.{key}", one) for key, one in _SCALES.items())
        self.residual_scale, self.logit_scale = depth / math.sqrt(self.hparams.n_layer), base / self.hparams.n_embd

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig:
        return rope.with_long_factors(n_ctx)  # llama.cpp's files have the factors, but name no type of scaling

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, LONG_FACTORS, SHORT_FACTORS)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        n_embd, n_layer = config.count("hidden_size"), config.count("num_hidden_layers")
        unscaled = {"scale_depth": math.sqrt(n_layer), "dim_model_base": n_embd}  # what a null means
        config = Metadata({"v_head_dim": n_embd // config.count("num_attention_heads"), **unscaled, **config})
        own = {key: config.number(key) for key, usual in _SCALES.items() if config.number(key) != usual}
        return super().keys_from_hf(config) | own
