"""GroveMoE: Qwen3's experts, whose result also goes through a small adjugate expert for each chosen one's group."""

from dataclasses import replace

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_ffn, expert_weights, mix_chosen
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import ExpertStack, Layer, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import MixExperts


class GroveMoe(Transformer):
    name = "grovemoe"
    rope_style = "halves"
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp = self.hparams
        self.routing = routing = Routing.read(metadata, self.name, hp.n_ff, normalize="always")
        self._group_size = metadata.count(f"{self.name}.experts_per_group")
        if routing.count % self._group_size:
            raise ModelFileError(f"{routing.count} experts cannot form groups of {self._group_size}")
        count = routing.count // self._group_size
        width = metadata.integer(f"{self.name}.expert_chunk_feed_forward_length", 0) or hp.head_dim
        scale = metadata.number(f"{self.name}.expert_group_scale")
        self._adjugate = replace(routing, count=count, used=min(routing.used, count), width=width, scale=scale)

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def ffn_weights(self, layer: int) -> Weights:
        n_embd, count, width = self.hparams.n_embd, self._adjugate.count, self._adjugate.width
        return expert_weights(self.routing, n_embd, "mlp.gate", "mlp.experts") | {
            "ffn_gate_chexps": ExpertStack(count, width, n_embd),
            "ffn_up_chexps": ExpertStack(count, width, n_embd),
            "ffn_down_chexps": ExpertStack(count, n_embd, width),
        }

    def _groups_of(self, chosen: Tensor) -> Tensor:
        """Integer division, as the place of the one in each expert's row of a table."""
        table = np.eye(self._adjugate.count, dtype=np.float32).repeat(self._group_size, 0)
        return expert_ops.top_k(ops.get_rows(constant(table), chosen.reshape(-1)), 1).reshape(*chosen.shape)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        logits, adjugate = g.linear(x, w.ffn_gate_inp), self._adjugate
        scores = expert_ops.softmax(logits)
        y = mix_chosen(g, w, x, self.routing, "silu", (scores, expert_ops.top_k(logits, self.routing.used)))
        groups = self._groups_of(expert_ops.top_k(logits, adjugate.used))
        experts, tokens, places = expert_ops.sort_choices(groups)
        extra = expert_ffn(g, w, ops.get_rows(y, tokens), experts, "silu", suffix="_chexps")
        return y + expert_ops.mix_experts(extra, places, scores, groups, MixExperts(True, adjugate.scale))
