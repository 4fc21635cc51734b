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

    @classmethod
    def read(cls, metadata: Metadata, arch: str) -> Self:
        def per_layer(key: str, default: int | None = None) -> int:
            key = f"{arch}.{key}"
            if not isinstance(metadata.get(key), np.ndarray):
                return metadata.count(key, default)
            if len(set(metadata[key].tolist())) != 1:
                raise UnsupportedError(f"{key} differs between layers, which {arch} does not support")
            return Metadata({key: metadata[key][0].item()}).count(key)

        n_embd, n_head = metadata.count(f"{arch}.embedding_length"), per_layer("attention.head_count")
        n_head_kv = per_layer("attention.head_count_kv", n_head)
        if n_head % n_head_kv:
            raise ModelFileError(f"{n_head} attention heads cannot share {n_head_kv} key and value heads evenly")
        return cls(
            n_vocab=len(metadata.strings("tokenizer.ggml.tokens")),
            n_ctx_train=metadata.count(f"{arch}.context_length"),
            n_embd=n_embd,
            n_layer=metadata.count(f"{arch}.block_count"),
            n_ff=per_layer("feed_forward_length"),
            n_head=n_head,
            n_head_kv=n_head_kv,
            head_dim=metadata.count(f"{arch}.attention.key_length", n_embd // n_head),
            value_dim=metadata.count(f"{arch}.attention.value_length", n_embd // n_head),
        )
