"""dots3-note: gated latent attention, which is sparse in some layers and has a window and other sizes in the rest."""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import layer_count, require_setting
from pyllama.core.layers.hybrid import layer_kinds
from pyllama.core.layers.indexer import SparseTransformer
from pyllama.core.layers.latent import LatentAttention
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_window_base, read_windows, window_pattern_keys
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata

_WINDOW_SIZES = {"num_attention_heads": 64, "q_lora_rank": 1024, "kv_lora_rank": 1024, "qk_nope_head_dim": 192}
_WINDOW_SIZES |= {"qk_rope_head_dim": 64, "v_head_dim": 128}


def _window_sizes(config: Metadata) -> Metadata:
    """Published under names that start with swa_. transformers lists by layer those that differ from the model's."""
    if not (by_layer := config.get("per_layer_config")):
        return Metadata({name: config.get(f"swa_{name}", usual) for name, usual in _WINDOW_SIZES.items()})
    first, *others = by_layer.values() if isinstance(by_layer, dict) else [None]
    if not isinstance(first, dict) or any(other != first for other in others):
        raise ModelFileError("per_layer_config must give every layer with a window the same sizes")
    return Metadata({**config, **first})


class Dots3Note(SparseTransformer, MoeTransformer):
    name = "dots3note"
    hf_classes = ("Dots3NoteForCausalLM", "Dots3NoteForConditionalGeneration", "Dots3NoteTextForCausalLM")
    hf_defaults: ClassVar = {
        "max_position_embeddings": 524288,
        "rms_norm_eps": 1e-5,
        "rope_theta": 8e7,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "q_lora_rank": 1024,
        "qk_rope_head_dim": 64,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    }
    moe_style = MoeStyle(scoring="sigmoid")
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.window_base = read_window_base(metadata, self.name)
        self._windowed = LatentAttention.read(metadata, self.name, self.hparams, self.latent.n_rot, "_swa")

    def indexed_layers(self, metadata: Metadata) -> list[int]:
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, period=None, size=None)
        return [not window for window in self.windows]

    def is_sparse(self, layer: int) -> bool:
        return not self.windows[layer]

    def yarn_log_multiplier(self, metadata: Metadata) -> float:
        return 0.0

    def latent_of(self, layer: int) -> LatentAttention:
        return replace(
            self._windowed if self.windows[layer] else self.latent, heads=self.hparams.of_layer(layer).n_head
        )

    def attention_weights(self, layer: int) -> Weights:
        """The model scales each normed latent to the length of a hidden state. Conversion folds that into the norm."""
        latent, n_embd, weights = self.latent_of(layer), self.hparams.n_embd, super().attention_weights(layer)
        for name in weights.keys() & {"attn_q_a_norm", "attn_kv_a_norm"}:
            weights[name] = replace(weights[name], from_hf=lambda norm: norm * math.sqrt(n_embd / len(norm)))
        return weights | {
            "attn_k_norm": Vector(latent.n_rot, hf="self_attn.k_rope_only_layernorm"),
            "attn_gate": Matrix(latent.heads, n_embd, hf="self_attn.g_proj"),
        }

    def declared_name(self, hf_name: str) -> str | None:
        is_mtp = re.match(rf"model\.(mtp|layers\.{self.hparams.n_layer})\.", hf_name)
        return None if is_mtp else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for setting in ("use_dsa", "use_sliding_window", "k_rope_only_layernorm", "apply_mla_qkv_lora_rescale"):
            require_setting(config, setting, True)
        for setting in ("attention_gate_type", "swa_attention_gate_type"):
            require_setting(config, setting, "headwise")
        require_setting(config, "moe_layer_freq", 1)
        n_layer, near = layer_count(config, "num_hidden_layers"), _window_sizes(config)
        for shared in ("q_lora_rank", "qk_rope_head_dim"):
            require_setting(near, shared, config.count(shared))
        slides = [layer > 1 and layer % 4 != 1 for layer in range(n_layer)]
        if "layer_types" in config:
            known = "sliding_attention", "full_attention", "indexed_attention"
            slides = [kind == known[0] for kind in layer_kinds(config, "layer_types", known)[:n_layer]]
        settings = {"sliding_window": config.get("sliding_window_size", 512), **config}
        base = config.number("swa_rope_theta", 50000.0)
        if "rope_parameters" in config or "rope_scaling" in config:
            (kind, own), (_, whole) = (hf_rope_parameters(config, f"{one}_attention") for one in ("sliding", "indexed"))
            require_setting(Metadata({"rope_type": kind}), "rope_type", "default")
            base, settings["rope_parameters"] = own.number("rope_theta"), dict(whole)
        config = Metadata(settings)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config) | window_pattern_keys(config, slides)
        heads = [(near if one else config).count("num_attention_heads") for one in slides]
        rank, n_rot = near.count("kv_lora_rank"), keys["rope.dimension_count"]
        shared_width = config.count(
            "moe_shared_expert_intermediate_size", config.count("shared_experts_intermediate_size", 1536)
        )
        return keys | {
            "attention.head_count": np.array(heads, np.int32),
            "attention.kv_lora_rank_swa": rank,
            "attention.key_length_swa": rank + n_rot,
            "attention.value_length_swa": rank,
            "attention.key_length_mla_swa": near.count("qk_nope_head_dim") + n_rot,
            "attention.value_length_mla_swa": near.count("v_head_dim"),
            "attention.indexer.types": ~np.array(slides),
            "rope.freq_base_swa": base,
            "expert_shared_feed_forward_length": shared_width * config.count("n_shared_experts"),
        }
