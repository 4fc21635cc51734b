"""A run of a prompt that is embeddings of an image, or of part of one."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from pyllama.ggml.types import Bytes

Pixels = Bytes  # (height, width, 3)


@dataclass(frozen=True, eq=False)
class ImageChunk:
    """A run of image tokens in a prompt, with the `tiles` that are encoded for it. They lie in `grid`, row by row."""

    tiles: tuple[Pixels, ...]
    grid: tuple[int, int]  # rows and columns
    multi_axis: bool = False  # a token's position is its place in the grid, and not in the run
    causal: bool = True  # if not, each token also sees the later ones of the run

    @property
    def n_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def n_positions(self) -> int:
        return max(self.grid) if self.multi_axis else self.n_tokens

    @cached_property
    def digest(self) -> bytes:
        """The same for chunks that one projector encodes alike."""
        digest = hashlib.sha256(repr((self.grid, [tile.shape for tile in self.tiles])).encode())
        for tile in self.tiles:
            digest.update(tile.tobytes())
        return digest.digest()
