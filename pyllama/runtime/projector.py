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
from pyllama.ggml import Backend
from pyllama.ggml.gguf.shards import Shards

log = logging.getLogger(__name__)


def token_limits(image_min_tokens: int, image_max_tokens: int) -> TokenLimits:
    """A count below 1 sets no limit."""
    least, most = integer("image_min_tokens", image_min_tokens), integer("image_max_tokens", image_max_tokens)
    if 0 < most < least:
        raise ArgumentError("image_min_tokens is above image_max_tokens")
    return TokenLimits(*(count if count > 0 else None for count in (least, most)))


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
    cpu: Backend = CpuBackend(threads)
    if offload and (device := next(filterfalse(is_remote, model.placement.devices), None)):
        try:
            own = device.backend()
            return VisionModel(projector, list(own.load(tensors, matrices)), [own, cpu], limits or TokenLimits())
        except OutOfMemoryError as error:
            log.warning("images will be encoded on the CPU, because %s", error)
    return VisionModel(projector, list(cpu.load(tensors, matrices)), [cpu], limits or TokenLimits())
