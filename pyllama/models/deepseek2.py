"""DeepSeek-V2, V3 and R1, and the models built like them: DeepSeek's experts, with latent attention."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.latent import WarmedLatentTransformer
from pyllama.core.layers.moe import leading_dense_layers
from pyllama.core.weights import Layer
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring
from pyllama.models.deepseek import DeepSeek

_V3_DEFAULTS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_shared_experts": 1}


class DeepSeek2(WarmedLatentTransformer, DeepSeek):
    name = "deepseek2"
    hf_classes = ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM")

    def usual_scoring(self) -> Scoring:
        is_glm = self.hparams.n_layer in (47, 48) and self.hparams.n_vocab == 154880  # GLM-4.7-Flash's first files
        return "sigmoid" if is_glm else "softmax"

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
        named = config.strings("architectures")[0]
        settings = {**({} if named == "DeepseekV2ForCausalLM" else _V3_DEFAULTS), **config}
        if named.startswith("Deepseek"):  # llama.cpp's converter leaves V3's out, and older builds cannot skip it
            settings["num_nextn_predict_layers"] = 0
        if "mlp_layer_types" in config:
            settings["first_k_dense_replace"] = leading_dense_layers(config)
        return super().keys_from_hf(Metadata(settings))
