"""The base of every projector module: a vision transformer, and what fits its result to a language model."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk
from pyllama.core.weights import Layer, Matrix, Parameter, TensorSpec, Values, Vector, Weight, Weights
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType, Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Floats, Shape

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SCALED_SIDE = 8192  # pixels; no file's keys may ask for an image to be scaled beyond this
MAX_TILES = 64  # of one image
MAX_TILE_SIDE = 128  # patches, where no table of positions bounds it
MAX_TOKENS = 16384  # of one tile, whatever is asked for: no model was trained on more
_HF_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu": "gelu", "silu": "silu", "quick_gelu": None}
_HF_TOWER = re.compile(r"^(vision_tower\.)+(vision_model\.)?")
_HF_UNUSED = re.compile(r"^vision_model\.head\.|position_ids$")

Rearrangements = Mapping[str, Callable[[Array], Array]]


class TokenLimits(NamedTuple):
    """The fewest and the most tokens for one image. None leaves it to the file."""

    min_tokens: int | None = None
    max_tokens: int | None = None

    def over(self, least: int, most: int) -> tuple[int, int]:
        """These limits, in place of a projector's usual ones. Where they conflict, the maximum holds."""
        most = min(self.max_tokens or max(most, self.min_tokens or 0), MAX_TOKENS)
        return min(self.min_tokens or least, most), most


class HfConfigs(NamedTuple):
    whole: Metadata  # config.json, with the language model's keys over the outer ones
    vision: Metadata  # its vision_config
    preprocessor: Metadata  # of the image processor


@dataclass(eq=False, repr=False)
class PatchConv(Weight):
    """A convolution whose stride is its side. It is loaded as a matrix of (rows, channels * side * side)."""

    rows: int
    channels: int
    side: int

    def _specs(self, name: str, hf_prefix: str) -> list[TensorSpec]:
        weight = self._weight(f"{name}.weight", hf_prefix, (self.rows, self.channels, self.side, self.side), "matrix")
        return [weight, self._bias(name, hf_prefix, (self.rows,), (self.rows,), None)]


def side_of(metadata: Metadata, key: str, default: int | None = None) -> int:
    """A key that counts pixels."""
    if (side := metadata.count(key, default)) > MAX_SCALED_SIDE:
        raise ModelFileError(f"the key {key} is {side}, but can be at most {MAX_SCALED_SIDE}")
    return side


