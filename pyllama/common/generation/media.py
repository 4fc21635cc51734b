"""Images in prompts.

A prompt is a list of ints with one for each cell of the cache, so its length is what it costs. `with_cells` makes one
from tokens and chunks. An image's cells are negative, and equal only where the pixels and the place in the chunk are,
so prompts are compared as they are. Whatever needs real tokens takes `text_only`, or refuses with `require_text`.
`Engine(ctx, vision=...)` reads such prompts, and `Engine.history` is what a sampler is told of one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pyllama.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.core.vision.chunk import ImageChunk

MARKER = "<__media__>"  # llama.cpp's, for an image in a text
_PLACES = 1 << 32  # in a chunk


class ImageCell(int):
    """The first cell of a chunk, which carries it."""

    chunk: ImageChunk


def _cells(chunk: ImageChunk) -> list[int]:
    first = ImageCell(~(int.from_bytes(chunk.digest[:16]) * _PLACES))
    first.chunk = chunk
    return [first, *range(first - 1, first - chunk.n_tokens, -1)]


def with_cells(parts: Iterable[int | ImageChunk]) -> list[int]:
    return [cell for part in parts for cell in ([part] if isinstance(part, int) else _cells(part))]


def has_images(tokens: Sequence[int]) -> bool:
    return min(tokens, default=0) < 0


def text_only(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def require_text(tokens: Sequence[int], what: str) -> None:
    if has_images(tokens):
        raise UnsupportedError(f"{what} is not supported for a prompt that holds an image")


def text_end(tokens: Sequence[int], start: int, stop: int) -> int:
    """Where the first image between those indices begins, or else `stop`."""
    return next((at for at in range(start, stop) if tokens[at] < 0), stop)


def cut_before(tokens: Sequence[int], length: int) -> int:
    """`length`, or the start of the chunk that it would cut."""
    return length - ~tokens[length] % _PLACES if 0 <= length < len(tokens) and tokens[length] < 0 else length


def cut_after(tokens: Sequence[int], length: int) -> int:
    """`length`, or the end of the chunk that it would cut."""
    while cut_before(tokens, length) < length:
        length += 1
    return length


def savings(tokens: Sequence[int]) -> dict[int, int]:
    """By the index of each chunk that has fewer positions than cells, how many fewer."""
    chunks = ((at, cell.chunk) for at, cell in enumerate(tokens) if isinstance(cell, ImageCell))
    return {at: chunk.n_tokens - chunk.n_positions for at, chunk in chunks if chunk.multi_axis}


def without_chunks(prompt: Sequence[int]) -> list[int]:
    """Unlike `text_only` it trusts nothing: only whole chunks are left out."""
    rest, at = [], 0
    while at < len(prompt):
        if isinstance(first := prompt[at], ImageCell):
            if list(prompt[at : at + first.chunk.n_tokens]) != _cells(first.chunk):
                raise ArgumentError(f"the prompt has only a part of the image that starts at token {at}")
            at += first.chunk.n_tokens
        else:
            rest.append(first)
            at += 1
    return rest
