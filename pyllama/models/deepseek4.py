"""DeepSeek-V4 Flash and Pro: hyper-connections, compressed sparse attention, and hashed routing in the first layers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count, per_layer
from pyllama.core.layers.compressed import CompressedAttention, Compressor
from pyllama.core.layers.experts import expert_scores, mix_chosen
from pyllama.core.layers.hybrid import layer_kinds, layer_values
from pyllama.core.layers.hyper_connections import HyperConnections, HyperTransformer, hyper_keys_from_hf
from pyllama.core.layers.moe import MoeLayers, MoeNames, MoeStyle, moe_keys_from_hf
from pyllama.core.positions.rope import RopeConfig, hf_rope_parameters, read_base
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import Indices, Layer, Values, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.types import Floats, Shape

_INDEXED_RATIO = 4  # such a layer's groups overlap, and an indexer chooses among them
_HF_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_HF_NAMES = MoeNames("", "ffn.gate", "ffn.gate.choice_bias", "ffn.experts", ("w1", "w3", "w2"), "ffn.shared_experts")
# From the authors' names, and from those that transformers saves, to the declarations'.
_RENAMED = {
    r"^head\.": "lm_head.",
    r"^embed\.": "embed_tokens.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.gate\.bias$": ".gate.choice_bias",  # which is no bias of the router's matrix
    r"shared_experts\.w1": "shared_experts.gate_proj",
    r"shared_experts\.w2": "shared_experts.down_proj",
    r"shared_experts\.w3": "shared_experts.up_proj",
}


def _ratios_from_hf(config: Metadata, n_layer: int) -> list[int]:
    given = config.get("compress_rates")
    rates, (_, sparse, heavy) = Metadata(given if isinstance(given, dict) else {}), _HF_RATIOS
    light = config.count("compress_rate_csa", rates.count(sparse, _INDEXED_RATIO))
    ratios = _HF_RATIOS | {heavy: config.count("compress_rate_hca", rates.count(heavy, 128, limit=2**31 - 1))}
    if light != _INDEXED_RATIO or ratios[heavy] <= light:
        raise UnsupportedError(f"the compress rates are {light} and {ratios[heavy]}, but must be 4 and more than 4")
    if "layer_types" in config:
        return [ratios[kind] for kind in layer_kinds(config, "layer_types", [*ratios], n_layer)]
    if "compress_ratios" not in config:
        return [light if layer > 2 and layer % 2 else ratios[heavy] for layer in range(n_layer)]
    listed = layer_values(config, "compress_ratios", n_layer, Metadata.integer)
    if unknown := set(listed) - {*_HF_RATIOS.values()}:
        raise UnsupportedError(f"compress_ratios has {min(unknown)}, but only 0, 4 and 128 are supported")
    return [ratios[heavy] if ratio > light else ratio for ratio in listed]


def _hashed_layers_from_hf(config: Metadata, n_layer: int) -> int:
    if "mlp_layer_types" not in config:
        return min(config.integer("num_hash_layers", 3), n_layer)
    kinds = layer_kinds(config, "mlp_layer_types", ("hash_moe", "moe"))
    if "moe" in kinds[: (count := kinds.count("hash_moe"))]:
        raise UnsupportedError("mlp_layer_types has hashed routing after learned routing, which is not supported")
    return count


class DeepSeek4(HyperTransformer):
    name = "deepseek4"
    hf_classes: ClassVar[tuple[str, ...]] = ("DeepseekV4ForCausalLM",)
    hf_defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 512,
        "num_key_value_heads": 1,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "compress_rope_theta": 160000.0,
        "max_position_embeddings": 1048576,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "swiglu_limit": 10.0,
        "num_experts_per_tok": 6,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
    }
    hf_attn_norm, hf_ffn_norm = "attn_norm", "ffn_norm"
    hf_hyper: ClassVar[dict[str, str]] = {part: f"hc_{part}_" for part in ("attn", "ffn", "head")}
    has_hyper_head = True
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        name, keys = self.name, {f"{self.name}.feed_forward_length": 1, **metadata}  # it has no dense block
        keys.setdefault(f"{name}.swiglu_clamp_shexp", keys.get(f"{name}.swiglu_clamp_exp", 0.0))
        super().__init__(metadata := Metadata(keys))
        hp, self.hyper = self.hparams, HyperConnections.read(metadata, name)
        self.attending = CompressedAttention.read(metadata, name, hp)
        self.windows = [self.attending.window] * hp.n_layer
        self.ratios = per_layer(metadata, f"{name}.attention.compress_ratios", hp.n_layer)
        if self.rope and self.rope.width > self.attending.indexer_width:
            raise ModelFileError(f"the indexer's keys are narrower than the {self.rope.width} that RoPE rotates")
        self._compressed_base = read_base(metadata, f"{name}.attention.compress_rope_freq_base", 160000.0)
        self.n_hashed = metadata.integer(f"{name}.hash_layer_count", 0)
        style = MoeStyle("sqrt_softplus", normalize=True, clamp="before", hf=_HF_NAMES)
        self.moe = MoeLayers(metadata, name, replace(hp, n_mtp_layers=0), style, lambda _: True)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Undoes what llama.cpp's converter says for an MTP layer's sake.

        The first files name one that they neither hold nor count among their blocks. All give the width of its input.
        """
        name, keys = cls.name, {}
        if f"{name}.nextn_predict_layers" in metadata and not any(".nextn." in one for one in tensors):
            keys["nextn_predict_layers"] = 0
        all_streams = metadata.count(f"{name}.hyper_connection.count") * metadata.count(f"{name}.embedding_length")
        if metadata.integer(f"{name}.embedding_length_out", 0) == all_streams:
            keys["embedding_length_out"] = 0
        return keys

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig:
        """Only layers that see beyond their window have YaRN, and it does not change magnitudes."""
        rope = replace(rope, attn_factor=1.0, yarn_magnitude=1.0, divisors=None)
        if self.ratios[layer]:
            return replace(rope, base=self._compressed_base)
        return replace(rope, scaling="none", ext_factor=0.0)

    def compressors(self, layer: int) -> dict[str, Compressor]:
        """By the cache that each one fills."""
        ratio, own = self.ratios[layer], self.attending
        if ratio != _INDEXED_RATIO:
            return {"compressed": Compressor("attn_compressor", own.width, ratio)} if ratio else {}
        return {
            "compressed": Compressor("attn_compressor", own.width, ratio, overlaps=True),
            "indexer": Compressor("indexer_compressor", own.indexer_width, ratio, overlaps=True),
        }

    def attention(self, layer: int) -> AttentionConfig:
        entries: dict[str, Any] = {
            cache: EntryConfig(one.width, one.ratio) for cache, one in self.compressors(layer).items()
        }
        return replace(self.attending.attention(), **entries)

    def states(self, layer: int) -> dict[str, Shape]:
        return {name: shape for one in self.compressors(layer).values() for name, shape in one.states().items()}

    def model_weights(self) -> Weights:
        weights = super().model_weights()
        return weights | {"output": replace(weights["output"], optional=False)}

    def attention_weights(self, layer: int) -> Weights:
        n_embd, compressors = self.hparams.n_embd, self.compressors(layer)
        weights = self.attending.weights(n_embd, "attn")
        for cache, compressor in compressors.items():
            weights |= compressor.weights(
                n_embd, "attn.indexer.compressor" if cache == "indexer" else "attn.compressor"
            )
        return weights | (self.attending.indexer_weights(n_embd, "attn.indexer") if "indexer" in compressors else {})

    def ffn_weights(self, layer: int) -> Weights:
        weights, routing = self.moe.weights(layer), self.moe.routings[layer]
        assert routing
        weights["exp_probs_b_vl.bias"] = Values((routing.count,), hf="ffn.gate.bias_vl", hf_suffix="", optional=True)
        bias = replace(weights.pop("exp_probs_b.bias"), optional=False)
        table = Indices((self.hparams.n_vocab, routing.used), routing.count, hf="ffn.gate.tid2eid", hf_suffix="")
        return weights | ({"ffn_gate_tid2eid.weight": table} if layer < self.n_hashed else {"exp_probs_b.bias": bias})

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        own, compressors = self.attending, self.compressors(g.layer)
        for cache, compressor in compressors.items():
            compressor.store(g, cache, compressor(g, w, x))
        latent = own.query_latent(g, w, x)
        chosen = g.select(*own.indexer_queries(g, w, x, latent), own.top_k) if "indexer" in compressors else None
        return own.attend(g, w, x, g.norm(g.linear(latent, w.attn_q_b).reshape(-1, own.heads, own.width), None), chosen)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """With hashed routing, a table has each token's experts. Given embeddings may have a bias of their own."""
        routing = self.moe.routings[g.layer]
        assert routing
        scores = expert_scores(g.linear(x, w.ffn_gate_inp), routing)
        if (table := w.tensor("ffn_gate_tid2eid.weight")) and not g.takes_embeddings:
            chosen = expert_ops.to_indices(ops.get_rows(table, g.inputs.tokens), routing.count)
        else:
            bias = (g.takes_embeddings and w.tensor("exp_probs_b_vl.bias")) or w.tensor("exp_probs_b.bias")
            chosen = expert_ops.top_k(scores + bias if bias else scores, routing.used, routing.groups)
        return self.moe.with_shared(g, w, x, mix_chosen(g, w, x, routing, self.moe.gates[g.layer], (scores, chosen)))

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        if not name or name.startswith(("mtp.", "vision.", "aligner.", "image_")):
            return None
        if (bias := re.fullmatch(r"layers\.(\d+)\.ffn\.gate\.bias", name)) and int(bias[1]) < self.n_hashed:
            return None
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        return name

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        return {}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        n_layer, width = layer_count(config, "num_hidden_layers"), config.count("head_dim")
        plain, (kind, stretched) = hf_rope_parameters(config, "main")[1], hf_rope_parameters(config, "compress")
        if kind not in ("default", "yarn") or stretched.get("attention_factor", 1) != 1:
            raise UnsupportedError("the RoPE of compressed layers must be plain, or YaRN with an attention_factor of 1")
        is_nested = "compress" in config.get("rope_parameters", ())
        rope = {key: value for key, value in stretched.items() if key not in ("attention_factor", "mscale")}
        body = {key: value for key, value in config.items() if key != "mlp_layer_types"}
        body |= {"intermediate_size": config.count("moe_intermediate_size"), "rope_parameters": rope}
        limits = np.full(n_layer, config.number("swiglu_limit"), np.float32)
        return {
            **super().keys_from_hf(Metadata(body)),
            **moe_keys_from_hf(Metadata(body)),
            **hyper_keys_from_hf(config),
            "embedding_length_out": config.count("hidden_size") * config.count("hc_mult"),
            "rope.freq_base": plain.number("rope_theta"),
            "rope.dimension_count": config.count(
                "qk_rope_head_dim", int(width * plain.number("partial_rotary_factor", 1 / 8))
            ),
            "attention.compress_rope_freq_base": stretched.number("rope_theta")
            if is_nested
            else config.number("compress_rope_theta"),
            "attention.compress_ratios": np.array(_ratios_from_hf(config, n_layer), np.int32),
            "attention.sliding_window": config.count("sliding_window"),
            "attention.q_lora_rank": config.count("q_lora_rank"),
            "attention.output_group_count": config.count("o_groups"),
            "attention.output_lora_rank": config.count("o_lora_rank"),
            "attention.indexer.head_count": config.count("index_n_heads"),
            "attention.indexer.key_length": config.count("index_head_dim"),
            "attention.indexer.top_k": config.count("index_topk"),
            "expert_weights_norm": True,  # whatever norm_topk_prob says
            "hash_layer_count": _hashed_layers_from_hf(config, n_layer),
            "swiglu_clamp_exp": limits,
            "swiglu_clamp_shexp": limits,
        }
