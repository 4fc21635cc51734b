"""The language model of Qwen3-VL with experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats
from pyllama.models.qwen3moe import Qwen3Moe
from pyllama.models.qwen3vl import Qwen3Vl


def _columns_as_rows(matrix: Floats, start: int, count: int) -> Floats:
    return matrix[:, start : start + count].T


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    name = "qwen3vlmoe"
    hf_classes = ("Qwen3VLMoeForConditionalGeneration",)

    def ffn_weights(self, layer: int) -> Weights:
        """The published checkpoints have each matrix transposed. Those that transformers 5 saves may not."""
        weights, width, n_embd = super().ffn_weights(layer), self.routing.width, self.hparams.n_embd
        for name, hf, shape, start, rows in (
            ("ffn_gate_exps", "gate_up_proj", (n_embd, 2 * width), 0, width),
            ("ffn_up_exps", "gate_up_proj", (n_embd, 2 * width), width, width),
            ("ffn_down_exps", "down_proj", (width, n_embd), 0, n_embd),
        ):
            weights[name] = replace(
                weights[name],
                hf=f"mlp.experts.{hf}",
                hf_suffix="",
                hf_shape=(self.routing.count, *shape),
                from_hf=partial(_columns_as_rows, start=start, count=rows),
                otherwise=weights[name],
            )
        return weights

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(Metadata({**config, "norm_topk_prob": True}))
