"""Mamba 2, and Codestral Mamba: Mamba, with channels in heads that share one rate of decay."""

from typing import Any

from pyllama.core.layers.mamba import Mamba2Mixer, mixer_keys, require_unlimited_steps
from pyllama.core.layers.standard import require_setting
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.mamba import Mamba


class Mamba2(Mamba):
    name = "mamba2"
    hf_classes = ("Mamba2ForCausalLM",)
    mixer_kind = Mamba2Mixer

    @classmethod
    def mixer_keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_unlimited_steps(config)
        require_setting(config, "rms_norm", True)
        inner = config.count("expand", 2) * config.count("hidden_size")
        heads, groups = inner // config.count("head_dim", 64), config.count("n_groups", 8)
        size = config.count("state_size", 128)
        return mixer_keys(Mamba2Mixer(inner, config.count("conv_kernel", 4), size, heads, groups))
