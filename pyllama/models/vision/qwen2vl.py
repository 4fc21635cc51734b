"""Qwen2-VL and Qwen2.5-VL: the whole image in its own shape, with RoPE by row and column, and squares merged."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, squares
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, PatchConv, Projector, TokenLimits, side_of, token_range
from pyllama.core.vision.scaling import pixels_of, scaled, token_grid
from pyllama.core.weights import Matrix, Origin, Parameter, TensorSpec, Vector, Weights, row_part
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Floats, Shape

_USUAL_TOKENS = 8, 4096  # least and most, as in llama.cpp
_USUAL_WINDOW = 112  # pixels
_ROPE_BASE = 10000.0


def _frame(kernel: Floats, which: int) -> Floats:
    return kernel[:, :, which]


@dataclass(eq=False, repr=False)
class TwoFrames(PatchConv):
    """A convolution over two frames of a film, stored as one kernel for each. An image stands for both frames."""

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        weight, bias = super()._specs(name, hf_prefix)
        whole = self.rows, self.channels, 2, self.side, self.side
        origins = (Origin(weight.origins[0].name, whole, partial(_frame, which=which)) for which in (0, 1))
        frames = zip((weight.name, f"{weight.name}.1"), origins, strict=True)
        return [*(weight._replace(name=own, origins=(origin,)) for own, origin in frames), bias]


class Qwen2VlProjector(Projector):
    name = "qwen2vl_merger"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen2VLForConditionalGeneration", "Qwen2VLModel")
    hf_parts = ("visual.",)
    hf_tower, hf_layers = "visual", "blocks"
    hf_defaults = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "patch_size": 14, "hidden_act": "quick_gelu"}
    hf_merger: ClassVar[tuple[str, str, str]] = ("ln_q", "mlp.0", "mlp.2")
    marks: ClassVar[tuple[str, str]] = ("<|vision_start|>", "<|vision_end|>")
    takes_limits = multi_axis = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = side_of(metadata, "clip.vision.spatial_merge_size", 2)
        self.n_merged, self.n_projected = self.n_embd * self.merge**2, self.n_out
        self.tokens = token_range(metadata, self.patch * self.merge, *_USUAL_TOKENS)
        self.require_rope_by_axis()

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        side = self.patch * self.merge
        rows, columns = token_grid(*image.size, side, *limits.over(*self.tokens))
        pixels = pixels_of(scaled(image, columns * side, rows * side))
        return [self.marks[0], ImageChunk((pixels,), (rows, columns), multi_axis=True), self.marks[1]]

    def embedded(self, g: VisionBuilder) -> Tensor:
        return g.linear(g.patches, g["v.patch_embd"]) + ops.matmul(g.patches, g.weights.values("v.patch_embd.weight.1"))

    def ordered(self, g: VisionBuilder, order: Array) -> tuple[Tensor, Tensor]:
        """The patches' embeddings in that order, and their rotation: half of the pairs by row, and half by column."""
        pairs = self.n_embd // self.n_head // 4
        places = np.stack(np.divmod(order.reshape(-1), g.grid[1]), axis=1)
        angles = places[:, :, None] * _ROPE_BASE ** (-np.arange(pairs) / pairs)
        return g.take(self.embedded(g), order), g.rotation(angles.reshape(len(places), -1))

    def projected(self, g: VisionBuilder, x: Tensor, first: Parameter, second: Parameter) -> Tensor:
        """The patches of a square are neighbours in `x`."""
        return g.linear(ops.activate(g.linear(x.reshape(-1, self.n_merged), first), "gelu_erf"), second)

    def final(self, g: VisionBuilder, x: Tensor) -> Tensor:
        return self.projected(g, self.norm(x, g["v.post_ln"]), g["mm.0"], g["mm.2"])

    def forward(self, g: VisionBuilder) -> Tensor:
        x, rotation = self.ordered(g, squares(g.grid, self.merge))
        for w in g.layers(self.n_layer):
            x = self.block(g, w, x, rotation)
        return self.final(g, x)

    def tower_weights(self) -> Weights:
        return {
            "v.patch_embd": TwoFrames(self.n_embd, 3, self.patch, hf="visual.patch_embed.proj", keep_f32=True),
            "v.post_ln": Vector(self.n_embd, hf=f"visual.merger.{self.hf_merger[0]}", bias=self.centered_norms),
        }

    def layer_weights(self, layer: int) -> Weights:
        width = self.n_embd
        return {
            "ln1": Vector(width, hf="norm1", bias=self.centered_norms),
            **self.qkv_weights(),
            "attn_out": Matrix(width, width, hf="attn.proj"),
            "ln2": Vector(width, hf="norm2", bias=self.centered_norms),
            **self.ffn_weights(),
        }

    def qkv_weights(self) -> Weights:
        whole = Matrix(self.n_embd, self.n_embd, hf="attn.qkv", hf_shape=(3 * self.n_embd, self.n_embd))
        return {f"attn_{part}": replace(whole, from_hf=row_part(at, 3)) for at, part in enumerate("qkv")}

    def projection_weights(self) -> Weights:
        return {
            "mm.0": Matrix(self.n_merged, self.n_merged, hf=f"visual.merger.{self.hf_merger[1]}"),
            "mm.2": Matrix(self.n_projected, self.n_merged, hf=f"visual.merger.{self.hf_merger[2]}"),
        }

    @classmethod
    def sizes_from_hf(cls, vision: Metadata) -> dict[str, Any]:
        """Entries of a vision_config, under the names that other families have for them."""
        width = vision.count("embed_dim")
        return {"hidden_size": width, "intermediate_size": int(width * vision.number("mlp_ratio", 4.0))}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.vision, "temporal_patch_size", 2)
        usual = {"num_hidden_layers": hf.vision.count("depth"), "num_attention_heads": hf.vision.count("num_heads")}
        usual |= {"image_size": 560}  # which llama.cpp requires, and nothing uses
        vision = Metadata({**hf.vision, **usual, "layer_norm_eps": 1e-6, **cls.sizes_from_hf(hf.vision)})
        merge = {"vision.spatial_merge_size": hf.vision.count("spatial_merge_size", 2)}
        return super().keys_from_hf(hf._replace(vision=vision)) | merge


