"""Gemma 3n: MobileNet V5 on the whole, stretched to a square. The shapes of its tensors say what its blocks are.

The token that ends an image has its embedding here, and not in the language model, so it is the chunk's last.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from PIL.Image import Image, Resampling

from pyllama.core.layers.classic import section
from pyllama.core.layers.standard import require_setting
from pyllama.core.vision.builder import VisionBuilder, by_tap, channels_last, squares, with_row
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import HfConfigs, PatchConv, Projector, Rearrangements, TokenLimits
from pyllama.core.vision.scaling import pixels_of, scaled
from pyllama.core.weights import Layer, Matrix, Table, TensorSpec, Values, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import GgmlType, Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape, ceil_div

_STAGES = 4  # each halves the sides, as the stem does
_SIDE = 16  # of the tokens
_MAX_SIZE = 2048  # pixels
_OPENINGS = "conv_exp", "attn.query.proj", "pw_exp.conv"  # of the three kinds of block
_HF_NAMES = {
    "vision_tower.timm_model.blocks.": "v.blk.",
    "vision_tower.timm_model.": "v.",
    "embed_vision.embedding_projection.": "mm.input_projection.",
    "embed_vision.soft_embedding_norm.": "mm.soft_emb_norm.",
    "embed_vision.hard_embedding_norm.": "mm.hard_emb_norm.",
    "embed_vision.embedding.": "mm.embedding.",
}


def _own_name(hf_name: str) -> str | None:
    name = hf_name.removeprefix("model.")
    return next((own + name.removeprefix(theirs) for theirs, own in _HF_NAMES.items() if name.startswith(theirs)), None)


class _Declarations:
    """Follows the channels through the layers, and declares each under its name in a file."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self.weights, self.rearrangements = shapes, Weights(), dict[str, Any]()

    def conv(self, name: str, width: int, norm: str = "", rows: int = 0, size: int = 1) -> int:
        """Gives the channels that come out, which are the file's unless `rows` are required."""
        if (shape := self.shapes.get(f"{name}.weight")) is None:
            raise ModelFileError(f"the tensor {name}.weight is missing")
        self.weights[name] = PatchConv(rows := rows or shape[0], width, size, hf=name)
        if size > 1:
            self.rearrangements[f"{name}.weight"] = partial(channels_last, channels=width)
        return self.norm(norm, rows) if norm else rows

    def norm(self, name: str, width: int) -> int:
        self.weights[name] = Vector(width, hf=name)
        return width

    def depthwise(self, name: str, width: int, norm: str) -> bool:
        if shape := self.shapes.get(f"{name}.weight"):
            self.weights[f"{name}.weight"] = Values((width, 1, shape[-1], shape[-1]), hf=name)
            self.rearrangements[f"{name}.weight"] = by_tap
            self.norm(norm, width)
        return bool(shape)

    def by_channel(self, name: str, width: int) -> None:
        """llama.cpp needs a number for each channel in four axes, but not every converter wrote them."""
        if name in self.shapes:
            shape = (width,) if len(self.shapes[name]) == 1 else (1, width, 1, 1)
            self.weights[name] = Values(shape, hf=name, hf_suffix="", hf_shape=(width,), from_hf=np.ravel)
            self.rearrangements[name] = np.ravel

    def block(self, name: str, width: int, is_first: bool) -> int:
        if f"{name}.conv_exp.weight" in self.shapes:
            inner = self.conv(f"{name}.conv_exp", width, f"{name}.bn1", size=3)
            return self.conv(f"{name}.conv_pwl", inner, f"{name}.bn2")
        if f"{name}.attn.query.proj.weight" in self.shapes:
            halves = False
            keys, values = (
                self.depthwise(f"{name}.attn.{part}.down_conv", width, f"{name}.attn.{part}.norm")
                for part in ("key", "value")
            )
            head = self.conv(f"{name}.attn.value.proj", width, rows=self.conv(f"{name}.attn.key.proj", width))
            heads = self.conv(f"{name}.attn.query.proj", self.norm(f"{name}.norm", width))
            self.conv(f"{name}.attn.output.proj", heads, rows=width)
            if heads % head or keys != values:
                raise ModelFileError(f"the queries, keys and values of {name} do not fit each other")
        else:
            self.depthwise(f"{name}.dw_start.conv", width, f"{name}.dw_start.bn")
            inner = self.conv(f"{name}.pw_exp.conv", width, f"{name}.pw_exp.bn")
            halves = self.depthwise(f"{name}.dw_mid.conv", inner, f"{name}.dw_mid.bn")
            width = self.conv(f"{name}.pw_proj.conv", inner, f"{name}.pw_proj.bn")
        if is_first and not halves:
            raise ModelFileError(f"{name} begins a stage, but has no convolution to halve its sides")
        self.by_channel(f"{name}.layer_scale.gamma", width)
        return width


