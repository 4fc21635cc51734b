"""The encoder of LFM2-VL and Phi-4: SigLIP 2 NaFlex, whose table of positions is scaled to the image's shape."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pyllama.core.vision.builder import VisionBuilder, channels_first
from pyllama.core.vision.projector import Projector, table_side
from pyllama.core.weights import Values, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape


def _bilinear(count: int, side: int) -> Array:
    """With antialiasing: where the table shrinks, each place takes in more of it."""
    centres = (np.arange(count)[:, None] + 0.5) * side / count - 0.5
    shares = np.maximum(1 - np.abs(np.arange(side) - centres) / max(side / count, 1), 0)
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))


class NaFlex(Projector):
    takes_limits = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.table_side = table_side(metadata, shapes)

    def embedded(self, g: VisionBuilder) -> Tensor:
        return g.linear(g.patches, g["v.patch_embd"]) + g.resized(g["v.position_embd"].weight, _bilinear)

    def tower_weights(self) -> Weights:
        weights, by_pixel = super().tower_weights(), (self.n_embd, 3 * self.patch**2)
        return weights | {
            "v.patch_embd": replace(weights["v.patch_embd"], hf_shape=by_pixel, from_hf=channels_first),
            "v.position_embd.weight": Values(
                (self.table_side**2, self.n_embd), hf=weights["v.position_embd.weight"].hf
            ),
            "v.post_ln": replace(weights["v.post_ln"], optional=True),
        }

    def skips(self, tensor: str) -> bool:
        return self.is_past_the_layers(tensor) or super().skips(tensor)
