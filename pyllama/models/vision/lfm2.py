"""LFM2-VL: a small image in its own shape, or a large one as tiles and a thumbnail, with squares of patches merged."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image, Resampling

from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.core.vision.projector import MAX_TILE_SIDE, HfConfigs, TokenLimits, extent_of, tile_range, token_range
from pyllama.core.vision.scaling import pixels_of, scaled, tile_grid, tiles_of, token_grid
from pyllama.core.weights import Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape
from pyllama.models.vision.naflex import NaFlex

_METHODS = {"bilinear": Resampling.BILINEAR, "bicubic": Resampling.BICUBIC, "lanczos": Resampling.LANCZOS}
_TOKENS, _TILES, _TILE_SIZE, _TOLERANCE = (64, 256), (2, 10), 512, 2.0  # of the first files, which do not say


class Lfm2Vl(NaFlex):
    name = "lfm2"
    hf_classes = ("Lfm2VlForConditionalGeneration",)
    hf_parts = ("vision_model.", "multi_modal_projector.")
    hf_defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    hf_defaults |= {"num_patches": 256, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = metadata.count("clip.vision.projector.scale_factor", 2, limit=8)
        self.n_inner = extent_of(metadata, shapes, "mm.1.weight", "projector.feed_forward_length")
        self.tokens = token_range(metadata, self.patch * self.merge, *_TOKENS)
        self.min_tiles, self.max_tiles = tile_range(metadata, *_TILES)
        self.tile_size = metadata.count("clip.vision.preproc_tile_size", _TILE_SIZE, limit=MAX_TILE_SIDE * self.patch)
        self.tolerance = metadata.number("clip.vision.preproc_max_pixels_tolerance", _TOLERANCE)
        self.has_thumbnail = metadata.flag("clip.vision.use_thumbnail", True)
        require_setting(metadata, key := "clip.vision.image_resize_algo", *_METHODS)
        self.method = _METHODS[metadata.string(key, "bilinear")]
        if self.tile_size % (self.patch * self.merge):
            raise ModelFileError(
                f"clip.vision.preproc_tile_size is {self.tile_size}, which is no whole number of tokens"
            )

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        side, size, (least, usual) = self.patch * self.merge, self.tile_size, self.tokens

        def chunk(pixels: Pixels) -> ImageChunk:
            return ImageChunk((pixels,), (pixels.shape[0] // side, pixels.shape[1] // side))

        bounds = TokenLimits(
            limits.min_tokens, limits.max_tokens and min(limits.max_tokens, max(usual, limits.min_tokens or 0))
        )
        rows, columns = token_grid(*image.size, side, *bounds.over(least, usual), shortest=1)
        whole = chunk(pixels_of(scaled(image, columns * side, rows * side, self.method)))
        most = self.max_tiles
        if limits.max_tokens:
            most = min(most, (limits.max_tokens - whole.n_tokens * self.has_thumbnail) // (size // side) ** 2)
        area = math.prod(max(round(length / side) * side, self.patch) for length in image.size)
        across = down = 1
        if most > 1 and area > usual * side**2 * self.tolerance:
            across, down = tile_grid(*image.size, size, min(self.min_tiles, most), most)
        if across * down == 1:
            return ["<|image_start|>", whole, "<|image_end|>"]
        parts: list[str | ImageChunk] = ["<|image_start|>"]
        for row, tiles in enumerate(tiles_of(scaled(image, across * size, down * size, self.method), size), start=1):
            for column, tile in enumerate(tiles, start=1):
                parts += [f"<|img_row_{row}_col_{column}|>", chunk(tile)]
        if self.has_thumbnail:
            parts += ["<|img_thumbnail|>", whole]
        return [*parts, "<|image_end|>"]

    def forward(self, g: VisionBuilder) -> Tensor:
        x = g.merged(self.encoded(g), self.merge)
        if norm := g.weights.get("mm.input_norm"):
            x = self.norm(x, norm, 1e-5)
        return g.linear(ops.activate(g.linear(x, g["mm.1"]), "gelu_erf"), g["mm.2"])

    def projection_weights(self) -> Weights:
        merged, hf = self.n_embd * self.merge**2, "multi_modal_projector"
        return {
            "mm.input_norm": Vector(merged, hf=f"{hf}.layer_norm", bias=True, optional=True),
            "mm.1": Matrix(self.n_inner, merged, hf=f"{hf}.linear_1"),
            "mm.2": Matrix(self.n_out, self.n_inner, hf=f"{hf}.linear_2"),
        }

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        return None if not name or self.is_past_the_layers(name) else name

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        own, patch, merge = hf.preprocessor, hf.vision.count("patch_size"), hf.whole.count("downsample_factor", 2)
        require_setting(hf.whole, "projector_hidden_act", "gelu")
        require_setting(hf.whole, "vision_feature_layer", -1, -2)
        require_setting(own, "resample", *map(int, _METHODS.values()))
        sizes = {
            "image_size": math.isqrt(hf.vision.count("num_patches")) * patch,
            "num_hidden_layers": hf.vision.count("num_hidden_layers")
            + hf.whole.integer("vision_feature_layer", -1)
            + 1,
        }
        keys = super().keys_from_hf(hf._replace(vision=Metadata({**hf.vision, **sizes})))
        for end, tokens, tiles in zip(("min", "max"), _TOKENS, _TILES, strict=True):
            keys[f"vision.image_{end}_pixels"] = own.count(f"{end}_image_tokens", tokens) * (patch * merge) ** 2
            keys[f"vision.preproc_{end}_tiles"] = (
                own.count(f"{end}_tiles", tiles) if own.flag("do_image_splitting", True) else 1
            )
        return keys | {
            "vision.projector.scale_factor": merge,
            "vision.projector.feed_forward_length": hf.whole.count("projector_hidden_size", 2560),
            "vision.position_count": hf.vision.count("num_patches"),
            "vision.preproc_tile_size": own.count("tile_size", _TILE_SIZE),
            "vision.preproc_max_pixels_tolerance": own.number("max_pixels_tolerance", _TOLERANCE),
            "vision.use_thumbnail": own.flag("use_thumbnail", True),
            "vision.image_resize_algo": Resampling(own.integer("resample", 2)).name.lower(),
        }
