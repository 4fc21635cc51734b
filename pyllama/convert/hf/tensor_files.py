"""Reads safetensors files, one tensor at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # also gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.types import Array, GgmlType, Shape

FLOAT_TYPES = {"F16": GgmlType.F16, "BF16": GgmlType.BF16, "F32": GgmlType.F32, "F64": GgmlType.F32}
_ELEMENTS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F8_E8M0": np.uint8}
_ELEMENTS |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
_ELEMENTS |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise ModelFileError(f"{path} is missing, cut short or damaged: {error}") from error


def _starts(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    entries = json.loads(header).items()
    return {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries if name != "__metadata__"}


class Safetensors:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self._homes: dict[str, tuple[Path, Shape]] = {}
        self._starts: dict[Path, dict[str, int]] = {}
        for path in paths:
            with _reading(path), safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    part = file.get_slice(name)
                    self.shapes[name], self.dtypes[name] = tuple(part.get_shape()), part.get_dtype()
                    self._homes[name] = path, self.shapes[name]
        if not self.shapes:
            raise ModelFileError(f"the safetensors files in {paths[0].parent} hold no tensors")

    def main_type(self) -> GgmlType:
        """The 16-bit type that loses least of the largest tensor: BF16 if it is that, and otherwise F16."""
        largest = max(
            self.shapes, key=lambda name: (self.dtypes.get(name) in FLOAT_TYPES, math.prod(self.shapes[name]))
        )
        return GgmlType.BF16 if self.dtypes.get(largest) == "BF16" else GgmlType.F16

    def stored_type(self, name: str) -> GgmlType:
        """The ggml type that holds the tensor as it is. Doubles count as F32."""
        if (dtype := self.dtypes[name]) not in FLOAT_TYPES:
            raise UnsupportedError(f"the tensor {name} has type {dtype}, but only floats can be converted")
        return FLOAT_TYPES[dtype]

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        """The file is opened for each read, so that the pages of earlier ones do not stay mapped."""
        path, shape = self._homes[name]
        with _reading(path), safe_open(path, framework="numpy") as file:
            values: Array = file.get_slice(name)[rows] if shape else file.get_tensor(name)
        return values

    def mapped(self, name: str) -> Array:
        """A tensor as its file has it. That may be FP8, which the safetensors package checks but cannot read."""
        (path, shape), dtype = self._homes[name], self.dtypes[name]
        if dtype not in _ELEMENTS:
            raise UnsupportedError(f"the tensor {name} has type {dtype}, which cannot be read")
        with _reading(path):
            if path not in self._starts:
                self._starts[path] = _starts(path)
            values = np.memmap(path, _ELEMENTS[dtype], "r", self._starts[path][name], math.prod(shape))
        return np.asarray(values).reshape(shape)
