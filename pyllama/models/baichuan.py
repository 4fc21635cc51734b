"""Baichuan 1 and 2: the Llama block, with RoPE in the 7B and ALiBi in the 13B."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pyllama.core.layers.classic import Classic
from pyllama.core.layers.standard import attention_weights, interleave_halves, require_setting
from pyllama.core.weights import FromHf, Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats

_LAYERS_OF_13B = 40  # neither a file nor a config.json says more plainly that it has ALiBi
_SECOND_VOCABULARY = 125696  # likewise, all that tells Baichuan 2 from 1


def _unit_rows(rows: Floats) -> Floats:
    unit: Floats = rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(min=1e-12)
    return unit


class Baichuan(Classic):
    name = "baichuan"
    hf_classes = ("BaichuanForCausalLM", "BaiChuanForCausalLM")
    usual_settings: ClassVar = {"rms_norm_eps": 1e-6, "max_position_embeddings": 4096}
    rope_style = "interleaved"
    has_own_output = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        if self.hparams.n_layer == _LAYERS_OF_13B:
            self.rope, self.max_alibi_bias = None, 8.0

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        attention = attention_weights(hp, hf="self_attn")
        for index, name in enumerate(("attn_q", "attn_k", "attn_v")):
            packed = (3 * hp.n_head * hp.head_dim, hp.n_embd)
            unpack = partial(self._unpacked, index=index)
            attention[name] = replace(attention[name], hf="self_attn.W_pack", hf_shape=packed, from_hf=unpack)
        return attention

    def _unpacked(self, rows: Floats, index: int) -> Floats:
        part = np.split(rows, 3)[index]
        return interleave_halves(part, self.hparams.head_dim) if index < 2 else part

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        return _unit_rows if tensor == "output.weight" and self.hparams.n_vocab == _SECOND_VOCABULARY else None

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        require_setting(config, "num_key_value_heads", keys["attention.head_count"])
        return keys | {"tensor_data_layout": "Meta AI original pth"}
