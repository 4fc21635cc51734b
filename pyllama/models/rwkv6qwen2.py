"""QRWKV6: Qwen2, with RWKV 6's time mix as gated linear attention in place of its attention."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.rwkv import DistilledRwkv
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.rwkv6 import Rwkv6


class Rwkv6Qwen2(DistilledRwkv, Rwkv6):
    name = "rwkv6qwen2"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.kv_heads = self.hparams.n_head_kv or self.heads
        if self.heads % self.kv_heads:
            raise ModelFileError(f"{self.heads} heads cannot share {self.kv_heads} key and value heads evenly")

    def layer_weights(self, layer: int) -> Weights:
        weights, shared = self.around(super().layer_weights(layer)), self.kv_heads * self.head_size
        del weights["time_mix_first.weight"], weights["time_mix_ln"]
        return weights | dict.fromkeys(("time_mix_key", "time_mix_value"), Matrix(shared, self.hparams.n_embd))

    def recall(self, g: GraphBuilder, w: Layer, rkv: Sequence[Tensor], decay: Tensor, gate: Tensor) -> Tensor:
        """A token reads the state after its own update, where the scan reads it before."""
        r, (k, v) = rkv[0], map(self._for_each_head, rkv[1:])
        k = k * ops.affine(decay, -1, 1)
        y = self.scan(g, r * decay, k, v, decay) + self.bonus(r, k, v, constant(np.ones(r.shape[1], np.float32)))
        return ops.activate(gate, "sigmoid", ops.affine(y, self.head_size**-0.5))

    def _for_each_head(self, x: Tensor) -> Tensor:
        heads = x.reshape(x.shape[0], self.kv_heads, -1)
        return reduce(ops.concat, [heads] * (self.heads // self.kv_heads)).reshape(x.shape[0], -1)
