"""What a model's keys say of it. Caches and graph builders need no more, so they do not import `Architecture`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from pyllama.core.hparams import MAX_LAYERS, Hparams, require_setting
from pyllama.core.pooling import Pooling
from pyllama.core.positions.mrope import MRope
from pyllama.core.positions.rope import RopeConfig, RopeStyle, read_width
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

if TYPE_CHECKING:  # few models need it, so start-up does not import it
    from pyllama.core.hadamard import HadamardRotation

ANY_POSITION = 2**31 - 1  # the limit, unless a table holds the positions
BEFORE_NORM = MAX_LAYERS + 1  # as a depth of hidden states: the last layer's output, ahead of the final norm
_MAX_RATIO = 1 << 14


@dataclass(frozen=True)
class EntryConfig:
    """A cache beside a layer's keys and values, with one entry for each `ratio` tokens."""

    width: int
    ratio: int = 1
    rope: RopeStyle | None = None  # how the layer's RoPE has rotated an entry's leading elements, for the K-shift

    def __post_init__(self) -> None:
        if self.width < 1 or not 1 <= self.ratio <= _MAX_RATIO:
            raise ModelFileError(f"attention cannot keep an entry of width {self.width} for each {self.ratio} tokens")


@dataclass(frozen=True)
class AttentionConfig:
    """What one layer's attention computes, and so what it keeps."""

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int = 0  # if set, a token sees only this many positions, its own among them
    soft_cap: float = 0.0
    source: int | None = None  # an earlier layer whose keys and values it reads, keeping none of its own
    stays_causal: bool = False  # even where the embeddings of an image see each other
    max_alibi_bias: float = 0.0  # if positive, ALiBi: scores fall with distance, by `alibi_slopes`
    is_symmetric: bool = False  # without causal attention, the window reaches as far ahead as behind
    chunked: bool = False  # the window does not slide, but starts anew at each multiple of its size
    sparse: bool = False  # the layer calls `attend_sparse`, so its keys lie in rows, as values do
    shares_kv: bool = False  # in a sparse layer: the keys are also the values, and are kept once
    indexer: EntryConfig | None = None  # the keys by which an indexer chooses cells or compressed entries
    compressed: EntryConfig | None = None  # entries that are both keys and values, and are seen beside the window
    entry_source: int | None = None  # an earlier layer whose entries it reads, keeping none of its own

    @property
    def entries(self) -> dict[str, EntryConfig]:
        """Those that it keeps, by name."""
        return {name: own for name, own in (("indexer", self.indexer), ("compressed", self.compressed)) if own}

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads < 1 or self.heads % self.kv_heads:
            raise ModelFileError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key and value heads evenly"
            )
        if self.window < 0 or self.soft_cap < 0:
            raise ModelFileError(f"attention cannot have a window of {self.window} and a soft cap of {self.soft_cap}")


