"""Inkling 2 Small: a relative position bias for each query, short convolutions, attention residuals and experts."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import layer_count, require_setting
from pyllama.core.layers.experts import Routing, Situ, mixture, router_weight
from pyllama.core.layers.hybrid import layer_kinds, listed_layers, periodic_layers
from pyllama.core.layers.rows import filled, row_sums
from pyllama.core.layers.windows import read_windows
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import ExpertStack, Layer, Matrix, Table, Values, Vector, Weights, transposed
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import softmax
from pyllama.ggml.ops.scan_ops import causal_conv
from pyllama.ggml.ops.stream_ops import sum_streams
from pyllama.ggml.types import Floats, Shape

_MAX_TAPS = 64
_STATE_EPSILON = 1e-6  # of the norm of a block's residual, whatever the model's is
_HF_QUERY = re.compile(r"attn_res\.(attn|mlp)_queries\.(\d{1,4})")
_HF_DRAFTER = re.compile(r"mtp\.|markov_head|nextn_predict")


def _gates_first(rows: Floats) -> Floats:
    """A checkpoint alternates the rows of an expert's gate and up matrix."""
    return np.concatenate([rows[0::2], rows[1::2]])


def _clipped(x: Tensor, limit: float, scale: Tensor | None = None) -> Tensor:
    """Heads times any `scale`, and then shortened to a length of at most `limit`."""
    x = (x.reshape(x.shape[0], -1) * scale.reshape(-1)).reshape(*x.shape) if scale else x
    log_factors = ops.affine(ops.activate(row_sums(x * x), "log"), -0.5, math.log(limit), high=0.0)
    return x * ops.activate(log_factors, "exp")


def _normed(x: Tensor) -> Tensor:
    return ops.rms_norm(x, filled(x.shape[1], 1.0), _STATE_EPSILON)


def block_states(g: GraphBuilder, x: Tensor) -> Tensor:
    """The normed residuals of the earlier blocks and of this one, side by side."""
    return ops.concat(g.kept["blocks"], _normed(x))


def retrieved(states: Tensor, queries: Tensor) -> list[Tensor]:
    """What each of some learned queries finds by attention over a token's `block_states`."""
    tokens, width = states.shape[0], queries.shape[-1]
    scores = ops.affine(ops.matmul(states.reshape(-1, width), queries.reshape(-1, width)), width**-0.5)
    weights = (softmax(ops.columns(scores, at, at + 1).reshape(tokens, -1)) for at in range(scores.shape[1]))
    return [sum_streams(states.reshape(tokens, -1, width), own) for own in weights]


