"""Muse Glimmer: gated attention, norms around each part of the block, and RoPE only in layers with a window."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import own_output
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import (
    listed_rope_bases,
    read_rope_layers,
    read_window_base,
    read_windows,
    typed_layers,
)
from pyllama.core.weights import Layer, Parameter, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_PERIOD = 4  # the last layer of so many has no window
_POST_NORM_EPSILON = 1e-8


class MuseGlimmer(Transformer):
    name = "muse-glimmer"
    hf_classes = ("MuseGlimmerForConditionalGeneration",)
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    }
    hf_ffn_norm = "pre_feedforward_layernorm"
    hf_norm_plus_one = True
    rope_style = "interleaved"
    post_norms = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        name = self.name
        self.windows = read_windows(metadata, name, self.hparams.n_layer, _PERIOD, size=None)
        self.rope_layers = read_rope_layers(metadata, name, self.windows)
        self.window_base = read_window_base(metadata, name)
        self.logit_scale = metadata.number(f"{name}.logit_scale")
        self.logit_cap = metadata.number(f"{name}.final_logit_softcapping", 30.0)
        self._post_epsilon = metadata.number(f"{name}.attention.post_norm_epsilon", _POST_NORM_EPSILON)
        if self._post_epsilon < 0:
            raise ModelFileError(f"{name}.attention.post_norm_epsilon must not be negative")

    def model_weights(self) -> Weights:
        hp = self.hparams
        own = {"output_norm": Vector(hp.n_embd, hf="norm"), "output": own_output(hp, self.hf_embedding)}
        return super().model_weights() | own

    def attention_weights(self, layer: int) -> Weights:
        norms: Weights = {f"attn_{part}_norm": Vector(self.hparams.head_dim) for part in "qk"}
        return super().attention_weights(layer) | norms | self.gate_weights(layer, "self_attn.gate_proj")

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(super().embed(g, w), None)

    def branch(self, g: GraphBuilder, y: Tensor, post_norm: Parameter | None) -> Tensor:
        assert post_norm
        return ops.rms_norm(y, post_norm.weight, self._post_epsilon)

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        """A checkpoint's QK norms have no weights. In a file, those of the queries hold their factor."""
        hp, factors = self.hparams, {"q": config.number("qk_scale_factor", 3.87), "k": 1.0}
        return super().tensors_from_hf(config) | {
            f"blk.{layer}.attn_{part}_norm.weight": np.full(hp.head_dim, factor, np.float32)
            for layer in range(hp.n_layer)
            for part, factor in factors.items()
        }

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_activation", "silu")
        keys = standard_keys_from_hf(config)
        usual = [left % _PERIOD != 0 for left in reversed(range(keys["block_count"]))]
        return keys | {
            "attention.sliding_window": config.count("sliding_window"),
            "attention.sliding_window_pattern": np.array(typed_layers(config) or usual),
            "attention.rope_pattern": np.array(listed_rope_bases(config, list(map(float, usual)))) != 0,
            "attention.post_norm_epsilon": config.number("post_norm_eps", _POST_NORM_EPSILON),
            "logit_scale": config.number("output_multiplier", 26**-0.5),
            "final_logit_softcapping": config.number("final_logit_softcapping", 20.0),
        }
