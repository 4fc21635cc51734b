"""Falcon-H1: attention and a Mamba 2 mixer side by side in every layer. Conversion folds in its μP multipliers."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import require_setting
from pyllama.core.layers.hybrid import layer_values
from pyllama.core.layers.mamba import Mamba2Mixer, mixer_keys, require_unlimited_steps
from pyllama.core.layers.standard import gated_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import DIVISORS
from pyllama.core.weights import FromHf, Layer, Parameter, Values, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape


class FalconH1(Transformer):
    name = "falcon-h1"
    hf_classes = ("FalconH1ForCausalLM",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 8192,
        "mlp_multipliers": [1.0] * 2,
        "rms_norm_eps": 1e-5,
        "ssm_multipliers": [1.0] * 5,
    }
    hf_claims_a_tie = True
    hf_output_norm = "final_layernorm"
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mixer = Mamba2Mixer.read(metadata, self.name)
        self.logit_scale = metadata.number(f"{self.name}.logit_scale", 0.0) or 1.0

    def states(self, layer: int) -> dict[str, Shape]:
        return self.mixer.states()

    def layer_weights(self, layer: int) -> Weights:
        hp, mixer = self.hparams, self.mixer.weights(self.hparams.n_embd, "mamba")
        return {
            "attn_norm": self.norm_weight("input_layernorm"),
            **self.attention_weights(layer),
            **mixer,
            "ssm_norm.weight": replace(mixer["ssm_norm.weight"], optional=True),
            "ffn_norm": Values((hp.n_embd,), hf="pre_ff_layernorm"),  # without the usual suffix
            **gated_ffn_weights(hp, "feed_forward"),
        }

    def skips(self, tensor: str) -> bool:
        return tensor == DIVISORS or super().skips(tensor)  # llama.cpp loads them, but does not use them

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = g.norm(x, w.attn_norm)
        x = x + (self.self_attention(g, w, y) + self.mixer(g, w, y))
        return x + self.feed_forward(g, w, g.norm(x, Parameter(w.values("ffn_norm"), None)))

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        """A multiplier of a matrix's result also scales its bias, and one of its input does not."""

        def factor(name: str) -> float:
            return config.number(f"{name}_multiplier", 1.0)

        name, _, suffix = (
            tensor.split(".", 2)[-1].rpartition(".") if tensor.startswith("blk.") else tensor.partition(".")
        )
        gate, down = layer_values(config, "mlp_multipliers", 2, Metadata.number)
        mixer = self.mixer
        widths = [mixer.inner, mixer.inner, *[mixer.groups * mixer.size] * 2, mixer.heads]
        of_result = {
            "token_embd": factor("embedding"),
            "output": factor("lm_head"),
            "attn_k": factor("key"),
            "attn_output": factor("attention_out"),
            "ssm_in": np.repeat(layer_values(config, "ssm_multipliers", 5, Metadata.number), widths),
            "ssm_out": factor("ssm_out"),
            "ffn_gate": gate,
            "ffn_down": down,
        }
        of_input = dict.fromkeys(("attn_q", "attn_k", "attn_v"), factor("attention_in")) | {"ssm_in": factor("ssm_in")}
        scale = np.float32(
            of_result.get(name, 1.0) * np.asarray(of_input.get(name, 1.0) if suffix == "weight" else 1.0)
        )
        return (lambda values: (values.T * scale).T) if np.any(scale != 1) else None

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        return {"has_head": "lm_head.weight" in names}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_unlimited_steps(config)
        if config.flag("mamba_rms_norm", False):
            require_setting(Metadata({"mamba_norm_before_gate": True, **config}), "mamba_norm_before_gate", False)
        keys = super().keys_from_hf(config)
        inner = config.count("mamba_d_ssm", config.count("mamba_expand", 2) * keys["embedding_length"])
        sizes = {"d_conv": 4, "d_state": 256, "n_heads": 128, "n_groups": 1}
        keys |= mixer_keys(Mamba2Mixer(inner, *(config.count(f"mamba_{key}", usual) for key, usual in sizes.items())))
        if not config.flag("has_head", True):  # the tied matrix has the embedding's multiplier
            embedding, head = (config.number(f"{name}_multiplier", 1.0) for name in ("embedding", "lm_head"))
            keys["logit_scale"] = head / (embedding or 1.0)
        return keys
