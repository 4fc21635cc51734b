"""LLaVA: two matrices, with Yi-VL's norms or without, on each patch.

1.5 sees one square. 1.6 also sees the image on a grid of tiles, whose patches follow as rows of the whole grid.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL.Image import Image

from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk, Mosaic
from pyllama.core.vision.projector import MAX_SCALED_SIDE, MAX_TILES, HfConfigs, TokenLimits
from pyllama.core.vision.scaling import padded, pixels_of, scaled, tiles_of, with_row_ends
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats, Shape
from pyllama.models.vision.clip import ClipProjector

_NEWLINE = "model.image_newline"
_PLAIN, _NORMED = "mlp2x_gelu", "mlp2x_gelu_Norm"
_AUTHORS_CLASSES = "LlavaLlamaForCausalLM", "LlavaMistralForCausalLM"
_CANVASES = "clip.vision.image_grid_pinpoints"
Size = tuple[int, int]  # width and height


def _best_canvas(image: Image, canvases: Sequence[Size]) -> Size:
    """The smallest of those that keep the most of the image's pixels."""

    def merit(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / image.width, canvas[1] / image.height)
        return min(int(image.width * scale) * int(image.height * scale), math.prod(image.size)), -math.prod(canvas)

    return max(canvases, key=merit)


def _fitted(image: Image, canvas: Size) -> Image:
    """In the middle, on black."""
    width, height = canvas
    if width / image.width < height / image.height:
        height = min(math.ceil(image.height * (width / image.width)), height)
    else:
        width = min(math.ceil(image.width * (height / image.height)), width)
    return padded(scaled(image, width, height), *canvas, (0, 0, 0))


