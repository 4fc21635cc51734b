"""InternVL 2 to 3.5: InternViT on square tiles and then on the whole, with squares of patches merged."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, PatchConv, Projector, TokenLimits, tile_range
from pyllama.core.vision.scaling import pixels_of, scaled, tile_grid, tiles_of
from pyllama.core.weights import Layer, Matrix, Values, Vector, Weights, row_part
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Shape

_COLOURS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}  # ImageNet's
_AUTHORS_NAMES = {  # for those of transformers' layout
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
    "cls_token": "class_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "position_embeddings": "position_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    "attention.": "attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
}


def _square_side(vision: Metadata, key: str) -> int:
    sides = vision.get(key)
    if isinstance(sides, list) and (len(sides) != 2 or sides[0] != sides[1]):
        raise UnsupportedError(f"{key} is {sides!r:.60}, but only squares are supported")
    return Metadata({key: sides[0] if isinstance(sides, list) else sides}).count(key)


class InternVl(Projector):
    name = "internvl"
    hf_classes = ("InternVLChatModel", "InternVLForConditionalGeneration")
    hf_parts = ("vision_model.", "multi_modal_projector.", "mlp1.")
    hf_defaults = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    hf_defaults |= {"image_size": 448, "patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    exact_gelu = takes_limits = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.merge = self.require_squares(metadata.count("clip.vision.projector.scale_factor", 2))
        self.min_tiles, self.max_tiles = tile_range(metadata, 1, 12)
        # The large encoder has RMS norms, and those have no biases.
        self.centered_norms = "v.blk.0.ln1.bias" in shapes if shapes else not metadata.flag("clip.vision.use_rms_norm")

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        size, side = self.image_size, self.side // self.merge
        most = min(self.max_tiles, max(limits.max_tokens // side**2 - 1, 1)) if limits.max_tokens else self.max_tiles
        across, down = tile_grid(*image.size, size, min(self.min_tiles, most), most)
        tiles = [tile for row in tiles_of(scaled(image, across * size, down * size), size) for tile in row]
        if len(tiles) > 1:
            tiles.append(pixels_of(scaled(image, size, size)))
        return ["<img>", ImageChunk(tuple(tiles), (len(tiles) * side, side)), "</img>"]

    def block(
        self, g: VisionBuilder, w: Layer, x: Tensor, rotation: Tensor | None = None, runs: Array | None = None
    ) -> Tensor:
        q, k, v = self.qkv(g, w, self.norm(x, w.ln1))
        q, k = (
            ops.rms_norm(one.reshape(*x.shape), norm.weight, self.epsilon).reshape(*one.shape) if norm else one
            for one, norm in ((q, w.get("attn_q_norm")), (k, w.get("attn_k_norm")))  # over all the heads at once
        )
        x = x + g.linear(g.attend(q, k, v), w.attn_out) * w.ls1.weight
        return x + self.ffn(g, w, self.norm(x, w.ln2)) * w.ls2.weight

    def forward(self, g: VisionBuilder) -> Tensor:
        x = self.embedded(g)
        for w in g.layers(self.n_layer):
            x = self.block(g, w, x)
        norm = g["mm.model.mlp.0"]
        x = ops.layer_norm(g.merged(g.of_patches(x), self.merge), norm.weight, norm.bias, 1e-5)
        return g.linear(ops.activate(g.linear(x, g["mm.model.mlp.1"]), "gelu_erf"), g["mm.model.mlp.3"])

    def tower_weights(self) -> Weights:
        width, places, hf = self.n_embd, self.side**2 + 1, "vision_model.embeddings"
        return {
            "v.patch_embd": PatchConv(width, 3, self.patch, hf=f"{hf}.patch_embedding", keep_f32=True),
            "v.class_embd": Values((1, 1, width), hf=f"{hf}.class_embedding", hf_suffix=""),
            "v.position_embd.weight": Values((1, places, width), hf=f"{hf}.position_embedding", hf_suffix=""),
        }

    def layer_weights(self, layer: int) -> Weights:
        width, weights = self.n_embd, super().layer_weights(layer)
        for at, part in enumerate("qkv"):
            apart = Matrix(width, width, hf=f"attn.{part}_proj")
            fused = replace(apart, hf="attn.qkv", hf_shape=(3 * width, width), from_hf=row_part(at, 3))
            weights[f"attn_{part}"] = replace(fused, otherwise=apart)
        return weights | {
            **{f"ln{at}": Vector(width, hf=f"norm{at}", bias=self.centered_norms) for at in (1, 2)},
            **{f"ls{at}": Vector(width, hf=f"ls{at}", hf_suffix="") for at in (1, 2)},
            **{f"attn_{part}_norm": Vector(width, hf=f"attn.{part}_norm", optional=True) for part in "qk"},
            "attn_out": Matrix(width, width, hf="attn.proj"),
        }

    def projection_weights(self) -> Weights:
        merged = self.n_embd * self.merge**2
        return {
            "mm.model.mlp.0": Vector(merged, hf="mlp1.0", bias=True),
            "mm.model.mlp.1": Matrix(self.n_out, merged, hf="mlp1.1"),
            "mm.model.mlp.3": Matrix(self.n_out, self.n_out, hf="mlp1.3"),
        }

    def declared_name(self, hf_name: str) -> str | None:
        if not (name := super().declared_name(hf_name)) or name.endswith("mask_token"):
            return None
        return re.sub("|".join(map(re.escape, _AUTHORS_NAMES)), lambda found: _AUTHORS_NAMES[found[0]], name)

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        sides = {key: _square_side(hf.vision, key) for key in ("image_size", "patch_size")}
        usual = {"select_layer": -1, "vision_feature_layer": -1, "ps_version": "v2", "use_thumbnail": True}
        for key, value in (usual | {"projector_hidden_act": "gelu", "force_image_size": sides["image_size"]}).items():
            require_setting(hf.whole, key, value)
        require_setting(hf.whole, "downsample_ratio", 0.5, 0.25, 1)
        least = hf.whole.count("min_dynamic_patch", hf.preprocessor.count("min_patches", 1))
        most = hf.whole.count("max_dynamic_patch", hf.preprocessor.count("max_patches", 12))
        is_tiled = hf.whole.flag("dynamic_image_size", True)
        usual_norm = "rms_norm" if "llm_config" in hf.whole else "layer_norm"
        known = HfConfigs(hf.whole, Metadata({**hf.vision, **sides}), Metadata({**_COLOURS, **hf.preprocessor}))
        return super().keys_from_hf(known) | {
            "vision.projector.scale_factor": round(1 / hf.whole.number("downsample_ratio", 0.5)),
            "vision.preproc_min_tiles": least if is_tiled else 1,
            "vision.preproc_max_tiles": most if is_tiled else 1,
            "vision.use_rms_norm": hf.vision.string("norm_type", usual_norm) == "rms_norm",
        }
