"""The image cache, which saves decoding, scaling and encoding the images that each turn of a chat brings again."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pyllama.ggml.types import Floats
from pyllama.lru import LruCache

if TYPE_CHECKING:
    from PIL.Image import Image

    from pyllama.core.vision.chunk import ImageChunk
    from pyllama.core.vision.model import VisionModel

T = TypeVar("T")
Parts = Sequence["str | ImageChunk"]  # what stands for an image in a prompt

MAX_BYTES = 384 << 20
MAX_ENTRIES = 4096


def pixel_bytes(parts: Iterable[str | ImageChunk]) -> int:
    return sum(tile.nbytes for part in parts if not isinstance(part, str) for tile in part.tiles)


class ScaledImage(NamedTuple):
    parts: Parts
    pixels: int  # of the file
    nbytes: int  # of the parts

    @classmethod
    def of(cls, vision: VisionModel, image: Image) -> ScaledImage:
        return cls(parts := vision.parts(image), image.width * image.height, pixel_bytes(parts))


class ImageCache:
    """One projector's latest scaled images and embeddings. An owner is served only its own. Threads may share it."""

    def __init__(self, vision: VisionModel) -> None:
        self.vision, self._lock = vision, threading.Lock()
        self._kept: LruCache[tuple[str, str, bytes], Any] = LruCache(
            MAX_ENTRIES, max_size=MAX_BYTES, size_of=lambda value: value.nbytes
        )

    def scaled(self, data_url: str, owner: str = "", decoded: Image | None = None) -> ScaledImage:
        """The image of a data URL, scaled and cut for the projector. A caller that has `decoded` it gives that too."""
        from pyllama.core.vision.images import image_from_url  # imports Pillow

        key = "scaled", owner, hashlib.sha256(data_url.encode()).digest()
        return self._get(key, lambda: ScaledImage.of(self.vision, decoded or image_from_url(data_url)))

    def embeddings(self, chunk: ImageChunk, owner: str, reuses: bool) -> Floats:
        """Encode a chunk, unless that was done lately and the owner `reuses` caches."""
        return self._get(("embeddings", owner, chunk.digest), lambda: self.vision.encode(chunk), reuses)

    def _get(self, key: tuple[str, str, bytes], make: Callable[[], T], reuses: bool = True) -> T:
        with self._lock:
            value: T | None = self._kept.get(key) if reuses else None
        if value is None:
            value = make()  # unlocked, or the engine would wait for a request's decoding
            with self._lock:
                self._kept.put(key, value)
        return value