def _unpadded(image: Image, rows: int, columns: int) -> tuple[int, int]:
    """Of a canvas's patches, those in the middle that the image covers."""
    if image.width * rows > image.height * columns:
        return rows - (rows - image.height * columns // image.width) // 2 * 2, columns
    return rows, columns - (columns - image.width * rows // image.height) // 2 * 2


class Llava(ClipProjector):
    name = "mlp"
    hf_classes = ("LlavaForConditionalGeneration", "LlavaNextForConditionalGeneration", *_AUTHORS_CLASSES)

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.has_norms = "mm.3.weight" in shapes if shapes else metadata["clip.vision.mm_projector_type"] == _NORMED
        self.n_inner = shapes.get("mm.0.weight", (self.n_out,))[0]
        self.n_out = shapes.get("mm.3.weight" if self.has_norms else "mm.2.weight", (self.n_out,))[0]  # not the key's
        sides = metadata.numbers(_CANVASES, np.array([], int)).tolist()
        self.canvases: list[Size] = list(zip(sides[::2], sides[1::2], strict=False))
        fit = all(type(side) is int and 0 < side <= MAX_SCALED_SIDE and side % self.image_size == 0 for side in sides)
        if not fit or len(sides) % 2 or any(w * h > MAX_TILES * self.image_size**2 for w, h in self.canvases):
            raise ModelFileError(f"the key {_CANVASES} must have widths and heights of 1 to {MAX_TILES} whole tiles")
        joining = metadata.string("clip.vision.mm_patch_merge_type", "spatial_unpad" if _NEWLINE in shapes else "flat")
        if joining not in ("flat", "spatial_unpad"):
            raise UnsupportedError(f"mm_patch_merge_type is {joining!r}, but only flat or spatial_unpad is supported")
        self.unpads = joining == "spatial_unpad" and (_NEWLINE in shapes or not shapes)

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        size, side = self.image_size, self.side
        if not self.canvases:
            return [ImageChunk((self.squared(image),), (side, side))]
        whole = ImageChunk((pixels_of(scaled(image, size, size)),), (side, side))
        grid = tiles_of(_fitted(image, _best_canvas(image, self.canvases)), size)
        tiles = tuple(tile for row in grid for tile in row)
        if not self.unpads:
            return [whole, ImageChunk(tiles, (len(tiles) * side, side))]
        rows, columns = _unpadded(image, len(grid) * side, len(grid[0]) * side)
        # Its grid is the middle of the tiles' patches, and a token to end each row.
        return [whole, Mosaic(tiles, (rows, columns + 1), across=len(grid[0]))] if rows else [whole]

    def forward(self, g: VisionBuilder) -> Tensor:
        x = g.linear(self.encoded(g), g["mm.0"])
        if not self.has_norms:
            return g.linear(ops.activate(x, "gelu_erf"), g["mm.2"])
        x = ops.activate(self.norm(x, g["mm.1"], 1e-5), "gelu_erf")
        return self.norm(g.linear(x, g["mm.3"]), g["mm.4"], 1e-5)

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        if not (self.unpads and isinstance(chunk, Mosaic)):
            return super().joined(chunk, tiles, w)
        by_tile = np.stack(tiles).reshape(-1, chunk.across, self.side, self.side, self.n_out)
        patches = by_tile.swapaxes(1, 2).reshape(-1, chunk.across * self.side, self.n_out)
        rows, columns = chunk.grid[0], chunk.grid[1] - 1
        top, left = (patches.shape[0] - rows) // 2, (patches.shape[1] - columns) // 2
        return with_row_ends(patches[top : top + rows, left : left + columns], w.values(_NEWLINE).numpy())

    def projection_weights(self) -> Weights:
        last = "3" if self.has_norms else "2"
        norms: Weights = {
            "mm.1": Vector(self.n_inner, hf="mm_projector.1", bias=True),
            "mm.4": Vector(self.n_out, hf="mm_projector.4", bias=True),
        }
        return {
            "mm.0": Matrix(self.n_inner, self.n_features, hf="mm_projector.0"),
            f"mm.{last}": Matrix(self.n_out, self.n_inner, hf=f"mm_projector.{last}"),
            **(norms if self.has_norms else {}),
            _NEWLINE: Values((self.n_out,), hf="image_newline", hf_suffix="", optional=not self.unpads),
        }

    def declared_name(self, hf_name: str) -> str | None:
        for theirs, authors in (("linear_1", "0"), ("linear_2", "2")):
            hf_name = hf_name.replace(f"multi_modal_projector.{theirs}", f"mm_projector.{authors}")
        return super().declared_name(hf_name)

    @classmethod
    def takes(cls, config: Metadata) -> bool:
        return section(config, "vision_config").get("model_type") != "pixtral"

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.whole, "projector_hidden_act", "gelu")
        require_setting(hf.whole, "multimodal_projector_bias", True)  # llama.cpp needs them
        require_setting(hf.whole, "mm_projector_type", _PLAIN, _NORMED)
        keys = super().keys_from_hf(hf) | {"vision.mm_projector_type": hf.whole.string("mm_projector_type", _PLAIN)}
        is_next = hf.whole["architectures"][0].startswith("LlavaNext")
        if not is_next and keys["vision.image_aspect_ratio"] != "anyres":
            require_setting(hf.whole, "image_aspect_ratio", "square", "pad")
            return keys
        canvases = np.array(hf.whole.get("image_grid_pinpoints", ()), object)
        if canvases.shape[1:] != (2,) or any(type(side) is not int for side in canvases.flat):
            raise ModelFileError("image_grid_pinpoints must be pairs of whole numbers")
        ordered = canvases[:, ::-1] if is_next else canvases  # transformers has the height first
        return keys | {
            "vision.image_aspect_ratio": "anyres",
            "vision.image_grid_pinpoints": ordered.clip(0, 2**31 - 1).astype(np.int32).reshape(-1),
            "vision.mm_patch_merge_type": "spatial_unpad"
            if is_next
            else hf.whole.string("mm_patch_merge_type", "flat"),
        }
