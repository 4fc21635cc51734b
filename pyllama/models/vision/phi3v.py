"""Phi-3 and 3.5 Vision, and Phi-4-multimodal: the rows of a grid of crops, a separator, and the rows of the whole.

A token is a square of four patches, and a learned one ends each row. llama.cpp has neither projector.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image, Resampling, Transpose, new

from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, squares, with_row
from pyllama.core.vision.chunk import ImageChunk, Mosaic
from pyllama.core.vision.projector import HfConfigs, Projector, TokenLimits, tile_range
from pyllama.core.vision.scaling import padded, pixels_of, resampled, scaled, tile_grid, tiles_of, with_row_ends
from pyllama.core.weights import Layer, Matrix, Values, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats, Shape, ceil_div, round_up
from pyllama.models.vision.clip import ClipProjector

_WHITE = 255, 255, 255
_ROW_END, _SEPARATOR = "v.image_newline", "v.view_separator"
_HF_NAMES = {  # the authors', and then transformers'
    "vision_embed_tokens.": "",
    "embed_tokens_extend.image_embed.": "",
    "img_processor.vision_model.": "vision_model.",
    "img_processor.": "vision_model.",
    "img_projection_up.": "img_projection.0.",
    "img_projection_down.": "img_projection.2.",
    "sub_img_feature_extensor": "sub_GN",
    "global_img_feature_extensor": "glb_GN",
}


def _require_the_published_layout(embedding: Metadata) -> None:
    require_setting(embedding, "hd_transform_order", "sub_glb")
    require_setting(embedding, "projection_cls", "mlp")
    require_setting(embedding, "use_hd_transform", True)
    require_setting(embedding, "with_learnable_separator", True)


class Cropped(Projector):
    """What the two share: all but the encoder, how a square becomes one row, and the choice of a canvas."""

    hf_parts = ("vision_model.", "img_projection.", "sub_GN", "glb_GN")
    takes_limits = True
    following: ClassVar[str] = ""  # the text after an image
    n_merged: int  # the width of a square's row

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.require_squares(2)
        _, self.max_tiles = tile_range(metadata, 1, 16)

    @abstractmethod
    def canvas(self, image: Image, most: int) -> tuple[Image, tuple[int, int]]:
        """The image on white, in up to `most` whole crops, and the width and height of the part that is encoded."""

    @abstractmethod
    def merged(self, g: VisionBuilder) -> Tensor:
        """A row for each square."""

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        size, side = self.image_size, self.side // 2
        for most in range(self.max_tiles, 0, -1):
            canvas, seen = self.canvas(image, most)
            columns, rows = (ceil_div(length, 2 * self.patch) for length in seen)
            if (count := rows * (columns + 1) + 1 + side * (side + 1)) <= (limits.max_tokens or count):
                break
        crops = tiles_of(canvas.crop((0, 0, *seen)), size)
        tiles = (*(crop for row in crops for crop in row), resampled(pixels_of(canvas), size))
        return [Mosaic(tiles, (1, count), across=len(crops[0])), self.following]

    def forward(self, g: VisionBuilder) -> Tensor:
        """The last two rows are the end of a row and the separator."""
        x = with_row(with_row(self.merged(g), g.weights.values(_ROW_END)), g.weights.values(_SEPARATOR))
        return g.linear(ops.activate(g.linear(x, g["mm.0"]), "gelu_erf"), g["mm.2"])

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        if not isinstance(chunk, Mosaic):
            return super().joined(chunk, tiles, w)
        *crops, whole = (
            tile[:-2].reshape(ceil_div(len(pixels), 2 * self.patch), -1, self.n_out)
            for pixels, tile in zip(chunk.tiles, tiles, strict=True)
        )
        grid = np.vstack([np.hstack(crops[at : at + chunk.across]) for at in range(0, len(crops), chunk.across)])
        end, separator = tiles[-1][-2:]
        return np.vstack([with_row_ends(grid, end), separator, with_row_ends(whole, end)])

    def projection_weights(self) -> Weights:
        width = self.n_merged
        return {
            "mm.0": Matrix(self.n_out, width, hf="img_projection.0"),
            "mm.2": Matrix(self.n_out, self.n_out, hf="img_projection.2"),
            _ROW_END: Values((width,), hf="sub_GN", hf_suffix="", hf_shape=(1, 1, 1, width), from_hf=np.ravel),
            _SEPARATOR: Values((width,), hf="glb_GN", hf_suffix="", hf_shape=(1, 1, width), from_hf=np.ravel),
        }

    def declared_name(self, hf_name: str) -> str | None:
        for theirs, own in _HF_NAMES.items():
            hf_name = hf_name.replace(theirs, own)
        name = super().declared_name(hf_name)
        return None if not name or self.is_past_the_layers(name) or "post_layernorm" in name else name


class Phi3V(Cropped, ClipProjector):
    """CLIP, with a square's patches side by side."""

    name = "phi3v"
    hf_classes = ("Phi3VForCausalLM",)
    following = "<s>\n"  # its processor begins each text with BOS, and its prompts have an image on a line of its own

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.n_merged = 4 * self.n_features

    def canvas(self, image: Image, most: int) -> tuple[Image, tuple[int, int]]:
        """The longer side takes as many crops as it can, and the shorter lies in the middle of its own."""
        is_tall, size = image.width < image.height, self.image_size
        image = image.transpose(Transpose.TRANSPOSE) if is_tall else image
        ratio = image.width / image.height
        width = size * max(count for count in range(1, most + 1) if count * math.ceil(count / ratio) <= most)
        image = scaled(image, width, int(width / ratio), Resampling.BILINEAR)
        image = padded(image, width, round_up(image.height, size), _WHITE)
        image = image.transpose(Transpose.TRANSPOSE) if is_tall else image
        return image, image.size

    def merged(self, g: VisionBuilder) -> Tensor:
        return g.merged(self.encoded(g), 2)

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        encoder = section(hf.whole, "img_processor")
        _require_the_published_layout(section(hf.whole, "embd_layer"))
        require_setting(encoder, "name", "clip_vision_model")
        require_setting(encoder, "type_feature", "patch")
        whole = Metadata({**hf.whole, "vision_feature_layer": encoder.get("layer_idx", -2)})
        keys = super().keys_from_hf(hf._replace(whole=whole))
        del keys["has_llava_projector"], keys["vision.image_aspect_ratio"]
        return keys | {"vision.preproc_max_tiles": hf.preprocessor.count("num_crops", 16)}


