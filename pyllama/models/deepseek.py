"""DeepSeekMoE: the Llama block, with many small experts and a few shared ones after the first layers."""

from collections.abc import Collection
from typing import Any, ClassVar

from pyllama.core.layers.experts import Routing, expert_weights, shared_expert_weights
from pyllama.core.layers.moe import moe_keys_from_hf
from pyllama.core.layers.mtp import count_mtp_layers, joining_weights, with_mtp_layers
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import RopeStyle
from pyllama.core.weights import Values, Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import Scoring

_UNSAID = {  # where config.json has no setting
    "leading_dense_block_count": 0,
    "expert_shared_count": 0,
    "expert_gating_func": 1,
    "expert_weights_norm": False,
    "expert_weights_scale": 1.0,
}


class DeepSeek(Transformer):
    name = "deepseek"
    hf_classes: ClassVar[tuple[str, ...]] = ("DeepseekForCausalLM",)
    rope_style: RopeStyle = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.n_dense = metadata.integer(f"{self.name}.leading_dense_block_count", 0)
        self.n_shared = metadata.integer(f"{self.name}.expert_shared_count", 0)
        if self.n_dense < self.hparams.n_layer:
            width = metadata.count(f"{self.name}.expert_feed_forward_length")
            self.routing = Routing.read(metadata, self.name, width, normalize=False, scoring=self.usual_scoring())

    def usual_scoring(self) -> Scoring:
        """For a file that does not say."""
        return "softmax"

    def ffn_weights(self, layer: int) -> Weights:
        if not (routing := self.routing) or layer < self.n_dense:
            return super().ffn_weights(layer)
        n_embd = self.hparams.n_embd
        bias = Values((routing.count,), hf="mlp.gate", hf_suffix=".e_score_correction_bias", optional=True)
        ffn = expert_weights(routing, n_embd, "mlp.gate", "mlp.experts") | {"exp_probs_b.bias": bias}
        return ffn | shared_expert_weights(n_embd, self.n_shared * routing.width, "mlp.shared_experts")

    def prediction_weights(self, layer: int) -> Weights:
        return self.layer_weights(layer) | joining_weights(self.hparams)

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        return count_mtp_layers(names)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "moe_layer_freq", 1)
        require_setting(config, "topk_method", "greedy", "group_limited_greedy", "noaux_tc")
        keys = super().keys_from_hf(config) | _UNSAID | moe_keys_from_hf(config)
        if config.get("topk_method", "greedy") == "greedy" and keys.get("expert_group_count", 1) > 1:
            del keys["expert_group_count"], keys["expert_group_used_count"]
        return with_mtp_layers(keys, config.integer("num_nextn_predict_layers", 0))
