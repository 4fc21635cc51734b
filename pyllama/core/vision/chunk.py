"""A run of a prompt that is embeddings of an image, or of part of one."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from pyllama.ggml.types import Array

Pixels = Array  # (height, width, 3), from 0 to 255: bytes, or floats where the authors do not round
IMAGE_NUMBER = "{image number}"  # in a projector's text, stands for how many images come before in the prompt


@dataclass(frozen=True, eq=False)
class ImageChunk:
    """A run of image tokens in a prompt, with the `tiles` that are encoded for it. They lie in `grid`, row by row."""

    tiles: tuple[Pixels, ...]
    grid: tuple[int, int]  # rows and columns
    multi_axis: bool = False  # a token's position is its place in the grid, and not in the run
    causal: bool = True  # if not, each token also sees the later ones of the run
    has_time_last: ClassVar[bool] = False  # its language model reads the time from the fourth axis
    is_cross_attended: ClassVar[bool] = False  # all but its last token are patches for cross-attention layers

    @property
    def n_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def n_positions(self) -> int:
        if self.is_cross_attended:
            return 1
        return max(self.grid) if self.multi_axis else self.n_tokens

    @cached_property
    def offsets(self) -> Array:
        """If it is `multi_axis`, each token's row and column, from the chunk's position: (2, tokens)."""
        return np.indices(self.grid).reshape(2, -1)

    @cached_property
    def digest(self) -> bytes:
        """The same for chunks that one projector encodes alike."""
        return self.digest_with(None)

    def digest_with(self, layout: object) -> bytes:
        digest = hashlib.sha256(repr((layout, self.grid, [tile.shape for tile in self.tiles])).encode())
        for tile in self.tiles:
            digest.update(tile.tobytes())
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Mosaic(ImageChunk):
    """Tiles that lie `across` to a row. The projector joins their tokens into rows of the whole."""

    across: int = 1

    @cached_property
    def digest(self) -> bytes:
        return self.digest_with(self.across)


def with_number(parts: Sequence[str | ImageChunk], number: int) -> list[str | ImageChunk]:
    """An image's parts, for its place among the images of a prompt."""
    return [part.replace(IMAGE_NUMBER, str(number)) if isinstance(part, str) else part for part in parts]