class ModelSpec:
    """A model's sizes, and each layer's attention, RoPE and recurrent states: `Architecture` without its graph."""

    name: ClassVar[str]  # general.architecture
    layer_prefix: ClassVar[str] = "blk"  # of the layers' tensors in a file
    rope_style: RopeStyle | None = None
    mrope: MRope | None = None  # if RoPE also takes an image's rows and columns; positions may then skip
    cross_layers: frozenset[int] = frozenset()  # they attend to images and not to text: see memory/image_cells.py
    centered_norms: bool = False  # layer norm rather than RMS norm
    learned_positions: ClassVar[bool] = False  # a table has an embedding for each position
    sizes_vary: ClassVar[bool] = False  # heads and feed-forward widths may differ between layers, and be 0
    generates: bool = True  # false for an encoder, which has no logits and keeps nothing between batches
    n_token_types: int = 0  # the kinds of segment that it has embeddings for
    rotations: Mapping[str, "HadamardRotation"] = {}  # by the name of a rotated weight; the loader sets them

    def __init__(self, metadata: Metadata) -> None:
        self.hparams = Hparams.read(metadata, self.name, self.sizes_vary)
        self.n_positions = self.hparams.n_ctx_train if self.learned_positions else ANY_POSITION  # all are below it
        self.n_embd_inp = self.n_embd_out = self.hparams.n_embd
        self.causal = metadata.flag(f"{self.name}.attention.causal", self.generates)
        pooling = metadata.integer(f"{self.name}.pooling_type", -1)
        pooling = -1 if pooling == 2**32 - 1 else pooling  # llama.cpp's model saver writes it unsigned
        if not -1 <= pooling <= max(Pooling):
            raise UnsupportedError(f"{self.name}.pooling_type is {pooling}, which is unknown")
        self.pooling = Pooling(max(pooling, 0))
        self.max_seq_length = metadata.count(f"{self.name}.max_seq_length", ANY_POSITION, limit=ANY_POSITION)
        labels = f"{self.name}.classifier.output_labels"
        self.labels = metadata.strings(labels) if labels in metadata else []
        self.n_cls_out = len(self.labels) or 1
        self.classifier_pooling = Pooling.LAST if self.generates else Pooling.CLS  # only that token has seen the text
        if metadata.integer(f"{self.name}.classifier.pooling_type", -1) == Pooling.MEAN:
            self.classifier_pooling = Pooling.MEAN
        kind = "layer_norm" if self.centered_norms else "layer_norm_rms"
        self.norm_epsilon = metadata.number(key := f"{self.name}.attention.{kind}_epsilon")
        if self.norm_epsilon < 0:
            raise ModelFileError(f"the key {key} must not be negative, but is {self.norm_epsilon:g}")
        usual_scale = max(self.hparams.head_dim, 1) ** -0.5
        self.attention_scale = metadata.number(f"{self.name}.attention.scale", 0.0) or usual_scale
        self.rope = RopeConfig.read(metadata, self.name, self.hparams) if self.rope_style else None
        self._metadata = metadata

    def attention(self, layer: int) -> AttentionConfig | None:
        """None for a layer that does not attend, as by default one without key and value heads."""
        return self.full_attention(layer) if self.hparams.of_layer(layer).n_head_kv else None

    def full_attention(self, layer: int) -> AttentionConfig:
        """Over all earlier tokens, with the file's sizes."""
        hp = self.hparams.of_layer(layer)
        return AttentionConfig(hp.n_head, hp.n_head_kv, hp.head_dim, hp.value_dim, self.attention_scale)

    @cached_property
    def attentions(self) -> dict[int, AttentionConfig]:
        """By layer, for those that attend."""
        return {layer: own for layer in range(self.hparams.n_layer) if (own := self.attention(layer))}

    def stored_layer(self, layer: int) -> int:
        """The block of the file whose weights a layer uses. A looped model runs a block several times."""
        return layer

    @property
    def n_stored_layers(self) -> int:
        return 1 + max(map(self.stored_layer, range(self.hparams.n_layer)))

    def states(self, layer: int) -> dict[str, Shape]:
        """The float32 states that a layer carries from token to token, for one sequence. They start as zeros."""
        return {}

    @cached_property
    def state_shapes(self) -> dict[tuple[int, str], Shape]:
        """By layer and name."""
        layers = range(self.hparams.n_layer)
        return {(layer, name): shape for layer in layers for name, shape in self.states(layer).items()}

    @property
    def is_recurrent(self) -> bool:
        return bool(self.state_shapes) and not self.attentions

    @property
    def is_hybrid(self) -> bool:
        return bool(self.state_shapes and self.attentions)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        """A layer's RoPE, if it has any. `rope` is the model's, with any settings of the context."""
        return rope.with_long_factors(n_ctx) if self.rope and self.rope.scaling == "longrope" else rope

    def layer_ropes(self, rope: RopeConfig | None, n_ctx: int) -> tuple[RopeConfig | None, ...]:
        ropes = [self.layer_rope(layer, rope, n_ctx) if rope else None for layer in range(self.hparams.n_layer)]
        if (key := f"{self.name}.rope.dimension_count_swa") in self._metadata:
            for layer, attention in self.attentions.items():
                if attention.window and (own := ropes[layer]):
                    ropes[layer] = replace(own, width=read_width(self._metadata, key, own.width))
        return tuple(ropes)

    def check_keys(self) -> None:
        """Refuse a file whose keys give a layer another width than the architecture has for it."""
        widths = {}
        if windowed := next((own for own in self.attentions.values() if own.window), None):
            widths["attention.key_length_swa"] = windowed.key_width
            widths["attention.value_length_swa"] = windowed.value_width
        for key, width in widths.items():
            require_setting(self._metadata, f"{self.name}.{key}", width, 0)
        self.layer_ropes(self.rope, self.hparams.n_ctx_train)

    def query_scale(self, position: int) -> float:
        """What `GraphBuilder.by_position` multiplies by."""
        return 1.0
