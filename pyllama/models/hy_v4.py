"""Hy4: sparse latent attention with a gate and sinks, between hyper-connections whose streams do not mix."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.hyper_connections import HyperConnections, HyperTransformer, hyper_keys_from_hf
from pyllama.core.layers.indexer import Indexer, SparseTransformer, indexer_types_from_hf
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class HyV4(HyperTransformer, SparseTransformer, MoeTransformer):
    name = "hy_v4"
    hf_classes = ("HYV4ForCausalLM",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.827,
        "swiglu_limit": 10.0,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 16,
        "index_head_dim": 128,
        "index_topk": 2048,
        "hc_mult": 4,
        "hc_magnitude": 2.0,
        "hc_eps": 1e-6,
    }
    hf_hyper: ClassVar = {
        "attn": "hc_attn_layer.hc_",
        "ffn": "hc_mlp_layer.hc_",
        "head": "hc_head.hc_head_",
    }
    has_hyper_head = True
    moe_style = MoeStyle(scoring="sigmoid", clamp="before")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.hyper = HyperConnections.read(metadata, self.name, sinkhorn=False)
        self.moe.shared_gates = ["silu" for _ in self.moe.shared_gates]  # only routed experts are clamped

    def indexed_layers(self, metadata: Metadata) -> list[int]:
        is_sparse = metadata.integer(f"{self.name}.attention.indexer.top_k", 0)
        return super().indexed_layers(metadata) if is_sparse else []

    def read_indexer(self, metadata: Metadata) -> Indexer:
        return replace(super().read_indexer(metadata), rotates_last=True, epsilon=self.norm_epsilon)

    def attention_weights(self, layer: int) -> Weights:
        heads, width = self.latent.heads, self.latent.value_width
        return super().attention_weights(layer) | {
            "attn_gate": Matrix(heads * width, self.hparams.n_embd, hf="self_attn.linear_gate"),
            "attn_sinks": Vector(heads, hf="self_attn.learnable_sink_param", hf_suffix=""),
        }

    def declared_name(self, hf_name: str) -> str | None:
        """When transformers saves the model, it moves `hc_pre`, and names every gate as attention's."""
        name = hf_name.replace(".hc_pre.", ".")
        name = name.replace(".linear_gate.", ".gate_proj.") if ".mlp." in name else name
        return None if name.startswith("model.mtp_layers.") else super().declared_name(name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config) | hyper_keys_from_hf(config, sinkhorn=False)
        limits = np.full(keys["block_count"], config.number("swiglu_limit", 0.0), np.float32)
        return keys | indexer_types_from_hf(config, period=4) | {"swiglu_clamp_exp": limits}
