"""EXAONE 4.0 and 4.5: norms after attention and feed-forward. The large ones have RoPE only within windows."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_windows, sliding_layers
from pyllama.core.positions.rope import DIVISORS, divisor_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD, _WINDOW = 4, 4096
_LAYERS_OF_32B = 64  # that model has windows, whether or not its file says so


class Exaone4(Transformer):
    name = "exaone4"
    hf_classes = ("Exaone4ForCausalLM", "Exaone4_5_ForConditionalGeneration")
    hf_defaults: ClassVar = {"rms_norm_eps": 1e-5, "sliding_window": _WINDOW}
    rope_style = "halves"
    pre_norms, post_norms = False, True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        n_layer, key = self.hparams.n_layer, "exaone4.attention.sliding_window"
        is_listed = isinstance(metadata.get(f"{key}_pattern"), np.ndarray)
        if (is_listed or n_layer == _LAYERS_OF_32B) and metadata.integer(key, _WINDOW):
            self.rope_layers = self.windows = read_windows(metadata, self.name, n_layer, _PERIOD, _WINDOW)

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, DIVISORS)

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith("mtp.") else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | {"attention.sliding_window": config.integer("sliding_window", 0)}
        if keys["attention.sliding_window"]:
            keys["attention.sliding_window_pattern"] = np.array(sliding_layers(config, _PERIOD))
        return keys
