"""Grok-1 and Grok-2: sandwich norms, soft-capped attention, GeGLU experts and, in Grok-2, a dense block beside them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mixture
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_GROK_1 = {  # whose first files lack these keys
    "attention.output_scale": 128**-0.5,
    "attn_logit_softcapping": 30.0,
    "embedding_scale": 6144**0.5,
    "logit_scale": 3**-0.5,
    "rope.scaling.yarn_beta_fast": 8.0,
}


class Grok(Transformer):
    name = "grok"
    rope_style = "halves"
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        metadata = Metadata({**{f"{self.name}.{key}": value for key, value in _GROK_1.items()}, **metadata})
        super().__init__(metadata)
        assert self.rope
        # Here yarn_attn_factor multiplies YaRN's magnitude, and does not replace it.
        factor = self.rope.attn_factor * (self.rope.yarn_magnitude or 1.0)
        self.rope = replace(self.rope, attn_factor=factor, yarn_magnitude=0.0)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize="always")
        self.attention_scale = metadata.number(f"{self.name}.attention.output_scale")
        self.attention_cap = metadata.number(f"{self.name}.attn_logit_softcapping")
        self.embedding_scale = metadata.number(f"{self.name}.embedding_scale") or 1.0
        self.logit_scale = metadata.number(f"{self.name}.logit_scale")
        self.logit_cap = metadata.number(f"{self.name}.final_logit_softcapping", 0.0)
        self._has_dense_block = metadata.flag(f"{self.name}.residual_moe", False)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"residual_moe": "blk.0.ffn_up.weight" in tensors}

    def ffn_weights(self, layer: int) -> Weights:
        n_embd = self.hparams.n_embd
        return {
            "attn_output_norm": Vector(n_embd),
            **(super().ffn_weights(layer) if self._has_dense_block else {}),
            **expert_weights(self.routing, n_embd, "block_sparse_moe.gate", "block_sparse_moe.experts"),
            "layer_output_norm": Vector(n_embd, optional=True),  # Grok-1's name for the next
            "post_ffw_norm": Vector(n_embd, replaced_by="layer_output_norm"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + g.norm(self.self_attention(g, w, g.norm(x, w.attn_norm)), w.attn_output_norm)
        normed = g.norm(x, w.ffn_norm)
        y = mixture(g, w, normed, self.routing, "gelu")
        if self._has_dense_block:
            y = ops.affine(y + g.gated_ffn(w, normed, "gelu"), 0.5**0.5)
        return x + g.norm(y, w.get("layer_output_norm") or w.post_ffw_norm)
