"""Gemma 4: the whole image in its own shape, scaled up or down to a budget of tokens.

Most models have an encoder of Gemma's blocks, whose squares of patches are averaged. The unified one has no encoder.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from pyllama.core.layers.standard import require_setting
from pyllama.core.positions.rope import hf_rope_parameters, read_base
from pyllama.core.vision.builder import VisionBuilder, channels_first, squares
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, PatchConv, Projector, TokenLimits, extent_of, token_range
from pyllama.core.vision.scaling import pixels_of, scaled
from pyllama.core.weights import Layer, Matrix, Origin, TensorSpec, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape

_TABLE = "v.position_embd.weight"  # by column, and then by row
_USUAL_TOKENS, _MAX_TOKENS = 280, 1120
_CAUSAL_WIDTHS = 1536, 2560  # of E2B and E4B: llama.cpp's files do not say which models read an image causally
_LAYER_NORM_EPSILON = 1e-5
_OF_LAYERS = "attention.head_count", "block_count", "feed_forward_length"


@dataclass(eq=False, repr=False)
class Clipped(Matrix):
    """A matrix that may have bounds for its input and its output."""

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        bounds = (f"{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
        origins = {bound: Origin(f"{hf_prefix}{self.hf}.{bound}", (), np.atleast_1d) for bound in bounds}
        own = [TensorSpec(f"{name}.{bound}", (1,), "vector", False, (origin,)) for bound, origin in origins.items()]
        return super()._specs(name, hf_prefix) + own


def _weight_by_channel(values: Array) -> Array:
    return channels_first(values) if values.ndim == 2 else values  # and not its bias


def _filling(width: int, height: int, side: int, budget: int) -> tuple[int, int]:
    """The rows and columns of the most tokens, up to `budget`, that keep an image's shape."""
    growth = math.sqrt(budget * side**2 / (height * width))
    rows, columns = (min(max(math.floor(growth * length / side), 1), budget) for length in (height, width))
    return rows, columns


