"""Opens a multimodal projector (mmproj) for a model."""

import logging
from itertools import filterfalse

from pyllama.backends.cpu import CpuBackend
from pyllama.core.devices.placement import is_remote
from pyllama.core.model import Model
from pyllama.core.sampling.base import integer
from pyllama.core.vision.model import VisionModel, read_projector
from pyllama.core.vision.projector import TokenLimits
from pyllama.errors import ArgumentError, OutOfMemoryError
from pyllama.files import StrPath
from pyllama.ggml import Backend, Tensor, constant
from pyllama.ggml.gguf.shards import Shards
from pyllama.ggml.quants import dequantize

log = logging.getLogger(__name__)


def token_limits(image_min_tokens: int, image_max_tokens: int) -> TokenLimits:
    """A count below 1 sets no limit."""
    least, most = integer("image_min_tokens", image_min_tokens), integer("image_max_tokens", image_max_tokens)
    if 0 < most < least:
        raise ArgumentError("image_min_tokens is above image_max_tokens")
    return TokenLimits(*(count if count > 0 else None for count in (least, most)))


def _token_row(model: Model, name: str, text: str) -> Tensor:
    """The language model's embedding of a special token."""
    tokens = model.vocab.encode_fragments(model.vocab.split_special(text, True), False)
    table = model.tensors["token_embd.weight"]
    if len(tokens) != 1 or table.name in model.architecture.rotations:
        raise ArgumentError(f"the projector needs the embedding of the token {text}, which this model does not give")
    size = table.nbytes // table.shape[0]
    return constant(dequantize(table.storage.read(tokens[0] * size, (tokens[0] + 1) * size), table.type), name=name)


def open_projector(
    path: StrPath, model: Model, *, threads: int = 0, offload: bool = True, limits: TokenLimits | None = None
) -> VisionModel:
    """Load the image encoder. With `offload` it goes to the model's first device, if it fits there."""
    from pyllama.models.vision import find_projector  # imports Pillow

    projector, tensors, matrices = read_projector(Shards([path]), find_projector)
    if projector.n_out != model.architecture.n_embd_inp:
        raise ArgumentError(
            f"{path} is the projector of another model: it gives embeddings of width {projector.n_out}, "
            f"and this model takes {model.architecture.n_embd_inp}"
        )
    tensors += [_token_row(model, name, text) for name, text in projector.model_rows.items()]
    cpu: Backend = CpuBackend(threads)
    if offload and (device := next(filterfalse(is_remote, model.placement.devices), None)):
        try:
            own = device.backend()
            return VisionModel(projector, list(own.load(tensors, matrices)), [own, cpu], limits or TokenLimits())
        except OutOfMemoryError as error:
            log.warning("images will be encoded on the CPU, because %s", error)
    return VisionModel(projector, list(cpu.load(tensors, matrices)), [cpu], limits or TokenLimits())
