"""Limite: value embeddings, exclusive self-attention (XSA), and dense connections (MUDD) to earlier layers' inputs."""

from functools import reduce

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.rows import TINY, filled, row_sums
from pyllama.core.layers.transformer import Transformer, gated
from pyllama.core.layers.windows import read_windows
from pyllama.core.weights import Layer, Matrix, Parameter, Table, Vector, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.stream_ops import sum_streams

_PERIOD = 4  # the last layer of so many has no window, and no RoPE
_MAX_TAPS = 64


def _read_taps(metadata: Metadata, n_layer: int) -> list[list[int]]:
    """For each layer, those whose inputs it mixes."""
    if not metadata.integer(key := "limite.mudd.tap_count", 0):
        return [[] for _ in range(n_layer)]
    count, listed = metadata.count(key, limit=_MAX_TAPS), metadata.numbers(key := "limite.mudd.tap_indices")
    if listed.dtype.kind not in "iu" or len(listed) < n_layer * count:
        raise ModelFileError(f"the key {key} must have {count} layers for each of {n_layer}, but is {listed!r:.60}")
    taps = [own if own[0] >= 0 else [] for own in listed[: n_layer * count].reshape(-1, count).tolist()]
    if not all(0 <= tap <= layer for layer, own in enumerate(taps) for tap in own):
        raise ModelFileError(f"the key {key} connects a layer to one that does not precede it")
    return taps


def _scaled(x: Tensor, factor: Parameter) -> Tensor:
    return ops.affine(x, factor.weight.numpy().item())


class Limite(Transformer):
    name = "limite"
    rope_style = "interleaved"
    unquantized = (".attn_gate.", ".attn_ve_gate.", ".mudd_")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.rope_layers = self.windows = read_windows(metadata, self.name, self.hparams.n_layer, _PERIOD, size=None)
        self._taps = _read_taps(metadata, self.hparams.n_layer)
        self._mudd_width = metadata.count("limite.mudd.feed_forward_length") if any(self._taps) else 0
        self._xsa_epsilon = metadata.number("limite.attention.xsa_epsilon", 0.0)
        cap = metadata.numbers(key := "limite.final_logit_sigmoid_capping", np.zeros(3))
        if len(cap) != 3 or not np.isfinite(cap).all():
            raise ModelFileError(f"the key {key} must have a height, a shift and a temperature, but is {cap!r:.60}")
        self._cap: list[float] = cap.astype(float).tolist()

    def model_weights(self) -> Weights:
        hp = self.hparams
        weights = super().model_weights() | {"value_embd": Table(hp.n_vocab, hp.n_head_kv * hp.value_dim)}
        del weights["output_norm"]
        return weights

    def layer_weights(self, layer: int) -> Weights:
        hp, n_taps = self.hparams, len(self._taps[layer])
        weights = self.attention_weights(layer) | self.ffn_weights(layer)
        if n_taps:
            weights["mudd_down"] = Matrix(self._mudd_width, hp.n_embd, keep_f32=True)
            weights["mudd_up"] = Matrix(2 * n_taps, self._mudd_width, bias=True, keep_f32=True)
        return weights | {
            "attn_gate": Matrix(hp.n_head, hp.n_embd, optional=True),
            "attn_ve_gate": Matrix(hp.n_head_kv, hp.n_embd, optional=True),
            "attn_xsa_alpha": Vector(hp.n_head, optional=True),
            "attn_resid_scale": Vector(1),
            "ffn_resid_scale": Vector(1),
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        if g.takes_embeddings:
            raise UnsupportedError("limite looks up its value embeddings by token, so it cannot take embeddings")
        g.kept["values"] = g.lookup(w.value_embd, g.inputs.tokens)
        return g.norm(super().embed(g, w), None)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        g.kept[f"input {g.layer}"] = residual = x
        if n := len(taps := self._taps[g.layer]):
            shares = g.linear(ops.activate(g.linear(g.norm(x, None), w.mudd_down), "gelu_erf"), w.mudd_up)
            tapped = reduce(ops.concat, (g.kept[f"input {tap}"] for tap in taps)).reshape(x.shape[0], n, -1)
            x, residual = (sum_streams(tapped, ops.columns(shares, at, at + n)) for at in (0, n))
        x = _scaled(residual, w.attn_resid_scale) + self.self_attention(g, w, g.norm(x, None))
        return _scaled(x, w.ffn_resid_scale) + self.feed_forward(g, w, g.norm(x, None))

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        if gate := w.get("attn_ve_gate"):
            v = v + gated(g.kept["values"], g.linear(x, gate)).reshape(*v.shape)
        y = g.attend(g.rope(g.norm(q, None)), g.rope(g.norm(k, None)), v)
        return self._exclusive(y, v, alpha.weight) if (alpha := w.get("attn_xsa_alpha")) else y

    def _exclusive(self, y: Tensor, v: Tensor, alpha: Tensor) -> Tensor:
        """Each head's result, less `alpha` times its projection on the token's own value."""
        (tokens, kv_heads, width), [heads] = v.shape, alpha.shape
        unit = ops.rms_norm(v, filled(width, width**-0.5), min(max(self._xsa_epsilon**2 / width, TINY), 1))
        unit = reduce(ops.concat, [unit] * (heads // kv_heads)).reshape(tokens, heads, width)
        along = row_sums(y.reshape(*unit.shape) * unit, -1).reshape(tokens, heads) * alpha
        return y + (unit * along.reshape(tokens, heads, 1)).reshape(*y.shape)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, None)

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        logits, (height, shift, temperature) = super().head(g, w, x), self._cap
        if not (height and temperature):
            return logits
        return ops.affine(ops.activate(ops.affine(logits, 1 / temperature, shift / temperature), "sigmoid"), height)
