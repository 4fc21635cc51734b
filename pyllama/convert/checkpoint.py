"""Reads a Hugging Face folder: its JSON files, and its safetensors one tensor at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 that safetensors asks it for
from safetensors import SafetensorError, safe_open

from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.files import read_text
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Array, GgmlType, Shape

_FLOAT_TYPES = {"F16": GgmlType.F16, "BF16": GgmlType.BF16, "F32": GgmlType.F32, "F64": GgmlType.F32}


def parse_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise ModelFileError(f"{path} is nested too deeply") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    value = parse_json(path) if path.exists() else {}
    if not isinstance(value, dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return value


def read_config(path: Path) -> Metadata:
    """A null counts as a missing key. Of a model with several parts, this is the language model's."""
    if not path.is_file():
        if path.with_name("adapter_config.json").is_file():
            raise ModelFileError(f"{path.parent} is an adapter, not a model; convert it with llama-convert, for --lora")
        raise ModelFileError(f"{path.parent} is not a Hugging Face model folder: it has no {path.name}")
    outer = read_json(path)
    inner = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
    whole = outer | inner | {key: outer[key] for key in ("architectures", "tie_word_embeddings") if key in outer}
    return Metadata({key: value for key, value in whole.items() if value is not None})


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ModelFileError(f"{path} is missing, cut short or damaged: {error}") from error


class Safetensors:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self._homes: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    part = file.get_slice(name)
                    self.shapes[name], self._homes[name] = tuple(part.get_shape()), (path, part.get_dtype())
        if not self.shapes:
            raise ModelFileError(f"the safetensors files in {paths[0].parent} hold no tensors")

    def main_type(self) -> GgmlType:
        """The 16-bit type that loses least of the largest tensor: BF16 if it is that, and otherwise F16."""
        largest = max(self.shapes, key=lambda name: math.prod(self.shapes[name]))
        return GgmlType.BF16 if self._homes[largest][1] == "BF16" else GgmlType.F16

    def stored_type(self, name: str) -> GgmlType:
        """The ggml type that holds the tensor as it is. Doubles count as F32."""
        dtype = self._homes[name][1]
        if dtype not in _FLOAT_TYPES:
            raise UnsupportedError(f"the tensor {name} has type {dtype}, but only floats can be converted")
        return _FLOAT_TYPES[dtype]

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        """The file is opened for each read, so that the pages of earlier ones do not stay mapped."""
        with _open(self._homes[name][0]) as file:
            values: Array = file.get_slice(name)[rows] if self.shapes[name] else file.get_tensor(name)
        return values


class Checkpoint(Safetensors):
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_config(folder / "config.json")
        if "quantization_config" in self.config:
            raise UnsupportedError(f"{folder} is already quantized (quantization_config); convert the original")
        super().__init__(self._weight_files())

    def _weight_files(self) -> list[Path]:
        if index := read_json(self.folder / "model.safetensors.index.json").get("weight_map"):
            names = sorted({str(name) for name in index.values()}) if isinstance(index, dict) else [""]
            if any(not name or Path(name).name != name for name in names):
                raise ModelFileError(f"the weight_map in {self.folder} must name files of that folder")
            return [self.folder / name for name in names]
        files = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))
        if not files:
            raise ModelFileError(f"{self.folder} has no .safetensors files; PyTorch .bin files cannot be read")
        return files
