"""PLaMo 2: attention in turn with a Mamba mixer that has heads, and a norm before and after each part."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.mamba import convolve, selective_scan, split
from pyllama.core.layers.standard import gate_up_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Matrix, Parameter, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.scan_ops import ssm_state_shape
from pyllama.ggml.types import Shape


def _norm(g: GraphBuilder, w: Layer, x: Tensor, name: str) -> Tensor:
    """Some of this model's norms lack the usual suffix."""
    return g.norm(x, Parameter(w.values(name), None))


class Plamo2(Transformer):
    name = "plamo2"
    rope_style = "halves"
    sizes_vary = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        keys = ("inner_size", "conv_kernel", "state_size", "time_step_rank")
        self.inner, self.conv_width, self.size, self.heads = (metadata.count(f"plamo2.ssm.{key}") for key in keys)
        if self.inner % self.heads:
            raise ModelFileError(f"{self.inner} channels cannot form {self.heads} heads")
        self.rank = max(64, self.hparams.n_embd // 16)  # of the projection to steps

    def states(self, layer: int) -> dict[str, Shape]:
        scan = ssm_state_shape(self.inner, self.heads, self.size)
        return {} if layer in self.attentions else {"conv": (self.conv_width - 1, self.inner), "scan": scan}

    def layer_weights(self, layer: int) -> Weights:
        norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), Values((self.hparams.n_embd,)))
        return super().layer_weights(layer) | norms

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams.of_layer(layer)
        if layer in self.attentions:
            return {
                "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd),
                "attn_q_norm.weight": Values((hp.n_head, hp.head_dim)),
                "attn_k_norm.weight": Values((hp.n_head_kv, hp.head_dim)),
                "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim),
            }
        return {
            "ssm_in": Matrix(2 * self.inner, hp.n_embd),
            "ssm_conv1d.weight": Values((self.inner, self.conv_width)),
            "ssm_x": Matrix(2 * self.size + self.rank, self.inner),
            **{f"ssm_{name}_norm": Values((n,)) for name, n in (("b", self.size), ("c", self.size), ("dt", self.rank))},
            "ssm_dt": Matrix(self.heads, self.rank, bias=True),
            **dict.fromkeys(("ssm_a", "ssm_d"), Values((self.heads,))),
            "ssm_out": Matrix(hp.n_embd, self.inner),
        }

    def ffn_weights(self, layer: int) -> Weights:
        return gate_up_ffn_weights(self.hparams.of_layer(layer), "mlp")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        mix = self.self_attention if g.layer in self.attentions else self._mamba
        x = x + _norm(g, w, mix(g, w, g.norm(x, w.attn_norm)), "post_attention_norm")
        return x + _norm(g, w, self.feed_forward(g, w, g.norm(x, w.ffn_norm)), "post_ffw_norm")

    def _mamba(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], self.inner // self.heads
        by_head = g.linear(x, w.ssm_in).reshape(tokens, self.heads, -1)
        gate, x = (part.reshape(tokens, -1) for part in split(by_head, width, width))
        x = convolve(g, w.ssm_conv1d, x, "silu")
        parts = zip(split(g.linear(x, w.ssm_x), self.size, self.size, self.rank), ("b", "c", "dt"), strict=True)
        b, c, steps = (_norm(g, w, part, f"ssm_{name}_norm") for part, name in parts)
        y = selective_scan(g, w, x, g.linear(steps, w.ssm_dt), b, c, groups=1)
        return g.linear(ops.activate(gate, "silu", y), w.ssm_out)
