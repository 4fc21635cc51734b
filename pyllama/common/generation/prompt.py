"""Prompts: text tokens and media, with one item for each cell of the KV cache, so a prompt's length is what it costs.

Media cells are equal only where the content and the place in it are, so prefix caching compares prompts as they are.
Whatever needs real tokens takes `text_only`, or refuses with `require_text`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from pyllama.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.vision.chunk import ImageChunk

MARKER = "<__media__>"  # llama.cpp's, for media in a text

# This module asks a chunk only for its digest, n_tokens and n_positions, so audio's would join as a union.
MediaChunk: TypeAlias = "ImageChunk"


class MediaCell(NamedTuple):
    """One of the embeddings that a chunk of media is encoded as."""

    digest: bytes  # of the chunk
    offset: int  # within it


class MediaStart(MediaCell):
    """The first cell of a chunk, which carries it."""

    chunk: MediaChunk


PromptItem = int | MediaCell
Prompt = Sequence[PromptItem]

_MEDIA_TYPES = frozenset((MediaCell, MediaStart))


def _cells(chunk: MediaChunk) -> list[PromptItem]:
    first = MediaStart(chunk.digest, 0)
    first.chunk = chunk
    return [first, *(MediaCell(chunk.digest, offset) for offset in range(1, chunk.n_tokens))]


def prompt_of(parts: Iterable[int | MediaChunk]) -> list[PromptItem]:
    return [cell for part in parts for cell in ([part] if isinstance(part, int) else _cells(part))]


def without_content(prompt: Prompt) -> list[PromptItem]:
    """An equal prompt that keeps no pixels alive."""
    return [MediaCell(*cell) if isinstance(cell, MediaStart) else cell for cell in prompt]


def has_media(prompt: Prompt) -> bool:
    return not _MEDIA_TYPES.isdisjoint(map(type, prompt))


def text_only(prompt: Prompt) -> list[int]:
    return [cell for cell in prompt if not isinstance(cell, MediaCell)]


def as_tokens(prompt: Prompt) -> list[int]:
    """Cast a prompt that is known to hold no media, without a pass over it."""
    return cast("list[int]", prompt)


def require_text(prompt: Prompt, what: str) -> list[int]:
    if has_media(prompt):
        raise UnsupportedError(f"{what} is not supported for a prompt that holds an image")
    return as_tokens(prompt)


def text_end(prompt: Prompt, start: int, stop: int) -> int:
    """Where the first media between those indices begins, or else `stop`."""
    return next((at for at in range(start, stop) if isinstance(prompt[at], MediaCell)), stop)


def cut_before(prompt: Prompt, length: int) -> int:
    """Round `length` down to the start of any chunk of media that it would cut."""
    cell = prompt[length] if 0 <= length < len(prompt) else None
    return length - cell.offset if isinstance(cell, MediaCell) else length


def cut_after(prompt: Prompt, length: int) -> int:
    """Round `length` up to the end of any chunk of media that it would cut."""
    while cut_before(prompt, length) < length:
        length += 1
    return length


def saved_positions(prompt: Prompt) -> dict[int, int]:
    """How many fewer positions than cells each chunk takes under M-RoPE, by the index of its first cell."""
    chunks = ((at, cell.chunk) for at, cell in enumerate(prompt) if isinstance(cell, MediaStart))
    return {at: saved for at, chunk in chunks if (saved := chunk.n_tokens - chunk.n_positions)}


def require_whole_chunks(prompt: Prompt) -> None:
    at = 0
    while (at := text_end(prompt, at, len(prompt))) < len(prompt):
        cells = _cells(first.chunk) if isinstance(first := prompt[at], MediaStart) else []
        if not cells or list(prompt[at : at + len(cells)]) != cells:
            raise ArgumentError(f"the prompt has only a part of the image at token {at}")
        at += len(cells)
