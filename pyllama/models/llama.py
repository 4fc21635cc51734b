"""Llama 1 to 3, and the models that share its block: Mistral, Mixtral, SmolLM, TinyLlama and others."""

from typing import Any, ClassVar

from pyllama.core.layers.experts import Routing, expert_weights
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import listed_window_keys, read_listed_windows, typed_layers
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata

# The families that obey sliding_window, by model_type, and whether layer_types may spare some of their layers.
_WINDOWED = {"mistral": True, "ministral": True, "mixtral": False, "ministral3": False, "mistral3": False}


def _sliding_layers(config: Metadata, n_layer: int) -> list[bool]:
    names = [config.get("model_type"), *(str(name).removesuffix("ForCausalLM") for name in config["architectures"])]
    if not (family := next((name for one in names if (name := str(one).lower()) in _WINDOWED), None)):
        return []
    return (_WINDOWED[family] and typed_layers(config)) or [True] * n_layer


class Llama(Transformer):
    name = "llama"
    hf_classes: ClassVar[tuple[str, ...]] = (
        "LlamaForCausalLM",
        "LlamaModel",
        "LLaMAForCausalLM",
        "InternLM3ForCausalLM",
        "MistralForCausalLM",
        "MinistralForCausalLM",
        "MixtralForCausalLM",
    )
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        has_experts = metadata.integer(f"{self.name}.expert_count", 0) > 0
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=True) if has_experts else None
        self.windows = read_listed_windows(metadata, self.name, self.hparams.n_layer)

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope)

    def ffn_weights(self, layer: int) -> Weights:
        if not self.routing:
            return super().ffn_weights(layer)
        n_embd, moe = self.hparams.n_embd, "block_sparse_moe"
        return expert_weights(self.routing, n_embd, f"{moe}.gate", f"{moe}.experts", ("w1", "w3", "w2"))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu", "swish")
        keys = standard_keys_from_hf(config)
        keys |= listed_window_keys(config, _sliding_layers(config, keys["block_count"]))
        if "num_local_experts" in config:
            keys["expert_count"] = config.count("num_local_experts")
            keys["expert_used_count"] = config.count("num_experts_per_tok", 2)
        return keys
