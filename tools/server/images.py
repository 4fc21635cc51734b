"""The images of requests: where they may come from, and how much time and memory they may take.

Only the thread of slow_queue.py decodes one, so a single image is ever in memory at its full size.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from pyllama.common.chat.images import ImageSource, Sight
from pyllama.common.generation import Job
from pyllama.common.generation.image_cache import ImageCache, Parts, ScaledImage, pixel_bytes
from pyllama.common.generation.prompt import MediaStart, Prompt
from pyllama.core.vision.chunk import ImageChunk
from pyllama.errors import ArgumentError, field_errors

from .errors import HttpError, Json
from .slow_queue import require_slow_queue

if TYPE_CHECKING:
    from PIL.Image import Image


MAX_IMAGES = 100  # in a request
MAX_PIXELS = 4 * 8192 * 8192  # in all the files of a request, since a small file can take a second to decode
MAX_HELD_BYTES = 1 << 30  # of scaled pixels, for the requests that run or wait
_STAND_IN = ImageChunk((), (1, 1))


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Json]]:
    """The image parts of messages, which need not have been checked, each with its field's path."""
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


class ImageGate:
    """Lets requests' images in: from data URLs, or the files of `folder`, and while the queue has room for them."""

    def __init__(self, cache: ImageCache, folder: Path | None) -> None:
        self.cache, self._folder = cache, folder
        self._held: WeakKeyDictionary[Job, set[ImageChunk]] = WeakKeyDictionary()

    def scaled(self, url: str, client: str) -> ScaledImage:
        require_slow_queue()
        if url[:5].lower() == "file:":
            return ScaledImage.of(self.cache.vision, self._from_folder(url[5:].removeprefix("//")))
        return self.cache.scaled(url, client)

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
        return image_from_file(path, name)

    def admit(self, jobs: Sequence[Job], prompts: Iterable[Prompt]) -> None:
        """Refuse the jobs if waiting jobs hold too many pixels, even though the queue could take more requests."""
        require_slow_queue()
        own = {cell.chunk for prompt in prompts for cell in prompt if isinstance(cell, MediaStart)}
        for job in [job for job in self._held if job.reply.finish_reason or job.is_cancelled]:
            del self._held[job]
        if pixel_bytes(own.union(*self._held.values())) > MAX_HELD_BYTES:
            raise HttpError(503, f"the queue is full: its images can take {MAX_HELD_BYTES >> 20} MiB")
        self._held.update(dict.fromkeys(jobs, own))


class RequestImages(Sight):
    """One request's image loader. With `as_markers`, an image is checked, and is then one marker in the text."""

    def __init__(self, gate: ImageGate, client: str, max_seq_len: int, as_markers: bool = False) -> None:
        super().__init__(gate.cache.vision, max_seq_len, cache=gate.cache)
        self._gate, self._client, self._as_markers = gate, client, as_markers
        self._pixels = self._nbytes = 0

    def all_parts(self, sources: Sequence[ImageSource]) -> list[Parts]:
        from pyllama.core.vision.images import stated_pixels  # imports Pillow

        pixels = self._pixels
        for source in sources:  # before any is decoded
            if (pixels := pixels + stated_pixels(source.url)) > MAX_PIXELS:
                with field_errors(source.where):
                    raise ArgumentError(_too_many_pixels())
        return super().all_parts(sources)

    def parts(self, source: ImageSource) -> Parts:
        with field_errors(source.where):
            scaled = self._gate.scaled(source.url, self._client)
            self._pixels += scaled.pixels
            self._nbytes += scaled.nbytes
            if self._pixels > MAX_PIXELS:
                raise ArgumentError(_too_many_pixels())
            if self._nbytes > MAX_HELD_BYTES:
                raise ArgumentError(f"the images of a request can take {MAX_HELD_BYTES >> 20} MiB once scaled")
        return [_STAND_IN] if self._as_markers else scaled.parts
