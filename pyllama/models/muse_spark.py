"""Muse Spark: latent experts with normed results, gated residuals, and gated attention with a norm on each head."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import chosen_experts, route
from pyllama.core.layers.hybrid import layer_values, periodic_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.windows import read_window_base, typed_layers, window_pattern_keys, window_rope_keys
from pyllama.core.weights import FromHf, Layer, Parameter, Vector, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import MixExperts
from pyllama.ggml.types import Floats

_PERIOD = 4  # counting from the last layer, the first of so many has neither a window nor RoPE
_HF = MoeNames(latent_down="mlp.pre_expert_proj", latent_up="mlp.post_expert_proj")
_HF_RESIDUALS = {"attn": "post_attention_residual_gate.gate", "ffn": "post_feedforward_residual_gate.gate"}


def _residual_share(gate: Floats, temperature: float, of_branch: bool) -> Floats:
    """The factors of the stream and of a branch, whose squares add up to one."""
    branch: Floats = (1 + np.tanh(gate / temperature / 2)) / 2
    return branch if of_branch else np.sqrt(np.maximum((1 - branch) * (1 + branch), 1e-3))


class MuseSpark(MoeTransformer):
    name = "muse-spark"
    hf_classes = ("MuseSparkForConditionalGeneration",)
    at_least_q8 = (".attn_gate.", ".ffn_latent")
    hf_defaults: ClassVar = {
        "final_logit_softcapping": 20.0,
        "head_dim": 64,
        "max_position_embeddings": 1048576,
        "num_experts_per_tok": 8,
        "output_multiplier": 32**-0.5,
        "qk_scale_factor": 5.4730064863875,
        "residual_gate_temperature": 0.3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "routed_scaling_factor": 1.0,
        "sliding_window": 2048,
    }
    hf_ffn_norm = "pre_feedforward_layernorm"
    hf_norm_plus_one = True
    rope_style = "interleaved"
    head_norms = True
    scales_window_rope = False
    moe_style = MoeStyle("sigmoid", latent_key="moe_latent_size", hf=_HF)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        metadata.count(f"{self.name}.moe_latent_size")
        self.windows = self.rope_layers = self.read_windows(metadata, None, None)
        self.window_base = read_window_base(metadata, self.name)
        self.logit_scale = metadata.number(f"{self.name}.logit_scale")
        self.logit_cap = metadata.number(f"{self.name}.final_logit_softcapping")
        self._post_epsilon = metadata.number(key := f"{self.name}.post_norm_epsilon")
        if self._post_epsilon < 0:
            raise ModelFileError(f"{key} is {self._post_epsilon:g}, but cannot be negative")

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        return lambda _: True

    def model_weights(self) -> Weights:
        return super().model_weights() | {"output_norm": Vector(self.hparams.n_embd, hf="norm")}

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer) | self.gate_weights(layer, "self_attn.gate_proj")
        for part, hf in _HF_RESIDUALS.items():
            for share in ("alpha", "beta"):
                weights[f"{part}_resid_{share}"] = Vector(self.hparams.n_embd, hf=hf, hf_suffix="")
        return weights | {
            "ffn_pre_exp_norm": self.norm_weight("mlp.pre_expert_norm", self.moe.latent_width),
            "ffn_post_exp_norm": self.norm_weight("mlp.experts.post_expert_norm", self.moe.latent_width),
            "post_ffw_norm": self.norm_weight(self.hf_post_ffn_norm),
        }

    def _post_norm(self, x: Tensor, before: Parameter | None = None) -> Tensor:
        """An RMS norm whose weights, if any, multiply its input."""
        ones = constant(np.ones(x.shape[-1], np.float32))
        return ops.rms_norm(x * before.weight if before else x, ones, self._post_epsilon)

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.norm(super().embed(g, w), None)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = super().attend(g, w, x)
        return g.norm(y.reshape(y.shape[0], self.hparams.n_head, -1), None).reshape(*y.shape)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        routing = self.moe.routings[g.layer]
        assert routing
        scores, chosen = route(w, g.linear(x, w.ffn_gate_inp), routing)
        y, places = chosen_experts(g, w, g.norm(g.linear(x, w.ffn_latent_down), w.ffn_pre_exp_norm), chosen, "silu")
        y, how = self._post_norm(y, w.ffn_post_exp_norm), MixExperts(routing.normalize, routing.scale)
        return g.linear(expert_ops.mix_experts(y, places, scores, chosen, how), w.ffn_latent_up)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = self._post_norm(self.self_attention(g, w, g.norm(x, w.attn_norm)))
        x = x * w.attn_resid_alpha.weight + y * w.attn_resid_beta.weight
        y = self._post_norm(self.feed_forward(g, w, g.norm(x, w.ffn_norm)), w.post_ffw_norm)
        return x * w.ffn_resid_alpha.weight + y * w.ffn_resid_beta.weight

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        """A checkpoint's QK norms have no weights, so a file's hold the queries' scale."""
        scales = {"q": config.number("qk_scale_factor"), "k": 1.0}
        return {
            f"blk.{layer}.attn_{part}_norm.weight": np.full(self.hparams.head_dim, scale, np.float32)
            for layer in range(self.hparams.n_layer)
            for part, scale in scales.items()
        }

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        if tensor.endswith("ffn_gate_inp.weight"):
            return partial(np.multiply, config.number("output_multiplier"))
        if "_resid_" not in tensor:
            return None
        if (temperature := config.number("residual_gate_temperature")) <= 0:
            raise ModelFileError(f"residual_gate_temperature is {temperature:g}, but must be above 0")
        return partial(_residual_share, temperature=temperature, of_branch="beta" in tensor)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = (
            super().keys_from_hf(config) | moe_keys_from_hf(config) | window_rope_keys(config, config.count("head_dim"))
        )
        n_layer, base = keys["block_count"], keys["rope.freq_base"]
        rotates = periodic_layers(n_layer + _PERIOD - 1, _PERIOD)[_PERIOD - 1 :][::-1]
        slides, bases = typed_layers(config) or rotates, [base * own for own in rotates]
        if "layer_rope_theta" in config:
            bases = layer_values(config, "layer_rope_theta", n_layer, Metadata.number)
        if bases != [base * own for own in slides]:
            raise UnsupportedError("layer_rope_theta must be rope_theta in the layers with a window, and 0 elsewhere")
        if keys.pop("leading_dense_block_count", 0):
            raise UnsupportedError("mlp_layer_types has dense layers, which are not supported")
        keys |= window_pattern_keys(config, slides)
        return keys | {
            "moe_latent_size": config.count("moe_hidden_size"),
            "expert_gating_func": 2,
            "expert_weights_norm": True,
            "logit_scale": config.number("output_multiplier"),
            "final_logit_softcapping": config.number("final_logit_softcapping"),
            "post_norm_epsilon": config.number("post_norm_eps", 1e-8),
        }
