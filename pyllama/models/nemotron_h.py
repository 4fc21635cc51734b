"""Nemotron-H: each layer is one of a Mamba 2 mixer, attention without positions, or a feed-forward block."""

from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.hybrid import ATTENTION_TYPES, MAMBA_TYPES, in_layers, layer_kinds
from pyllama.core.layers.mamba import Mamba2Mixer, mixer_keys, require_unlimited_steps
from pyllama.core.layers.standard import attention_weights, embedding_weights, require_setting, standard_keys_from_hf
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

_LETTERS = {**dict.fromkeys(MAMBA_TYPES, "M"), **dict.fromkeys(ATTENTION_TYPES, "*"), "mlp": "-", "moe": "E"}


def layer_pattern(config: Metadata) -> str:
    if "layers_block_type" in config:
        return "".join(_LETTERS[kind] for kind in layer_kinds(config, "layers_block_type", list(_LETTERS)))
    return "".join(layer_kinds(config, "hybrid_override_pattern", list(_LETTERS.values())))


class NemotronH(Architecture):
    """Its checkpoints are recognized by `NemotronHMoe`, whose Hugging Face class is the same."""

    name = "nemotron_h"
    hf_prefix = "backbone."
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        key = f"{self.name}.attention.layer_norm"
        usual = {f"{key}_rms_epsilon": metadata[f"{key}_epsilon"]} if f"{key}_epsilon" in metadata else {}
        super().__init__(Metadata({**usual, **metadata}))
        self.mixer = Mamba2Mixer.read(metadata, self.name)
        self.ffn_widths = [self.hparams.of_layer(layer).n_ff for layer in range(self.hparams.n_layer)]

    def attention(self, layer: int) -> AttentionConfig | None:
        return None if self.hparams.of_layer(layer).n_ff else super().attention(layer)

    def states(self, layer: int) -> dict[str, Shape]:
        return {} if layer in self.attentions or self.ffn_widths[layer] else self.mixer.states()

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams, "embeddings") | {"output_norm": Vector(self.hparams.n_embd, hf="norm_f")}

    def layer_weights(self, layer: int) -> Weights:
        if layer in self.attentions:
            # Interleaved as llama.cpp has them, to no effect.
            own = attention_weights(self.hparams.of_layer(layer), "mixer", interleave=True)
        elif self.ffn_widths[layer]:
            own = self.ffn_weights(layer)
        else:
            own = self.mixer.weights(self.hparams.n_embd, "mixer")
        return {"attn_norm": Vector(self.hparams.n_embd, hf="norm"), **own}

    def ffn_weights(self, layer: int) -> Weights:
        n, width = self.hparams.n_embd, self.ffn_widths[layer]
        return {"ffn_up": Matrix(width, n, hf="mixer.up_proj"), "ffn_down": Matrix(n, width, hf="mixer.down_proj")}

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = g.norm(x, w.attn_norm)
        if g.layer in self.attentions:
            return x + g.linear(g.attend(*g.qkv(w, y)), w.attn_output)
        return x + (self.ffn(g, w, y) if self.ffn_widths[g.layer] else self.mixer(g, w, y))

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.ffn(w, x, "relu_squared")

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith("mtp.") else super().declared_name(hf_name.removeprefix("model."))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for key, only in {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "sliding_window": None}.items():
            require_setting(config, key, only)
        require_unlimited_steps(config)
        pattern, epsilon = layer_pattern(config), config.number("layer_norm_epsilon", 1e-5)
        if "E" in pattern and "-" in pattern:
            raise ModelFileError("a file cannot have feed-forward layers both with experts and without")
        given = {"num_hidden_layers": len(pattern), "rms_norm_eps": epsilon}
        usual = {"head_dim": config.count("attention_head_dim", 128), "max_position_embeddings": 4096}
        keys = standard_keys_from_hf(Metadata({**usual, **config, **given}))
        heads = config.count("mamba_num_heads", 128)
        mixer = Mamba2Mixer(
            heads * config.count("mamba_head_dim", 64),
            config.count("mamba_d_conv", config.count("conv_kernel", 4)),
            config.count("ssm_state_size", 128),
            heads,
            config.count("mamba_n_groups", config.count("n_groups", 8)),
        )
        n_ff = config.count("moe_intermediate_size" if "E" in pattern else "intermediate_size")
        return {key: value for key, value in keys.items() if not key.startswith("rope.")} | {
            "attention.head_count_kv": in_layers(keys["attention.head_count_kv"], [kind == "*" for kind in pattern]),
            "attention.layer_norm_epsilon": epsilon,
            "feed_forward_length": in_layers(n_ff, [kind in "-E" for kind in pattern]),
            **mixer_keys(mixer),
        }
