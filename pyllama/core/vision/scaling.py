"""Scaling and cutting pictures. Pillow does the scaling, as it does for the models' authors."""

import numpy as np
from PIL.Image import Image, Resampling, new

from pyllama.core.vision.chunk import Pixels
from pyllama.ggml.types import Floats

_LARGEST_SQUARE = 4096  # pixels a side; padding a long, thin picture as it is would take all memory


def scaled(image: Image, width: int, height: int, method: Resampling = Resampling.BICUBIC) -> Image:
    return image.resize((max(width, 1), max(height, 1)), method)


def padded(image: Image, width: int, height: int, colour: tuple[int, ...]) -> Image:
    canvas = new("RGB", (width, height), colour)
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


def padded_to_square(image: Image, colour: tuple[int, ...]) -> Image:
    if (longest := max(image.size)) > _LARGEST_SQUARE:
        width, height = (round(length * _LARGEST_SQUARE / longest) for length in image.size)
        image = scaled(image, width, height)
    return padded(image, max(image.size), max(image.size), colour)


def centre_of(image: Image, side: int) -> Image:
    """The middle square of the picture with its shorter side scaled to `side`. The rest is never made."""
    shorter = min(image.size)

    def span(length: int) -> tuple[float, float]:
        whole = side * length // shorter
        start = (whole - side) // 2
        return start * length / whole, (start + side) * length / whole

    (left, right), (top, bottom) = span(image.width), span(image.height)
    return image.resize((side, side), Resampling.BICUBIC, (left, top, right, bottom))


def pixels_of(image: Image) -> Pixels:
    return np.asarray(image, np.uint8)


def tiles_of(image: Image, side: int) -> list[list[Pixels]]:
    """Row by row."""
    pixels = pixels_of(image)
    return [
        [pixels[y : y + side, x : x + side] for x in range(0, image.width, side)] for y in range(0, image.height, side)
    ]


def with_row_ends(grid: Floats, end: Floats) -> Floats:
    """The embeddings of (rows, columns, width) in reading order, with `end` after each row."""
    rows, _, width = grid.shape
    return np.concatenate([grid, np.broadcast_to(end, (rows, 1, width))], axis=1).reshape(-1, width)
