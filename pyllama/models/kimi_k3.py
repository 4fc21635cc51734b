"""Kimi K3: Kimi Delta Attention and gated latent attention, attention residuals, and experts in a latent space."""

import re

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Situ, dense_ffn, mixture, shared_expert
from pyllama.core.layers.kda import KdaStyle, KdaTransformer
from pyllama.core.layers.moe import MoeStyle
from pyllama.core.weights import Layer, Matrix, Parameter, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import softmax
from pyllama.ggml.ops.stream_ops import sum_streams

_DENSE_SCALE = re.compile(r"ffn_(gate|up|down)(_shexp)?\.scale")


class KimiK3(KdaTransformer):
    """The residual starts anew in each block of layers. A sublayer reads a softmax over it and the earlier blocks'."""

    name = "kimi-k3"
    kda_style = KdaStyle(gate=(("ssm_g", "g_proj"),))
    moe_style = MoeStyle("sigmoid", latent_key="expert_latent_length")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._block_size = metadata.integer(f"{self.name}.attn_res.block_size")
        self._situ = Situ.read(metadata, self.name)
        if self._block_size < 0:
            raise ModelFileError(f"{self.name}.attn_res.block_size is {self._block_size}, but must not be negative")

    def _scores(self, *names: str) -> Weights:
        score = Matrix(1, self.hparams.n_embd, keep_f32=True)
        return {f"{name}_res_score": score for name in names if self._block_size}

    def model_weights(self) -> Weights:
        return super().model_weights() | self._scores("output")

    def layer_weights(self, layer: int) -> Weights:
        return super().layer_weights(layer) | self._scores("attn", "ffn")

    def latent_weights(self, layer: int) -> Weights:
        gate = Matrix(self.latent.heads * self.latent.value_width, self.hparams.n_embd, optional=True)
        return super().latent_weights(layer) | {"attn_gate": gate}

    def ffn_weights(self, layer: int) -> Weights:
        weights = {name.replace("_latent_", "_routed_"): one for name, one in super().ffn_weights(layer).items()}
        if "ffn_routed_up" in weights:
            weights["ffn_routed_norm"] = Vector(self.moe.latent_width, optional=True)
        return weights

    def is_inert(self, tensor: str) -> bool:
        return super().is_inert(tensor) or bool(_DENSE_SCALE.search(tensor))

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = self.self_attention(g, w, g.norm(_over_blocks(g, x, w.get("attn_res_score")), w.attn_norm))
        if self._block_size and g.layer % self._block_size == 0:
            for name, part in {"blocks": x, "normed blocks": g.norm(x, None)}.items():
                g.kept[name] = ops.concat(g.kept[name], part) if g.layer else part
            x = y
        else:
            x = x + y
        return x + self.feed_forward(g, w, g.norm(_over_blocks(g, x, w.get("ffn_res_score")), w.ffn_norm))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if (routing := self.moe.routings[g.layer]) is None:
            return dense_ffn(g, w, x, self._situ.gate(g))
        inner = g.linear(x, w.ffn_routed_down) if self.moe.latent_width else x
        y = mixture(g, w, inner, routing, self._situ.gate(g), g.linear(x, w.ffn_gate_inp))
        y = g.norm(y, w.ffn_routed_norm) if w.get("ffn_routed_norm") else y
        y = g.linear(y, w.ffn_routed_up) if self.moe.latent_width else y
        return y + shared_expert(g, w, x, self._situ.gate(g)) if w.get("ffn_up_shexp") else y

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().final_norm(g, w, _over_blocks(g, x, w.get("output_res_score")))


def _over_blocks(g: GraphBuilder, x: Tensor, score: Parameter | None) -> Tensor:
    """The earlier blocks' residuals and `x`, weighted by a softmax of their normed forms' scores."""
    if score is None or "blocks" not in g.kept:
        return x
    tokens, width = x.shape
    earlier = g.linear(g.kept["normed blocks"].reshape(-1, width), score).reshape(tokens, -1)
    weights, count = softmax(ops.concat(earlier, g.linear(g.norm(x, None), score))), earlier.shape[1]
    blocks = sum_streams(g.kept["blocks"].reshape(tokens, count, width), ops.columns(weights, 0, count))
    return blocks + x * ops.columns(weights, count, count + 1)
