"""llama-cli's images: those of --image, and those that /image adds to a chat."""

import base64
import os
import shlex
from collections.abc import Sequence

from PIL.Image import Image

from pyllama.common.chat.images import path_of_url
from pyllama.core.vision.images import open_image, read_image_file
from pyllama.errors import ArgumentError


def read_image(path: str) -> tuple[str, Image]:
    """An image file as a data URL, and decoded. A chat holds the URL, so the file may then change."""
    image = open_image(data := read_image_file(path), path)
    return f"data:;base64,{base64.b64encode(data).decode()}", image


def given_images(values: Sequence[str]) -> list[tuple[str, Image]]:
    """As `read_image`. Commas part names, unless the whole names a file."""
    paths = [path for value in values for path in ([value] if os.path.exists(value) else value.split(","))]
    if "" in paths:
        raise ArgumentError("--image was given an empty name")
    return [read_image(path) for path in paths]


def pasted_paths(text: str) -> list[str]:
    """As typed, or as a terminal pastes files that are dropped on it: quoted, escaped, or as file URLs."""
    if not text:
        raise ArgumentError("/image needs the path of an image")
    if os.path.exists(whole := os.path.expanduser(text)):
        return [whole]
    try:
        words = [word.strip('"') for word in shlex.split(text, posix=False)] if os.name == "nt" else shlex.split(text)
    except ValueError:
        return [whole]
    paths = [path_of_url(word) if word.startswith("file:///") else os.path.expanduser(word) for word in words]
    return paths if len(paths) == 1 or any(map(os.path.exists, paths)) else [whole]