class Gemma4Projector(Projector):
    name = "gemma4v"
    hf_classes: ClassVar[tuple[str, ...]] = ("Gemma4ForConditionalGeneration",)
    hf_parts = ("vision_model.", "vision_embedder.", "embed_vision.")
    hf_defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
    hf_defaults |= {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6, "position_embedding_size": 10240}
    hf_defaults |= {"rope_theta": 100.0}
    centered_norms, takes_limits = False, True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.activation = "gelu"  # whatever the first files said
        self.merge = metadata.count("clip.vision.projector.scale_factor", 3, limit=8)
        self.n_places = extent_of(metadata, shapes, _TABLE, "position_count")
        self.n_kv_head = metadata.count("clip.vision.attention.head_count_kv", self.n_head)
        self.base = read_base(metadata, "clip.vision.rope.freq_base", 100.0)
        self.causal = metadata.flag("clip.vision.is_causal", self.name == "gemma4v" and self.n_out in _CAUSAL_WIDTHS)
        _, self.budget = token_range(metadata, self.patch * self.merge, 1, _USUAL_TOKENS)
        self.require_rope_by_axis()
        if self.n_head % self.n_kv_head or self.n_places < self.merge:
            raise ModelFileError("its key heads do not divide its heads, or a token exceeds its table of positions")

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        side, most = self.patch * self.merge, min(limits.max_tokens or _MAX_TOKENS, _MAX_TOKENS)
        for budget in range(min(limits.max_tokens or self.budget, most), most + 1):
            rows, columns = (min(count, self.n_places // self.merge) for count in _filling(*image.size, side, budget))
            if rows * columns >= (limits.min_tokens or 0):
                break
        pixels = pixels_of(scaled(image, columns * side, rows * side))
        return ["<|image>", ImageChunk((pixels,), (rows, columns), causal=self.causal), "<image|>"]

    def placed(self, g: VisionBuilder, x: Tensor) -> Tensor:
        table, (rows, columns) = g.weights.values(_TABLE).reshape(-1, self.n_embd), np.indices(g.grid)
        return x + (g.take(table, columns) + g.take(table, self.n_places + rows))

    def projected(self, g: VisionBuilder, x: Tensor) -> Tensor:
        return g.linear(g.plain_norm(x, self.epsilon), g["mm.input_projection"])

    def _block(self, g: VisionBuilder, w: Layer, x: Tensor, rotations: list[Tensor]) -> Tensor:
        width, normed = self.n_embd // self.n_head, self.norm(x, w.ln1)

        def rotated(heads: Tensor) -> Tensor:
            halves = ops.columns(heads, 0, width // 2), ops.columns(heads, width // 2, width)
            return ops.concat(*map(partial(ops.rope, interleaved=False), halves, rotations))

        q, k, v = (g.linear(normed, one).reshape(x.shape[0], -1, width) for one in (w.attn_q, w.attn_k, w.attn_v))
        q, k = rotated(self.norm(q, w.attn_q_norm)), rotated(self.norm(k, w.attn_k_norm))
        y = g.attend(q, k, g.plain_norm(v, self.epsilon), scale=1.0)
        x = x + self.norm(g.linear(y, w.attn_out), w.attn_post_norm)
        x = x + self.norm(self.ffn(g, w, self.norm(x, w.ln2)), w.ffn_post_norm)
        return ops.affine(x, scale.weight.numpy().item()) if (scale := w.get("out_scale")) else x

    def forward(self, g: VisionBuilder) -> Tensor:
        pairs, (rows, columns) = self.n_embd // self.n_head // 4, np.indices(g.grid).reshape(2, -1, 1)
        rotations = [g.rotation(places * self.base ** (-np.arange(pairs) / pairs)) for places in (columns, rows)]
        x = self.placed(g, g.linear(ops.affine(g.patches, 2, -1), g["v.patch_embd"]))
        for w in g.layers(self.n_layer):
            x = self._block(g, w, x, rotations)
        x = ops.affine(g.averaged(x, squares(g.grid, self.merge).reshape(-1, self.merge**2)), math.sqrt(self.n_embd))
        if (mean := g.weights.tensor("v.std_bias")) and (scale := g.weights.tensor("v.std_scale")):
            x = (x + ops.affine(mean, -1)) * scale
        return self.projected(g, x)

    def tower_weights(self) -> Weights:
        width, hf = self.n_embd, "vision_model.patch_embedder"
        by_pixel: dict[str, Any] = {"hf_shape": (width, 3 * self.patch**2), "from_hf": channels_first}
        return {
            "v.patch_embd": PatchConv(width, 3, self.patch, hf=f"{hf}.input_proj", keep_f32=True, **by_pixel),
            _TABLE: Values((2, self.n_places, width), hf=f"{hf}.position_embedding_table", hf_suffix=""),
            "v.std_bias": Values((width,), hf="vision_model.std_bias", hf_suffix="", optional=True),
            "v.std_scale": Values((width,), hf="vision_model.std_scale", hf_suffix="", optional=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        width, head = self.n_embd, self.n_embd // self.n_head
        return {
            "ln1": Vector(width, hf="input_layernorm"),
            "attn_q": Clipped(width, width, hf="self_attn.q_proj"),
            **{f"attn_{part}": Clipped(self.n_kv_head * head, width, hf=f"self_attn.{part}_proj") for part in "kv"},
            **{f"attn_{part}_norm": Vector(head, hf=f"self_attn.{part}_norm") for part in "qk"},
            "attn_out": Clipped(width, width, hf="self_attn.o_proj"),
            "attn_post_norm": Vector(width, hf="post_attention_layernorm"),
            "ln2": Vector(width, hf="pre_feedforward_layernorm"),
            **{f"ffn_{part}": Clipped(self.n_ff, width, hf=f"mlp.{part}_proj") for part in ("gate", "up")},
            "ffn_down": Clipped(width, self.n_ff, hf="mlp.down_proj"),
            "ffn_post_norm": Vector(width, hf="post_feedforward_layernorm"),
            "out_scale": Vector(1, hf="layer_scalar", hf_suffix="", optional=True),
        }

    def projection_weights(self) -> Weights:
        return {"mm.input_projection": Matrix(self.n_out, self.n_embd, hf="embed_vision.embedding_projection")}

    def declared_name(self, hf_name: str) -> str | None:
        return super().declared_name(hf_name.replace(".linear.weight", ".weight"))

    @classmethod
    def takes(cls, config: Metadata) -> bool:
        return "vision_config" in config

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        heads, merge = hf.vision.count("num_attention_heads"), hf.vision.count("pooling_kernel_size")
        require_setting(hf.vision, "hidden_activation", "gelu_pytorch_tanh")
        require_setting(hf.vision, "head_dim", hf.vision.count("hidden_size") // heads)
        vision = {"image_size": 224, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": hf.vision["rms_norm_eps"]}
        colours = hf.preprocessor if hf.preprocessor.get("do_normalize") else {"image_mean": 0, "image_std": 1}
        area = (merge * hf.vision.count("patch_size")) ** 2
        return super().keys_from_hf(HfConfigs(hf.whole, Metadata({**hf.vision, **vision}), Metadata(colours))) | {
            "vision.projector.scale_factor": merge,
            "vision.position_count": hf.vision.count("position_embedding_size"),
            "vision.attention.head_count_kv": hf.vision.count("num_key_value_heads", heads),
            "vision.rope.freq_base": hf_rope_parameters(hf.vision)[1].number("rope_theta"),
            "vision.image_max_pixels": hf.preprocessor.count("max_soft_tokens", _USUAL_TOKENS) * area,
            "vision.is_causal": hf.whole.get("use_bidirectional_attention") != "vision",
        }


class Gemma4Unified(Gemma4Projector):
    """A token is one large patch, through two matrices."""

    name = "gemma4uv"
    hf_classes = ("Gemma4UnifiedForConditionalGeneration",)
    hf_defaults = Gemma4Projector.hf_defaults | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        unused = {f"clip.vision.{key}": 1 for key in _OF_LAYERS}
        super().__init__(Metadata({**metadata, **unused}), shapes)  # a file has zeros for them
        self.n_layer, self.patch, self.merge, self.centered_norms = 0, self.patch * self.merge, 1, True

    def forward(self, g: VisionBuilder) -> Tensor:
        first, second, third = (g[f"v.patch_norm.{at}"] for at in (1, 2, 3))
        x = g.linear(self.norm(g.patches, first, _LAYER_NORM_EPSILON), g["v.patch_embd"])
        x = self.placed(g, self.norm(x, second, _LAYER_NORM_EPSILON))
        return self.projected(g, self.norm(x, third, _LAYER_NORM_EPSILON))

    def tower_weights(self) -> Weights:
        width, pixels, hf = self.n_embd, 3 * self.patch**2, "vision_embedder"

        def by_axis(table: Array) -> Array:
            return table.swapaxes(0, 1)

        def of_pixels(end: str) -> Values:
            return Values((pixels,), hf=f"{hf}.patch_ln1", hf_suffix=f".{end}", from_hf=channels_first)

        table: dict[str, Any] = {"hf_suffix": "", "hf_shape": (self.n_places, 2, width), "from_hf": by_axis}
        return {
            **{f"v.patch_norm.1.{end}": of_pixels(end) for end in ("weight", "bias")},
            "v.patch_embd": Matrix(width, pixels, hf=f"{hf}.patch_dense", from_hf=_weight_by_channel, keep_f32=True),
            "v.patch_norm.2": Vector(width, hf=f"{hf}.patch_ln2", bias=True),
            _TABLE: Values((2, self.n_places, width), hf=f"{hf}.pos_embedding", **table),
            "v.patch_norm.3": Vector(width, hf=f"{hf}.pos_norm", bias=True),
        }

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        sizes = {"hidden_size": hf.vision["mm_embed_dim"], "position_embedding_size": hf.vision["mm_posemb_size"]}
        whole = Metadata({"use_bidirectional_attention": "vision", **hf.whole})
        keys = super().keys_from_hf(HfConfigs(whole, Metadata({**hf.vision, **sizes}), hf.preprocessor))
        del keys["vision.attention.head_count_kv"], keys["vision.rope.freq_base"]
        return keys | {f"vision.{key}": 0 for key in _OF_LAYERS}