def _blocks(shapes: Mapping[str, Shape], stage: int) -> list[str]:
    names = (f"v.blk.{stage}.{at}" for at in count())
    found = list(takewhile(lambda name: any(f"{name}.{one}.weight" in shapes for one in _OPENINGS), names))
    if not found:
        raise ModelFileError(f"it has no tensors v.blk.{stage}.0, of the first block of a stage")
    return found


class Gemma3nProjector(Projector):
    name = "gemma3nv"
    hf_classes = ("Gemma3nForConditionalGeneration",)
    hf_defaults = {"hidden_size": 2048, "rms_norm_eps": 1e-6, "vocab_offset": 262144}
    fixed_types = {r"conv_stem|dw_\w+\.conv|down_conv": GgmlType.F32}
    centered_norms = False

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(Metadata({**metadata, "clip.vision.block_count": 1}), shapes)  # the key counts nothing
        self.patch, self.stages = 1, [_blocks(shapes, stage) for stage in range(_STAGES)]
        self.fused_side = ceil_div(self.image_size, 2**_STAGES)  # of the last stage but one
        if self.image_size > _MAX_SIZE or self.fused_side % min(self.fused_side, _SIDE):
            raise ModelFileError(f"clip.vision.image_size is {self.image_size}, which cannot be pooled to its tokens")
        self._declared = own = _Declarations(shapes)
        widths = [own.conv("v.conv_stem.conv", 3, "v.conv_stem.bn", size=3)]
        for blocks in self.stages:
            widths.append(widths[-1])
            for name in blocks:
                widths[-1] = own.block(name, widths[-1], name == blocks[0])
        inner = own.conv("v.msfa.ffn.pw_exp.conv", sum(widths[-2:]), "v.msfa.ffn.pw_exp.bn")
        own.norm("v.msfa.norm", own.conv("v.msfa.ffn.pw_proj.conv", inner, "v.msfa.ffn.pw_proj.bn", self.n_embd))
        own.by_channel("v.conv_stem.conv.bias", widths[0])
        self.n_marks = shapes.get("mm.embedding.weight", (0,))[0]

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        pixels = pixels_of(scaled(image, self.image_size, self.image_size, Resampling.BILINEAR))
        chunk = ImageChunk((pixels,), (1, min(self.fused_side, _SIDE) ** 2 + bool(self.n_marks)))
        return ["\n\n<start_of_image>", chunk, "\n\n" if self.n_marks else "<end_of_image>\n\n"]

    def _depthwise(self, g: VisionBuilder, w: Layer, x: Tensor, name: str, norm: str, stride: int = 1) -> Tensor:
        kernel = w.get(name)
        return self.norm(g.depthwise(x, kernel.weight, stride), getattr(w, norm)) if kernel else x

    def _inverted(self, g: VisionBuilder, w: Layer, x: Tensor, stride: int) -> Tensor:
        x = self._depthwise(g, w, x, "dw_start.conv", "dw_start.bn")
        x = ops.activate(self.norm(g.linear(x, getattr(w, "pw_exp.conv")), getattr(w, "pw_exp.bn")), "gelu")
        if w.get("dw_mid.conv"):
            x = ops.activate(self._depthwise(g, w, x, "dw_mid.conv", "dw_mid.bn", stride), "gelu")
        return self.norm(g.linear(x, getattr(w, "pw_proj.conv")), getattr(w, "pw_proj.bn"))

    def _attention(self, g: VisionBuilder, w: Layer, x: Tensor) -> Tensor:
        """All heads share their keys and values, which may be for every other row and column."""
        k, v = (
            g.linear(self._depthwise(g, w, x, f"{part}.down_conv", f"{part}.norm", 2), getattr(w, f"{part}.proj"))
            for part in ("key", "value")
        )
        q, k, v = (one.reshape(one.shape[0], -1, k.shape[1]) for one in (g.linear(x, getattr(w, "query.proj")), k, v))
        return g.linear(g.attend(q, k, v), getattr(w, "output.proj"))

    def _block(self, g: VisionBuilder, name: str, x: Tensor, stride: int) -> Tensor:
        w = g.under(name)
        if kernel := w.get("conv_exp"):
            y = ops.activate(self.norm(g.convolved(x, kernel, stride), w.bn1), "gelu")
            y = self.norm(g.linear(y, w.conv_pwl), w.bn2)
        elif norm := w.get("norm"):
            y = self._attention(g, g.under(f"{name}.attn"), self.norm(x, norm))
        else:
            y = self._inverted(g, w, x, stride)
        y = y * scale if (scale := w.tensor("layer_scale.gamma")) else y
        return x + y if stride == 1 and x.shape == y.shape else y

    def _fused(self, g: VisionBuilder, fine: Tensor, coarse: Tensor) -> Tensor:
        """The last two stages side by side, mixed, and averaged down to the tokens."""
        side, half = self.fused_side, math.isqrt(coarse.shape[0])
        nearest, merge = np.arange(side) * half // side, max(side // _SIDE, 1)
        x = ops.concat(fine, g.take(coarse, np.add.outer(nearest * half, nearest)))
        x = self._inverted(g, g.under("v.msfa.ffn"), x, 1)
        return self.norm(g.averaged(x, squares((side, side), merge).reshape(-1, merge**2)), g["v.msfa.norm"])

    def forward(self, g: VisionBuilder) -> Tensor:
        states = [
            ops.activate(self.norm(g.convolved(g.patches, g["v.conv_stem.conv"], 2), g["v.conv_stem.bn"]), "gelu")
        ]
        for blocks in self.stages:
            states.append(states[-1])
            for name in blocks:
                states[-1] = self._block(g, name, states[-1], 2 if name == blocks[0] else 1)
        x = self.norm(ops.affine(self._fused(g, *states[-2:]), math.sqrt(self.n_embd)), g["mm.soft_emb_norm"])
        if self.n_marks:
            end = self.norm(g.take(g["mm.embedding"].weight, np.zeros(1)), g["mm.hard_emb_norm"])
            x = with_row(x, end)
        return g.plain_norm(g.linear(x, g["mm.input_projection"]), self.epsilon)

    def projection_weights(self) -> Weights:
        weights: Weights = {
            "mm.soft_emb_norm": Vector(self.n_embd),
            "mm.input_projection": Matrix(self.n_out, self.n_embd),
        }
        if self.n_marks:
            weights |= {"mm.embedding": Table(self.n_marks, self.n_embd), "mm.hard_emb_norm": Vector(self.n_embd)}
        return {name: replace(weight, hf=name) for name, weight in weights.items()}

    def tensor_specs(self) -> Iterator[TensorSpec]:
        weights = self._declared.weights | self.projection_weights()
        specs = (spec for name, weight in weights.items() for spec in weight.tensor_specs("", name, ""))
        return iter({spec.name: spec for spec in specs}.values())  # the stem's bias is the one declared last

    def rearrangements(self) -> Rearrangements:
        return self._declared.rearrangements

    def declared_name(self, hf_name: str) -> str | None:
        return _own_name(hf_name)

    @classmethod
    def shapes_from_hf(cls, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        own = {name: shape for theirs, shape in shapes.items() if (name := _own_name(theirs))}
        return own | {name: (1, *own[name], 1, 1) for name in own if name.endswith((".gamma", "stem.conv.bias"))}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        require_setting(hf.vision, "architecture", "mobilenetv5_300m_enc")
        require_setting(hf.whole, "eoi_token_id", hf.vision["vocab_offset"])
        size = section(hf.preprocessor, "size").count("height", 768)
        # Those that llama.cpp's converter writes. It takes the number of tokens from the first two.
        sizes = {"image_size": size, "patch_size": max(size // hf.whole.count("vision_soft_tokens_per_image", 256), 1)}
        sizes |= {"intermediate_size": 8192, "num_hidden_layers": 128, "num_attention_heads": 8}
        vision = {**hf.vision, **sizes, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": hf.vision["rms_norm_eps"]}
        return super().keys_from_hf(HfConfigs(hf.whole, Metadata(vision), Metadata({"image_mean": 0, "image_std": 1})))
