"""DeepSeek-V2, V3 and R1, and the models built like them: DeepSeek's experts, with latent attention."""

import math
from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.hybrid import layer_kinds
from pyllama.core.layers.latent import LatentAttention
from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring
from pyllama.models.deepseek import DeepSeek

_V3_DEFAULTS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_shared_experts": 1}


def _leading_dense_layers(config: Metadata) -> int:
    """transformers saves GLM's with the kind of each layer, and without first_k_dense_replace."""
    kinds = layer_kinds(config, "mlp_layer_types", ("dense", "sparse"))
    if "sparse" in kinds[: (count := kinds.count("dense"))]:
        raise UnsupportedError("mlp_layer_types has a dense layer after a sparse one, which is not supported")
    return count


class DeepSeek2(DeepSeek):
    name = "deepseek2"
    hf_classes = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        self.latent = LatentAttention.read(metadata, self.name, self.hparams, self.rope.width)
        self._log_multiplier = metadata.number(f"{self.name}.rope.scaling.yarn_log_multiplier", 0.0)
        if self._log_multiplier:  # YaRN then scales whole queries, and not the rotated parts
            self.rope = replace(self.rope, yarn_magnitude=self.rope.yarn_magnitude or 1.0)
        self._warmth = metadata.number(f"{self.name}.attention.temperature_scale", 0.0)  # Mistral Large 3 has one
        self._warm_step = metadata.count(f"{self.name}.attention.temperature_length") if self._warmth else 1

    def query_scale(self, position: int) -> float:
        return 1 + self._warmth * math.log1p(position // self._warm_step)

    def usual_scoring(self) -> Scoring:
        is_glm = self.hparams.n_layer in (47, 48) and self.hparams.n_vocab == 154880  # GLM-4.7-Flash's first files
        return "sigmoid" if is_glm else "softmax"

    def attention(self, layer: int) -> AttentionConfig:
        return self.latent.attention()

    def attention_weights(self, layer: int) -> Weights:
        return self.latent.weights(self.hparams.n_embd, "self_attn")

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        rope = g.layer_rope  # the context may stretch it by another factor
        factor = 1 / rope.freq_scale if rope and rope.scaling != "none" else 1.0
        magnitude = 1 + self._log_multiplier * math.log(max(factor, 1.0))
        return self.latent.attend(g, w, x, lambda q: ops.affine(g.by_position(q) if self._warmth else q, magnitude**2))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        routing = self.routing
        if routing and routing.scoring == "softmax" and w.get("ffn_gate_inp") and not w.tensor("exp_probs_b.bias"):
            by_best = replace(routing, groups=routing.groups._replace(best=1))  # V2 ranks a group by its best expert
            return by_best.feed_forward(g, w, x, self.activation)
        return super().feed_forward(g, w, x)

    def declared_name(self, hf_name: str) -> str | None:
        is_unused = not self.hparams.n_mtp_layers and f".layers.{self.hparams.n_layer}." in hf_name
        return None if is_unused else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "rope_interleave", True)
        require_setting(config, "attention_bias", False)
        named = config.strings("architectures")[0]
        settings = {**({} if named == "DeepseekV2ForCausalLM" else _V3_DEFAULTS), **config}
        if named.startswith("Deepseek"):  # llama.cpp's converter leaves V3's out, and older builds cannot skip it
            settings["num_nextn_predict_layers"] = 0
        if "mlp_layer_types" in config:
            settings["first_k_dense_replace"] = _leading_dense_layers(config)
        keys = super().keys_from_hf(Metadata(settings))
        rank, n_rot = config.count("kv_lora_rank", 512), config.count("qk_rope_head_dim", 64)
        kind, rope = hf_rope_parameters(config)
        if kind != "default" and (weight := rope.number("mscale_all_dim", 0.0)):
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * weight
            usual = 1 + 0.1 * math.log(max(rope.number("factor"), 1.0))
            if not math.isclose(magnitude := usual * keys.pop("rope.scaling.attn_factor", 1.0), 1):
                keys["rope.scaling.yarn_attn_factor"] = magnitude
        return keys | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.integer("q_lora_rank", 0),
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + n_rot,
            "attention.value_length": rank,
            "attention.key_length_mla": config.count("qk_nope_head_dim", 128) + n_rot,
            "attention.value_length_mla": config.count("v_head_dim", 128),
            "rope.dimension_count": n_rot,
        }
