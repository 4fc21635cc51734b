"""Gemma 3n E2B and E4B: Gemma 3 with AltUp's streams, LAuReL, per-layer embeddings, sparse gates and a shared KV cache.

AltUp keeps several residual streams. A layer predicts each from all, runs on the first, and corrects each by the
difference. LAuReL is a low-rank path beside attention.
"""

import math
from dataclasses import replace
from functools import reduce
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers import per_layer_embeddings as ple
from pyllama.core.layers.hybrid import layer_values
from pyllama.core.layers.rows import TINY, filled, row_sums
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.windows import kv_source, sliding_layers
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import EXPERT, ExpertStack, Layer, Matrix, Parameter, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.stream_ops import mix_streams, sum_streams
from pyllama.ggml.tensor import row_constant
from pyllama.models.gemma3 import Gemma3

# As in the published models, for the keys that a file lacks.
_STREAMS, _LAUREL_RANK, _INPUT_WIDTH, _LAYERS_WITH_KV = 4, 64, 256, 20
_SPARSE_LAYERS, _SPARSITY = 10, 0.95
_MAX_STREAMS = 16


def _above_cutoff(gate: Tensor, deviations: float) -> Tensor:
    """`relu(gate - mean - deviations * std)`. The cutoff is the mean of `gate * (1 + deviations * z_score)`."""
    width = gate.shape[1]
    weights = ops.layer_norm(gate, filled(width, deviations), filled(width, 1), TINY)
    return ops.activate(gate + row_sums(gate * weights, -1 / width), "relu")


def _projected(g: GraphBuilder, sources: list[Tensor], stack: Parameter, first: Tensor) -> list[Tensor]:
    """Each source times its matrix of the stack, and scaled to the root mean square of `first`."""
    (tokens, width), ones = first.shape, filled(first.shape[1], 1)
    size = row_sums(first * ops.rms_norm(first, ones, TINY), 1 / width)
    choices = (row_constant(np.full(tokens, at), tokens, len(sources)) for at in range(len(sources)))
    products = (g.stacked_linear(x, stack, which) for x, which in zip(sources, choices, strict=True))
    return [ops.rms_norm(y, ones, TINY) * size for y in products]


def _stream(streams: Tensor, at: int) -> Tensor:
    tokens, _, width = streams.shape
    return ops.columns(streams.reshape(tokens, -1), at * width, (at + 1) * width)


def _deviations(sparsity: float) -> float:
    """How far above its mean a normal distribution leaves that share below. Minus infinity means no cutoff."""
    if not 0 <= sparsity < 1:
        raise ModelFileError(f"activation_sparsity_pattern has {sparsity}, but must be at least 0 and less than 1")
    return NormalDist().inv_cdf(sparsity) if sparsity else -math.inf


