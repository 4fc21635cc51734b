"""The language model of CogVLM: Llama, with a second set of matrices, the visual expert, for given embeddings."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import DIVISORS
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.ggml import Tensor

_VISUAL = {
    "attn_qkv": "vis_attn_qkv",
    "attn_output": "vis_attn_output",
    "ffn_gate": "vis_gate",
    "ffn_up": "vis_up",
    "ffn_down": "vis_down",
}


class CogVlm(Transformer):
    name = "cogvlm"
    rope_style = "halves"

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {"attn_qkv": Matrix(hp.qkv_rows, hp.n_embd), "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim)}

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer)
        return weights | {visual: weights[name] for name, visual in _VISUAL.items()}

    def skips(self, tensor: str) -> bool:
        """The model's RoPE has no divisors."""
        return tensor == DIVISORS or super().skips(tensor)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if g.takes_embeddings:
            ends = ("weight", "bias", "scale")
            w = w.with_tensors(
                {f"{name}.{end}": w.tensor(f"{own}.{end}") for name, own in _VISUAL.items() for end in ends}
            )
        return super().block(g, w, x)
