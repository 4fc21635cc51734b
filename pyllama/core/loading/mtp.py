"""Makes a model of one MTP layer, so that an ordinary context can run it.

Its batches have both tokens and embeddings: each token, and the final state of the one before.
"""

from dataclasses import replace

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.devices.backends import load_at
from pyllama.core.loading.layout import Contents
from pyllama.core.loading.loader import LoadOptions, find_rotations, find_tensors, with_tensor_keys
from pyllama.core.model import Model
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import Backend, Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape


class _OnlyMtpLayer(Architecture):
    """Mixed into an architecture. The first MTP layer keeps its number, and those before it do nothing."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._own = self.hparams.n_layer
        self.hparams = replace(self.hparams, n_layer=self._own + 1, n_mtp_layers=0)

    def attention(self, layer: int) -> AttentionConfig | None:
        return super().attention(layer) if layer == self._own else None

    def states(self, layer: int) -> dict[str, Shape]:
        return super().states(layer) if layer == self._own else {}

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        *_, w = g.layers()
        return [*[g.inputs.embeddings] * self.hparams.n_layer, self.predict(g, w, g.inputs.embeddings)]

    def head(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        own = w.get(f"blk.{self._own}.nextn.shared_head_head")
        return g.linear(x, own) if own else super().head(g, w, x)


def mtp_model(model: Model, backend: Backend, file: Contents | None = None) -> Model:
    """Loads the layer from the model's own file, or from another `file`. The model lends its embeddings and head."""
    kind, name = type(model.architecture), str(file.path) if file else f"this {model.architecture.name} model"
    metadata, tensors = (file.metadata, file.tensors) if file else (model.metadata, model.unread)
    if metadata.string("general.architecture", "") != kind.name:
        raise ArgumentError(f"{name} has no MTP layer for a {kind.name} model: its architecture is another")
    metadata = with_tensor_keys(kind, metadata, tensors) if file else metadata
    source = kind(metadata)
    if not source.hparams.n_mtp_layers or not any(map(source.skips, tensors)):
        raise UnsupportedError(f"{name} has no MTP layers (nextn), so it cannot draft by multi-token prediction")
    if not (specs := list(source.mtp_tensor_specs())):
        raise UnsupportedError(f"drafting with the MTP layers of {kind.name} is not supported")
    if (source.hparams.n_embd, source.hparams.n_vocab) != (model.hparams.n_embd, model.hparams.n_vocab):
        raise ArgumentError(f"{name} is the MTP layer of another model: its width or its vocabulary differs")
    try:
        found, matrices = find_tensors(tensors, specs, LoadOptions())
        rotations = find_rotations(metadata, tensors) if file else model.architecture.rotations
    except ModelFileError as error:
        raise ModelFileError(f"the MTP layer of {name} cannot be used: {error}") from None
    placed = model.placement  # the layer joins the output; of the overrides, those count whose device the model uses
    sites = {tensor: placed.asked.site(tensor.name, placed.layers[-1]) for tensor in found}
    sites = {tensor: site if site in placed.devices else None for tensor, site in sites.items()}
    own = {tensor.name: tensor for tensor in load_at(sites, matrices, backend).values()}
    lent = {key: tensor for key, tensor in model.tensors.items() if not key.startswith("blk.")}
    architecture = type(kind.__name__, (_OnlyMtpLayer, kind), {})(metadata)
    architecture.rotations = {key: one for key, one in model.architecture.rotations.items() if key in lent}
    architecture.rotations |= {key: one for key, one in rotations.items() if key in own}
    return replace(model, loaded_architecture=architecture, tensors=lent | own)
