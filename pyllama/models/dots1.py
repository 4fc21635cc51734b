"""dots.llm1: DeepSeek-V3's experts, with a QK norm on each head."""

from typing import Any, ClassVar

from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import listed_window_keys, read_listed_windows, typed_layers
from pyllama.ggml.gguf.metadata import Metadata


class Dots1(MoeTransformer):
    name = "dots1"
    hf_classes = ("Dots1ForCausalLM",)
    hf_defaults: ClassVar = {"scoring_func": "sigmoid", "sliding_window": 4096}
    rope_style = "halves"
    head_norms = True
    moe_style = MoeStyle("sigmoid")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = read_listed_windows(metadata, self.name, self.hparams.n_layer)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys, first = super().keys_from_hf(config) | moe_keys_from_hf(config), config.integer("max_window_layers", 62)
        slides = typed_layers(config) or [layer >= first for layer in range(keys["block_count"])]
        return keys | listed_window_keys(config, slides)
