"""BitNet b1.58: the Llama block with ternary matrices, and one more norm ahead of each half's last matrix."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, section
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import FromHf, Layer, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def _ternary(weights: Floats) -> Floats:
    """Each weight becomes zero, or plus or minus the mean size of them all."""
    size = np.float32(max(np.abs(weights).mean(dtype=np.float64), 1e-5))
    rounded: Floats = np.clip(np.rint(weights / size), -1, 1) * size
    return rounded


class Bitnet(Classic):
    name = "bitnet"
    hf_classes = ("BitNetForCausalLM", "BitnetForCausalLM")  # Microsoft's, and the earlier reproductions
    rope_style = "halves"

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        attended, hidden = Vector(hp.n_embd, hf="self_attn.inner_attn_ln"), Vector(hp.n_ff, hf="mlp.ffn_layernorm")
        weights = super().layer_weights(layer)
        del weights["attn_qkv"]
        return weights | {
            **{name: replace(weights[name], replaced_by=None) for name in _MATRICES[:4]},
            "attn_sub_norm": replace(attended, hf="self_attn.attn_sub_norm", otherwise=attended),
            "ffn_sub_norm": replace(hidden, hf="mlp.ffn_sub_norm", otherwise=hidden),
        }

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(super().attend(g, w, x), w.attn_sub_norm)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        hidden = ops.activate(g.linear(x, w.ffn_gate), self.activation, g.linear(x, w.ffn_up))
        return g.linear(g.norm(hidden, w.ffn_sub_norm), w.ffn_down)

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        """The reproductions round their weights as they run. Microsoft's class does if it is told to."""
        rounds = "BitnetForCausalLM" in config["architectures"]
        if "quantization_config" in config:
            rounds = section(config, "quantization_config").get("quantization_mode") == "online"
        return _ternary if rounds and tensor.endswith(tuple(f".{name}.weight" for name in _MATRICES)) else None

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(section(config, "quantization_config"), "use_rms_norm", False)
        if "BitNetForCausalLM" in config["architectures"]:
            config = Metadata({"hidden_act": "relu2", "rope_theta": 500000.0, **config})
        return {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0} | super().keys_from_hf(config)