class Qwen25Vl(Qwen2VlProjector):
    """With RMS norms and gates. In most layers a patch sees only its own window of the image."""

    name = "qwen2.5vl_merger"
    hf_classes = ("Qwen2_5_VLForConditionalGeneration",)
    hf_defaults = Qwen2VlProjector.hf_defaults | {"hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu"}
    hf_ffn = {"gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
    centered_norms = False

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.period = metadata.count("clip.vision.n_wa_pattern")  # of the layers that see everything
        self.window = side_of(metadata, "clip.vision.window_size", _USUAL_WINDOW) // (self.patch * self.merge)
        if not self.window:
            raise ModelFileError("the key clip.vision.window_size is less than the side of a token")

    def forward(self, g: VisionBuilder) -> Tensor:
        tokens = squares(g.grid, self.merge)
        rows, columns = np.indices(tokens.shape[:2]).reshape(2, -1) // self.window
        windows = rows * (columns.max() + 1) + columns
        order, runs = np.argsort(windows, kind="stable"), np.bincount(windows) * self.merge**2
        x, rotation = self.ordered(g, tokens.reshape(len(order), -1)[order])
        for number, w in enumerate(g.layers(self.n_layer), start=1):
            x = self.block(g, w, x, rotation, runs if number % self.period else None)
        return g.take(self.final(g, x), np.argsort(order))

    @classmethod
    def sizes_from_hf(cls, vision: Metadata) -> dict[str, Any]:
        return {}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        whole, depth = hf.vision.get("fullatt_block_indexes", [7, 15, 23, 31]), hf.vision.count("depth")
        period = whole[0] + 1 if isinstance(whole, list) and whole and type(whole[0]) is int else 0
        if period < 1 or len(whole) != depth // period or whole != list(range(period - 1, depth, period)):
            raise UnsupportedError(f"fullatt_block_indexes is {whole!r:.60}, but only evenly spaced ones are supported")
        window = hf.vision.count("window_size", _USUAL_WINDOW)
        return super().keys_from_hf(hf) | {"vision.n_wa_pattern": period, "vision.window_size": window}
