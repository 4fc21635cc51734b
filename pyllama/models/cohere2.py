"""Command R7B and Command A: Command R, where most layers have a window, and only those have RoPE."""

from typing import Any, ClassVar

from pyllama.core.layers.windows import read_windows, window_keys_from_hf
from pyllama.core.positions.rope import RopeConfig
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.command_r import CommandR

_PERIOD = 4  # the last layer of so many has no window


class Cohere2(CommandR):
    name = "cohere2"
    hf_classes: ClassVar[tuple[str, ...]] = ("Cohere2ForCausalLM",)
    hf_defaults: ClassVar = {"sliding_window": 4096}
    usual_settings: ClassVar = {"max_position_embeddings": 8192}

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, _PERIOD, size=None)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return rope if self.windows[layer] else None

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | window_keys_from_hf(config, _PERIOD)
