"""Per-layer embeddings (PLE) of hashed n-grams: rows of one large table, gated into each stream of the residual."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.layers.hyper_connections import copies
from pyllama.core.weights import Layer, Matrix, Table, Values, Weights, plus_one
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.scan_ops import MAX_UNROLLED, NgramHash, causal_conv, ngram_hash
from pyllama.ggml.tensor import row_constant
from pyllama.ggml.types import Array, Shape

TABLE = "per_layer_token_embd"
# A checkpoint's tensors of integers, by the ends of their names, and the keys that hold them.
HF_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


def stream_norm_weight(streams: int, n_embd: int, hf: str) -> Values:
    """A norm with a row of weights for each stream."""
    return Values((streams * n_embd,), any_shape=True, hf=hf, from_hf=plus_one)


def normed_streams(g: RowBuilder, streams: Tensor, weight: Tensor) -> Tensor:
    """Each stream normed alone, and then all side by side."""
    return g.norm(streams, None).reshape(streams.shape[0], -1) * weight


def integers(metadata: Metadata, key: str, count: int) -> tuple[int, ...]:
    values = metadata.numbers(key)
    if values.dtype.kind not in "iu" or len(values) < count or values.min() < 0:
        raise ModelFileError(f"the key {key} must have {count} integers that are not negative, but is {values!r:.60}")
    return tuple(values[:count].tolist())


def ngram_heads(metadata: Metadata, key: str) -> tuple[int, int]:
    """The length of the longest n-grams, and the heads of all lengths."""
    longest, each = (metadata.count(f"{key}.{name}") for name in ("ngram_size", "heads_per_ngram"))
    if not 0 < (heads := (longest - 1) * each) <= MAX_UNROLLED:
        raise ModelFileError(f"n-grams of up to {longest} tokens have {heads} heads, not 1 to {MAX_UNROLLED}")
    return longest, heads


def gated_copies(value: Tensor, products: Tensor) -> Tensor:
    """A copy of `value` for each stream, gated by the sum of that stream's part of `products`."""
    tokens, width = value.shape
    scores = ops.matmul(products.reshape(-1, width), constant(np.full((1, width), width**-0.5, np.float32)))
    gates = ops.activate(ops.activate(scores, "signed_sqrt"), "sigmoid").reshape(tokens, -1, 1)
    return copies(value, gates.shape[1]) * gates


