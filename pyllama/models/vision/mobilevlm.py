"""MobileVLM: LLaVA 1.5, with convolutions that leave a token for every four patches."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from PIL.Image import Image

from pyllama.core.vision.builder import VisionBuilder, by_tap, squares
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.vision.projector import Rearrangements, TokenLimits
from pyllama.core.weights import Matrix, Values, Vector, Weights
from pyllama.ggml import GgmlType, Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape
from pyllama.models.vision.clip import ClipProjector

_BLOCKS = "mm.model.mb_block.1.block", "mm.model.mb_block.2.block"
_EPSILON = 1e-5


def _hard_sigmoid(x: Tensor) -> Tensor:
    return ops.affine(x, 1 / 6, 0.5, 0, 1)


class MobileVlm(ClipProjector):
    """Two blocks of MobileNet V3, of which the second halves the sides."""

    name = "ldp"
    hf_classes: ClassVar[tuple[str, ...]] = ("MobileLlamaForCausalLM",)
    hf_type: ClassVar[str] = "ldpnet"
    fixed_types = {r"\.(block\.0|peg)\.0\.weight": GgmlType.F16}  # llama.cpp's convolution takes no other
    mlp: ClassVar[tuple[str, str]] = ("mm.model.mlp.1", "mm.model.mlp.3")
    kernels: ClassVar[tuple[str, ...]] = tuple(f"{block}.0.0" for block in _BLOCKS)

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        super().__init__(metadata, shapes)
        self.require_squares(2)
        self.n_out = shapes.get(f"{self.mlp[1]}.weight", (self.n_out,))[0]

    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        return [ImageChunk((self.squared(image),), (self.side // 2, self.side // 2))]

    def widened(self, g: VisionBuilder) -> Tensor:
        return g.linear(ops.activate(g.linear(self.encoded(g), g[self.mlp[0]]), "gelu_erf"), g[self.mlp[1]])

    def _mobile_block(self, g: VisionBuilder, x: Tensor, name: str, stride: int) -> Tensor:
        x = self.norm(g.depthwise(x, g[f"{name}.0.0"].weight, stride, before=1), g[f"{name}.0.1"], _EPSILON)
        x = x * _hard_sigmoid(x)
        squeezed = g.linear(g.averaged(x, np.arange(x.shape[0])[None]), g[f"{name}.1.fc1"])
        shares = _hard_sigmoid(g.linear(ops.activate(squeezed, "relu"), g[f"{name}.1.fc2"]))
        return self.norm(g.linear(x * shares.reshape(-1), g[f"{name}.2.0"]), g[f"{name}.2.1"], _EPSILON)

    def forward(self, g: VisionBuilder) -> Tensor:
        x = self.widened(g)
        return self._mobile_block(g, x + self._mobile_block(g, x, _BLOCKS[0], 1), _BLOCKS[1], 2)

    def convolution_weights(self) -> Weights:
        width, weights = self.n_out, Weights()
        narrow = max((width // 4 + 4) // 8 * 8, 8)  # a quarter, to the nearest eight
        narrow += 8 * (narrow < 0.9 * (width // 4))
        for block in _BLOCKS:
            for name, shape in {"1.fc1": (narrow, width), "1.fc2": (width, narrow), "2.0": (width, width)}.items():
                weights[f"{block}.{name}"] = Matrix(*shape, hf=f"{block}.{name}", hf_shape=(*shape, 1, 1))
            weights |= {f"{block}.{at}.1": Vector(width, hf=f"{block}.{at}.1", bias=True) for at in (0, 2)}
        return weights

    def projection_weights(self) -> Weights:
        width, (first, second) = self.n_out, self.mlp
        return {
            first: Matrix(width, self.n_features, hf=first),
            second: Matrix(width, width, hf=second),
            **{f"{name}.weight": Values((width, 3, 3), hf=name, hf_shape=(width, 1, 3, 3)) for name in self.kernels},
            **self.convolution_weights(),
        }

    def rearrangements(self) -> Rearrangements:
        return {f"{name}.weight": by_tap for name in self.kernels}

    def declared_name(self, hf_name: str) -> str | None:
        """The projector's are declared under their names in a file."""
        name = super().declared_name(hf_name)
        for theirs, own in (("model", "model"), ("mlp.mlp", "model.mlp"), ("peg.peg", "model.peg")):
            name = name and name.replace(f"mm_projector.{theirs}.", f"mm.{own}.")
        return name

    @classmethod
    def takes(cls, config: Metadata) -> bool:
        return config.get("mm_projector_type") == cls.hf_type


class MobileVlm2(MobileVlm):
    """Squares are averaged, and one convolution's result is added."""

    name = "ldpv2"
    hf_classes = MobileVlm.hf_classes
    hf_type = "ldpnetv2"
    mlp = ("mm.model.mlp.0", "mm.model.mlp.2")
    kernels = ("mm.model.peg.0",)

    def forward(self, g: VisionBuilder) -> Tensor:
        x = g.averaged(self.widened(g), squares(g.grid, 2).reshape(-1, 4))
        return x + g.depthwise(x, g[self.kernels[0]].weight) + g.weights.values("mm.model.peg.0.bias")

    def convolution_weights(self) -> Weights:
        return {"mm.model.peg.0.bias": Values((self.n_out,), hf="mm.model.peg.0.bias", hf_suffix="")}
