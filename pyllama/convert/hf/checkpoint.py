"""Reads a Hugging Face folder's safetensors, one tensor at a time: floats, MXFP4, FP8 in tiles, or BitNet's trits."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes  # gives NumPy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from pyllama.convert.json_files import read_config, read_json
from pyllama.core.layers.standard import require_setting
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Bytes, Floats, GgmlType, Shape, ceil_div

_FLOAT_TYPES = {"F16": GgmlType.F16, "BF16": GgmlType.BF16, "F32": GgmlType.F32, "F64": GgmlType.F32}
_EXPONENT_TYPES = ("F8_E8M0", "U8")  # a byte e stands for 2 ** (e - 127)
_SHARD = re.compile(r"(.+)\.shard_(\d{1,9})\.weight")  # some rows of a table that is too large for one file
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError, UnicodeEncodeError) as error:
        raise ModelFileError(f"{path} is missing, cut short or damaged: {error}") from error


@lru_cache(maxsize=4)
def _starts(header: bytes) -> dict[str, int]:
    return {name: entry["data_offsets"][0] for name, entry in json.loads(header).items() if name != "__metadata__"}


def _mapped_bytes(path: Path, name: str, shape: Shape) -> Bytes:
    """For packed bytes, and for FP8, which the safetensors package checks but cannot give to NumPy."""
    with _open(path), path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        return np.memmap(file, np.uint8, "r", 8 + len(header) + _starts(header)[name], shape)


def mxfp4_rows(blocks: Bytes, exponents: Bytes) -> Bytes:
    """From (..., blocks, 16) and (..., blocks), with the same values.

    A checkpoint's byte holds two neighbours. ggml's holds weights i and i + 16, and follows the block's exponent.
    """
    first, second = blocks[..., :8], blocks[..., 8:]
    out = np.empty((*exponents.shape, 17), np.uint8)
    out[..., 0], out[..., 1::2], out[..., 2::2] = exponents, (first & 15) | (second << 4), (first >> 4) | (second & 240)
    return out.reshape(*exponents.shape[:-1], -1)


def fp8_rows(codes: Bytes, first_row: int, scales: Array, tile: tuple[int, int]) -> Floats:
    """Some rows of a matrix. `scales` has a number for each tile of the whole."""
    rows, columns = np.arange(first_row, first_row + len(codes)) // tile[0], np.arange(codes.shape[1]) // tile[1]
    values: Floats = _FP8_VALUES[codes] * scales.astype(np.float32)[rows][:, columns]
    return values


def ternary_rows(packed: Bytes, rows: slice) -> Floats:
    """Some rows of a matrix of -1, 0 and 1. Each quarter of its rows has two bits of every byte, from the lowest."""
    quarters, places = np.divmod(np.arange(4 * len(packed))[rows], len(packed))
    codes = (packed[places] >> (2 * quarters).astype(np.uint8)[:, None]) & 3
    values: Floats = codes.astype(np.float32) - 1
    return values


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
        largest = max(
            self.shapes, key=lambda name: (self._homes[name][1] in _FLOAT_TYPES, math.prod(self.shapes[name]))
        )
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


def _rounds_as_it_runs(config: Metadata) -> bool:
    """Such a checkpoint holds floats, and the method is its architecture's own: see `hf_preparation`."""
    given = config.get("quantization_config")
    if not isinstance(given, dict):
        return False
    return given.get("quantization_mode") == "online" and given.get("quant_method") == config.get("model_type")


