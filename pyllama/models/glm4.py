"""GLM-4-0414 and GLM-Z1: a norm before and after each part of the block, and RoPE on half of each head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import attention_weights, gate_up_ffn_weights, gated_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import RopeStyle
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Glm4(Transformer):
    name = "glm4"
    hf_classes = ("Glm4ForCausalLM",)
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
        # A file of a model that also sees has its heads reordered. For text, M-RoPE is plain RoPE.
        if (key := "glm4.rope.dimension_sections") in metadata and metadata.numbers(key).any():
            self.rope_style = "halves"
        self._has_gate = metadata.flag("glm4.separate_ffn_gate", False)

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"separate_ffn_gate": True} if "blk.0.ffn_gate.weight" in tensors else {}  # as in Ollama's GLM-OCR

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "post_attention_norm": Vector(hp.n_embd, hf="post_self_attn_layernorm"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **(gated_ffn_weights if self._has_gate else gate_up_ffn_weights)(hp, hf="mlp"),
            "post_ffw_norm": Vector(hp.n_embd, hf="post_mlp_layernorm"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + g.norm(self.self_attention(g, w, g.norm(x, w.attn_norm)), w.post_attention_norm)
        return x + g.norm(self.feed_forward(g, w, g.norm(x, w.ffn_norm)), w.post_ffw_norm)
