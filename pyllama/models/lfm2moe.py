"""LFM2 and LFM2.5 with experts, such as the 8B-A1B and 24B-A2B."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.moe import MoeLayers, MoeNames, MoeStyle, moe_keys_from_hf
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.lfm2 import Lfm2

_NAMES = MoeNames(
    router="feed_forward.gate",
    bias="feed_forward.expert_bias",
    experts="feed_forward.experts",
    projections=("w1", "w3", "w2"),
)


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    hf_classes = ("Lfm2MoeForCausalLM",)
    hf_defaults: ClassVar = {"num_dense_layers": 2, "scoring_func": "sigmoid", "block_auto_adjust_ff_dim": False}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = ()
        self.moe = MoeLayers(metadata, self.name, self.hparams, MoeStyle("sigmoid", "always", hf=_NAMES))

    def ffn_weights(self, layer: int) -> Weights:
        return self.moe.weights(layer) if self.moe.routings[layer] else super().ffn_weights(layer)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self.moe.feed_forward(g, w, x)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "norm_topk_prob", True)
        return super().keys_from_hf(config) | moe_keys_from_hf(config)
