"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.hparams import layer_count, per_layer
from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.windows import listed_window_keys, typed_layers
from pyllama.core.positions.rope import RopeConfig
from pyllama.errors import ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.llama import Llama

_PERIOD = 4


class SmolLM3(Llama):
    name = "smollm3"
    hf_classes = ("SmolLM3ForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        n_layer, key = self.hparams.n_layer, "smollm3.attention.rope_pattern"
        self._has_rope = per_layer(metadata, key, n_layer) if key in metadata else periodic_layers(n_layer, _PERIOD)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return super().layer_rope(layer, rope, n_ctx) if self._has_rope[layer] else None

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        n_layer = layer_count(config, "num_hidden_layers")
        # Despite its name, the list has 1 for a layer with RoPE.
        pattern = config.get("no_rope_layers") or periodic_layers(
            n_layer, config.count("no_rope_layer_interval", _PERIOD)
        )
        if not isinstance(pattern, list) or len(pattern) < n_layer or any(one not in (0, 1) for one in pattern):
            raise ModelFileError(
                f"no_rope_layers must have 0 or 1 for each of {n_layer} layers, but is {pattern!r:.60}"
            )
        slides = [config.flag("use_sliding_window", False) and not has_rope for has_rope in pattern[:n_layer]]
        keys = standard_keys_from_hf(config) | listed_window_keys(config, typed_layers(config) or slides)
        return keys | {"attention.rope_pattern": np.array(pattern[:n_layer], bool)}
