"""The sizes that every architecture has."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.metadata import Metadata


@dataclass(frozen=True)
class Hparams:
    n_vocab: int
    n_ctx_train: int
    n_embd: int
    n_layer: int
    n_ff: int
    n_head: int
    n_head_kv: int
    head_dim: int
    value_dim: int
    n_prediction_layers: int = 0  # which follow the others in a file, and serve only to draft tokens

    @classmethod
    def read(cls, metadata: Metadata, arch: str, may_vary: bool = False) -> Self:
        """If sizes `may_vary` between layers, these are the first layer's, and `per_layer` gives them all."""

        def size(key: str, default: int | None = None) -> int:
            key = f"{arch}.{key}"
            if not isinstance(metadata.get(key), np.ndarray):
                return metadata.count(key, default)
            if not metadata[key].size or (len(set(metadata[key].tolist())) > 1 and not may_vary):
                raise UnsupportedError(f"{key} differs between layers, which {arch} does not support")
            return Metadata({key: metadata[key][0].item()}).count(key)

        n_embd, n_head = metadata.count(f"{arch}.embedding_length"), size("attention.head_count")
        n_head_kv = size("attention.head_count_kv", n_head)
        if n_head % n_head_kv:
            raise ModelFileError(f"{n_head} attention heads cannot share {n_head_kv} key and value heads evenly")
        blocks, extra = metadata.count(f"{arch}.block_count"), metadata.integer(f"{arch}.nextn_predict_layers", 0)
        if not 0 <= extra < blocks:
            raise ModelFileError(f"{arch}.nextn_predict_layers is {extra}, but there are {blocks} layers in all")
        return cls(
            n_vocab=len(metadata.strings("tokenizer.ggml.tokens")),
            n_ctx_train=metadata.count(f"{arch}.context_length"),
            n_embd=n_embd,
            n_layer=blocks - extra,
            n_ff=size("feed_forward_length"),
            n_head=n_head,
            n_head_kv=n_head_kv,
            head_dim=metadata.count(f"{arch}.attention.key_length", n_embd // n_head),
            value_dim=metadata.count(f"{arch}.attention.value_length", n_embd // n_head),
            n_prediction_layers=extra,
        )


def per_layer(metadata: Metadata, key: str, n_layer: int, default: int | None = None) -> list[int]:
    """A key that has one integer or flag for all layers, or one for each."""
    value = metadata.get(key)
    if not isinstance(value, np.ndarray):
        return [int(value) if isinstance(value, bool) else metadata.integer(key, default)] * n_layer
    if value.dtype.kind not in "biu" or len(value) < n_layer or value.min() < 0:
        raise ModelFileError(f"the key {key} must have a count for each of {n_layer} layers, but is {value!r:.60}")
    return [int(each) for each in value[:n_layer]]
