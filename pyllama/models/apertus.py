"""Apertus: QK norms, and a feed-forward with no gate, whose activation is xIELU with each layer's own parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count
from pyllama.core.layers.classic import own_output, plain_ffn_weights
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Layer, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape

_PARAMETERS = ("alpha_p", "alpha_n", "beta", "eps")
_STEEP = 1e20  # makes a step of a ramp
_MAX_PARAMETER = 1e6  # far above any that is trained


def _xielu(x: Tensor, alpha_p: float, alpha_n: float, beta: float, eps: float) -> Tensor:
    """`beta * x`, plus `p * x * x` above 0 and `n * (expm1(min(x, eps)) - x)` elsewhere. The alphas give p and n."""
    p, n = float(np.logaddexp(0, alpha_p)), beta + float(np.logaddexp(0, alpha_n))
    curve = ops.activate(ops.affine(x, 1, high=min(eps, 0)), "exp") + ops.affine(x, -1, -1)
    n_or_zero = ops.affine(x, -math.copysign(_STEEP, n), n, min(n, 0), max(n, 0))
    return x * ops.affine(x, p, beta, low=beta) + curve * n_or_zero


def _read_parameter(metadata: Metadata, key: str, n_layer: int) -> list[float]:
    listed = metadata.get(key)
    values = listed[:n_layer] if isinstance(listed, np.ndarray) else np.full(n_layer, metadata.number(key))
    if len(values) < n_layer or not (np.abs(values.astype(float)) < _MAX_PARAMETER).all():
        raise ModelFileError(f"the key {key} must have a number for each of {n_layer} layers, but is {listed!r:.60}")
    return [float(value) for value in values]


class Apertus(Transformer):
    name = "apertus"
    hf_classes = ("ApertusForCausalLM",)
    hf_defaults: ClassVar = {
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.2e7,
        "rope_scaling": {"rope_type": "llama3"},
    }
    hf_attn_norm, hf_ffn_norm = "attention_layernorm", "feedforward_layernorm"
    hf_ignored = (*Transformer.hf_ignored, *(f"mlp.act_fn.{name}" for name in _PARAMETERS))  # which become keys
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        columns = (_read_parameter(metadata, f"xielu.{name}", self.hparams.n_layer) for name in _PARAMETERS)
        self._xielu = list(zip(*columns, strict=True))

    def model_weights(self) -> Weights:
        own = {"output": own_output(self.hparams, self.hf_embedding)}
        return super().model_weights() | own | divisor_weights(self.rope)

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def ffn_weights(self, layer: int) -> Weights:
        return plain_ffn_weights(self.hparams, "mlp.up_proj", "mlp.down_proj")

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.linear(_xielu(g.linear(x, w.ffn_up), *self._xielu[g.layer]), w.ffn_down)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "xielu")
        return standard_keys_from_hf(config)

    @classmethod
    def keys_from_hf_tensors(
        cls, config: Metadata, shapes: Mapping[str, Shape], read: Callable[[str], Array]
    ) -> dict[str, Any]:
        def number(name: str) -> float:
            if (values := read(name)).size != 1:
                raise ModelFileError(f"{name} has shape {values.shape}, but must be one number")
            return float(values.item())

        modules = [f"model.layers.{layer}.mlp.act_fn" for layer in range(layer_count(config, "num_hidden_layers"))]
        return {
            f"xielu.{name}": np.array([number(f"{module}.{name}") for module in modules], np.float32)
            for name in _PARAMETERS
        }
