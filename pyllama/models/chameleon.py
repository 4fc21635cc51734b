"""Chameleon 7B and 30B, for text: the Llama block, with a layer norm for each query and key head."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import interleave_halves
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_HEAD_EPSILON = 1e-5
_IMAGE_TOKENS = range(4, 8196)  # in the published vocabulary


class Chameleon(Transformer):
    name = "chameleon"
    hf_classes = ("ChameleonForConditionalGeneration", "ChameleonForCausalLM")
    hf_defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    rope_style = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._norms_follow = metadata.flag("chameleon.swin_norm", False)  # as in the 30B
        n_vocab, key = self.hparams.n_vocab, "chameleon.image_token_ids"
        usual = np.array(_IMAGE_TOKENS if n_vocab >= _IMAGE_TOKENS.stop else [], int)
        self._image_tokens = ids = metadata.numbers(key, usual)
        if ids.size and not (ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < n_vocab):
            raise ModelFileError(f"{key} must list tokens of the vocabulary")

    def attention_weights(self, layer: int) -> Weights:
        hp, weights = self.hparams, super().attention_weights(layer)

        def interleaved(heads: Floats) -> Floats:
            return interleave_halves(heads.reshape(-1), hp.head_dim).reshape(heads.shape)

        for part, heads in (("q", hp.n_head), ("k", hp.n_head_kv)):
            for end in (".weight", ".bias"):
                shape, hf = (heads, hp.head_dim), f"self_attn.{part}_norm"
                own = Values(shape, hf=hf, hf_suffix=end, from_hf=interleaved, optional=end == ".bias")
                weights[f"attn_{part}_norm{end}"] = own
        return weights

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if not self._norms_follow:
            return super().block(g, w, x)
        x = x + g.norm(self.self_attention(g, w, x), w.attn_norm)
        return x + g.norm(self.feed_forward(g, w, x), w.ffn_norm)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        def normed(heads: Tensor, name: str) -> Tensor:
            y = ops.layer_norm(heads, constant(np.ones(heads.shape[-1], np.float32)), None, _HEAD_EPSILON)
            y = y.reshape(x.shape[0], -1) * w.values(f"{name}.weight").reshape(-1)
            return (y + bias.reshape(-1) if (bias := w.tensor(f"{name}.bias")) else y).reshape(*heads.shape)

        q, k, v = g.qkv(w, x)
        return g.attend(g.rope(normed(q, "attn_q_norm")), g.rope(normed(k, "attn_k_norm")), v)

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """The tokens of images get the lowest logit, as nothing could show them."""
        mask = np.zeros(self.hparams.n_vocab, np.float32)
        mask[self._image_tokens.astype(int)] = np.finfo(np.float32).min
        return super().head(g, w, x) + constant(mask)

    def declared_name(self, hf_name: str) -> str | None:
        return None if "vqmodel." in hf_name else super().declared_name(hf_name)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | {"swin_norm": config.flag("swin_norm", False)}
        tokens = section(config, "vocabulary_map")
        images = sorted(tokens.integer(text) for text in tokens if text.startswith("IMGIMG"))
        return keys | ({} if images == list(_IMAGE_TOKENS) else {"image_token_ids": np.array(images, np.int32)})
