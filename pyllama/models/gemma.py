"""Gemma 1 and CodeGemma: the Llama block with a GELU gate, and embeddings times the root of their width."""

import math
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import require_setting, standard_keys_from_hf
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata


class Gemma(Transformer):
    name = "gemma"
    hf_classes: ClassVar[tuple[str, ...]] = ("GemmaForCausalLM",)
    hf_defaults: ClassVar = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
    rope_style = "halves"
    activation = "gelu"
    hf_norm_plus_one: ClassVar[bool] = True

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return ops.affine(g.tokens(w.token_embd), math.sqrt(self.hparams.n_embd))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "gelu_pytorch_tanh", "gelu")  # the first releases meant the same by it
        require_setting(config, "hidden_activation", "gelu_pytorch_tanh")
        require_setting(config, "use_bidirectional_attention", False, "vision")
        return standard_keys_from_hf(config)
