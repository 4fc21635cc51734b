"""K-EXAONE: DeepSeek-V3's experts, QK norms, and RoPE only in the layers with a window."""

from typing import Any, ClassVar

from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import sliding_layers, window_pattern_keys
from pyllama.core.positions.rope import DIVISORS, divisor_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the last layer of so many has no window


class ExaoneMoe(MoeTransformer):
    name = "exaone-moe"
    hf_classes = ("ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM")
    hf_defaults: ClassVar = {
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "sliding_window": 4096,
    }
    hf_has_mtp = True
    rope_style = "halves"
    head_norms = True
    moe_style = MoeStyle("sigmoid", n_shared=1, hf=MoeNames(bias="mlp.e_score_correction_bias"))

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.rope_layers = self.read_windows(metadata, _PERIOD, None)

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, DIVISORS)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys: dict[str, Any] = {"rope.scaling.type": "none", "nextn_predict_layers": 0}
        keys |= super().keys_from_hf(config) | moe_keys_from_hf(config)
        keys["expert_shared_feed_forward_length"] = (
            config.count("num_shared_experts") * keys["expert_feed_forward_length"]
        )
        keys |= window_pattern_keys(config, sliding_layers(config, _PERIOD))
        return keys | {"attention.sliding_window": config.count("sliding_window")}  # a null would mean RoPE in all