class Phi4Multimodal(Cropped):
    """SigLIP, with a square's patches averaged. The patches of the padding are masked, so they are left out."""

    name = "phi4mm"
    hf_classes = ("Phi4MMForCausalLM", "Phi4MultimodalForCausalLM")
    hf_defaults = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    hf_defaults |= {"image_size": 448, "patch_size": 14, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.n_merged = self.n_embd

    def canvas(self, image: Image, most: int) -> tuple[Image, tuple[int, int]]:
        """In the top left corner of the fewest crops that hold it, or else of those nearest to it in shape."""
        size = self.image_size
        across, down = (ceil_div(length, size) for length in image.size)
        across, down = (across, down) if across * down <= most else tile_grid(*image.size, size, 1, most)
        canvas = new("RGB", (width := across * size, height := down * size), _WHITE)
        if width / image.width < height / image.height:
            height = int(image.height * (width / image.width))
        else:
            width = int(image.width * (height / image.height))
        canvas.paste(image := scaled(image, width, height, Resampling.BILINEAR))
        return canvas, (round_up(image.width, self.patch), round_up(image.height, self.patch))

    def embedded(self, g: VisionBuilder) -> Tensor:
        """Positions are spread over a crop's patches. One of padding is last, for the squares that lack a patch."""
        bounds = np.arange(1, self.side, dtype=np.float32) / self.side
        shares = (np.arange(count, dtype=np.float32) * np.float32(1 / count) for count in g.grid)
        rows, columns = (np.searchsorted(bounds, own, side="right") for own in shares)
        places = np.append(np.add.outer(rows * self.side, columns), 0)
        white = g.loaded(np.repeat((1 - self.mean) / self.deviation, self.patch**2)[None])
        return g.linear(with_row(g.patches, white), g["v.patch_embd"]) + g.take(g["v.position_embd"].weight, places)

    def qkv(self, g: VisionBuilder, w: Layer, x: Tensor) -> list[Tensor]:
        """Nothing attends to the padding."""
        (q, *others), count = super().qkv(g, w, x), g.patches.shape[0]
        return [q, *(g.take(one.reshape(*x.shape), np.arange(count)).reshape(count, self.n_head, -1) for one in others)]

    def merged(self, g: VisionBuilder) -> Tensor:
        count = g.patches.shape[0]
        rows = np.pad(np.arange(count).reshape(g.grid), [(0, length % 2) for length in g.grid], constant_values=count)
        return g.averaged(self.encoded(g), rows.reshape(-1)[squares(rows.shape, 2)].reshape(-1, 4))

    def tower_weights(self) -> Weights:
        return {name: weight for name, weight in super().tower_weights().items() if name != "v.post_ln"}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        embedding, size = section(section(hf.whole, "embd_layer"), "image_embd_layer"), hf.vision.count("image_size")
        _require_the_published_layout(embedding)
        require_setting(embedding, "image_token_compression_cls", "avg_pool_2d")
        require_setting(Metadata({**hf.vision, **embedding}), "crop_size", size)
        require_setting(hf.vision, "feature_layer", -2)
        colours = Metadata({"image_mean": 0.5, "image_std": 0.5, **hf.preprocessor})
        return super().keys_from_hf(hf._replace(preprocessor=colours)) | {
            "vision.block_count": hf.vision.count("num_hidden_layers") - 1,
            "vision.preproc_max_tiles": hf.preprocessor.count("dynamic_hd", 36),
        }
