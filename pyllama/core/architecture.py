"""The base of every model module."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.imatrix import ImatrixSums
from pyllama.core.positions.rope import rope_tensors_from_hf
from pyllama.core.spec import BEFORE_NORM, ModelSpec
from pyllama.core.weights import FromHf, Layer, TensorSpec, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Graph, Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.passes import select_rows
from pyllama.ggml.types import Array, Floats, Shape

# The parts of a checkpoint that also sees or hears.
_LANGUAGE_PART = re.compile(r"^(model\.)?(language|text)_model\.")
_OTHER_SENSES = re.compile(
    r"(model\.)?(vision_|visual\.|audio_|embed_vision|embed_audio|multi_modal_projector|connector\."
    r"|mm_projector\.|merger\.|embed_tokens_extend\.|mlp1\.|image_newline)"
)
# These fit keys and values into an 8-bit float cache, and cancel out of the result.
_CACHE_SCALES = (".attn_k.k_scale", ".attn_v.v_scale")


class Reranker(NamedTuple):
    """Checkpoints that score a document by the probability of their first answer to a prompt."""

    title: str  # part of such a model's name, in lower case
    answers: tuple[str, ...]
    prompt: str  # with {query} and {document}


class Architecture(ModelSpec, ABC):
    """A family of models: its weights, its graph and its conversion. `ModelSpec` has its sizes and each layer's kind.

    A subclass declares its weights and writes one block. This class owns the embedding, the loop and the head.
    """

    hf_classes: ClassVar[tuple[str, ...]] = ()
    hf_prefix: ClassVar[str] = "model."  # of the body's tensors; a checkpoint of the bare body has none
    hf_layers: ClassVar[str] = "layers"
    hf_ignored: ClassVar[tuple[str, ...]] = ()  # endings of tensor names that hold no weights
    hf_defaults: ClassVar[Mapping[str, Any]] = {}  # for the keys that a config.json leaves out
    hf_claims_a_tie: ClassVar[bool] = False  # tie_word_embeddings may be set even beside an lm_head of its own
    hf_reranker: ClassVar[Reranker | None] = None
    lean_recipes: ClassVar[bool] = False  # quantization spends fewer extra bits on its layers, and more on its output
    unquantized: ClassVar[tuple[str, ...]] = ()  # parts of the names of matrices that quantization leaves as they are
    at_least_q8: ClassVar[tuple[str, ...]] = ()  # likewise, of those that a quantization mix gives Q8_0
    # As llama.h means them: llama_encode is required only ahead of a decoder, and llama_decode also runs an encoder.
    has_encoder: ClassVar[bool] = False
    has_decoder: ClassVar[bool] = True
    is_diffusion: ClassVar[bool] = False  # it writes by unmasking: each batch is a whole text, and nothing is kept
    layers_stand_alone: ClassVar[bool] = True  # `block` is all of a layer, so an encoder can pause between them
    classifier: ClassVar[str] = "cls.output"  # the matrix of a file that can rank
    projection: ClassVar[str | None] = None  # a matrix that a file may have, to project its embeddings
    drafts_before_norm: ClassVar[bool] = False  # its MTP layer reads the last layer's output, and not the final state
    encoder: Architecture | None = None  # ahead of a decoder; `hparams` and the layers here are then the decoder's
    decoder_start_token: int = -1

    @property
    def has_memory(self) -> bool:
        """Whether a sequence goes on from one batch to the next."""
        return self.generates and not self.is_diffusion

    @abstractmethod
    def model_weights(self) -> Weights:
        """Declare the weights outside the layers. A file without `output` ties it to `token_embd`."""

    @abstractmethod
    def layer_weights(self, layer: int) -> Weights: ...

    def prediction_weights(self, layer: int) -> Weights:
        """Declare the weights of the MTP layer that follows the others, if the architecture can draft with one."""
        return {}

    @abstractmethod
    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor: ...

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """Keys, without the architecture's prefix, for what only the presence or shape of a file's tensors shows."""
        return {}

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

    @classmethod
    def keys_from_hf_tensors(
        cls, config: Metadata, shapes: Mapping[str, Shape], read: Callable[[str], Array]
    ) -> dict[str, Any]:
        """The GGUF keys, by their whole names, whose values a checkpoint has as tensors."""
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

    def tensor_specs(self) -> Iterator[TensorSpec]:
        """Every tensor that a file of this model may have. Hugging Face names lack `hf_prefix`."""
        for name, weight in self.model_weights().items():
            yield from weight.tensor_specs("", name, "")
        for layer in range(self.n_stored_layers):
            for name, weight in self.layer_weights(layer).items():
                yield from weight.tensor_specs(f"{self.layer_prefix}.{layer}.", name, f"{self.hf_layers}.{layer}.")

    def mtp_tensor_specs(self) -> Iterator[TensorSpec]:
        """As `tensor_specs`, for the first MTP layer."""
        layer = self.hparams.n_layer
        for name, weight in self.prediction_weights(layer).items() if self.hparams.n_mtp_layers else ():
            yield from weight.tensor_specs(f"blk.{layer}.", name, f"{self.hf_layers}.{layer}.")

    def skips(self, tensor: str) -> bool:
        """Whether a file's tensor is left unread, as those of MTP layers are."""
        hp = self.hparams
        mtp_layers = tuple(f"blk.{hp.n_layer + extra}." for extra in range(hp.n_mtp_layers))
        return tensor.startswith(mtp_layers) or tensor.endswith(_CACHE_SCALES)

    def is_inert(self, tensor: str) -> bool:
        """Whether a matrix's bias or scale is one that the model lacks, and that llama.cpp loads but never applies."""
        return False

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return g.tokens(w.token_embd)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, w.output_norm)

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        """The input of each layer, and then the final state. Only what is asked for is computed."""
        states = [self.embed(g, g.weights)]
        for layer in g.layers():
            states.append(g.steer(self.block(g, layer, states[-1])))
        g.kept["before norm"] = states[-1]
        return [*states[:-1], self.final_norm(g, g.weights, states[-1])]

    def graph(self, g: GraphBuilder, imatrix: ImatrixSums | None = None) -> Graph:
        """The graph of a micro-batch. It gives logits, or the hidden states that `g.shape` names."""
        states = self.forward(g) if g.shape.only_layer is None else [self._one_layer(g, g.shape.only_layer)]
        effects = g.cache_writes()
        if g.shape.states:
            return Graph([g.kept["before norm"] if at == BEFORE_NORM else states[at] for at in g.shape.states], effects)
        logits = self.head(g, g.weights, states[-1])
        return select_rows(logits, g.inputs.output_rows, effects + (imatrix.effects(logits) if imatrix else []))

    def _one_layer(self, g: GraphBuilder, layer: int) -> Tensor:
        x = g.inputs.embeddings if layer else self.embed(g, g.weights)
        x = g.steer(self.block(g, next(islice(g.layers(), layer, None)), x))
        return self.final_norm(g, g.weights, x) if layer + 1 == self.hparams.n_layer else x

    def predict(self, g: GraphBuilder, w: Layer, before: Tensor) -> Tensor:
        """An MTP layer's final states, from the batch's tokens and the final states of the tokens `before`."""
        g.kept["before norm"] = x = self.block(g, w, self.mtp_input(g, w, before))
        return g.norm(x, w.get("nextn.shared_head_norm") or w.get("layer_output_norm") or g.weights.output_norm)

    def mtp_input(self, g: GraphBuilder, w: Layer, before: Tensor) -> Tensor:
        tokens = g.lookup(w.get("nextn.embed_tokens") or g.weights.token_embd, g.inputs.tokens)
        both = ops.concat(g.norm(tokens, w.get("nextn.enorm")), g.norm(before, w.get("nextn.hnorm")))
        return g.linear(both, getattr(w, "nextn.eh_proj"))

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