def token_range(metadata: Metadata, side: int, least: int, most: int) -> tuple[int, int]:
    """The fewest and the most tokens of `side` pixels square that a file asks for, or else those given."""
    least, most = (
        max(metadata.count(f"clip.vision.image_{end}_pixels", tokens * side**2) // side**2, 1)
        for end, tokens in (("min", least), ("max", most))
    )
    return least, most


def tile_range(metadata: Metadata, least: int, most: int) -> tuple[int, int]:
    """The fewest and the most tiles that a file asks for, or else those given."""
    least = metadata.count("clip.vision.preproc_min_tiles", least)
    most = metadata.count("clip.vision.preproc_max_tiles", most)
    if not least <= most <= MAX_TILES:
        raise ModelFileError(f"its keys ask for {least} to {most} tiles; the most is {MAX_TILES}")
    return least, most


def extent_of(metadata: Metadata, shapes: Mapping[str, Shape], tensor: str, key: str, axis: int = -2) -> int:
    """A size that llama.cpp's files have only as a tensor's. A conversion has the key clip.vision.KEY for it."""
    if not shapes:
        return metadata.count(f"clip.vision.{key}")
    if tensor not in shapes:
        raise ModelFileError(f"the tensor {tensor} is missing")
    return (1, *shapes[tensor])[axis]


def table_side(metadata: Metadata, shapes: Mapping[str, Shape]) -> int:
    """The side of a square table of positions that is not as large as a tile."""
    return math.isqrt(extent_of(metadata, shapes, "v.position_embd.weight", "position_count"))


def _colours(metadata: Metadata, key: str) -> Floats:
    values = metadata.numbers(key)[:3].astype(np.float32)
    if values.size != 3 or not np.isfinite(values).all() or (key.endswith("std") and not values.all()):
        raise ModelFileError(f"the key {key} must have a usable number for each of red, green and blue")
    return values


def _hf_colours(preprocessor: Metadata, key: str) -> Floats:
    """One number may stand for all three."""
    given = preprocessor.get(key, [])
    listed = given if isinstance(given, list) else [given] * 3
    return np.array([Metadata({key: one}).number(key) for one in listed], np.float32)


class Projector(ABC):
    """The architecture of an image encoder, by default SigLIP's transformer. A subclass tiles images, and projects."""

    name: ClassVar[str]  # clip.projector_type
    hf_classes: ClassVar[tuple[str, ...]] = ()
    hf_parts: ClassVar[tuple[str, ...]]  # how the names of its tensors start in a checkpoint, after any "model."
    hf_tower: ClassVar[str] = "vision_model"
    hf_layers: ClassVar[str] = "encoder.layers"
    hf_ffn: ClassVar[Mapping[str, str]] = {"up": "mlp.fc1", "down": "mlp.fc2"}  # and any gate
    hf_defaults: ClassVar[Mapping[str, Any]] = {}  # for the keys that a vision_config leaves out
    hf_token_rows: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # tensors of the language model's embeddings of tokens
    model_rows: ClassVar[Mapping[str, str]] = {}  # the same, for a token that no file has: the model gives it
    fixed_types: ClassVar[Mapping[str, GgmlType]] = {}  # of the tensors that match a pattern, whatever the recipe
    centered_norms: bool = True
    interleaved_rope: ClassVar[bool] = False
    exact_gelu: ClassVar[bool] = False  # a file does not say which GELU it means
    takes_limits: ClassVar[bool] = False  # whether TokenLimits change anything
    multi_axis: ClassVar[bool] = False  # as its chunks have them
    causal: bool = True

    def __init__(self, metadata: Metadata, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are those of a file's tensors, which say what older files' keys do not. A conversion has none."""
        self.n_embd = metadata.count("clip.vision.embedding_length")
        self.n_head = metadata.count("clip.vision.attention.head_count")
        self.n_layer = metadata.count("clip.vision.block_count")
        widening = shapes.get("v.blk.0.ffn_up.weight")
        self.n_ff = widening[0] if widening else metadata.count("clip.vision.feed_forward_length")
        self.n_out = metadata.integer("clip.vision.projection_dim", 0)  # the width of the embeddings that it gives
        self.epsilon = metadata.number("clip.vision.attention.layer_norm_epsilon")
        self.image_size, self.patch = (side_of(metadata, f"clip.vision.{name}_size") for name in ("image", "patch"))
        self.mean, self.deviation = (_colours(metadata, f"clip.vision.image_{name}") for name in ("mean", "std"))
        named: list[ops.Activation] = ["gelu", "silu"]
        self.activation = next((name for name in named if metadata.flag(f"clip.use_{name}", False)), None)
        if self.exact_gelu and self.activation == "gelu":
            self.activation = "gelu_erf"
        if self.n_embd % self.n_head or self.image_size < self.patch:
            raise ModelFileError("the heads do not divide clip.vision.embedding_length, or a patch exceeds the image")
        if shapes and self.n_layer > len(shapes):
            raise ModelFileError(f"the key clip.vision.block_count is {self.n_layer}, which is more than there are")

    @property
    def side(self) -> int:
        """In patches, of a tile of the usual size."""
        return self.image_size // self.patch

    def require_squares(self, side: int) -> int:
        if self.side % side:
            raise ModelFileError(f"a tile has {self.side} patches a side, which cannot be merged {side} at a time")
        return side

    def require_rope_by_axis(self) -> None:
        if self.n_embd // self.n_head % 4:
            raise ModelFileError(f"RoPE cannot rotate heads of width {self.n_embd // self.n_head} by row and by column")

    @abstractmethod
    def parts(self, image: Image, limits: TokenLimits) -> list[str | ImageChunk]:
        """What stands for an RGB image in a prompt. Special tokens in the text count as such."""

    @abstractmethod
    def forward(self, g: VisionBuilder) -> Tensor:
        """A tile's embeddings."""

    def joined(self, chunk: ImageChunk, tiles: Sequence[Floats], w: Layer) -> Floats:
        """A chunk's embeddings, from those of its tiles."""
        return np.concatenate(tiles)

    def embedded(self, g: VisionBuilder) -> Tensor:
        """The patches, after the class token if there is one."""
        x = g.linear(g.patches, g["v.patch_embd"])
        if first := g.weights.tensor("v.class_embd"):
            x = ops.concat(first.reshape(1, -1), x.reshape(1, -1)).reshape(-1, self.n_embd)
        return x + g["v.position_embd"].weight.reshape(*x.shape)

    def norm(self, x: Tensor, parameter: Parameter, epsilon: float | None = None) -> Tensor:
        if self.centered_norms:
            return ops.layer_norm(x, parameter.weight, parameter.bias, epsilon or self.epsilon)
        return ops.rms_norm(x, parameter.weight, epsilon or self.epsilon)

    def qkv(self, g: VisionBuilder, w: Layer, x: Tensor) -> list[Tensor]:
        """As (tokens, heads, width), from three matrices or from one."""
        if fused := w.get("attn_qkv"):
            both = g.linear(x, fused)
            parts = [ops.columns(both, at * self.n_embd, (at + 1) * self.n_embd) for at in range(3)]
        else:
            parts = [g.linear(x, one) for one in (w.attn_q, w.attn_k, w.attn_v)]
        return [part.reshape(x.shape[0], self.n_head, -1) for part in parts]

    def ffn(self, g: VisionBuilder, w: Layer, x: Tensor) -> Tensor:
        up = g.linear(x, w.ffn_up)
        x, times = (g.linear(x, gate), up) if (gate := w.get("ffn_gate")) else (up, None)
        if self.activation:
            return g.linear(ops.activate(x, self.activation, times), w.ffn_down)
        quick_gelu = ops.activate(ops.affine(x, 1.702), "sigmoid", x)
        return g.linear(quick_gelu * times if times else quick_gelu, w.ffn_down)

    def block(
        self, g: VisionBuilder, w: Layer, x: Tensor, rotation: Tensor | None = None, runs: Array | None = None
    ) -> Tensor:
        """`rotation` is the RoPE of queries and keys, and `runs` are as `g.attend` takes them."""
        q, k, v = self.qkv(g, w, self.norm(x, w.ln1))
        if rotation:
            q, k = (ops.rope(one, rotation, interleaved=self.interleaved_rope) for one in (q, k))
        x = x + g.linear(g.attend(q, k, v, runs), w.attn_out)
        return x + self.ffn(g, w, self.norm(x, w.ln2))

    def encoded(self, g: VisionBuilder) -> Tensor:
        """The transformer's final states, after any last norm."""
        x = self.embedded(g)
        for w in g.layers(self.n_layer):
            x = self.block(g, w, x)
        return self.norm(x, last) if (last := g.weights.get("v.post_ln")) else x

    def tower_weights(self) -> Weights:
        """Those of the transformer outside its layers."""
        hf = f"{self.hf_tower}.embeddings"
        return {
            "v.patch_embd": PatchConv(self.n_embd, 3, self.patch, hf=f"{hf}.patch_embedding", keep_f32=True),
            "v.position_embd.weight": Values((self.side**2, self.n_embd), hf=f"{hf}.position_embedding"),
            "v.post_ln": Vector(self.n_embd, hf=f"{self.hf_tower}.post_layernorm", bias=True),
        }

    def layer_weights(self, layer: int) -> Weights:
        width = self.n_embd
        return {
            "ln1": Vector(width, hf="layer_norm1", bias=True),
            **{f"attn_{part}": Matrix(width, width, hf=f"self_attn.{part}_proj") for part in ("q", "k", "v", "out")},
            "ln2": Vector(width, hf="layer_norm2", bias=True),
            **self.ffn_weights(),
        }

    def ffn_weights(self) -> Weights:
        wide, narrow = (self.n_ff, self.n_embd), (self.n_embd, self.n_ff)
        return {f"ffn_{part}": Matrix(*(narrow if part == "down" else wide), hf=hf) for part, hf in self.hf_ffn.items()}

    @abstractmethod
    def projection_weights(self) -> Weights: ...

    def tensor_specs(self) -> Iterator[TensorSpec]:
        """Every tensor that a file may have."""
        for name, weight in (self.tower_weights() | self.projection_weights()).items():
            yield from weight.tensor_specs("", name, "")
        for layer in range(self.n_layer):
            for name, weight in self.layer_weights(layer).items():
                yield from weight.tensor_specs(f"v.blk.{layer}.", name, f"{self.hf_tower}.{self.hf_layers}.{layer}.")

    def rearrangements(self) -> Rearrangements:
        """For the tensors that a file does not have as the graph needs them."""
        return {}

    def arranged(self, tensor: Tensor) -> Tensor:
        arrange = self.rearrangements().get(tensor.name)
        return constant(arrange(tensor.numpy()), name=tensor.name) if arrange else tensor

    def is_past_the_layers(self, name: str) -> bool:
        """Whether a tensor of a file or a checkpoint is in a layer after those that are run."""
        layer = re.match(r"(?:v\.blk|vision_model\.encoder\.layers)\.([0-9]{1,9})\.", name)
        return layer is not None and int(layer[1]) >= self.n_layer

    def skips(self, tensor: str) -> bool:
        """Whether a file's tensor is left unread, as those of an audio encoder are."""
        return tensor.startswith(("a.", "mm.a."))

    def declared_name(self, hf_name: str) -> str | None:
        """A checkpoint's tensor, under the name that the declarations have for it. None if it is not needed."""
        name = _HF_TOWER.sub("vision_model.", hf_name.removeprefix("model."))
        return name if name.startswith(self.hf_parts) and not _HF_UNUSED.search(name) else None

    @classmethod
    def token_rows_from_hf(cls, config: Metadata) -> Mapping[str, tuple[str | int, ...]]:
        """As `hf_token_rows`. An id stands for a token that the vocabulary may lack."""
        return cls.hf_token_rows

    @classmethod
    def takes(cls, config: Metadata) -> bool:
        """Whether a checkpoint of one of `hf_classes` has this projector, and not another for the same class."""
        return True

    @classmethod
    def shapes_from_hf(cls, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """The shapes of a file's tensors from a checkpoint's, if its config.json does not give the sizes."""
        return {}

    @classmethod
    def keys_from_hf(cls, hf: HfConfigs) -> dict[str, Any]:
        """The GGUF keys, without their leading `clip.`."""
        if (activation := hf.vision.string("hidden_act")) not in _HF_ACTIVATIONS:
            raise UnsupportedError(f"the vision encoder's hidden_act is {activation!r}, which is not supported")
        names = {
            "image_size": "image_size",
            "patch_size": "patch_size",
            "embedding_length": "hidden_size",
            "feed_forward_length": "intermediate_size",
            "block_count": "num_hidden_layers",
            "attention.head_count": "num_attention_heads",
        }
        return {
            **{f"vision.{key}": hf.vision.count(name) for key, name in names.items()},
            **{f"vision.{key}": _hf_colours(hf.preprocessor, key) for key in ("image_mean", "image_std")},
            **({f"use_{_HF_ACTIVATIONS[activation]}": True} if _HF_ACTIVATIONS[activation] else {}),
            "vision.projection_dim": hf.whole.count("hidden_size"),
            "vision.attention.layer_norm_epsilon": hf.vision.number("layer_norm_eps"),
        }
