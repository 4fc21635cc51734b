"""Phi-4-reasoning-vision: the whole image in its own shape, with a token for each patch."""

import math
from collections.abc import Mapping

from PIL.Image import Image, Resampling

from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import TokenLimits, extent_of, token_range
from pyllama.core.vision.scaling import pixels_of, scaled
from pyllama.core.weights import Matrix, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape, ceil_div
from pyllama.models.vision.naflex import NaFlex


def patch_grid(width: int, height: int, most: int) -> tuple[int, int]:
    """The rows and columns of the patches that cover an image, at the largest scale that takes no more than `most`."""
    counts = range(1, most + 1)
    grids = [(rows, ceil_div(rows * width, height)) for rows in counts]
    grids += [(ceil_div(columns * height, width), columns) for columns in counts]
    return max((grid for grid in grids if math.prod(grid) <= most), key=math.prod)


class Phi4(NaFlex):
    name = "phi4"

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.n_inner = extent_of(metadata, shapes, "mm.0.weight", "projector.feed_forward_length")
        self.tokens = token_range(metadata, self.patch, 256, 3600)

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        (least, most), own = limits.over(*self.tokens), (image.width // self.patch) * (image.height // self.patch)
        rows, columns = patch_grid(*image.size, min(max(own, least), most))
        pixels = pixels_of(scaled(image, columns * self.patch, rows * self.patch, Resampling.BILINEAR))
        return [ImageChunk((pixels,), (rows, columns))]

    def forward(self, g: VisionBuilder) -> Tensor:
        return g.linear(ops.activate(g.linear(self.encoded(g), g["mm.0"]), "gelu_erf"), g["mm.2"])

    def projection_weights(self) -> Weights:
        return {"mm.0": Matrix(self.n_inner, self.n_embd), "mm.2": Matrix(self.n_out, self.n_inner)}
