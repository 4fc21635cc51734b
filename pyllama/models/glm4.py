"""GLM-4-0414, GLM-Z1, GLM-4.1V and GLM-OCR: norms around each part of the block, and RoPE on half of each head."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights, gate_up_ffn_weights, gated_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.core.positions.rope import RopeStyle
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats


def _in_halves(rows: Floats, head_dim: int, rotated: int) -> Floats:
    """Parts the pairs of each head, which a checkpoint has side by side."""
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_dim)]
    return rows.reshape(-1, head_dim, *rows.shape[1:])[:, order].reshape(rows.shape)


class Glm4(Transformer):
    name = "glm4"
    hf_classes = ("Glm4ForCausalLM", "Glm4vForConditionalGeneration", "GlmOcrForConditionalGeneration")
    hf_defaults: ClassVar = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7,
    }
    rope_style: RopeStyle = "interleaved"  # in the checkpoint too
    partial_rope = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.mrope = MRope.read_if_any(metadata, self.name)
        if self.mrope:  # a file of a model that also sees has its heads reordered
            self.rope_style = "halves"
        self._has_gate = metadata.flag("glm4.separate_ffn_gate", False)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"separate_ffn_gate": True} if "blk.0.ffn_gate.weight" in tensors else {}  # as in Ollama's GLM-OCR

    def layer_weights(self, layer: int) -> Weights:
        hp, attention = self.hparams, attention_weights(self.hparams, hf="self_attn")
        if self.mrope and self.rope:
            reorder = partial(_in_halves, head_dim=hp.head_dim, rotated=self.rope.width)
            attention |= {name: replace(attention[name], from_hf=reorder) for name in ("attn_q", "attn_k")}
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention,
            "post_attention_norm": Vector(hp.n_embd, hf="post_self_attn_layernorm"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **(gated_ffn_weights if self._has_gate else gate_up_ffn_weights)(hp, hf="mlp"),
            "post_ffw_norm": Vector(hp.n_embd, hf="post_mlp_layernorm"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + g.norm(self.self_attention(g, w, g.norm(x, w.attn_norm)), w.post_attention_norm)
        return x + g.norm(self.feed_forward(g, w, g.norm(x, w.ffn_norm)), w.post_ffw_norm)

    def declared_name(self, hf_name: str) -> str | None:
        """GLM-OCR's MTP layer is left out."""
        name = super().declared_name(hf_name)
        return None if name and name.startswith(f"layers.{self.hparams.n_layer}.") and self.mrope else name

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        sees = "vision_config" in config
        return super().keys_from_hf(config) | (mrope_keys_from_hf(config, (8, 12, 12)) if sees else {})
