"""The key-value part of a GGUF file, with typed access."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from pyllama.errors import ModelFileError
from pyllama.ggml.types import Array

T = TypeVar("T", int, float, bool, str)

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Metadata(Mapping[str, Any]):
    """The keys of a GGUF file or a config.json, with checked readers.

    Values are int, float, bool, str, NumPy arrays of numbers, or lists of strings.

    A getter without a default raises if the key is missing. All raise if it has another type.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(self, key: str, default: int | None = None) -> int:
        if (value := self._scalar(key, int, default)).bit_length() > 64:
            raise ModelFileError(f"the key {key} must be an integer of at most 64 bits, but is {value!r:.40}")
        return value

    def count(self, key: str, default: int | None = None, limit: int | None = None) -> int:
        """An integer that is at least 1."""
        value = self.integer(key, default)
        if value < 1:
            raise ModelFileError(f"the key {key} must be at least 1, but is {value}")
        if limit and value > limit:
            raise ModelFileError(f"the key {key} may be at most {limit}, but is {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self[key] if type(self.get(key)) is int else self._scalar(key, float, default)
        if not abs(value) <= _LARGEST_FLOAT:
            raise ModelFileError(f"the key {key} must be a finite number, as a float32, but is {value!r:.40}")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._scalar(key, bool, default)

    def string(self, key: str, default: str | None = None) -> str:
        return self._scalar(key, str, default)

    def strings(self, key: str) -> list[str]:
        value = self._required(key)
        if not isinstance(value, list):
            raise self._wrong_type(key, "an array of strings")
        return value

    def numbers(self, key: str, default: Array | None = None) -> Array:
        value = self._required(key) if default is None else self.get(key, default)
        if not isinstance(value, np.ndarray):
            raise self._wrong_type(key, "an array of numbers")
        return value

    def _scalar(self, key: str, kind: type[T], default: T | None) -> T:
        if key not in self._values and default is not None:
            return default
        value = self._required(key)
        if type(value) is not kind:
            raise self._wrong_type(key, f"of type {kind.__name__}")
        return value

    def _required(self, key: str) -> Any:
        if key not in self._values:
            raise ModelFileError(f"the required key {key} is missing")
        return self._values[key]

    def _wrong_type(self, key: str, expected: str) -> ModelFileError:
        value = self._values[key]
        found = "an array" if isinstance(value, list | np.ndarray) else f"{value!r:.40}"
        return ModelFileError(f"the key {key} must be {expected}, but is {found}")
