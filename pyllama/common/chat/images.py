"""Carries a chat's images through its template.

In a message's text an image is a mark, which no caller can spell. A template that knows images gets them as parts,
and is changed to write a mark in place of its own placeholder. The projector's text and chunks then replace each mark.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from pyllama.common.generation.image_cache import ImageCache, Parts
from pyllama.common.generation.prompt import MARKER
from pyllama.errors import ArgumentError, ContextFullError, FieldError, TemplateError, field_errors

if TYPE_CHECKING:
    from PIL.Image import Image

    from pyllama.core.tokenizer.vocab import Fragment
    from pyllama.core.vision.chunk import ImageChunk
    from pyllama.core.vision.model import VisionModel


MAX_IMAGES = 4096
_PLANE = 0x100000  # of private use, so that no token holds any of a mark
_SECRET = "".join(chr(_PLANE + 0x8000 + byte) for byte in os.urandom(12))
_MARK = re.compile(f"{_SECRET}(.)")
UNNUMBERED = _SECRET + chr(_PLANE + MAX_IMAGES)  # what a template writes
PLACEHOLDERS = (  # as templates have them
    "<|vision_start|><|image_pad|><|vision_end|>",  # Qwen
    "<|begin_of_image|><|image|><|end_of_image|>",  # GLM
    "<start_of_image>",  # Gemma 3
    "<image_soft_token>",  # Gemma 3n
    "<|image|>",  # Gemma 4 and Llama
    "<|image_pad|>",  # MiniCPM-V
    "[IMG]",  # Mistral
    "<IMG_CONTEXT>",  # InternVL
    "<image>",  # SmolVLM, LLaVA and LFM2
)


class ImageSource(NamedTuple):
    url: str
    where: str  # in the request


def mark(number: int) -> str:
    if number >= MAX_IMAGES:
        raise ArgumentError(f"a chat can have at most {MAX_IMAGES} images")
    return _SECRET + chr(_PLANE + number)


def has_marks(text: str) -> bool:
    return _SECRET in text


def as_parts(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """A message's content as transformers gives it to templates, and the marks that it had."""
    pieces = _MARK.split(text)
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": one} for at, one in enumerate(pieces) if one]
    return parts, [_SECRET + number for number in pieces[1::2]]


def numbered(text: str, marks: list[str]) -> str:
    """What a template wrote, with these marks in place of its own."""
    first, *rest = text.split(UNNUMBERED)
    if len(rest) != len(marks):
        raise TemplateError(f"the chat template shows {len(rest)} of the user's {len(marks)} images")
    return first + "".join(one + following for one, following in zip(marks, rest, strict=True))


class Sight:
    """The image loader of a ChatFormat, for a context that holds `room` tokens. Threads may share one.

    They come as data URLs, and with `reads_files` also as paths and file URLs. Nothing is ever fetched.
    """

    def __init__(
        self, vision: VisionModel, room: int, reads_files: bool = False, cache: ImageCache | None = None
    ) -> None:
        self.vision, self._max_seq_len, self._reads_files = vision, room, reads_files
        self._cache = cache or ImageCache(vision)

    def parts(self, source: ImageSource) -> Parts:
        with field_errors(source.where):
            if source.url.startswith("data:"):
                return self._cache.scaled(source.url).parts
            return self.vision.parts(_image(source.url, self._reads_files))

    def all_parts(self, sources: Sequence[ImageSource]) -> list[Parts]:
        """Load and scale the images. Stop once they cannot fit, because a small file can scale to many pixels."""
        images: list[Parts] = []
        count = 0
        for source in sources:
            if count > self._max_seq_len:
                raise ContextFullError(
                    f"{len(sources)} images take more than {count} tokens, but the context holds {self._max_seq_len}"
                )
            images.append(self.parts(source))
            count += sum(part.n_tokens for part in images[-1] if not isinstance(part, str))
        return images


def path_of_url(url: str) -> str:
    from urllib.parse import urlsplit
    from urllib.request import url2pathname  # slow to import

    return url2pathname(urlsplit(url).path)


def _image(url: str, reads_files: bool) -> Image:
    from pyllama.core.vision.images import image_from_file, image_from_url  # imports Pillow

    if reads_files and re.match("file:(///|//localhost/|/[^/])", url, re.IGNORECASE):
        return image_from_file(path_of_url(url))
    if reads_files and not re.match(r"data:|\w\w+://", url, re.IGNORECASE):
        return image_from_file(url)
    return image_from_url(url)


class ChatImages:
    """The images of one request, in the order of their marks."""

    def __init__(self, sources: Sequence[ImageSource], sight: Sight | None) -> None:
        if sources and not sight:
            raise FieldError(sources[0].where, "is an image, but this model has no vision projector (mmproj)")
        self._sources, self._parts = sources, sight.all_parts(sources) if sight else []

    def spelled(self, text: str) -> str:
        """Expand each image's mark to the projector's text, with a mark for each of its chunks."""
        for number, source in enumerate(self._sources):
            if mark(number) not in text:
                with field_errors(source.where):
                    raise TemplateError("the chat template does not show the image")
        return _MARK.sub(self._spelling, text) if self._sources else text

    def _spelling(self, found: re.Match[str]) -> str:
        from pyllama.core.vision.chunk import with_number

        number = ord(found[1]) - _PLANE
        return "".join(part if isinstance(part, str) else found[0] for part in with_number(self._parts[number], number))

    def placed(self, fragments: list[Fragment]) -> Iterator[list[Fragment] | ImageChunk]:
        """Split the fragments of a `spelled` text into runs, with the images' chunks in place of the marks."""
        if not self._parts:
            yield fragments
            return
        chunks = [cycle([part for part in parts if not isinstance(part, str)]) for parts in self._parts]
        for fragment in fragments:
            pieces: Sequence[Any] = _MARK.split(fragment) if isinstance(fragment, str) else [fragment]
            for at, piece in enumerate(pieces):
                if piece != "":
                    yield next(chunks[ord(piece) - _PLANE]) if at % 2 else [piece]

    def shown(self, text: str) -> str:
        return _MARK.sub(MARKER, text) if self._sources else text
