"""SmolVLM and Idefics 3: SigLIP on square tiles and on the whole, with squares of patches merged by one matrix."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image, Resampling

from pyllama.core.layers.classic import section
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.core.vision.projector import HfConfigs, Projector, TokenLimits, side_of
from pyllama.core.vision.scaling import pixels_of, scaled, tiles_of
from pyllama.core.weights import Matrix, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape, round_up

_AROUND = "<fake_token_around_image>"
_MAX_TILES = 6  # a side: the vocabulary has tokens for no more


class Idefics3(Projector):
    name = "idefics3"
    hf_classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    hf_parts = ("vision_model.", "connector.")
    hf_defaults = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    hf_defaults |= {"image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    takes_limits = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = self.require_squares(metadata.count("clip.vision.projector.scale_factor", 2))
        self.longest = side_of(metadata, "clip.vision.preproc_image_size", self.image_size)

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        size, side = self.image_size, self.side // self.merge
        longest = min(self.longest, _MAX_TILES * size)
        if limits.max_tokens:  # the whole takes a tile's tokens too
            longest = min(longest, size * max(math.isqrt(max(limits.max_tokens // side**2 - 1, 0)), 1))
        image = _in_whole_tiles(image, longest, size)

        def chunk(pixels: Pixels) -> ImageChunk:
            return ImageChunk((pixels,), (side, side))

        parts: list[str | ImageChunk] = []
        text = ""
        if image.size != (size, size):
            for row, tiles in enumerate(tiles_of(image, size), start=1):
                for column, tile in enumerate(tiles, start=1):
                    parts += [f"{text}{_AROUND}<row_{row}_col_{column}>", chunk(tile)]
                    text = ""
                text = "\n"
            text += "\n"
        whole = pixels_of(scaled(image, size, size, Resampling.LANCZOS))
        return [*parts, f"{text}{_AROUND}<global-img>", chunk(whole), _AROUND]

    def forward(self, g: VisionBuilder) -> Tensor:
        return g.linear(g.merged(self.encoded(g), self.merge), g["mm.model.fc"])

    def projection_weights(self) -> Weights:
        return {"mm.model.fc": Matrix(self.n_out, self.n_embd * self.merge**2, hf="connector.modality_projection.proj")}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        size = hf.vision.count("image_size")
        splits = hf.preprocessor.flag("do_image_splitting", True)
        return super().keys_from_hf(hf) | {
            "vision.projector.scale_factor": hf.whole.count("scale_factor", 2),
            "vision.preproc_image_size": section(hf.preprocessor, "size").count("longest_edge", size)
            if splits
            else size,
        }


def _in_whole_tiles(image: Image, longest: int, size: int) -> Image:
    """In two steps, as in training: to the longest side, with an even shorter one, and then up to whole tiles."""
    is_wide = image.width >= image.height

    def with_sides(long: int, short: int) -> Image:
        return scaled(image, *((long, short) if is_wide else (short, long)), Resampling.LANCZOS)

    def shorter(long: int) -> int:
        ratio = image.width / image.height
        return int(long / ratio if is_wide else long * ratio)

    image = with_sides(longest, round_up(shorter(longest), 2))
    return with_sides(round_up(longest, size), round_up(max(shorter(round_up(longest, size)), 1), size))
