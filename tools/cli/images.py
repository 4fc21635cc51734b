"""llama-cli's images: those of --image, and those that /image adds to a chat."""

import os
import shlex
from collections.abc import Sequence
from itertools import count
from typing import Any

from PIL.Image import Image

from pyllama.common.chat.images import Parts, Sight, Source, path_of_url
from pyllama.core.vision.images import image_from_file
from pyllama.core.vision.model import VisionModel
from pyllama.errors import ArgumentError


def given_images(values: Sequence[str]) -> list[Image]:
    """Commas part names, unless the whole names a file."""
    paths = [path for value in values for path in ([value] if os.path.exists(value) else value.split(","))]
    if "" in paths:
        raise ArgumentError("--image was given an empty name")
    return [image_from_file(path) for path in paths]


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


class Album(Sight):
    """Keeps a chat's images as they were cut, so that a file is read once and may then change."""

    def __init__(self, vision: VisionModel, room: int) -> None:
        super().__init__(vision, room)
        self._kept: dict[str, Parts] = {}
        self._numbers = count()

    def add(self, image: Image) -> dict[str, Any]:
        """The part of a message that stands for it."""
        self._kept[key := str(next(self._numbers))] = self.vision.parts(image)
        return {"type": "image_url", "image_url": key}

    def open(self, text: str) -> dict[str, dict[str, Any]]:
        """By path, the parts for what follows /image."""
        return {path: self.add(image_from_file(path)) for path in pasted_paths(text)}

    def keep_only(self, messages: Sequence[dict[str, Any]]) -> None:
        parts = [
            part for message in messages if isinstance(message.get("content"), list) for part in message["content"]
        ]
        self._kept = {part["image_url"]: self._kept[part["image_url"]] for part in parts if "image_url" in part}

    def all_parts(self, sources: Sequence[Source]) -> list[Parts]:
        return [self._kept[source.url] for source in sources]
