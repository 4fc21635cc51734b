"""Engram: embeddings of hashed n-grams, which some layers look up and gate into each residual stream."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.layers.ngrams import TABLE, gated_copies, integers, ngram_heads, normed_streams
from pyllama.core.weights import Layer, Matrix, Table, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import to_indices
from pyllama.ggml.ops.scan_ops import MAX_TOKEN, NgramHash, ngram_hash
from pyllama.ggml.tensor import row_constant
from pyllama.ggml.types import Floats, Shape


@dataclass(frozen=True)
class Engram:
    hashes: dict[int, NgramHash]  # by the layer before which they are added
    table_shape: tuple[int, int]
    token_map: Floats  # a column, in which tokens that differ only in case or spacing have one number

    @classmethod
    def read(cls, metadata: Metadata, arch: str, hp: Hparams) -> Self | None:
        key = f"{arch}.ple"
        if not (count := len(metadata.numbers(f"{key}.layers", np.empty(0)))):
            return None
        layers = integers(metadata, f"{key}.layers", count)
        if list(layers) != sorted(set(layers)) or layers[-1] >= hp.n_layer:
            raise ModelFileError(f"{key}.layers must name some of the {hp.n_layer} layers in order, but is {layers}")
        token_map, pad = integers(metadata, f"{arch}.engram.token_map", hp.n_vocab), f"{arch}.engram.pad_token_id"
        if max(token_map) >= MAX_TOKEN or not 0 <= metadata.integer(pad) < hp.n_vocab:
            raise ModelFileError(f"{pad} must be a token, and the token map's numbers must be below {MAX_TOKEN}")
        longest, heads = ngram_heads(metadata, key)

        def part(name: str, size: int, at: int) -> tuple[int, ...]:
            return integers(metadata, f"{key}.{name}", count * size)[at * size :][:size]

        hashes = {
            layer: NgramHash(
                part("layer_multipliers", longest, at),
                token_map[metadata.integer(pad)],
                part("head_vocab_sizes", heads, at),
                part("head_offsets", heads, at),
                resets=False,
            )
            for at, layer in enumerate(layers)
        }
        rows = max(metadata.integer(f"{key}.row_count", 0), *(one.n_rows for one in hashes.values()))
        shape = rows, metadata.count(f"{arch}.embedding_length_per_layer_input")
        return cls(hashes, shape, np.array(token_map, np.float32)[:, None])

    def states(self, layer: int) -> dict[str, Shape]:
        """The last tokens lie with the first layer, as the table does."""
        return {} if layer else {f"tokens for {own}": one.state_shape for own, one in self.hashes.items()}

    def table_weights(self) -> Weights:
        return {TABLE: Table(*self.table_shape)}

    def weights(self, layer: int, streams: int, n_embd: int) -> Weights:
        if layer not in self.hashes:
            return {}
        width = len(self.hashes[layer].sizes) * self.table_shape[1]
        return {"engram_kv": Matrix((streams + 1) * n_embd, width), "engram_gate.weight": Values((streams, n_embd))}

    def look_up(self, g: GraphBuilder) -> None:
        """Keep each layer's rows for it. Given embeddings get none, and end the n-grams of the tokens before them."""
        count = g.inputs.tokens.shape[0]
        mapped = to_indices(ops.get_rows(constant(self.token_map), g.inputs.tokens), MAX_TOKEN).reshape(-1)
        for layer, hashes in self.hashes.items():
            state = g.state(f"tokens for {layer}")
            if g.takes_embeddings:
                padding = row_constant(np.full(count, hashes.separator), count, MAX_TOKEN)
                g.carried(ngram_hash(padding, state, g.flow, replace(hashes, resets=True)))
            else:
                rows = g.carried(ngram_hash(mapped, state, g.flow, hashes)).reshape(-1)
                g.kept[f"engram {layer}"] = g.lookup(getattr(g.weights, TABLE), rows).reshape(count, -1)

    def added(self, g: GraphBuilder, w: Layer, streams: Tensor) -> Tensor:
        if not (rows := g.kept.get(f"engram {g.layer}")):
            return streams
        both, size = g.linear(rows, w.engram_kv), streams.shape[1] * streams.shape[2]
        keys = normed_streams(g, ops.columns(both, 0, size).reshape(*streams.shape), w.engram_gate.weight.reshape(-1))
        products = keys * g.norm(streams, None).reshape(*keys.shape)
        return streams + gated_copies(ops.columns(both, size, both.shape[1]), products)
