"""MiniMax-M3: each KV head attends to the blocks of tokens that its own indexer head chose, and gates are gpt-oss's."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count
from pyllama.core.layers.experts import OAI_LIMIT, OAI_SHARPNESS, oai_swiglu
from pyllama.core.layers.hybrid import layer_kinds, layer_values
from pyllama.core.layers.indexer import Indexer, indexer_keys_from_hf, read_indexed_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_MAX_BLOCK = 1 << 14
_MOE = "block_sparse_moe"
_SPARSE_SETTINGS = {  # transformers' names, and those of the published sparse_attention_config
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_block_size": "sparse_block_size",
    "index_local_blocks": "sparse_local_block",
}


class MiniMaxM3(MoeTransformer):
    name = "minimax-m3"
    hf_classes = ("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM")
    hf_defaults: ClassVar = {
        "max_position_embeddings": 524288,
        "rope_theta": 5e6,
        "head_dim": 128,
        "dense_intermediate_size": 12288,
        "shared_intermediate_size": 3072,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 2.0,
        **dict(zip(_SPARSE_SETTINGS, (4, 128, 16, 128, 1), strict=True)),
    }
    hf_norm_plus_one = partial_rope = True
    rope_style = "halves"
    moe_style = MoeStyle(
        scoring="sigmoid",
        activation=oai_swiglu,
        hf=MoeNames(
            router=f"{_MOE}.gate",
            bias=f"{_MOE}.e_score_correction_bias",
            experts=f"{_MOE}.experts",
            projections=("w1", "w3", "w2"),
            shared=f"{_MOE}.shared_experts",
        ),
    )

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        key, hp = f"{self.name}.attention.indexer", self.hparams
        self.indexer = Indexer.read(metadata, self.name, "halves", self.rope.width)
        self.block_size = metadata.count(f"{key}.block_size", limit=_MAX_BLOCK)
        self.local_blocks = metadata.integer(f"{key}.local_blocks")
        self.indexed = read_indexed_layers(metadata, self.name, [bool(own) for own in self.moe.routings[: hp.n_layer]])
        if any(self.indexed) and (self.indexer.heads != hp.n_head_kv or self.local_blocks < 0):
            raise ModelFileError(
                f"the indexer needs a head for each of {hp.n_head_kv} KV heads and a count of local blocks, "
                f"but has {self.indexer.heads} and {self.local_blocks}"
            )

    def attention(self, layer: int) -> AttentionConfig:
        own = self.full_attention(layer)
        return replace(own, sparse=True, indexer=self.indexer.entries) if self.indexed[layer] else own

    def attention_weights(self, layer: int) -> Weights:
        hp, width = self.hparams, self.indexer.width
        weights = super().attention_weights(layer) | self.qk_norm_weights(hp.head_dim, hp.head_dim)
        for part, rows in (("q", self.indexer.heads * width), ("k", width)) if self.indexed[layer] else ():
            hf = f"self_attn.index_{part}"
            weights[f"indexer.{part}_proj"] = Matrix(rows, hp.n_embd, hf=f"{hf}_proj", keep_f32=True)
            weights[f"indexer.{part}_norm"] = self.norm_weight(f"{hf}_norm", width)
        return weights

    def _index_heads(self, g: GraphBuilder, w: Layer, x: Tensor, part: str) -> Tensor:
        heads = g.linear(x, getattr(w, f"indexer.{part}_proj")).reshape(x.shape[0], -1, self.indexer.width)
        return g.rope(g.norm(heads, getattr(w, f"indexer.{part}_norm")))

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if not self.indexed[g.layer]:
            return super().attend(g, w, x)
        g.store_entries("indexer", self._index_heads(g, w, x, "k"))
        queries, top_k = self._index_heads(g, w, x, "q"), self.indexer.top_k
        chosen = g.select(queries, None, top_k, block=self.block_size, local=self.local_blocks)
        q, k, v = g.qkv(w, x)
        return g.attend_sparse(g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm)), v, chosen)

    def declared_name(self, hf_name: str) -> str | None:
        return None if re.search(r"^patch_merge_mlp\.|\.mtp\.", hf_name) else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "swiglu_alpha", OAI_SHARPNESS)
        require_setting(config, "swiglu_limit", OAI_LIMIT)
        require_setting(config, "scoring_func", "sigmoid")
        if not isinstance(sparse := config.get("sparse_attention_config", {}), dict):
            raise ModelFileError(f"sparse_attention_config must be an object, but is {sparse!r:.60}")
        settings = {**config, **sparse, "hidden_act": "silu", "scoring_func": "sigmoid", "norm_topk_prob": True}
        settings |= {name: sparse[published] for name, published in _SPARSE_SETTINGS.items() if published in sparse}
        config, n_layer = Metadata(settings), layer_count(config, "num_hidden_layers")
        indexed, routed = (
            [flag > 0 for flag in layer_values(Metadata({key: usual, **config}), key, n_layer, Metadata.integer)]
            for key, usual in (("sparse_attention_freq", 0), ("moe_layer_freq", 1))
        )
        if "layer_types" in config:
            known = "full_attention", "indexed_attention", "minimax_m3_sparse"
            indexed = [kind != known[0] for kind in layer_kinds(config, "layer_types", known, n_layer)]
        settings.setdefault("mlp_layer_types", ["sparse" if flag else "dense" for flag in routed])
        settings["index_topk"] = config.count("index_topk_blocks")
        keys = super().keys_from_hf(config) | moe_keys_from_hf(Metadata(settings))
        if "rotary_dim" in config and "partial_rotary_factor" not in hf_rope_parameters(config)[1]:
            keys["rope.dimension_count"] = config.count("rotary_dim")
        return (
            keys
            | indexer_keys_from_hf(Metadata(settings))
            | {
                "feed_forward_length": config.count("dense_intermediate_size"),
                "expert_shared_count": 1,
                "expert_shared_feed_forward_length": config.count("shared_intermediate_size"),
                "attention.indexer.block_size": config.count("index_block_size"),
                "attention.indexer.local_blocks": config.integer("index_local_blocks"),
                "attention.indexer.types": np.array(indexed),
            }
        )
