"""Qwen3-VL and Qwen3.5: Qwen2-VL's encoder, with a table of positions that is stretched over the image.

Some layers' results have mergers of their own (deepstack), and follow as further columns of the embeddings.
"""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np

from pyllama.core.hparams import layer_count
from pyllama.core.vision.builder import VisionBuilder, squares
from pyllama.core.vision.projector import HfConfigs
from pyllama.core.weights import Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape
from pyllama.models.qwen3vl import deepstack_layers
from pyllama.models.vision.qwen2vl import Qwen2VlProjector


def _neighbours(count: int, side: int) -> list[tuple[Array, Array]]:
    """For `count` points from the first of `side` entries to the last: the entry below and above, with their shares."""
    points = np.linspace(0, side - 1, count)
    below = points.astype(int)
    return [(below, 1 - (points - below)), (np.minimum(below + 1, side - 1), points - below)]


class Qwen3VlProjector(Qwen2VlProjector):
    name = "qwen3vl_merger"
    hf_classes = (
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLMoeForConditionalGeneration",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen4ExpForConditionalGeneration",
    )
    hf_defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    hf_defaults |= {"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304}
    hf_ffn = {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"}
    hf_merger = ("norm", "linear_fc1", "linear_fc2")

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        if shapes:
            self.deepstack = [at for at in range(self.n_layer) if f"v.deepstack.{at}.fc1.weight" in shapes]
        else:
            self.deepstack = np.flatnonzero(metadata.numbers("clip.vision.is_deepstack_layers")).tolist()
        self.n_out *= 1 + len(self.deepstack)

    def embedded(self, g: VisionBuilder) -> Tensor:
        table, corners = g["v.position_embd"].weight, product(*(_neighbours(count, self.side) for count in g.grid))
        terms = (
            g.take(table, np.add.outer(rows * self.side, columns))
            * constant(np.outer(by_row, by_column).reshape(-1, 1).astype(np.float32))
            for (rows, by_row), (columns, by_column) in corners
        )
        return reduce(add, terms, super().embedded(g))

    def forward(self, g: VisionBuilder) -> Tensor:
        x, rotation = self.ordered(g, squares(g.grid, self.merge))
        further = []
        for layer, w in enumerate(g.layers(self.n_layer)):
            x = self.block(g, w, x, rotation)
            if layer in self.deepstack:
                norm, first, second = (g[f"v.deepstack.{layer}.{name}"] for name in ("norm", "fc1", "fc2"))
                further.append(self.projected(g, self.norm(x.reshape(-1, self.n_merged), norm), first, second))
        return reduce(ops.concat, further, self.final(g, x))

    def tower_weights(self) -> Weights:
        table = Values((self.side**2, self.n_embd), hf="visual.pos_embed")
        return super().tower_weights() | {"v.position_embd.weight": table}

    def qkv_weights(self) -> Weights:
        return {"attn_qkv": Matrix(3 * self.n_embd, self.n_embd, hf="attn.qkv")}

    def projection_weights(self) -> Weights:
        weights, width = super().projection_weights(), self.n_merged
        for at, layer in enumerate(self.deepstack):
            own, hf = f"v.deepstack.{layer}", f"visual.deepstack_merger_list.{at}"
            weights[f"{own}.norm"] = Vector(width, hf=f"{hf}.norm", bias=True)
            weights[f"{own}.fc1"] = Matrix(width, width, hf=f"{hf}.linear_fc1")
            weights[f"{own}.fc2"] = Matrix(self.n_projected, width, hf=f"{hf}.linear_fc2")
        return weights

    @classmethod
    def sizes_from_hf(cls, vision: Metadata) -> dict[str, Any]:
        return {"image_size": math.isqrt(vision.count("num_position_embeddings")) * vision.count("patch_size")}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        layers = [] if hf.whole["architectures"][0].startswith(("Qwen3_5", "Qwen4Exp")) else deepstack_layers(hf.vision)
        marks = np.isin(np.arange(layer_count(hf.vision, "depth")), layers)
        if marks.sum() < len(layers):
            raise ModelFileError(f"deepstack_visual_indexes is {layers!r:.60}, but there are {len(marks)} layers")
        return super().keys_from_hf(hf) | {"vision.is_deepstack_layers": marks}