class Gemma3n(Gemma3):
    name = "gemma3n"
    hf_classes = ("Gemma3nForCausalLM", "Gemma3nForConditionalGeneration")
    hf_defaults: ClassVar = Gemma3.hf_defaults | {
        "vocab_size": 262400,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
    }
    sizes_vary = True
    hf_norm_plus_one = False
    window_period, logit_cap, layers_of_27b = 5, 30.0, None

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp, self.attention_scale = self.hparams, 1.0
        require_setting(metadata, "gemma3n.altup.active_idx", 0)
        self._streams = metadata.count("gemma3n.altup.num_inputs", _STREAMS, _MAX_STREAMS)
        if self._streams < 2:
            raise ModelFileError("gemma3n.altup.num_inputs must be at least 2")
        self._rank = metadata.count("gemma3n.laurel_rank", _LAUREL_RANK)
        self._input_width = metadata.count("gemma3n.embedding_length_per_layer_input", _INPUT_WIDTH)
        self._hf_input_rows = metadata.count("gemma3n.vocab_size_per_layer_input", hp.n_vocab)
        shared = metadata.number("gemma3n.attention.shared_kv_layers", hp.n_layer - _LAYERS_WITH_KV)  # once a float
        self._first_sharing = hp.n_layer - int(shared)
        usual = np.array([_deviations(_SPARSITY * (layer < _SPARSE_LAYERS)) for layer in range(hp.n_layer)])
        self._cutoffs = metadata.numbers(key := "gemma3n.activation_sparsity_scale", usual).tolist()
        if len(self._cutoffs) < hp.n_layer or not all(one == -math.inf or abs(one) < 100 for one in self._cutoffs):
            raise ModelFileError(f"{key} must have a number of standard deviations for each of {hp.n_layer} layers")

    def attention(self, layer: int) -> AttentionConfig:
        source = kv_source(self.windows, layer, self._first_sharing)
        own = self.full_attention(layer if source is None else source)
        return replace(own, heads=self.hparams.of_layer(layer).n_head, window=self.windows[layer], source=source)

    def model_weights(self) -> Weights:
        hp = self.hparams
        weights = super().model_weights() | ple.per_layer_model_weights(hp, self._input_width)
        hf_shape = self._hf_input_rows, self._input_width * hp.n_layer
        stack = ExpertStack(self._streams - 1, hp.n_embd, hp.n_embd)
        return weights | {
            "per_layer_token_embd": replace(weights["per_layer_token_embd"], hf_shape=hf_shape),
            "altup_proj": replace(stack, hf=f"altup_projections.{EXPERT}"),
            "altup_unembd_proj": replace(stack, hf=f"altup_unembed_projections.{EXPERT}"),
        }

    def layer_weights(self, layer: int) -> Weights:
        n_embd, n = self.hparams.n_embd, self._streams
        weights = super().layer_weights(layer) | ple.per_layer_weights(n_embd, self._input_width)
        if self.attentions[layer].source is not None:  # they have no effect, but llama.cpp requires them
            weights |= {name: replace(weights[name], optional=True) for name in ("attn_k", "attn_v", "attn_k_norm")}
        return weights | {
            "altup_router_norm": Vector(n_embd, hf="altup.router_norm"),
            "altup_router": Matrix(n, n_embd, hf="altup.modality_router"),
            "altup_predict_coef": Matrix(n * n, n, hf="altup.prediction_coefs"),
            "altup_correct_coef": Matrix(n, n, hf="altup.correction_coefs"),
            "altup_correct_scale": Vector(n_embd, hf="altup.correct_output_scale", hf_suffix=""),
            "laurel_l": Matrix(self._rank, n_embd, hf="laurel.linear_left"),
            "laurel_r": Matrix(n_embd, self._rank, hf="laurel.linear_right"),
            "laurel_post_norm": Vector(n_embd, hf="laurel.post_laurel_norm"),
        }

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        """A layer's input is given as its first stream."""
        n, states = self._streams, [x := self.embed(g, g.weights)]
        inputs = ple.per_layer_inputs(g, x)
        streams = reduce(ops.concat, _projected(g, [x] * (n - 1), g.weights.altup_proj, x), x)
        streams = streams.reshape(x.shape[0], n, -1)
        all_but_first = constant(np.array([0] + [1] * (n - 1), np.float32))
        for w in g.layers():
            streams = self._altup(g, w, streams, states[-1])
            x = _stream(streams, 0)
            update = ple.per_layer_update(g, w, x * w.altup_correct_scale.weight, inputs)
            streams = g.steer(mix_streams(streams, update, all_but_first))
            states.append(g.steer(x))
        x, others = states.pop(), [_stream(streams, at) for at in range(1, n)]
        total = sum(_projected(g, others, g.weights.altup_unembd_proj, x), x)
        return [*states, self.final_norm(g, g.weights, ops.affine(total, 1 / n))]

    def _altup(self, g: GraphBuilder, w: Layer, streams: Tensor, first: Tensor) -> Tensor:
        """The corrected streams. Only the first prediction is stored; the others are made as they are corrected."""

        def coefficients(x: Tensor, weight: Parameter) -> Tensor:
            routed = g.linear(g.norm(x, w.altup_router_norm), w.altup_router)
            return g.linear(ops.activate(ops.affine(routed, 1 / x.shape[1]), "tanh"), weight)

        n = self._streams
        matrix = coefficients(first, w.altup_predict_coef) + constant(np.eye(n, dtype=np.float32).reshape(-1))
        predicted = sum_streams(streams, ops.columns(matrix, 0, n))
        actual = self.block(g, w, predicted)
        gains = coefficients(actual, w.altup_correct_coef) + filled(n, 1)
        return mix_streams(streams, actual + ops.affine(predicted, -1), gains, matrix)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        normed = g.norm(x, w.attn_norm)
        laurel = normed + g.norm(g.linear(g.linear(normed, w.laurel_l), w.laurel_r), w.laurel_post_norm)
        x = ops.affine(x + g.norm(self.self_attention(g, w, normed), w.post_attention_norm) + laurel, math.sqrt(0.5))
        return x + g.norm(self.feed_forward(g, w, g.norm(x, w.ffn_norm)), w.post_ffw_norm)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        own = self.attentions[g.layer]
        if own.source is None:
            q, k, v = g.qkv(w, x)
            return g.attend(g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm)), g.norm(v, None))
        q = g.qkv(w, x)[0] if w.get("attn_qkv") else g.linear(x, w.attn_q).reshape(x.shape[0], own.heads, -1)
        return g.attend(g.rope(g.norm(q, w.attn_q_norm)), None, None)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if (deviations := self._cutoffs[g.layer]) == -math.inf:
            return g.gated_ffn(w, x, "gelu")
        gate = _above_cutoff(g.linear(x, w.ffn_gate), deviations)
        return g.linear(ops.activate(gate, "gelu", g.linear(x, w.ffn_up)), w.ffn_down)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "altup_correct_scale", True)
        keys = super().keys_from_hf(Metadata({**config, "intermediate_size": 1}))
        del keys["attention.scale"], keys["attn_logit_softcapping"]
        n_layer, size, sparsity = keys["block_count"], "intermediate_size", "activation_sparsity_pattern"
        usual = [_SPARSITY * (layer < _SPARSE_LAYERS < n_layer) for layer in range(n_layer)]
        given = Metadata({size: 16384, sparsity: usual, **config})
        widths = layer_values(given, size, n_layer, Metadata.count)
        cutoffs = [_deviations(share) for share in layer_values(given, sparsity, n_layer, Metadata.number)]
        return keys | {
            "feed_forward_length": np.array(widths, np.int32),
            "activation_sparsity_scale": np.array(cutoffs, np.float32),
            "altup.active_idx": config.integer("altup_active_idx", 0),
            "altup.num_inputs": config.count("altup_num_inputs", _STREAMS),
            "attention.shared_kv_layers": config.integer("num_kv_shared_layers", 15),
            "attention.sliding_window_pattern": np.array(sliding_layers(config, cls.window_period)),
            "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", _INPUT_WIDTH),
            "laurel_rank": config.count("laurel_rank", _LAUREL_RANK),
            "vocab_size_per_layer_input": config.count("vocab_size_per_layer_input", 262144),
        }
