"""What diffusion language models share."""

from collections.abc import Iterator
from typing import ClassVar

from pyllama.core.layers.experts import Normalize, Routing, expert_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import TensorSpec, Weights
from pyllama.ggml.gguf.metadata import Metadata


class DiffusionTransformer(Transformer):
    """The Llama block without a causal mask. Its logits tell what belongs where a text has the mask token."""

    is_diffusion = True
    shifts_logits = False  # a position's logits are in the row before, as in the causal model that it was made from
    block_length: ClassVar[int] = 0  # if set, its authors unmask a reply from the left, in blocks of so many tokens
    unused: ClassVar[tuple[str, ...]] = ()  # endings of tensors that llama.cpp loads and never reads

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.causal = False
        self.shifts_logits = metadata.flag("diffusion.shift_logits", self.shifts_logits)

    def tensor_specs(self) -> Iterator[TensorSpec]:
        return (spec for spec in super().tensor_specs() if not self.skips(spec.name))

    def skips(self, tensor: str) -> bool:
        return f".{tensor}".endswith(self.unused) or super().skips(tensor)


class DiffusionMoe(DiffusionTransformer):
    """With experts in every layer, and a norm on each query and key head."""

    normalize: ClassVar[Normalize] = False  # the experts' weights add up to one
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        width = self.hparams.n_ff // metadata.count(f"{self.name}.expert_used_count")
        self.routing = Routing.read(metadata, self.name, width, normalize=self.normalize)

    def attention_weights(self, layer: int) -> Weights:
        return super().attention_weights(layer) | self.qk_norm_weights(self.hparams.head_dim, self.hparams.head_dim)

    def ffn_weights(self, layer: int) -> Weights:
        return expert_weights(self.routing, self.hparams.n_embd, "mlp.gate", "mlp.experts")
