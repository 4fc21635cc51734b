"""The images of requests: where they may come from, and how much time and memory they may take.

Only the thread of slow_queue.py decodes one, so a single image is ever in memory at its full size.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from pyllama.common.chat.images import Parts, Sight, Source
from pyllama.common.generation import Job
from pyllama.common.generation.media import ImageCell
from pyllama.core.vision.chunk import ImageChunk
from pyllama.errors import ArgumentError, field_errors

from .errors import HttpError, Json
from .slow_queue import require_slow_queue

if TYPE_CHECKING:
    from PIL.Image import Image

    from pyllama.core.vision.model import VisionModel

MAX_IMAGES = 100  # in a request
MAX_PIXELS = 4 * 8192 * 8192  # in all the files of a request, since a small file can take a second to decode
MAX_HELD_BYTES = 1 << 30  # of scaled pixels, for the requests that run or wait
_KEPT_BYTES = 256 << 20  # of the same, because each turn of a chat brings its images again
_KEPT_IMAGES = 1024
_STAND_IN = ImageChunk((), (1, 1))


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Json]]:
    """Each after its place. The messages need not have been checked."""
    for at, message in enumerate(messages):
        for index, part in enumerate(content if isinstance(content := message.get("content"), list) else ()):
            if isinstance(part, dict) and part.get("type") == "image_url":
                yield f"messages[{at}].content[{index}]", part


def require_few(places: Sequence[str]) -> None:
    if len(places) > MAX_IMAGES:
        with field_errors(places[MAX_IMAGES]):
            raise ArgumentError(f"a request can have {MAX_IMAGES} images, and this has {len(places)}")


def _too_many_pixels() -> str:
    return f"the images of a request can have {MAX_PIXELS:,} pixels in all"


def _nbytes(parts: Iterable[str | ImageChunk]) -> int:
    return sum(tile.nbytes for part in parts if isinstance(part, ImageChunk) for tile in part.tiles)


class Scaled(NamedTuple):
    parts: Parts
    pixels: int  # of the file
    nbytes: int  # of the parts


class Gallery:
    """For all requests. `folder` is resolved, and has the only files that they may name."""

    def __init__(self, vision: VisionModel, folder: Path | None) -> None:
        self.vision, self._folder = vision, folder
        self._kept: dict[tuple[str, bytes], Scaled] = {}  # by client and data URL, the least recently used first
        self._held: WeakKeyDictionary[Job, set[ImageChunk]] = WeakKeyDictionary()

    def scaled(self, url: str, client: str) -> Scaled:
        from pyllama.core.vision.images import image_from_url  # imports Pillow

        require_slow_queue()
        if url[:5].lower() == "file:":
            return self._scale(self._from_folder(url[5:].removeprefix("//")))
        kept, key = self._kept, (client, hashlib.sha256(url.encode()).digest())
        found = kept[key] = kept.pop(key) if key in kept else self._scale(image_from_url(url))
        while len(kept) > _KEPT_IMAGES or sum(one.nbytes for one in kept.values()) > _KEPT_BYTES:
            del kept[next(iter(kept))]
        return found

    def _scale(self, image: Image) -> Scaled:
        parts = self.vision.parts(image)
        return Scaled(parts, image.width * image.height, _nbytes(parts))

    def _from_folder(self, name: str) -> Image:
        """A refusal tells nothing of what is outside the folder, or of where that is."""
        from pyllama.core.vision.images import image_from_file

        if self._folder is None:
            raise ArgumentError("this server reads no files, unless it is started with --media-path; send a data URL")
        spelled = PureWindowsPath(name)  # which takes either slash
        is_plain = len(name) <= 4096 and not (spelled.anchor or ".." in spelled.parts or "\0" in name)
        path = Path(os.path.realpath(self._folder / name)) if is_plain else None
        if not (path and path.is_relative_to(self._folder) and os.path.isfile(path)):
            raise ArgumentError(f"there is no file {name!r:.200} in the folder of --media-path")
        try:
            return image_from_file(path)
        except ArgumentError as error:
            raise ArgumentError(str(error).replace(str(path), name)) from None

    def admit(self, jobs: Sequence[Job], prompts: Iterable[list[int]]) -> None:
        """A job holds its pixels while it waits, so the queue can be full of those before it is of requests."""
        require_slow_queue()
        own = {cell.chunk for prompt in prompts for cell in prompt if isinstance(cell, ImageCell)}
        for job in [job for job in self._held if job.reply.finish_reason or job.is_cancelled]:
            del self._held[job]
        if _nbytes(own.union(*self._held.values())) > MAX_HELD_BYTES:
            raise HttpError(503, f"the queue is full: its images can take {MAX_HELD_BYTES >> 20} MiB")
        self._held.update(dict.fromkeys(jobs, own))


class RequestSight(Sight):
    """For one request. With `as_markers`, an image is checked, and is then one marker in the prompt's text."""

    def __init__(self, gallery: Gallery, client: str, room: int, as_markers: bool = False) -> None:
        super().__init__(gallery.vision, room)
        self._gallery, self._client, self._as_markers = gallery, client, as_markers
        self._pixels = self._nbytes = 0

    def all_parts(self, sources: Sequence[Source]) -> list[Parts]:
        from pyllama.core.vision.images import stated_pixels  # imports Pillow

        pixels = self._pixels
        for source in sources:  # before any is decoded
            if (pixels := pixels + stated_pixels(source.url)) > MAX_PIXELS:
                with field_errors(source.where):
                    raise ArgumentError(_too_many_pixels())
        return super().all_parts(sources)

    def parts(self, source: Source) -> Parts:
        with field_errors(source.where):
            scaled = self._gallery.scaled(source.url, self._client)
            self._pixels += scaled.pixels
            self._nbytes += scaled.nbytes
            if self._pixels > MAX_PIXELS:
                raise ArgumentError(_too_many_pixels())
            if self._nbytes > MAX_HELD_BYTES:
                raise ArgumentError(f"the images of a request can take {MAX_HELD_BYTES >> 20} MiB once scaled")
        return [_STAND_IN] if self._as_markers else scaled.parts
