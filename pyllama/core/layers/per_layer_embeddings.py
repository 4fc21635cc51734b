"""Per-layer embeddings (PLE): each token brings a narrow input of its own to every layer."""

import math

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import Hparams
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.tensor import row_constant


def per_layer_model_weights(hp: Hparams, width: int) -> Weights:
    return {
        "per_layer_token_embd": Table(hp.n_vocab, width * hp.n_layer, hf="embed_tokens_per_layer"),
        "per_layer_model_proj": Matrix(width * hp.n_layer, hp.n_embd, hf="per_layer_model_projection"),
        "per_layer_proj_norm": Vector(width, hf="per_layer_projection_norm"),
    }


def per_layer_weights(n_embd: int, width: int) -> Weights:
    return {
        "inp_gate": Matrix(width, n_embd, hf="per_layer_input_gate"),
        "proj": Matrix(n_embd, width, hf="per_layer_projection"),
        "post_norm": Vector(n_embd, hf="post_per_layer_input_norm"),
    }


def per_layer_inputs(g: GraphBuilder, embeddings: Tensor) -> Tensor:
    """(tokens, layers * width). Embeddings that are given count as token 0, the padding."""
    w, count = g.weights, embeddings.shape[0]
    [width] = w.per_layer_proj_norm.weight.shape
    projected = ops.affine(g.linear(embeddings, w.per_layer_model_proj), g.hparams.n_embd**-0.5)
    projected = g.norm(projected.reshape(count, -1, width), w.per_layer_proj_norm)
    if (table := w.get("per_layer_token_embd")) is None:
        return projected.reshape(count, -1)
    tokens = row_constant(np.zeros(count), count, 1) if g.takes_embeddings else g.inputs.tokens
    looked_up = ops.affine(g.lookup(table, tokens), math.sqrt(width))
    return ops.affine(projected.reshape(*looked_up.shape) + looked_up, math.sqrt(0.5))


def per_layer_update(g: GraphBuilder, w: Layer, x: Tensor, inputs: Tensor) -> Tensor:
    """What the layer adds to the residual stream: its part of `inputs`, gated by `x`."""
    width = inputs.shape[1] // g.hparams.n_layer
    own = ops.columns(inputs, g.layer * width, (g.layer + 1) * width)
    return g.norm(g.linear(ops.activate(g.linear(x, w.inp_gate), "gelu", own), w.proj), w.post_norm)