@dataclass(frozen=True)
class NgramEmbeddings:
    layer: int  # before which they are added
    hashes: NgramHash
    table_shape: tuple[int, int]
    taps: int  # of the convolution, which lie an n-gram apart
    image_token: int  # is hashed for an embedding that is given in place of a token

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams) -> Self | None:
        key = f"{arch}.ple"
        if not len(layers := metadata.numbers(f"{key}.layers", np.empty(0))):
            return None
        if len(layers) > 1:
            raise UnsupportedError(f"{key}.layers has {len(layers)} layers, but the keys can hold the hashes of one")
        if (layer := integers(metadata, f"{key}.layers", 1)[0]) >= hp.n_layer:
            raise ModelFileError(f"{key}.layers names layer {layer}, but there are {hp.n_layer}")
        longest, heads = ngram_heads(metadata, key)
        separator = metadata.integer(f"{key}.eos_token_id")
        image_token = metadata.integer(f"{key}.image_token_id", 0) or separator
        if min(separator, image_token) < 0:
            raise ModelFileError(f"the tokens {separator} and {image_token} of {key} must not be negative")
        multipliers = integers(metadata, f"{key}.layer_multipliers", longest)
        sizes, offsets = (integers(metadata, f"{key}.head_{name}", heads) for name in ("vocab_sizes", "offsets"))
        hashes = NgramHash(multipliers, separator, sizes, offsets)
        rows = max(metadata.integer(f"{key}.row_count", 0), hashes.n_rows)  # a table may be padded
        shape = rows, metadata.count(f"{arch}.embedding_length_per_layer_input")
        return cls(layer, hashes, shape, metadata.count(f"{key}.conv_kernel", limit=MAX_UNROLLED), image_token)

    @property
    def _dilation(self) -> int:
        return len(self.hashes.multipliers)

    def states(self, layer: int, channels: int) -> dict[str, Shape]:
        """The last tokens lie with the first layer, as the table does."""
        own: dict[str, Shape] = {} if layer else {"tokens": self.hashes.state_shape}
        return own | ({"ngram conv": ((self.taps - 1) * self._dilation, channels)} if layer == self.layer else {})

    def table_weights(self) -> Weights:
        table = Table(*self.table_shape, hf=f"layers.{self.layer}.ple.ple_embedding.ngram_embedding")
        return {TABLE: table, f"{TABLE}.scale": Values((1,), optional=True)}

    def weights(self, streams: int, n_embd: int) -> Weights:
        width, channels = len(self.hashes.sizes) * self.table_shape[1], streams * n_embd
        return {
            "ple_key": Matrix(channels, width, hf="ple.key_proj"),
            "ple_value": Matrix(n_embd, width, hf="ple.value_proj"),
            **{
                f"ple_norm_{name}.weight": stream_norm_weight(streams, n_embd, f"ple.norm_{name}")
                for name in ("key", "query", "conv")
            },
            "ple_conv1d.weight": Values((channels, self.taps), hf="ple.conv1d", hf_shape=(channels, 1, self.taps)),
        }

    def lookup(self, g: GraphBuilder) -> Tensor:
        """Each token's rows, side by side. Call it for the first layer."""
        tokens, table = g.inputs.tokens, getattr(g.weights, TABLE)
        count = tokens.shape[0]
        if g.takes_embeddings:
            tokens = row_constant(np.full(count, self.image_token), count, self.image_token + 1)
        rows = g.carried(ngram_hash(tokens, g.state("tokens"), g.flow, self.hashes))
        return ops.affine(g.lookup(table, rows.reshape(-1)), table.factor).reshape(count, -1)

    def added(self, g: GraphBuilder, w: Layer, streams: Tensor, embeddings: Tensor) -> Tensor:
        """The streams with the embeddings' value, of which each takes as much as it resembles their key."""
        tokens, flat = streams.shape[0], streams.reshape(streams.shape[0], -1)
        keys = g.linear(embeddings, w.ple_key).reshape(*streams.shape)
        keys = normed_streams(g, keys, w.values("ple_norm_key.weight"))
        products = keys * normed_streams(g, streams, w.values("ple_norm_query.weight"))
        values = gated_copies(g.linear(embeddings, w.ple_value), products)
        normed, taps = normed_streams(g, values, w.values("ple_norm_conv.weight")), w.values("ple_conv1d.weight")
        convolved = g.carried(causal_conv(normed, taps, None, g.state("ngram conv"), g.flow, "silu", self._dilation))
        return (flat + (values.reshape(tokens, -1) + convolved)).reshape(*streams.shape)


def hash_keys_from_hf(shapes: Mapping[str, Shape], read: Callable[[str], Array]) -> dict[str, Any]:
    """The keys that a checkpoint has in its tensors."""
    keys: dict[str, Any] = {}
    for name, shape in shapes.items():
        if (end := name.partition(".ple_embedding.")[2]) in HF_CONSTANTS:
            values = read(name).ravel()
            keys[HF_CONSTANTS[end]] = np.array(integers(Metadata({name: values}), name, len(values) or 1), np.uint64)
        elif end == "ngram_embedding.weight" and shape:
            keys["ple.row_count"] = shape[0]
    return keys


def ngram_keys_from_hf(config: Metadata) -> dict[str, Any]:
    if not (layers := config.get("ple_layer_ids")):
        return {}
    if not isinstance(layers, list) or not all(type(layer) is int and 0 < layer < 2**31 for layer in layers):
        raise ModelFileError(f"ple_layer_ids must list layers, counting from 1, but is {layers!r:.60}")
    longest, each = config.count("ngram_size", 3), config.count("heads_per_ngram", 8)
    ends, heads = config.get("eos_token_id"), max(longest - 1, 1) * each
    first_end = Metadata({"eos_token_id": ends[0]}) if isinstance(ends, list) and ends else config
    keys: dict[str, Any] = {
        "ple.layers": np.array(sorted(set(layers)), np.int32) - 1,
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": config.count("ple_conv_kernel_size", 4),
        "ple.eos_token_id": first_end.integer("eos_token_id"),
        "embedding_length_per_layer_input": config.count("ple_embed_dim", config.count("hidden_size")) // heads,
    }
    if "image_token_id" in config:
        keys["ple.image_token_id"] = config.integer("image_token_id")
    return keys
