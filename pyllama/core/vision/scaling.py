"""Scaling and cutting images. Pillow does the scaling, as it does for the models' authors."""

import math

import numpy as np
from PIL.Image import Image, Resampling, new

from pyllama.core.vision.chunk import Pixels
from pyllama.ggml.types import Array, Floats

# A long, thin image would take all memory if it were padded, or scaled by its shorter side, as it is.
_LARGEST_SQUARE = 4096  # pixels a side
_THINNEST = 33  # the longer side, in shorter ones


def scaled(image: Image, width: int, height: int, method: Resampling = Resampling.BICUBIC) -> Image:
    return image.resize((max(width, 1), max(height, 1)), method)


def cubic_taps(count: int, side: int) -> tuple[Array, Array]:
    """PyTorch's bicubic scaling from `side` entries to `count`: for each, the four that it is made of, with weights."""
    centres = (np.arange(count)[:, None] + 0.5) * side / count - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres), -0.75
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2)
    return taps.clip(0, side - 1), weights.astype(np.float32)


def resampled(pixels: Pixels, side: int) -> Pixels:
    """Scaled to a square by `cubic_taps`. Unlike Pillow's scaling, that neither smooths what it shrinks nor rounds."""
    for _ in range(2):
        taps, weights = cubic_taps(side, len(pixels))
        pixels = (pixels[taps] * weights[:, :, None, None]).sum(axis=1).swapaxes(0, 1)
    return pixels


def padded(image: Image, width: int, height: int, colour: tuple[int, ...]) -> Image:
    canvas = new("RGB", (width, height), colour)
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


def padded_to_square(image: Image, colour: tuple[int, ...]) -> Image:
    if (longest := max(image.size)) > _LARGEST_SQUARE:
        width, height = (round(length * _LARGEST_SQUARE / longest) for length in image.size)
        image = scaled(image, width, height)
    return padded(image, max(image.size), max(image.size), colour)


def _middle(image: Image, width: int, height: int) -> Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def centre_of(image: Image, side: int) -> Image:
    """The middle square of the image with its shorter side scaled to `side`."""
    shorter = min(image.size)
    image = _middle(image, *(min(length, _THINNEST * shorter) for length in image.size))
    return _middle(scaled(image, side * image.width // shorter, side * image.height // shorter), side, side)


def pixels_of(image: Image) -> Pixels:
    return np.asarray(image, np.uint8)


def tiles_of(image: Image, side: int, height: int = 0) -> list[list[Pixels]]:
    """Row by row. They are square unless they have a `height`."""
    pixels, height = pixels_of(image), height or side
    return [
        [pixels[y : y + height, x : x + side] for x in range(0, image.width, side)]
        for y in range(0, image.height, height)
    ]


def grids_of(least: int, most: int) -> list[tuple[int, int]]:
    """The columns and rows of every grid of so many tiles, from the smallest."""
    counts = range(least, most + 1)
    return [(across, count // across) for count in counts for across in range(1, count + 1) if count % across == 0]


def tile_grid(width: int, height: int, size: int, least: int, most: int) -> tuple[int, int]:
    """Columns and rows, in the nearest proportion. Of equals, the largest that the image fills over half of."""
    grids = grids_of(least, most)

    def misfit(grid: tuple[int, int]) -> float:
        return abs(width / height - grid[0] / grid[1])

    nearest = min(map(misfit, grids))
    first, *others = (grid for grid in grids if misfit(grid) == nearest)
    return [first, *(grid for grid in others if 2 * width * height > size**2 * grid[0] * grid[1])][-1]


def closest_canvas(width: int, height: int, size: int, most: int) -> tuple[int, int]:
    """Columns and rows: the fewest tiles that the image is enlarged least to fit, or else shrunk least."""

    def misfit(grid: tuple[int, int]) -> tuple[bool, float]:
        scale = min(grid[0] * size / width, grid[1] * size / height)
        return scale < 1, abs(scale - 1)

    return min(grids_of(1, most), key=misfit)


def token_grid(width: int, height: int, side: int, least: int, most: int, shortest: int = 0) -> tuple[int, int]:
    """Rows and columns of tokens that are `side` pixels square, as near to the image's own as the limits allow."""
    rows, columns = (max(round(length / side), shortest) for length in (height, width))
    if rows * columns < least:
        growth = math.sqrt(least * side**2 / (height * width))
        rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
    if rows * columns > most:
        excess = math.sqrt(height * width / (most * side**2))
        rows, columns = (min(max(math.floor(length / excess / side), 1), most) for length in (height, width))
    return rows, columns


def with_row_ends(grid: Floats, end: Floats) -> Floats:
    """The embeddings of (rows, columns, width) in reading order, with `end` after each row."""
    rows, _, width = grid.shape
    return np.concatenate([grid, np.broadcast_to(end, (rows, 1, width))], axis=1).reshape(-1, width)
