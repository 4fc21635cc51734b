"""The base of every model module."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pyllama.core.hparams import Hparams
from pyllama.core.layers.attention import Attention
from pyllama.core.layers.mrope import Axes
from pyllama.core.layers.rope import Rope, RopeStyle, read_width, rope_tensors_from_hf
from pyllama.core.layers.standard import require_setting
from pyllama.core.pooling import Pooling
from pyllama.core.weights import FromHf, Layer, Slot, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats, Shape

if TYPE_CHECKING:
    from pyllama.core.builder import GraphBuilder, RowBuilder
    from pyllama.core.hadamard import Rotation

ANY_POSITION = 2**31 - 1  # the limit, unless a table holds the positions
# The parts of a checkpoint that also sees or hears.
_LANGUAGE_PART = re.compile(r"^(model\.)?(language|text)_model\.")
_OTHER_SENSES = re.compile(
    r"(model\.)?(vision_|visual\.|audio_|embed_vision|embed_audio|multi_modal_projector|connector\."
    r"|mm_projector\.|mlp1\.|image_newline)"
)


class Reranker(NamedTuple):
    """Checkpoints that score a document by the odds of their first answer to a prompt."""

    title: str  # part of such a model's name, in lower case
    answers: tuple[str, ...]
    prompt: str  # with {query} and {document}


class Architecture(ABC):
    """A subclass declares its weights and writes one block. This class owns the embedding, the loop and the head."""

    name: ClassVar[str]  # general.architecture
    hf_classes: ClassVar[tuple[str, ...]] = ()
    hf_prefix: ClassVar[str] = "model."  # of the body's tensors; a checkpoint of the bare body has none
    hf_layers: ClassVar[str] = "layers"
    hf_ignored: ClassVar[tuple[str, ...]] = ()  # endings of tensor names that hold no weights
    hf_defaults: ClassVar[Mapping[str, Any]] = {}  # for the keys that a config.json leaves out
    hf_claims_a_tie: ClassVar[bool] = False  # tie_word_embeddings may be set even beside an lm_head of its own
    hf_reranker: ClassVar[Reranker | None] = None
    layer_prefix: ClassVar[str] = "blk"  # of the layers' tensors in a file
    rope_style: RopeStyle | None = None
    rope_axes: Axes | None = None  # if an image's tokens turn by their rows and columns; positions may then skip
    centered_norms: ClassVar[bool] = False  # layer norm rather than RMS norm
    sizes_vary: ClassVar[bool] = False  # heads and feed-forward widths may differ between layers, and be 0
    lean_recipes: ClassVar[bool] = False  # quantization spends fewer extra bits on its layers, and more on its output
    generates: ClassVar[bool] = True  # false for an encoder, which has no logits and keeps nothing between batches
    # As llama.h means them: llama_encode is required only ahead of a decoder, and llama_decode also runs an encoder.
    has_encoder: ClassVar[bool] = False
    has_decoder: ClassVar[bool] = True
    is_diffusion: ClassVar[bool] = False
    encoder: Architecture | None = None  # ahead of a decoder; `hparams` and the layers here are then the decoder's
    decoder_start_token: int = -1
    n_token_types: int = 0  # the kinds of segment that it has embeddings for
    rotations: Mapping[str, Rotation] = {}  # by the name of a rotated weight; the loader sets them

    def __init__(self, metadata: Metadata) -> None:
        self.hparams = Hparams.read(metadata, self.name, self.sizes_vary)
        self.n_embd_inp = self.n_embd_out = self.hparams.n_embd
        self.causal = metadata.flag(f"{self.name}.attention.causal", self.generates)
        pooling = metadata.integer(f"{self.name}.pooling_type", -1)
        if not -1 <= pooling <= max(Pooling):
            raise UnsupportedError(f"{self.name}.pooling_type is {pooling}, which is unknown")
        self.pooling = Pooling(max(pooling, 0))
        self.max_seq_length = metadata.count(f"{self.name}.max_seq_length", ANY_POSITION, most=ANY_POSITION)
        labels = f"{self.name}.classifier.output_labels"
        self.labels = metadata.strings(labels) if labels in metadata else []
        self.n_cls_out = len(self.labels) or 1
        self.classifier_pooling = Pooling.LAST if self.generates else Pooling.CLS  # only that token has seen the text
        if metadata.integer(f"{self.name}.classifier.pooling_type", -1) == Pooling.MEAN:
            self.classifier_pooling = Pooling.MEAN
        kind = "layer_norm" if self.centered_norms else "layer_norm_rms"
        self.norm_epsilon = metadata.number(f"{self.name}.attention.{kind}_epsilon")
        usual_scale = max(self.hparams.head_dim, 1) ** -0.5
        self.attention_scale = metadata.number(f"{self.name}.attention.scale", 0.0) or usual_scale
        self.rope = Rope.read(metadata, self.name, self.hparams) if self.rope_style else None
        self._metadata = metadata

    @property
    def n_positions(self) -> int:
        """Positions must be below this."""
        return ANY_POSITION

    def attention(self, layer: int) -> Attention | None:
        """None for a layer that does not attend, as by default one without key and value heads."""
        return self.full_attention(layer) if self.hparams.of_layer(layer).n_head_kv else None

    def full_attention(self, layer: int) -> Attention:
        """Over all earlier tokens, with the file's sizes."""
        hp = self.hparams.of_layer(layer)
        return Attention(hp.n_head, hp.n_head_kv, hp.head_dim, hp.value_dim, self.attention_scale)

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """By layer, for those that attend."""
        return {layer: own for layer in range(self.hparams.n_layer) if (own := self.attention(layer))}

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

    def layer_rope(self, layer: int, rope: Rope, n_ctx: int) -> Rope | None:
        """How a layer turns its queries and keys. `rope` is the model's, with any settings of the context."""
        return rope.with_long_factors(n_ctx) if self.rope and self.rope.scaling == "longrope" else rope

    def layer_ropes(self, rope: Rope | None, n_ctx: int) -> tuple[Rope | None, ...]:
        ropes = [self.layer_rope(layer, rope, n_ctx) if rope else None for layer in range(self.hparams.n_layer)]
        if (key := f"{self.name}.rope.dimension_count_swa") in self._metadata:
            for layer, attention in self.attentions.items():
                if attention.window and (own := ropes[layer]):
                    ropes[layer] = replace(own, width=read_width(self._metadata, key, own.width))
        return tuple(ropes)

    def check_keys(self) -> None:
        """Refuse a file whose keys give a layer, or the output, another width than the architecture has for it."""
        widths = {"embedding_length_out": self.n_embd_out}
        if windowed := next((own for own in self.attentions.values() if own.window), None):
            widths["attention.key_length_swa"] = windowed.key_width
            widths["attention.value_length_swa"] = windowed.value_width
        for key, width in widths.items():
            require_setting(self._metadata, f"{self.name}.{key}", width, 0)
        self.layer_ropes(self.rope, self.hparams.n_ctx_train)

    def query_scale(self, position: int) -> float:
        """What `GraphBuilder.by_position` multiplies by."""
        return 1.0

    @abstractmethod
    def model_weights(self) -> Weights:
        """Those outside the layers. A file without `output` ties it to `token_embd`."""

    @abstractmethod
    def layer_weights(self, layer: int) -> Weights: ...

    def prediction_weights(self, layer: int) -> Weights:
        """Those of the MTP layer that follows the others, if the architecture can draft with one."""
        return {}

    @abstractmethod
    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor: ...

    @classmethod
    def for_config(cls, config: Metadata) -> type[Architecture]:
        """The architecture that a checkpoint of one of `hf_classes` is converted to."""
        return cls

    @classmethod
    @abstractmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        """The GGUF keys for a config.json, without the architecture's prefix. The tokenizer's have their own."""

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        """Entries for `keys_from_hf` that the names of a checkpoint's tensors decide, whatever config.json says."""
        return {}

    def tensors_from_hf(self, config: Metadata) -> dict[str, Floats]:
        """Tensors that are computed from a config.json, and not found in the checkpoint."""
        return rope_tensors_from_hf(config, self.rope) if self.rope else {}

    def unused_hf_rows(self, config: Metadata) -> dict[str, int]:
        """The tensors that have more rows in the checkpoint, and how many of the first are left out."""
        return {}

    def hf_preparation(self, config: Metadata, tensor: str) -> FromHf | None:
        """What the model's own code does to a matrix before each use, and conversion therefore does once."""
        return None

    def declared_name(self, hf_name: str) -> str | None:
        """A checkpoint's tensor, under the name that the declarations have for it. None if it is not needed."""
        if hf_name.endswith(self.hf_ignored) or _OTHER_SENSES.match(hf_name):
            return None
        return _LANGUAGE_PART.sub(r"\1", hf_name).removeprefix(self.hf_prefix)

    def slots(self) -> Iterator[Slot]:
        """Every tensor that a file of this model may have. Hugging Face names lack `hf_prefix`."""
        for name, weight in self.model_weights().items():
            yield from weight.slots("", name, "")
        for layer in range(self.hparams.n_layer):
            for name, weight in self.layer_weights(layer).items():
                yield from weight.slots(f"{self.layer_prefix}.{layer}.", name, f"{self.hf_layers}.{layer}.")

    def mtp_slots(self) -> Iterator[Slot]:
        """As `slots`, for the first MTP layer."""
        layer = self.hparams.n_layer
        for name, weight in self.prediction_weights(layer).items() if self.hparams.n_mtp_layers else ():
            yield from weight.slots(f"blk.{layer}.", name, f"{self.hf_layers}.{layer}.")

    def skips(self, tensor: str) -> bool:
        """Whether a file's tensor is left unread, as those of MTP layers are."""
        hp = self.hparams
        return tensor.startswith(tuple(f"blk.{hp.n_layer + extra}." for extra in range(hp.n_mtp_layers)))

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.tokens(w.token_embd)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, w.output_norm)

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        """The input of each layer, and then the final state. Only what is asked for is computed."""
        states = [self.embed(g, g.weights)]
        for layer in g.layers():
            states.append(g.steer(self.block(g, layer, states[-1])))
        return [*states[:-1], self.final_norm(g, g.weights, states[-1])]

    def predict(self, g: GraphBuilder, w: Layer, before: Tensor) -> Tensor:
        """An MTP layer's final states, from the batch's tokens and the final states of the tokens `before`."""
        tokens = g.lookup(w.get("nextn.embed_tokens") or g.weights.token_embd, g.inputs.tokens)
        both = ops.concat(g.norm(tokens, w.get("nextn.enorm")), g.norm(before, w.get("nextn.hnorm")))
        x = self.block(g, w, g.linear(both, getattr(w, "nextn.eh_proj")))
        return g.norm(x, w.get("nextn.shared_head_norm") or g.weights.output_norm)

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """The logits, from final states."""
        if not self.generates:
            raise self.cannot_generate()
        return g.linear(x, w.get("output") or w.token_embd)

    def classify(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """The score of each class, from each text's final states as `classifier_pooling` pools them."""
        return g.linear(x, getattr(w, "cls.output"))

    def cannot_generate(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name} is an encoder, which has no logits and cannot generate text; it gives embeddings or ranks"
        )