class Checkpoint(Safetensors):
    """A Hugging Face model folder: its config.json and its tensors."""

    def __init__(self, folder: Path, defaults: Mapping[str, Any] | None = None) -> None:
        self.folder, self.config = folder, read_config(folder / "config.json", defaults)
        packing = self.config.get("quantization_config", {"quant_method": "none"})
        self._packing = Metadata(packing if isinstance(packing, dict) else {})
        self._method = method = "none" if _rounds_as_it_runs(self.config) else self._packing.get("quant_method")
        if method not in ("none", "mxfp4", "fp8", "bitnet"):
            raise UnsupportedError(
                f"{folder} is already quantized (quantization_config has the method {method!r}), "
                "and only mxfp4, fp8 and bitnet can be read; convert the original"
            )
        if (folder / "hadamard_packing.json").exists():
            raise UnsupportedError(
                f"{folder} has rotated weights (hadamard_packing.json), which cannot be converted; "
                "a GGUF file of it from llama.cpp's converter runs"
            )
        super().__init__(self._weight_files())
        self._scales: dict[str, str] = {}  # a packed tensor and its scales count as one
        self._shards = self._join_shards()
        for name, (_, dtype) in self._homes.items():
            if name in self._shards or _SHARD.fullmatch(name):
                continue
            if method == "mxfp4" and dtype == "U8" and name.endswith("_blocks"):
                self._join_blocks(name)
            elif method == "fp8" and dtype == "F8_E4M3":
                self._join_tiles(name)
            elif method == "fp8" and dtype in ("I8", "U8") and name.endswith(".weight"):
                self._join_nibbles(name)
            elif method == "bitnet" and dtype == "U8":
                self._join_trits(name)
        if method == "bitnet":
            self._check_trits()

    def _join_shards(self) -> dict[str, dict[str, Shape]]:
        """Present each table that is in shards as one tensor. Those of FP8 share one scale."""
        tables: dict[str, dict[str, Shape]] = {}
        for found in sorted(filter(None, map(_SHARD.fullmatch, self.shapes)), key=lambda found: int(found[2])):
            shards = tables.setdefault(f"{found[1]}.weight", {})
            if int(found[2]) != len(shards):
                raise ModelFileError(f"{self.folder} has no tensor {found[1]}.shard_{len(shards)}.weight")
            shards[found[0]] = self.shapes.pop(found[0])
        for name, shards in tables.items():
            kinds = {(self._homes[shard][1], len(shape), shape[1:]) for shard, shape in shards.items()}
            dtype, axes, width = kinds.pop()
            if kinds or axes != 2:
                raise ModelFileError(f"the shards of {name} are not matrices of one type and width")
            self.shapes[name], self._homes[name] = (sum(rows for rows, _ in shards.values()), *width), (Path(), dtype)
            if dtype == "F8_E4M3":
                self._take_scales(name, f"{name}_scale", (1,), ())
        return tables

    def _shard_rows(self, name: str, rows: slice) -> Array:
        span, parts, first = range(self.shapes[name][0])[rows], [], 0
        for shard, shape in self._shards[name].items():
            own = slice(max(span.start - first, 0), min(span.stop - first, shape[0]))
            if own.start < own.stop and name in self._scales:
                parts.append(_FP8_VALUES[_mapped_bytes(self._homes[shard][0], shard, shape)[own]])
            elif own.start < own.stop:
                with _open(self._homes[shard][0]) as file:
                    parts.append(file.get_slice(shard)[own])
            first += shape[0]
        if name not in self._scales:
            return np.concatenate(parts)
        with _open(self._homes[self._scales[name]][0]) as file:
            return np.concatenate(parts) * np.float32(file.get_tensor(self._scales[name]).item())

    def _take_scales(self, name: str, scales: str, *shapes: Shape) -> None:
        if self.shapes.pop(scales, None) not in shapes:
            raise ModelFileError(f"{name} needs the tensor {scales}, with shape {shapes[0]}")
        self._scales[name] = scales

    def _join_blocks(self, name: str) -> None:
        shape, scales = self.shapes[name], name.removesuffix("blocks") + "scales"
        self._take_scales(name, scales, shape[:-1])
        if len(shape) < 3 or shape[-1] != 16 or self._homes[scales][1] != "U8":
            raise ModelFileError(f"{name} is not in blocks of 16 bytes, each with a byte for its scale")
        self.shapes[name] = (*shape[:-2], 32 * shape[-2])

    def _tile(self, name: str) -> tuple[int, int]:
        """The rows and columns that share an FP8 scale: by default, all."""
        match self._packing.get("weight_block_size") or self.shapes[name]:
            case [int(rows), int(columns)] if rows > 0 and columns > 0 and len(self.shapes[name]) == 2:
                return rows, columns
        raise UnsupportedError(f"{name} is FP8, which can be read only as a matrix, in tiles of weight_block_size")

    def _join_tiles(self, name: str) -> None:
        tiles = tuple(map(ceil_div, self.shapes[name], self._tile(name)))
        short = name.removesuffix("weight") + "scale"  # DeepSeek-V4's name
        self._take_scales(
            name,
            short if short in self.shapes else f"{name}_scale_inv",
            tiles,
            *([(), (1,)] if tiles == (1, 1) else []),
        )
        self.shapes.pop(name.removesuffix("weight") + "activation_scale", None)  # activations are not rounded to FP8

    def _join_nibbles(self, name: str) -> None:
        """MXFP4 in an FP8 checkpoint, as DeepSeek-V4's experts are: a matrix with two weights to a byte."""
        shape, scales = self.shapes[name], name.removesuffix("weight") + "scale"
        if len(shape) != 2 or shape[1] % 16:
            raise ModelFileError(f"{name} is not a matrix in blocks of 16 bytes")
        self._take_scales(name, scales, (shape[0], shape[1] // 16))
        if self._homes[scales][1] not in _EXPONENT_TYPES:
            raise ModelFileError(f"{scales} must have a byte for each block")
        self.shapes[name] = (shape[0], 2 * shape[1])

    def _bytes(self, name: str, *shape: int) -> Bytes:
        return _mapped_bytes(self._homes[name][0], name, shape)

    def _tile_scales(self, name: str) -> Array:
        path, dtype = self._homes[scales := self._scales[name]]
        if dtype in _EXPONENT_TYPES:
            return np.exp2(self._bytes(scales, *map(ceil_div, self.shapes[name], self._tile(name))) - 127.0)
        with _open(path) as file:
            return np.atleast_2d(file.get_tensor(scales))

    def _join_trits(self, name: str) -> None:
        self._take_scales(name, f"{name}_scale", (1,), ())
        if len(shape := self.shapes[name]) != 2:
            raise ModelFileError(f"{name} holds packed ternary weights, but is no matrix")
        self.shapes[name] = (4 * shape[0], shape[1])

    def _check_trits(self) -> None:
        require_setting(self._packing, "use_rms_norm", False)
        require_setting(self._packing, "linear_class", "bitlinear", "autobitlinear")
        require_setting(self._packing, "quantization_mode", "offline")
        if not self._scales:
            raise ModelFileError(f"{self.folder} has no packed ternary weights, as its quantization_config says")

    def _ternary(self, name: str, rows: slice) -> Array:
        """The two classes of layer store scales that are each other's inverse."""
        with _open(self._homes[self._scales[name]][0]) as file:
            scale = float(file.get_tensor(self._scales[name]).item())
        if not 0 < scale < math.inf:
            raise ModelFileError(f"{self._scales[name]} is {scale}, but must be above 0")
        height, width = self.shapes[name]
        trits = ternary_rows(self._bytes(name, height // 4, width), rows)
        return trits * np.float32(scale if self._packing.get("linear_class") == "autobitlinear" else 1 / scale)

    def stored_type(self, name: str) -> GgmlType:
        if name not in self._scales:
            return super().stored_type(name)
        return GgmlType.F32 if self._method == "bitnet" or self._homes[name][1] == "F8_E4M3" else GgmlType.MXFP4

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        """MXFP4 rows are bytes, as ggml has them."""
        if name in self._shards:
            return self._shard_rows(name, rows)
        if name not in self._scales:
            return super().read(name, rows)
        if self._method == "bitnet":
            return self._ternary(name, rows)
        if self.stored_type(name) == GgmlType.MXFP4:
            blocks = (*self.shapes[name][:-1], self.shapes[name][-1] // 32)
            return mxfp4_rows(self._bytes(name, *blocks, 16)[rows], self._bytes(self._scales[name], *blocks)[rows])
        codes = self._bytes(name, *self.shapes[name])
        return fp8_rows(codes[rows], rows.start or 0, self._tile_scales(name), self._tile(name))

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
