"""Qwen3: Qwen2 with an RMS norm on each query and key head. Its rerankers have a head for "yes" and "no"."""

from typing import ClassVar

from pyllama.core.architecture import Reranker
from pyllama.core.builder import RowBuilder
from pyllama.core.weights import Layer, Matrix, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.ops import expert_ops
from pyllama.models.qwen2 import Qwen2

# As the rerankers were trained, with their default instruction.
_RANKING_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Qwen3(Qwen2):
    name = "qwen3"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM", "Qwen3Model")
    hf_reranker = Reranker("qwen3-reranker", ("yes", "no"), _RANKING_PROMPT)

    def model_weights(self) -> Weights:
        return super().model_weights() | {"cls.output": Matrix(self.n_cls_out, self.hparams.n_embd, optional=True)}

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        return expert_ops.softmax(super().classify(g, w, x))
