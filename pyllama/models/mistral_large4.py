"""Mistral Large 4: sparse latent attention with SSMax, learned RoPE frequencies, NoPE layers and shared KV caches."""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count, per_layer, require_setting
from pyllama.core.layers.hybrid import layer_values
from pyllama.core.layers.indexer import Indexer, SparseTransformer, indexer_types_from_hf
from pyllama.core.layers.latent import LatentAttention
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_rope_layers
from pyllama.core.positions.rope import hf_rope_parameters, rope_keys_from_hf
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.tensor import row_constant

_YARN = {"rope_type": "yarn", "factor": 2048.0, "original_max_position_embeddings": 512, "attention_factor": 1.0}
_RENAMED = {  # from the parts of Mistral's own names, which its checkpoints have, to transformers'
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "wq": "q_proj",
    "wo": "o_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "wkv_b": "kv_b_proj",
    "kv_a_norm": "kv_a_layernorm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}


def _ssmax_weights(name: str, heads: int, hf: str) -> Weights:
    ends = {"weight": "s", "bias": "b"}
    return {
        f"{name}.{end}": Values((heads,), hf=f"{hf}.ssmax_scaling.{own}", hf_suffix="") for end, own in ends.items()
    }


def _ssmax(g: GraphBuilder, w: Layer, name: str, q: Tensor) -> Tensor:
    """Scalable softmax: each head's queries times `weight * log(position + 1) + bias`."""
    (tokens, heads, _), weight, bias = q.shape, w.values(f"{name}.weight"), w.values(f"{name}.bias")
    if "first row" not in g.kept:
        g.kept["first row"] = row_constant(np.zeros(tokens, np.int32), tokens, 1)
    factors = g.by_position(ops.get_rows(weight.reshape(1, heads), g.kept["first row"])) + bias
    return q * factors.reshape(tokens, heads, 1)


class MistralLarge4(SparseTransformer, MoeTransformer):
    name = "mistral-large4"
    hf_classes = ("MistralLarge4ForConditionalGeneration",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "rope_scaling": _YARN,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "scoring_func": "softmax",
        "norm_topk_prob": True,
        "qk_nope_head_dim": 64,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "final_logit_softcapping": 30.0,
    }
    moe_style = MoeStyle(hf=MoeNames("feed_forward", "gate", experts="experts", shared="shared_experts"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(Metadata({**metadata, f"{self.name}.attention.q_lora_rank": 0}))
        assert self.rope
        n_layer, key = self.hparams.n_layer, f"{self.name}.attention.kv_source_map"
        self.rope = replace(self.rope, yarn_damping=metadata.number(f"{self.name}.rope.scaling.yarn_log_multiplier", 0))
        self.logit_cap = metadata.number(f"{self.name}.final_logit_softcapping", 0.0)
        self.rope_layers = rotates = [bool(one) for one in read_rope_layers(metadata, self.name, [1] * n_layer)]
        self.sources = sources = per_layer(metadata, key, n_layer) if key in metadata else list(range(n_layer))
        for layer, source in enumerate(sources):
            if not 0 <= source <= layer or sources[source] != source or rotates[source] != rotates[layer]:
                raise ModelFileError(f"{key} has layer {layer} read layer {source}, which keeps no such keys before it")

    def yarn_log_multiplier(self, metadata: Metadata) -> float:
        return 0.0

    def query_scale(self, position: int) -> float:
        return math.log1p(position)

    def read_indexer(self, metadata: Metadata) -> Indexer:
        epsilon = metadata.number(f"{self.name}.attention.layer_norm_epsilon")
        return replace(super().read_indexer(metadata), epsilon=epsilon)

    def latent_of(self, layer: int) -> LatentAttention:
        own = self.latent
        return own if self.rope_layers[layer] else replace(own, n_rot=0, plain=own.plain + own.n_rot)

    def attention(self, layer: int) -> AttentionConfig:
        return replace(super().attention(layer), source=None if self.sources[layer] == layer else self.sources[layer])

    def model_weights(self) -> Weights:
        divisors = Vector(self.latent.n_rot // 2, hf="lerope.alpha", hf_suffix="", from_hf=lambda logs: np.exp(-logs))
        return super().model_weights() | {"rope_freqs": divisors}

    def indexer_weights(self, indexer: Indexer) -> Weights:
        norm = Vector(self.hparams.n_embd, hf="self_attn.indexer.q_input_norm", bias=True)
        own = _ssmax_weights("indexer.ssmax", indexer.heads, "self_attn.indexer") | {"indexer.q_norm": norm}
        return super().indexer_weights(indexer) | own

    def attention_weights(self, layer: int) -> Weights:
        weights = super().attention_weights(layer) | _ssmax_weights("attn_ssmax", self.latent.heads, "self_attn")
        lacks = () if self.sources[layer] == layer else ("attn_kv_a_mqa", "attn_kv_a_norm")
        return {name: weight for name, weight in weights.items() if name not in lacks}

    def indexer_queries(self, g: GraphBuilder, w: Layer, indexer: Indexer, query_latent: Tensor) -> Tensor:
        norm = getattr(w, "indexer.q_norm")
        normed = ops.layer_norm(query_latent, norm.weight, norm.bias, indexer.epsilon)
        return _ssmax(g, w, "indexer.ssmax", indexer.queries(g, w, normed))

    def scaled_queries(self, g: GraphBuilder, w: Layer, q: Tensor) -> Tensor:
        return _ssmax(g, w, "attn_ssmax", q)

    def declared_name(self, hf_name: str) -> str | None:
        if re.match(r"mtp_|pre_mm_projector_norm\.|patch_merger\.", hf_name):
            return None
        return super().declared_name(".".join(_RENAMED.get(part, part) for part in hf_name.split(".")))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(hf_rope_parameters(config)[1], "mscale_all_dim", 0)
        n_layer, period = layer_count(config, "num_hidden_layers"), config.count("no_rope_layer_interval", 4)
        usual = {"no_rope_layers": [int((at + 1) % period > 0) for at in range(n_layer)]}
        listed = Metadata({**usual, "kv_source_layers": list(range(n_layer)), **config})
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config) | indexer_types_from_hf(config)
        keys.pop("rope.scaling.attn_factor", None)
        return (
            keys
            | rope_keys_from_hf(config, damping=1.0)
            | {
                "rope.scaling.yarn_log_multiplier": 1.0,
                "attention.layer_norm_epsilon": 1e-6,
                "attention.rope_pattern": np.array(
                    layer_values(listed, "no_rope_layers", n_layer, Metadata.integer), bool
                ),
                "attention.kv_source_map": np.array(
                    layer_values(listed, "kv_source_layers", n_layer, Metadata.integer), np.int32
                ),
                "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
            }
        )
