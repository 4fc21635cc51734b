"""Metis 1.6 (Praxis, Logos): Mamba 2, attention and latent experts, run several times over with a depth memory."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import layer_count
from pyllama.core.layers.experts import Routing, mix_chosen, shared_expert, shared_expert_weights
from pyllama.core.layers.hyper_connections import MAX_STREAMS, copies, mean
from pyllama.core.layers.mamba import Mamba2Mixer, split
from pyllama.core.layers.standard import embedding_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import ExpertStack, Layer, Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.expert_ops import MixExperts, mix_experts, softmax, top_k
from pyllama.ggml.ops.stream_ops import mix_streams, sum_streams
from pyllama.ggml.types import Shape


def _row(table: Tensor, index: int) -> Tensor:
    """Of a weight that has one for each pass or memory entry, as a vector."""
    size = table.size // table.shape[0]
    return ops.columns(table.reshape(-1), index * size, (index + 1) * size)


def _row_sums(x: Tensor, factor: float = 1.0) -> Tensor:
    return ops.matmul(x, constant(np.full((1, x.shape[1]), factor, np.float32)))


def _linear_sum(g: GraphBuilder, name: str, **inputs: Tensor | None) -> Tensor:
    """One linear layer over several inputs, which has a matrix for each."""
    terms = (g.linear(x, getattr(g.weights, f"{name}_{part}")) for part, x in inputs.items() if x)
    return reduce(Tensor.__add__, terms) + g.weights.values(f"{name}.bias")


class Choice(NamedTuple):
    """What a router did with each token."""

    summary: Tensor  # the weighted mean of the chosen experts' embeddings
    entropy: Tensor
    confidence: Tensor


class DepthMemory:
    """What each token has noted of itself in earlier layers and passes, and attends to."""

    def __init__(self, g: GraphBuilder) -> None:
        self._g, self.count = g, 0
        self._bank: tuple[Tensor, Tensor] | None = None  # (tokens, width, entries) and (tokens, entries * width)

    def write(self, streams: Tensor, choice: Choice, continuation: Tensor | None) -> None:
        g, w = self._g, self._g.weights
        facts = reduce(ops.concat, [*choice, continuation or ops.affine(choice.confidence, 0)])
        entry = g.linear(mean(streams), w.depth_mem_state_write) + g.linear(facts, w.depth_mem_meta_write)
        entry += _row(w.depth_mem_entry_bias.weight, self.count)
        key, value = g.linear(entry, w.depth_mem_key).reshape(*entry.shape, 1), g.linear(entry, w.depth_mem_value)
        self._bank = (ops.concat(self._bank[0], key), ops.concat(self._bank[1], value)) if self._bank else (key, value)
        self.count += 1

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The streams with what each has retrieved, and the mean of that."""
        g, w, (tokens, n, n_embd) = self._g, self._g.weights, streams.shape
        assert self._bank
        (keys, values), rows = self._bank, streams.reshape(-1, n_embd)
        scores = sum_streams(keys, g.linear(rows, w.depth_mem_query).reshape(tokens, n, -1))
        weights = softmax(ops.affine(scores.reshape(-1, self.count), keys.shape[1] ** -0.5))
        found = sum_streams(values.reshape(tokens, self.count, -1), weights.reshape(tokens, n, -1))
        found = g.linear(found.reshape(tokens * n, -1), w.depth_mem_out)
        gated = streams.reshape(tokens, -1) * w.depth_mem_stream_gate.weight.reshape(-1)
        gates = _row_sums(gated.reshape(-1, n_embd)).reshape(tokens, n) + w.values("depth_mem_stream_gate.bias")
        rows += found * ops.activate(gates, "sigmoid").reshape(-1, 1)
        return rows.reshape(*streams.shape), mean(found.reshape(*streams.shape))


