"""GLM-5.3-Flash: Kimi Delta Attention, sparse latent attention by pooled keys, hyper-connections and experts."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.hyper_connections import HyperConnections, HyperTransformer, hyper_keys_from_hf
from pyllama.core.layers.indexer import indexer_keys_from_hf, indexer_types_from_hf
from pyllama.core.layers.kda import linear_settings
from pyllama.core.layers.moe import MoeStyle
from pyllama.core.layers.sparse_kda import SparseKdaTransformer
from pyllama.core.spec import EntryConfig
from pyllama.core.weights import Layer, Matrix, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.attention_ops import Selection
from pyllama.ggml.ops.pooling_ops import SoftmaxPool, softmax_pool
from pyllama.ggml.types import Shape


class Glm5Next(HyperTransformer, SparseKdaTransformer):
    name = "glm5-next"
    hf_classes = ("Glm5NextForConditionalGeneration",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 0,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
        "linear_lower_bound": -5.0,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 10.0,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
    }
    hf_renamed: ClassVar = {".hc_attn_": ".attn_hc.", ".hc_ffn_": ".ffn_hc."}
    at_least_q8 = (".attn_q_a.", ".attn_q_b.", ".nextn.eh_proj.")
    unquantized = (".indexer", ".ssm_f_", ".ssm_g_", ".ssm_beta", ".attn_kv_a_mqa", ".attn_k_b", ".attn_v_b")
    moe_style = MoeStyle("sigmoid", clamp="before")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        key = f"{self.name}.attention.indexer"
        self.hyper = HyperConnections.read(metadata, self.name)
        self._pool = SoftmaxPool(metadata.count(f"{key}.kpool"), overlaps=False)
        self.sees_tail = metadata.flag(f"{key}.kpool_select_tail", True)
        if self.indexer.top_k % self._pool.ratio:
            raise ModelFileError(f"{key}.kpool is {self._pool.ratio}, which does not divide top_k")
        if f"{self.name}.swiglu_clamp_shexp" not in metadata:
            self.moe.shared_gates = self.moe.gates

    def indexer_entries(self) -> EntryConfig:
        return replace(self.indexer.entries, ratio=self._pool.ratio)

    def states(self, layer: int) -> dict[str, Shape]:
        return (
            {"pool": self._pool.state_shape(self.indexer.width)} if self.has_indexer(layer) else super().states(layer)
        )

    def indexer_weights(self) -> Weights:
        width, hf = self.indexer.width, "self_attn.indexer.index_kpool_compress"
        return super().indexer_weights() | {
            "indexer_compressor_gate": Matrix(width, self.hparams.n_embd, hf=f"{hf}_gate", hf_suffix=""),
            "indexer_compressor_ape.weight": Values((self._pool.ratio, width), hf=f"{hf}_ape", hf_suffix=""),
        }

    def select(self, g: GraphBuilder, w: Layer, x: Tensor, queries: Tensor) -> Selection:
        """A group of tokens has one key: in each channel, a softmax of learned scores weighs theirs."""
        keys, scores = self.indexer.keys(g, w, x), g.linear(x, w.indexer_compressor_gate)
        bias, cells = w.values("indexer_compressor_ape.weight"), g.inputs.sees.last
        pooled = g.carried(softmax_pool(keys, scores, cells, bias, g.state("pool"), g.flow, self._pool))
        g.store_entries("indexer", pooled)
        return g.select(queries, g.linear(x, getattr(w, "indexer.proj")), self.indexer.top_k // self._pool.ratio)

    @classmethod
    def attending_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        return [not is_linear for is_linear in periodic_layers(n_layer, 4)]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "qk_rope_head_dim", 0)
        require_setting(config, "mhc", True)
        keys, linear = super().keys_from_hf(config), linear_settings(config)
        if "gate_lower_bound" in linear or ("linear_attn_config" in config and linear.flag("safe_gate", True)):
            keys["kda.gate_lower_bound"] = linear.number("gate_lower_bound", -5.0)
        limits = np.full(keys["block_count"], config.number("swiglu_limit", 0.0), np.float32)
        keys |= indexer_keys_from_hf(config) | indexer_types_from_hf(config) | hyper_keys_from_hf(config)
        return keys | {
            "attention.layer_norm_epsilon": cls.indexer_epsilon,
            "attention.indexer.kpool": config.count("index_kpool", 16),
            "attention.indexer.kpool_select_tail": config.flag("index_kpool_always_select_tail", True),
            "swiglu_clamp_exp": limits,
            "swiglu_clamp_shexp": limits,
        }
