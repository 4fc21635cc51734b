"""Scaling and cutting images. Pillow does the scaling, as it does for the models' authors."""

import numpy as np
from PIL.Image import Image, Resampling, new

from pyllama.core.vision.chunk import Pixels
from pyllama.ggml.types import Floats

# A long, thin image would take all memory if it were padded, or scaled by its shorter side, as it is.
_LARGEST_SQUARE = 4096  # pixels a side
_THINNEST = 33  # the longer side, in shorter ones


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
