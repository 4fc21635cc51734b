"""The sizes that every architecture has."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata

MAX_LAYERS = 4096
_TOKENS = "tokenizer.ggml.tokens"


@dataclass(frozen=True)
class Hparams:
    """A model's hyperparameters: its sizes, as its file's keys give them."""

    n_vocab: int
    n_ctx_train: int
    n_embd: int
    n_layer: int
    n_ff: int
    n_head: int
    n_head_kv: int
    head_dim: int
    value_dim: int
    n_mtp_layers: int = 0  # which follow the others in a file, and serve only to draft tokens
    varying: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the fields that a file gives for each layer

    @classmethod
    def read(cls, metadata: Metadata, arch: str, may_vary: bool = False) -> Self:
        """Heads and widths that `may_vary` between layers may also be 0 or missing. These are the first above 0."""
        blocks = layer_count(metadata, f"{arch}.block_count")
        extra = metadata.integer(f"{arch}.nextn_predict_layers", 0)
        if not 0 <= extra < blocks:
            raise ModelFileError(f"{arch}.nextn_predict_layers is {extra}, but there are {blocks} layers in all")
        varying: dict[str, tuple[int, ...]] = {}

        def size(field: str, key: str, default: int | None = None) -> int:
            key = f"{arch}.{key}"
            if isinstance(metadata.get(key), np.ndarray):
                has_mtp_sizes = may_vary and len(metadata[key]) >= blocks
                varying[field] = tuple(per_layer(metadata, key, blocks if has_mtp_sizes else blocks - extra))
                if len(set(varying[field])) > 1 and not may_vary:
                    raise UnsupportedError(f"{key} differs between layers, which {arch} does not support")
                value = next(filter(None, varying[field]), 0)
            else:
                value = metadata.integer(key, default or (0 if may_vary else None))
            return 0 if may_vary and value == 0 else Metadata({key: value}).count(key)

        def width(key: str) -> int:
            return metadata.count(f"{arch}.attention.{key}", n_embd // n_head) if n_head else 0

        n_embd, n_head = metadata.count(f"{arch}.embedding_length"), size("n_head", "attention.head_count")
        n_head_kv = size("n_head_kv", "attention.head_count_kv", n_head)
        if "n_head" in varying and f"{arch}.attention.head_count_kv" not in metadata:
            varying["n_head_kv"] = varying["n_head"]
        if n_head_kv and n_head % n_head_kv:
            raise ModelFileError(f"{n_head} attention heads cannot share {n_head_kv} key and value heads evenly")
        return cls(
            n_vocab=len(metadata.strings(_TOKENS)) if _TOKENS in metadata else metadata.count(f"{arch}.vocab_size"),
            n_ctx_train=metadata.count(f"{arch}.context_length"),
            n_embd=n_embd,
            n_layer=blocks - extra,
            n_ff=size("n_ff", "feed_forward_length"),
            n_head=n_head,
            n_head_kv=n_head_kv,
            head_dim=width("key_length"),
            value_dim=width("value_length"),
            n_mtp_layers=extra,
            varying=tuple(varying.items()),
        )

    @property
    def qkv_rows(self) -> int:
        """Of one matrix for queries, keys and values."""
        return self.n_head * self.head_dim + self.n_head_kv * (self.head_dim + self.value_dim)

    def of_layer(self, layer: int) -> Self:
        """With that layer's own heads and feed-forward width."""
        own: dict[str, Any] = {field: sizes[layer] for field, sizes in self.varying if layer < len(sizes)}
        return replace(self, **own)


def layer_count(metadata: Metadata, key: str) -> int:
    """Limited, because lists of this length are made before any tensor is looked for."""
    return metadata.count(key, limit=MAX_LAYERS)


def per_layer(metadata: Metadata, key: str, n_layer: int) -> list[int]:
    """A key that has one integer or flag for all layers, or one for each."""
    value = metadata.get(key)
    if not isinstance(value, np.ndarray):
        return [int(value) if isinstance(value, bool) else metadata.integer(key)] * n_layer
    if value.dtype.kind not in "biu" or len(value) < n_layer or value.min() < 0:
        raise ModelFileError(f"the key {key} must have a count for each of {n_layer} layers, but is {value!r:.60}")
    return [int(each) for each in value[:n_layer]]


def require_setting(config: Metadata, key: str, *supported: object) -> None:
    """Refuse a config.json that asks for something else. A missing key means the first value."""
    if config.get(key, supported[0]) not in supported:
        raise UnsupportedError(f"{key} is {config[key]!r}, but only {' or '.join(map(repr, supported))} is supported")