class Inkling2(Architecture):
    """The residual starts anew in each block of layers. A sublayer reads a mixture of it and the earlier blocks'."""

    name = "inkling2"
    hf_classes: ClassVar[tuple[str, ...]] = ("Inkling2ForConditionalGeneration", "Inkling2ForCausalLM")
    hf_defaults: ClassVar[dict[str, Any]] = {"log_scaling_n_floor": 128000}
    sizes_vary = True
    layers_stand_alone = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        name, hp = self.name, self.hparams
        self._n_rows = metadata.count(f"{name}.vocab_size")  # of the embeddings and the head, which are padded
        n_vocab = metadata.count(f"{name}.vocab_size_unpadded", limit=self._n_rows)
        if "tokenizer.ggml.tokens" in metadata and n_vocab != hp.n_vocab:
            raise ModelFileError(f"{name}.vocab_size_unpadded is {n_vocab}, but there are {hp.n_vocab} tokens")
        self.hparams = replace(hp, n_vocab=n_vocab)
        require_setting(metadata, f"{name}.attention.value_length", hp.head_dim)
        self._windows = read_windows(metadata, name, hp.n_layer, None, None)
        self._window_head_dim = metadata.count(f"{name}.attention.key_length_swa", hp.head_dim)
        self._n_relative = metadata.count(f"{name}.attention.relative_length")
        self._extent = metadata.count(f"{name}.attention.relative_extent")
        self._qk_clip = metadata.number(f"{name}.attention.qk_clip")
        self._relative_clip = metadata.number(f"{name}.attention.relative_clip")
        if min(self._qk_clip, self._relative_clip) <= 0:
            raise ModelFileError(f"{name}.attention.qk_clip and relative_clip must be above 0")
        self._floor = metadata.count(f"{name}.attention.log_scale_floor")
        self._growth = metadata.number(f"{name}.attention.log_scale_alpha")
        self._taps = metadata.count(f"{name}.shortconv.l_cache", limit=_MAX_TAPS)
        if self._taps < 2:
            raise ModelFileError(f"{name}.shortconv.l_cache is {self._taps}, but must be at least 2")
        self.block_size = metadata.count(f"{name}.attn_res.block_size")
        self._logit_cap = metadata.number(f"{name}.final_logit_softcapping", 0.0)
        self._situ = Situ.read(metadata, name)
        self._routings = [
            Routing.read(metadata, name, hp.n_ff, normalize="always", scoring="sigmoid", layer=layer)
            for layer in range(hp.n_layer)
        ]

    def _stored_attention(self, stored: int) -> AttentionConfig:
        hp, window = self.hparams.of_layer(stored), self._windows[stored]
        width = self._window_head_dim if window else hp.head_dim
        return AttentionConfig(hp.n_head, hp.n_head_kv, width, width, max(width, 1) ** -0.5, window)

    def attention(self, layer: int) -> AttentionConfig:
        return self._stored_attention(self.stored_layer(layer))

    def states(self, layer: int) -> dict[str, Shape]:
        own, n_embd = self.attention(layer), self.hparams.n_embd
        widths = dict.fromkeys(("attn_k_conv", "attn_v_conv"), own.kv_heads * own.key_width)
        if not own.window:
            widths |= {f"{name}_lags": self._taps * width for name, width in widths.items()}
        widths |= {"attn_post_conv": n_embd, "ffn_post_conv": n_embd}
        return {name: (self._taps - 1, width) for name, width in widths.items()}

    def query_scale(self, position: int) -> float:
        return 1 + self._growth * math.log(max((position + 1) / self._floor, 1))

    def _queries(self, hf: str, count: int = 1) -> Values:
        n_embd = self.hparams.n_embd
        return Values((count, n_embd) if count > 1 else (n_embd,), hf=hf, hf_suffix="")

    def _conv(self, width: int, hf: str) -> Values:
        plain = Values((width, self._taps), hf=hf)
        return replace(plain, hf_shape=(width, 1, self._taps), otherwise=plain)

    def model_weights(self) -> Weights:
        n_embd = self.hparams.n_embd
        return {
            "token_embd": Table(self._n_rows, n_embd, hf="embed"),
            "token_embd_norm": Vector(n_embd, hf="embed_norm"),
            "output_res_query.weight": self._queries("attn_res.output_query"),
            "output_norm": Vector(n_embd, hf="norm"),
            "output": Matrix(self._n_rows, n_embd, hf="lm_head"),
        }

    def layer_weights(self, layer: int) -> Weights:
        n_embd, routing = self.hparams.n_embd, self._routings[layer]
        stack = ExpertStack(routing.count, n_embd, routing.width, hf="mlp.experts.w2_weight", hf_suffix="")
        n_inputs = 1 if self._windows[layer] else 3
        return {
            **({"attn_res_query.weight": self._queries("attn_query", n_inputs)} if layer else {}),
            **self._attention_weights(self._stored_attention(layer)),
            "attn_post_conv.weight": self._conv(n_embd, "attn_sconv"),
            "ffn_res_query.weight": self._queries("mlp_query"),
            "ffn_norm": Vector(n_embd, hf="mlp_norm"),
            "ffn_gate_inp": router_weight(routing, n_embd, "mlp.gate"),
            "exp_probs_b.bias": Values((routing.count,), hf="mlp.gate.score_bias", hf_suffix="", optional=True),
            "ffn_gate_up_exps": replace(
                stack, rows=2 * routing.width, columns=n_embd, hf="mlp.experts.w13_weight", from_hf=_gates_first
            ),
            "ffn_down_exps": stack,
            "ffn_post_conv.weight": self._conv(n_embd, "mlp_sconv"),
        }

    def _attention_weights(self, own: AttentionConfig) -> Weights:
        n_embd, n_relative, extent = self.hparams.n_embd, self._n_relative, own.window or self._extent
        q_rows, kv_rows = own.heads * own.key_width, own.kv_heads * own.key_width
        profiles = Matrix(extent, n_relative, hf="attn.rel_logits_proj", hf_suffix=".proj", keep_f32=True)
        weights: Weights = {
            "attn_q": Matrix(q_rows, n_embd, hf="attn.wq_du"),
            "attn_k": Matrix(kv_rows, n_embd, hf="attn.wk_dv"),
            "attn_v": Matrix(kv_rows, n_embd, hf="attn.wv_dv"),
            "attn_gate": Matrix(q_rows, n_embd, hf="attn.gate_attn"),
            "attn_output": Matrix(n_embd, q_rows, hf="attn.wo_ud"),
            "attn_sink_proj": Matrix(own.heads, n_embd, hf="attn.attn_sink_proj"),
            "attn_rel": Matrix(own.heads * n_relative, n_embd, hf="attn.wr_du"),
            "attn_rel_bias": replace(profiles, hf_shape=(n_relative, extent), from_hf=transposed),
            "attn_q_clip.weight": Values((own.heads, own.key_width), hf="attn.q_l2_clip", hf_suffix=".scale"),
            "attn_rel_clip.weight": Values((own.heads, n_relative), hf="attn.rel_l2_clip", hf_suffix=".scale"),
        }
        if own.window:
            weights |= {f"attn_{part}_conv.weight": self._conv(kv_rows, f"attn.{part}_sconv") for part in "kv"}
            return weights | {"attn_norm": Vector(n_embd, hf="attn_norm")}
        by_lag = Values((kv_rows, self._taps), hf_shape=(self._taps, kv_rows), from_hf=lambda taps: taps[::-1].T)
        for part in "kv":
            hf = f"attn.{part}_sconv"
            weights[f"attn_{part}_conv.weight"] = replace(by_lag, hf=hf, hf_suffix=".static_w")
            weights[f"attn_{part}_conv_proj"] = Matrix(
                own.kv_heads * self._taps, n_embd, hf=hf, hf_suffix=".weight_proj"
            )
        return weights | {f"attn_{part}_inp_norm": Vector(n_embd, hf=f"{part}_input_norm") for part in "qkv"}

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        x = super().embed(g, w)
        return x if g.takes_embeddings else g.norm(x, w.token_embd_norm)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        inputs = retrieved(block_states(g, x), w.values("attn_res_query.weight")) if g.layer else [x]
        y = self._convolved(g, w, "attn_post_conv", self._self_attention(g, w, self.attention_inputs(g, w, inputs)))
        if self.stored_layer(g.layer) % self.block_size:
            x = x + y
        else:
            g.kept["blocks"], x = block_states(g, x) if g.layer else _normed(x), y
        y = self.feed_forward(g, w, *retrieved(block_states(g, x), w.values("ffn_res_query.weight")))
        return x + self._convolved(g, w, "ffn_post_conv", y)

    def attention_inputs(self, g: GraphBuilder, w: Layer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the queries, the keys and the values are made of, from one input for all or one for each."""
        if norm := w.get("attn_norm"):
            return [g.norm(one, norm) for one in inputs] * (3 // len(inputs))
        norms = (w.attn_q_inp_norm, w.attn_k_inp_norm, w.attn_v_inp_norm)
        return [g.norm(inputs[at % len(inputs)], norm) for at, norm in enumerate(norms)]

    def _self_attention(self, g: GraphBuilder, w: Layer, inputs: Sequence[Tensor]) -> Tensor:
        own, (x, for_keys, for_values), tokens = self.attentions[g.layer], inputs, inputs[0].shape[0]
        k, v = (
            self._convolved(g, w, name, g.linear(source, matrix), source).reshape(tokens, own.kv_heads, -1)
            for name, source, matrix in (("attn_k_conv", for_keys, w.attn_k), ("attn_v_conv", for_values, w.attn_v))
        )
        q, relative = (g.linear(x, matrix).reshape(tokens, own.heads, -1) for matrix in (w.attn_q, w.attn_rel))
        q = _clipped(q, self._qk_clip, w.values("attn_q_clip.weight"))
        relative = _clipped(relative, self._relative_clip, w.values("attn_rel_clip.weight"))
        if not own.window:
            q, relative = g.by_position(q), g.by_position(relative)
        bias = g.linear(relative.reshape(-1, self._n_relative), w.attn_rel_bias).reshape(tokens, own.heads, -1)
        y = g.attend(q, _clipped(k, self._qk_clip), g.norm(v, None), g.linear(x, w.attn_sink_proj), bias)
        return g.linear(ops.activate(g.linear(x, w.attn_gate), "sigmoid", y), w.attn_output)

    def _convolved(self, g: GraphBuilder, w: Layer, name: str, x: Tensor, source: Tensor | None = None) -> Tensor:
        """`x` plus its causal convolution. A layer without a window also projects taps for each head from `source`."""
        y = x + g.carried(causal_conv(x, w.values(f"{name}.weight"), None, g.state(name), g.flow))
        if not (source and (projection := w.get(f"{name}_proj"))):
            return ops.affine(y, (self._taps + 1) ** -0.5)
        own, tokens, taps = self.attentions[g.layer], x.shape[0], self._taps
        # Copy i of each head is delayed by i tokens.
        copies = reduce(ops.concat, [x.reshape(tokens, own.kv_heads, -1)] * taps).reshape(tokens, -1)
        delays = np.tile(np.eye(taps, dtype=np.float32)[::-1].repeat(own.key_width, axis=0), (own.kv_heads, 1))
        lagged = g.carried(causal_conv(copies, constant(delays), None, g.state(f"{name}_lags"), g.flow))
        dynamic = sum_streams(lagged.reshape(-1, taps, own.key_width), g.linear(source, projection).reshape(-1, taps))
        return ops.affine(y + dynamic.reshape(*y.shape), (2 * taps + 1) ** -0.5)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return mixture(g, w, g.norm(x, w.ffn_norm), self._routings[self.stored_layer(g.layer)], self._situ.gate(g))

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().final_norm(g, w, *retrieved(block_states(g, x), w.values("output_res_query.weight")))

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.soft_cap(ops.columns(super().head(g, w, x), 0, self.hparams.n_vocab), self._logit_cap)

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name.replace("model.llm.", "model."))
        if name is None or _HF_DRAFTER.search(name):
            return None
        if query := _HF_QUERY.fullmatch(name):  # the first layer's attention has none
            return f"layers.{int(query[2]) + (query[1] == 'attn')}.{query[1]}_query"
        # The gate's bias sways only the choice of experts, so it must not be taken for the router's own.
        return name.replace("unembed.", "lm_head.").replace("gate.bias", "gate.score_bias")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for setting in ("q_bias", "o_bias", "n_shared_experts"):
            require_setting(config, setting, False)
        for setting in ("use_value_norm_no_gamma", "attn_res_normalize_values"):
            require_setting(config, setting, True)
        require_setting(config, "scoring_func", "sigmoid")
        n_layer = layer_count(config, "num_hidden_layers")
        if "layer_types" in config:
            kinds = layer_kinds(config, "layer_types", ("hybrid", "hybrid_sliding"), n_layer)
            slides = [kind == "hybrid_sliding" for kind in kinds]
        elif "local_layer_ids" in config:
            slides = listed_layers(config, "local_layer_ids", n_layer, True)
        else:
            slides = periodic_layers(n_layer, 6)

        def by_layer(key: str) -> Any:
            full = config.count(key)
            return np.array([config.count(f"swa_{key}", full) if own else full for own in slides], np.int32)

        def either(key: str, alias: str, default: int | None = None) -> int:
            return config.count(alias if alias in config and key not in config else key, default)

        head_dim, width = config.count("head_dim", 128), either("moe_intermediate_size", "intermediate_size")
        return {
            "block_count": n_layer,
            "context_length": either("max_position_embeddings", "model_max_length", 1 << 20),
            "embedding_length": config.count("hidden_size"),
            "feed_forward_length": width,
            "vocab_size": config.count("vocab_size"),
            "vocab_size_unpadded": config.count("unpadded_vocab_size"),
            "attention.head_count": by_layer("num_attention_heads"),
            "attention.head_count_kv": by_layer("num_key_value_heads"),
            **dict.fromkeys(("attention.key_length", "attention.value_length"), head_dim),
            **dict.fromkeys(
                ("attention.key_length_swa", "attention.value_length_swa"), config.count("swa_head_dim", head_dim)
            ),
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            "attention.sliding_window": either("sliding_window_size", "sliding_window", 1024),
            "attention.sliding_window_pattern": np.array(slides),
            "attention.relative_length": config.count("d_rel", 16),
            "attention.relative_extent": config.count("rel_extent", 1024),
            "attention.qk_clip": config.number("qk_l2_clip_threshold", math.sqrt(512)),
            "attention.relative_clip": config.number("rel_l2_clip_threshold", 8.0),
            "attention.log_scale_floor": config.count("log_scaling_n_floor"),
            "attention.log_scale_alpha": config.number("log_scaling_alpha", 0.1),
            "rope.dimension_count": 0,
            "shortconv.l_cache": either("conv_kernel_size", "sconv_kernel_size", 4),
            "attn_res.block_size": config.count("n_layers_per_attn_res_block", 6),
            "expert_count": either("n_routed_experts", "num_local_experts"),
            "expert_used_count": config.count("num_experts_per_tok", 8),
            "expert_feed_forward_length": width,
            "expert_gating_func": 2,
            "expert_weights_scale": config.number("route_scale", config.number("routed_scaling_factor", 8.0)),
            "activation.situ_beta": config.number("mlp_gate_softcap", 4.0),
            "activation.situ_linear_beta": config.number("mlp_up_softcap", 25.0),
            "final_logit_softcapping": config.number("final_logit_softcapping", 30.0),
        }