class Metis16(Transformer):
    """A file counts each pass's layers, which have their own caches, but holds the weights of only the first pass."""

    name = "metis16"
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp, key = self.hparams, f"{self.name}.metis"
        self._passes = layer_count(metadata, f"{key}.pass_count")
        self._depth, rest = divmod(hp.n_layer, self._passes)
        heads = [hp.of_layer(layer).n_head_kv and self.full_attention(layer) for layer in range(hp.n_layer)]
        if rest or heads != heads[: self._depth] * self._passes or not any(heads):
            raise ModelFileError(f"the {hp.n_layer} layers are not {self._passes} equal passes that have attention")
        self._entries = sum(map(bool, heads)) + self._passes
        self._streams = metadata.count(f"{self.name}.hyper_connection.count", limit=MAX_STREAMS)
        self._memory_width, self._route_width = (metadata.count(f"{key}.{one}_length") for one in ("memory", "route"))
        self._rank = metadata.count(f"{self.name}.attention.pass_lora_rank")
        self._limit = abs(metadata.number(f"{key}.continuation_logit_limit"))
        self._latent = metadata.count(f"{self.name}.moe_latent_size")
        self._shared_width = metadata.count(f"{self.name}.expert_shared_feed_forward_length")
        self._routings = [
            replace(Routing.read(metadata, self.name, hp.n_ff, normalize="always", layer=layer), scale=1.0)
            for layer in range(self._depth)
        ]
        self._mamba = Mamba2Mixer.read(metadata, self.name)

    def stored_layer(self, layer: int) -> int:
        return layer % self._depth

    def skips(self, tensor: str) -> bool:
        """llama.cpp's saver also writes scales for the later passes, which have no matrices."""
        is_later = tensor.startswith(tuple(f"blk.{layer}." for layer in range(self._depth, self.hparams.n_layer)))
        return (is_later and tensor.endswith("scale")) or super().skips(tensor)

    def states(self, layer: int) -> dict[str, Shape]:
        return {} if layer in self.attentions else self._mamba.states()

    def model_weights(self) -> Weights:
        n_embd, memory, route = self.hparams.n_embd, self._memory_width, self._route_width
        weights = embedding_weights(self.hparams) | {
            "stream_embd.weight": Values((n_embd, self._streams)),
            "depth_mem_state_write": Matrix(memory, n_embd),
            "depth_mem_meta_write": Matrix(memory, route + 3),
            "depth_mem_entry_bias.weight": Values((self._entries, memory)),
            "depth_mem_query": Matrix(memory, n_embd, bias=True),
            "depth_mem_key": Matrix(memory, memory, bias=True),
            "depth_mem_value": Matrix(memory, memory, bias=True),
            "depth_mem_out": Matrix(n_embd, memory, bias=True),
            "depth_mem_stream_gate.weight": Values((self._streams, n_embd)),
            "depth_mem_stream_gate.bias": Values((self._streams,)),
            "cont_output": Matrix(1, route, bias=True),
        }
        for name, last in (("depth_mem_route", "hist"), ("cont_hidden", "route")):
            weights |= {f"{name}_{part}": Matrix(route, n_embd) for part in ("state", "retr", "diff")}
            weights |= {f"{name}_{last}": Matrix(route, route), f"{name}.bias": Values((route,))}
        return weights

    def layer_weights(self, layer: int) -> Weights:
        hp, routing, latent, n = self.hparams.of_layer(layer), self._routings[layer], self._latent, self._streams
        weights: Weights = {
            "ffn_latent_down": Matrix(latent, hp.n_embd),
            "ffn_latent_up": Matrix(hp.n_embd, latent),
            "ffn_gate_inp": Matrix(routing.count, latent + self._route_width, bias=True, keep_f32=True),
            "exp_probs_b.bias": Values((routing.count,)),
            "ffn_exp_embd.weight": Values((routing.count, self._route_width)),
            "ffn_gate_up_exps": ExpertStack(routing.count, 2 * routing.width, latent),
            "ffn_down_exps": ExpertStack(routing.count, latent, routing.width),
            **shared_expert_weights(latent, self._shared_width, ""),
        }
        for sublayer in ("attn", "ffn"):
            weights[f"{sublayer}_norm"] = Vector(hp.n_embd)
            for part, shape in (("mix", (n, n)), ("read", (n,)), ("write", (n,))):
                weights[f"hc_{sublayer}_{part}.weight"] = Values((self._passes, *shape))
        if layer not in self.attentions:
            return weights | self._mamba.weights(hp.n_embd, "")
        return weights | {
            "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim),
            "attn_pass_lora_down": Matrix(self._rank, hp.n_embd),
            "attn_pass_lora_up": Matrix(hp.qkv_rows, self._rank),
            "attn_pass_gate": Vector(self._passes),
        }

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        memory, states, n = DepthMemory(g), [], self._streams
        offsets = ops.matmul(constant(np.eye(n, dtype=np.float32)), g.weights.stream_embd.weight)
        x = copies(self.embed(g, g.weights), n)
        x = (x.reshape(x.shape[0], -1) + offsets.reshape(-1)).reshape(*x.shape)
        start, history, continuation = mean(x), None, None
        for layer, w in enumerate(g.layers()):
            states.append(mean(x))
            x, retrieved = memory.read(x) if memory.count else (x, None)
            features = _linear_sum(g, "depth_mem_route", state=mean(x), retr=retrieved, hist=history)
            x = self.block(g, w, x)
            y, choice = self._experts(g, w, self._read(g, w, "ffn", x), ops.activate(features, "tanh"))
            x = g.steer(self._written(g, w, "ffn", x, y))
            history = ops.affine(choice.summary + history if history else choice.summary, 0.5)
            if layer in self.attentions:
                memory.write(x, choice, continuation)
            if (layer + 1) % self._depth == 0:
                x, retrieved = memory.read(x)
                continuation, start = self._continuation(g, end := mean(x), start, retrieved, history), end
                memory.write(x, choice, continuation)
        return [*states, self.final_norm(g, g.weights, start)]

    def _of_pass(self, g: GraphBuilder, w: Layer, name: str) -> Tensor:
        return _row(w.values(f"{name}.weight"), g.layer // self._depth)

    def _read(self, g: GraphBuilder, w: Layer, sublayer: str, x: Tensor) -> Tensor:
        return g.norm(sum_streams(x, self._of_pass(g, w, f"hc_{sublayer}_read")), w.get(f"{sublayer}_norm"))

    def _written(self, g: GraphBuilder, w: Layer, sublayer: str, x: Tensor, y: Tensor) -> Tensor:
        return mix_streams(x, y, *(self._of_pass(g, w, f"hc_{sublayer}_{part}") for part in ("write", "mix")))

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """A layer's attention or Mamba mixer. `forward` adds the experts, which need more than the streams."""
        h, own = self._read(g, w, "attn", x), self.attentions.get(g.layer)
        if not own:
            return self._written(g, w, "attn", x, self._mamba(g, w, h))
        change = g.linear(g.linear(h, w.attn_pass_lora_down), w.attn_pass_lora_up)
        change = (change.reshape(-1, 1) * self._of_pass(g, w, "attn_pass_gate")).reshape(*change.shape)
        shapes = (own.heads, own.key_width), (own.kv_heads, own.key_width), (own.kv_heads, own.value_width)
        parts = split(g.linear(h, w.attn_qkv) + change, *(heads * width for heads, width in shapes))
        q, k, v = (part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True))
        return self._written(g, w, "attn", x, g.linear(g.attend(q, k, v), w.attn_output))

    def _experts(self, g: GraphBuilder, w: Layer, x: Tensor, features: Tensor) -> tuple[Tensor, Choice]:
        routing, latent = self._routings[g.layer % self._depth], g.linear(x, w.ffn_latent_down)
        logits = g.linear(ops.concat(latent, features), w.ffn_gate_inp)
        scores, chosen = softmax(logits), top_k(logits + w.values("exp_probs_b.bias"), routing.used)
        y = mix_chosen(g, w, latent, routing, "silu", (scores, chosen)) + shared_expert(g, w, latent, "silu")
        best, ones = top_k(logits, 1), constant(np.ones((routing.count, 1), np.float32))
        return g.linear(y, w.ffn_latent_up), Choice(
            mix_experts(w.ffn_exp_embd.weight, chosen, scores, chosen, MixExperts(normalize=True, scale=1.0)),
            _row_sums(ops.activate(ops.affine(scores, 1, low=1e-9), "log", scores), -1),
            mix_experts(ones, best, scores, best, MixExperts(normalize=False, scale=1.0)),
        )

    def _continuation(
        self, g: GraphBuilder, state: Tensor, start: Tensor, retrieved: Tensor, history: Tensor
    ) -> Tensor:
        """The probability that a token needs another pass. All passes run, and later ones only read this."""
        change = state + ops.affine(start, -1)
        inputs = {"state": state, "retr": retrieved, "diff": change}
        features = ops.activate(_linear_sum(g, "depth_mem_route", hist=history, **inputs), "tanh")
        hidden = ops.activate(_linear_sum(g, "cont_hidden", route=features, **inputs), "silu")
        moved, size = (_row_sums(x * x, 1 / x.shape[1]) for x in (change, state))
        log_ratio = ops.activate(moved, "log") + ops.affine(ops.activate(ops.affine(size, 1, low=1e-12), "log"), -1)
        novelty = ops.activate(ops.activate(ops.affine(log_ratio, 0.5), "exp"), "tanh")
        logit = g.linear(hidden, g.weights.cont_output) + novelty
        return ops.activate(ops.affine(logit, 1, -0.5, -self._limit, self._limit), "sigmoid")
