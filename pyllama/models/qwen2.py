"""Qwen 1.5 to 2.5: the Llama block, with biases on queries, keys and values."""

from typing import Any, ClassVar

from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import listed_window_keys, read_listed_windows, typed_layers
from pyllama.ggml.gguf.metadata import Metadata


class Qwen2(Transformer):
    name = "qwen2"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM", "Qwen2Model")
    hf_defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = read_listed_windows(metadata, self.name, self.hparams.n_layer)

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        """Whether each layer has a window, for a config.json that sets use_sliding_window."""
        return typed_layers(config) or [layer >= config.integer("max_window_layers") for layer in range(n_layer)]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        if config.flag("use_sliding_window", False):
            keys |= listed_window_keys(config, cls.sliding_layers(config, keys["block_count"]))
        return keys
