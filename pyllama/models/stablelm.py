"""StableLM: the Llama block with layer norms, and RoPE on part of each head. The 12B's halves sit side by side."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.classic import ParallelResidual
from pyllama.core.weights import EXPERT, Values, Vector, Weights
from pyllama.ggml.gguf.metadata import Metadata


class StableLm(ParallelResidual):
    name = "stablelm"
    hf_classes = ("StableLmForCausalLM", "StableLMEpochForCausalLM")
    usual_settings: ClassVar = {"partial_rotary_factor": 0.25, "max_position_embeddings": 4096}
    rope_style = "halves"
    centered_norms = norm_biases = True
    has_own_output = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        # Many files say so wrongly. It is true only if they have no ffn_norm.
        self.may_be_parallel = metadata.flag("stablelm.use_parallel_residual", True)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return super().layer_weights(layer) | {
            "attn_q_norm.weight": self._head_norms(hp.n_head, "q_layernorm"),
            "attn_k_norm.weight": self._head_norms(hp.n_head_kv, "k_layernorm"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm", bias=True, optional=self.may_be_parallel),
        }

    def _head_norms(self, heads: int, hf: str) -> Values:
        """A checkpoint has a module for each head."""
        shape = (heads, self.hparams.head_dim)
        return Values(shape, hf=f"self_attn.{hf}.norms.{EXPERT}", from_hf=np.ravel, optional=True)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {"use_parallel_residual": config.flag("use_parallel_residual", False)}
