"""Llama 3.2 Vision: Llama, with gated cross-attention layers between its own that read images."""

import math
from typing import Any

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Layer, Matrix, Table, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata

_CROSS_LAYERS = "attention.cross_attention_layers"
_INPUT_ONLY_TOKENS = 8  # rows of a checkpoint's embeddings that have no logit. The projector has that of <|image|>.


class Mllama(Transformer):
    name = "mllama"
    hf_classes = ("MllamaForConditionalGeneration", "MllamaForCausalLM")
    hf_defaults = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 40}
    hf_defaults |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    hf_defaults |= {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "cross_attention_layers": list(range(3, 40, 5))}
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp, key = self.hparams, f"{self.name}.{_CROSS_LAYERS}"
        if not set(listed := metadata.numbers(key).tolist()) <= set(range(hp.n_layer)):
            raise ModelFileError(f"the key {key} must list layers from 0 to {hp.n_layer - 1}")
        if hp.value_dim != hp.head_dim or hp.n_head_kv * hp.head_dim > hp.n_embd:
            raise ModelFileError(f"the keys and values of {self.name} must be alike, and no wider than its embeddings")
        self.cross_layers = frozenset(map(int, listed))
        self.rope_layers = [layer not in self.cross_layers for layer in range(hp.n_layer)]

    def model_weights(self) -> Weights:
        rows, width = self.hparams.n_vocab, self.hparams.n_embd
        table = Table(rows, width, hf="embed_tokens", hf_shape=(rows + _INPUT_ONLY_TOKENS, width))
        return super().model_weights() | {"token_embd": table} | divisor_weights(self.rope)

    def attention_weights(self, layer: int) -> Weights:
        if layer not in self.cross_layers:
            return super().attention_weights(layer)
        hp = self.hparams
        q, kv = hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim
        shapes = {"q": (q, hp.n_embd), "k": (kv, hp.n_embd), "v": (kv, hp.n_embd), "o": (hp.n_embd, q)}
        return {
            **{f"cross_attn_{one}_proj": Matrix(*shapes[one], hf=f"cross_attn.{one}_proj") for one in shapes},
            **{f"cross_attn_{one}_norm": Vector(hp.head_dim, hf=f"cross_attn.{one}_norm") for one in "qk"},
            **{name: Values((1,), hf=name, hf_suffix="") for name in ("cross_attn_attn_gate", "cross_attn_mlp_gate")},
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        is_cross = g.layer in self.cross_layers
        if g.shape.are_patches and is_cross:
            k, v = (self._heads(g.linear(x, one)) for one in (w.cross_attn_k_proj, w.cross_attn_v_proj))
            g.store(g.norm(k, w.cross_attn_k_norm), v)
        elif g.shape.are_patches or is_cross:
            # Nothing attends to these cells, but they are read and saved, and must not hold what was there before.
            zeros = self._heads(ops.affine(ops.columns(x, 0, self.hparams.n_head_kv * self.hparams.head_dim), 0))
            g.store(zeros, zeros)
        else:
            return super().block(g, w, x)
        if not (images := g.inputs.images):
            return x
        q = g.norm(self._heads(g.linear(g.norm(x, w.attn_norm), w.cross_attn_q_proj)), w.cross_attn_q_norm)
        y = g.linear(g.attend(q, None, None), w.cross_attn_o_proj)
        x = x + _gated(y, w.values("cross_attn_attn_gate")) * images.has_image
        y = self.feed_forward(g, w, g.norm(x, w.ffn_norm))
        return x + _gated(y, w.values("cross_attn_mlp_gate")) * images.has_image

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], -1, self.hparams.head_dim)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys, layers = super().keys_from_hf(config), config.get("cross_attention_layers")
        if not isinstance(layers, list) or any(type(layer) is not int for layer in layers):
            raise ModelFileError("cross_attention_layers must be a list of layers")
        return keys | {_CROSS_LAYERS: np.array([one for one in layers if one < keys["block_count"]], np.int32)}


def _gated(y: Tensor, gate: Tensor) -> Tensor:
    return ops.affine(y, math.tanh(gate.numpy().item()))
