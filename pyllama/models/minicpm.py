"""MiniCPM 1 to 4 and MiniCPM-MoE: the Llama block, with a multiplier on the embeddings, each branch and the logits."""

import math
from dataclasses import replace

from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.llama import Llama


class MiniCpm(Llama):
    name = "minicpm"
    hf_classes = ()

    def __init__(self, metadata: Metadata) -> None:
        """The first files have none of the multipliers, and take those of MiniCPM-2B."""
        super().__init__(metadata)
        hp = self.hparams
        self.embedding_scale = metadata.number("minicpm.embedding_scale", 12.0) or 1.0
        self.residual_scale = metadata.number("minicpm.residual_scale", 1.4 / math.sqrt(hp.n_layer)) or 1.0
        self.logit_scale = 1 / (metadata.number("minicpm.logit_scale", hp.n_embd / 256) or 1.0)
        self.routing = self.routing and replace(self.routing, normalize=True)
