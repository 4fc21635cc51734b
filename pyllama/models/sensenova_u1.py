"""The language model of SenseNova-U1, for text: Qwen3, with half of each head for time and half for space."""

from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Parameter, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class SenseNovaU1(Transformer):
    name = "sensenova_u1"
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        assert self.rope
        if (width := self.hparams.head_dim) % 4:
            raise ModelFileError(f"the heads of sensenova_u1 must have a width that 4 divides, but have {width}")
        self.rope = replace(self.rope, width=width // 2, scaling="none")  # text is at row 0 and column 0

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        def normed_by_halves(heads: Tensor, norm: Parameter) -> Tensor:
            return g.norm(heads.reshape(x.shape[0], 2 * heads.shape[1], -1), None).reshape(*heads.shape) * norm.weight

        q, k, v = g.qkv(w, x)
        return g.attend(g.rope(normed_by_halves(q, w.attn_q_norm)), g.rope(normed_by_halves(k, w.attn_k_norm)), v)
