"""OpenELM: Qwen3's block, with more heads and a wider feed-forward in each later layer."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pyllama.core.layers.classic import Classic, fused_attention_weights, matrix_part
from pyllama.core.layers.standard import require_setting
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata


class OpenElm(Classic):
    name = "openelm"
    hf_classes = ("OpenELMForCausalLM",)
    hf_prefix = "transformer."
    usual_settings: ClassVar = {"rms_norm_eps": 1e-6}
    rope_style = "halves"
    sizes_vary = True
    hf_embedding = "token_embeddings"

    def attention(self, layer: int) -> AttentionConfig:
        """Refuses a layer without heads."""
        return self.full_attention(layer)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        return {
            "attn_norm": Vector(hp.n_embd, hf="attn_norm"),
            **fused_attention_weights(hp, "attn.qkv_proj", "attn.out_proj"),
            "attn_q_norm": Vector(hp.head_dim, hf="attn.q_norm"),
            "attn_k_norm": Vector(hp.head_dim, hf="attn.k_norm"),
            "ffn_norm": Vector(hp.n_embd, hf="ffn_norm"),
            "ffn_gate": matrix_part("ffn.proj_1", (hp.n_ff, hp.n_embd), 0, 2),
            "ffn_up": matrix_part("ffn.proj_1", (hp.n_ff, hp.n_embd), 1, 2),
            "ffn_down": Matrix(hp.n_embd, hp.n_ff, hf="ffn.proj_2"),
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "normalization_layer_name", "rms_norm")
        require_setting(config, "normalize_qk_projections", True)
        require_setting(config, "ffn_with_glu", True)
        keys = super().keys_from_hf(
            Metadata({**config, "num_attention_heads": 1, "head_dim": config.count("head_dim")})
        )
        n_layer, step = keys["block_count"], config.count("ffn_dim_divisor", 256)
        exact = _for_each_layer(config, "ffn_multipliers", n_layer) * keys["embedding_length"]
        widths = np.maximum((exact + step / 2) // step, 1) * step
        widths += step * (widths < 0.9 * exact)  # the nearest multiple, unless that loses over a tenth
        return keys | {
            "attention.head_count": _for_each_layer(config, "num_query_heads", n_layer).astype(np.int32),
            "attention.head_count_kv": _for_each_layer(config, "num_kv_heads", n_layer).astype(np.int32),
            "feed_forward_length": np.array([int(width) for width in widths], np.int32),
        }


def _for_each_layer(config: Metadata, key: str, n_layer: int) -> NDArray[np.float64]:
    values = config.get(key)
    fits = isinstance(values, list) and len(values) == n_layer
    if not fits or not all(isinstance(value, int | float) and 0 < value < 2**16 for value in config[key]):
        raise ModelFileError(f"{key} must have a positive number for each of {n_layer} layers, but is {values!r:.60}")
    return np.array(values, np.float64)
