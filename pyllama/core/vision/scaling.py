"""Scaling and cutting pictures. Pillow does the scaling, as it does for the models' authors."""

import numpy as np
from PIL.Image import Image, Resampling

from pyllama.core.vision.chunk import Pixels


def scaled(image: Image, width: int, height: int, method: Resampling = Resampling.BICUBIC) -> Image:
    return image.resize((max(width, 1), max(height, 1)), method)


def pixels_of(image: Image) -> Pixels:
    return np.asarray(image, np.uint8)


def tiles_of(image: Image, side: int) -> list[list[Pixels]]:
    """Row by row."""
    pixels = pixels_of(image)
    return [
        [pixels[y : y + side, x : x + side] for x in range(0, image.width, side)] for y in range(0, image.height, side)
    ]
