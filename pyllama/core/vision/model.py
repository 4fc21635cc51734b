"""A loaded projector file, which cuts images into chunks and encodes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pyllama.core.loading.layout import Contents
from pyllama.core.loading.loader import LoadOptions, find_tensors
from pyllama.core.running.lock import ContextLock
from pyllama.core.running.runner import not_finite
from pyllama.core.vision.builder import VisionBuilder
from pyllama.core.vision.chunk import ImageChunk, Pixels
from pyllama.core.vision.projector import Projector, TokenLimits
from pyllama.core.weights import Layer
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError, file_errors
from pyllama.ggml import Backend, BackendScheduler, Graph, Program, Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Floats
from pyllama.lru import LruCache

if TYPE_CHECKING:
    from PIL.Image import Image

_KEPT_PROGRAMS = 2  # each has a cache of its own


def projector_type(metadata: Metadata) -> str:
    if metadata.string("general.architecture", "") != "clip":
        raise ModelFileError("this is not a vision projector (mmproj): its architecture is not clip")
    if not metadata.flag("clip.has_vision_encoder", False):
        raise UnsupportedError("this projector has no vision encoder, and audio is not supported")
    oldest = "mlp" if metadata.flag("clip.has_llava_projector", False) else None
    return metadata.string("clip.vision.projector_type", "") or metadata.string("clip.projector_type", oldest)


def _renamed(tensors: dict[str, Tensor], n_embd: int) -> dict[str, Tensor]:
    """Older converters gave the two feed-forward matrices each other's names."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if down is None or not down.shape[-1] == n_embd != down.shape[0]:
        return tensors
    names = (
        re.sub(r"(?<=\.ffn_)(up|down)", lambda found: "up" if found[1] == "down" else "down", name) for name in tensors
    )
    return {name: replace(tensor, name=name) for name, tensor in zip(names, tensors.values(), strict=True)}


def read_projector(
    file: Contents, find: Callable[[str], type[Projector]]
) -> tuple[Projector, list[Tensor], set[Tensor]]:
    """Read a projector file. Gives the projector, its checked tensors, and the matrices among them."""
    with file_errors(file.path):
        kind = find(projector_type(file.metadata))
        tensors = _renamed(file.tensors, file.metadata.count("clip.vision.embedding_length"))
        projector = kind(file.metadata, {name: tensor.shape for name, tensor in tensors.items()})
        found, matrices = find_tensors(tensors, projector.tensor_specs(), LoadOptions())
        if unknown := sorted(name for name in tensors.keys() - {t.name for t in found} if not projector.skips(name)):
            raise UnsupportedError(f"{kind.name} has no use for {len(unknown)} of the tensors, such as {unknown[0]}")
        flat = {t: projector.arranged(replace(t, shape=(t.shape[0], t.size // t.shape[0]))) for t in matrices}
    return projector, [flat.get(tensor) or projector.arranged(tensor) for tensor in found], set(flat.values())


def _token_count(parts: list[str | ImageChunk]) -> int:
    return sum(part.n_tokens for part in parts if not isinstance(part, str))


class VisionModel:
    """The image encoder: a projector with its weights loaded.

    `backends` are the one that has the weights, and then the CPU's if that is another.
    Any thread may ask for `parts`. Calls of `encode` run one at a time.
    """

    def __init__(
        self, projector: Projector, tensors: list[Tensor], backends: list[Backend], limits: TokenLimits
    ) -> None:
        self.projector, self._limits = projector, limits
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._backend, self._scheduler, self._lock = backends[0], BackendScheduler(backends), ContextLock()
        self._programs: LruCache[tuple[int, int], tuple[Tensor, Program] | None] = LruCache(_KEPT_PROGRAMS)
        self.n_encoded = 0  # chunks

    def parts(self, image: Image) -> list[str | ImageChunk]:
        """The text and chunks that stand for an RGB image in a prompt. Special tokens in the text count as such."""
        parts, (least, most) = self.projector.parts(image, self._limits), self._limits
        count, fault = _token_count(parts), ""
        if most and count > most and not self.projector.takes_limits:
            fault = f"down to --image-max-tokens (image_max_tokens) of {most}"
        elif least and count < least and not self._scales_up(image, least):
            fault = f"up to --image-min-tokens (image_min_tokens) of {least}"
        if fault:
            name = self.projector.name
            raise ArgumentError(f"the image takes {count} tokens, and the projector {name} cannot scale it {fault}")
        return parts

    def _scales_up(self, image: Image, least: int) -> bool:
        """Whether the minimum has an effect by itself. The maximum may still hold an image below it."""
        usual, asked = (_token_count(self.projector.parts(image, one)) for one in (TokenLimits(), TokenLimits(least)))
        return asked >= least or asked > usual

    def encode(self, chunk: ImageChunk) -> Floats:
        """Compute a chunk's embeddings: a read-only row for each token."""
        with self._lock.held():
            tiles = [self._encode_tile(tile) for tile in chunk.tiles]
            self.n_encoded += 1
        embeddings = self.projector.joined(chunk, tiles, Layer(self._tensors))
        if len(embeddings) != chunk.n_tokens:
            raise ArgumentError(f"this chunk of {chunk.n_tokens} tokens was made by another projector")
        if not np.isfinite(embeddings).all():
            raise not_finite("image's embeddings")
        embeddings.flags.writeable = False
        return embeddings

    def _encode_tile(self, pixels: Pixels) -> Floats:
        patch = self.projector.patch
        rows, columns = grid = pixels.shape[0] // patch, pixels.shape[1] // patch
        if not (compiled := self._programs.get(grid)):
            self._programs.put(grid, None)  # frees the oldest before another takes memory
            g = VisionBuilder(self._tensors, self._backend, grid, patch)
            compiled = g.patches, self._scheduler.compile(Graph([self.projector.forward(g)]))
            self._programs.put(grid, compiled)
        patches, program = compiled
        squares = pixels[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
        values = (squares.astype(np.float32) / 255 - self.projector.mean) / self.projector.deviation
        return program.run({patches: values.transpose(0, 2, 4, 1, 3).reshape(patches.shape)})[0]
