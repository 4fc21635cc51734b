"""K2 Horizon, dense or with experts: grouped norms, a softplus gate on attention, and values from experts (MoVA)."""

import math
from collections.abc import Callable
from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import expert_scores
from pyllama.core.layers.moe import MoeStyle, MoeTransformer
from pyllama.core.weights import ExpertStack, Layer, Matrix, Parameter, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import MixExperts


class K2Horizon(MoeTransformer):
    name = "k2-horizon"
    rope_style = "halves"
    moe_style = MoeStyle("sigmoid")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        key, n_embd = f"{self.name}.attention", self.hparams.n_embd
        self._norm_groups = metadata.integer(f"{key}.group_norm_groups", 0) or 1
        if self._norm_groups < 1 or n_embd % self._norm_groups:
            raise ModelFileError(f"{key}.group_norm_groups is {self._norm_groups}, which does not divide {n_embd}")
        self._n_values = metadata.integer(f"{key}.value_expert_count", 0)
        if self._n_values:
            metadata.count(f"{key}.value_expert_count", limit=1 << 16)
            self._n_values_used = metadata.count(f"{key}.value_expert_used_count", limit=self._n_values)

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool] | None:
        return None if metadata.integer(f"{self.name}.expert_count", 0) else lambda _: False

    def attention_weights(self, layer: int) -> Weights:
        hp, weights = self.hparams, super().attention_weights(layer)
        del weights["attn_qkv"]
        for name, heads in {"attn_q_norm.weight": hp.n_head, "attn_k_norm.weight": hp.n_head_kv}.items():
            weights[name] = Values((heads, hp.head_dim), optional=True, any_shape=True)
        if self._n_values and self.moe.routings[layer]:
            del weights["attn_v"]
            weights["attn_v_gate"] = Matrix(self._n_values, hp.n_embd, keep_f32=True)
            weights["attn_v_exps"] = ExpertStack(self._n_values, hp.n_head_kv * hp.value_dim, hp.n_embd)
        return weights | {"attn_gate": replace(self.gate_weights(layer)["attn_gate"], optional=True)}

    def _norm(self, g: GraphBuilder, x: Tensor, norm: Parameter | None, groups: int) -> Tensor:
        if norm is None:
            return x
        return g.norm(x.reshape(x.shape[0], groups, -1), None).reshape(*x.shape) * norm.weight.reshape(-1)

    def _values(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """The weighted sum of some experts' SiLU. The router's bias sways only the choice."""
        if not (self._n_values and (routing := self.moe.routings[g.layer])):
            return g.linear(x, w.attn_v)
        router = w.attn_v_gate
        scores = expert_scores(g.linear(x, replace(router, bias=None)), routing)
        chosen = expert_ops.top_k(scores + router.bias if router.bias else scores, self._n_values_used)
        experts, tokens, places = expert_ops.sort_choices(chosen)
        values = ops.activate(g.stacked_linear(ops.get_rows(x, tokens), w.attn_v_exps, experts), "silu")
        return expert_ops.mix_experts(values, places, scores, chosen, MixExperts(routing.normalize, routing.scale))

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        hp, tokens = self.hparams, x.shape[0]
        q = self._norm(g, g.linear(x, w.attn_q), w.get("attn_q_norm"), hp.n_head).reshape(tokens, hp.n_head, -1)
        k = self._norm(g, g.linear(x, w.attn_k), w.get("attn_k_norm"), hp.n_head_kv).reshape(tokens, hp.n_head_kv, -1)
        y = g.attend(g.rope(q), g.rope(k), self._values(g, w, x).reshape(tokens, hp.n_head_kv, -1))
        if gate := w.get("attn_gate"):  # a softplus in base 2
            y = ops.affine(ops.activate(ops.affine(g.linear(x, gate), math.log(2)), "softplus", y), 1 / math.log(2))
        return g.linear(y, w.attn_output)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + self.self_attention(g, w, self._norm(g, x, w.attn_norm, self._norm_groups))
        return x + self.feed_forward(g, w, self._norm(g, x, w.ffn_norm, self._norm_groups))

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return self._norm(g, x, w.output_norm, self._norm_groups)
