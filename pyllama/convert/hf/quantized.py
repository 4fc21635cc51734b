"""Finds the weights that a checkpoint holds in several tensors, such as codes and scales, and joins each."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyllama.convert.hf import unpacking
from pyllama.convert.hf.tensor_files import FLOAT_TYPES, Safetensors
from pyllama.convert.json_files import read_json
from pyllama.core.hparams import require_setting
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array, Bytes, Floats, GgmlType, Shape, ceil_div

_FP8_METHODS = ("fp8", "mxfp8", "bsgemm-moe")
_METHODS = ("bitnet", "compressed-tensors", *_FP8_METHODS, "gptq", "modelopt", "modelopt_mixed", "mxfp4")
_FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("F8_E8M0", "U8")  # a byte e stands for 2 ** (e - 127)
# For hardware that also rounds activations, or keys and values.
_NO_EFFECT = re.compile(r".*(\.(input_(global_)?scale|input_zero_point|qscale_act|[qkv]_scale)|[._]activation_scale)")
_SHARD = re.compile(r"(.+)\.shard_(\d{1,9})\.weight")  # some rows of a table that is too large for one file


class Native(NamedTuple):
    """A matrix as ggml's blocks of the same codes, and the factor that its `.scale` tensor must have."""

    type: GgmlType
    read: Callable[[], Bytes]
    factor: Callable[[], float]


class Joined(NamedTuple):
    shape: Shape
    read: Callable[[slice], Array]  # along the first axis
    type: GgmlType = GgmlType.F32  # of what is read
    native: Native | None = None


def quantization_settings(folder: Path, config: Metadata) -> Metadata:
    """Empty for a checkpoint of floats. Refuses a method that cannot be read."""
    given = config.get("quantization_config")
    if given is None and read_json(folder / "hf_quant_config.json"):  # older ModelOpt checkpoints have only that
        given = {"quant_method": "modelopt"}
    if given is None:
        return Metadata({})
    settings = Metadata(given if isinstance(given, dict) else {})
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    # One that rounds as it runs holds floats, and the method is its architecture's own: see `hf_preparation`.
    if method == "none" or (settings.get("quantization_mode") == "online" and method == config.get("model_type")):
        return Metadata({})
    if method not in _METHODS:
        raise UnsupportedError(
            f"{folder} is already quantized (quantization_config has the method {method!r:.60}), "
            f"and only {', '.join(_METHODS)} can be read; convert the original"
        )
    if settings.get("transform_config"):
        raise UnsupportedError(f"{folder} rotates its activations (transform_config), which cannot be converted")
    return Metadata({**settings, "quant_method": method})


class Joiner:
    """A weight's layout shows in its tensors' names and types. Those that are joined leave `files.shapes`."""

    def __init__(self, files: Safetensors, settings: Metadata) -> None:
        self._files, self._shapes, self._dtypes, self._settings = files, files.shapes, files.dtypes, settings
        self._method, self._mapped = settings.get("quant_method"), files.mapped

    def joined(self) -> dict[str, Joined]:
        found = dict(self._sharded_tables())
        if not self._method:
            return found
        for name in list(self._shapes):
            if _NO_EFFECT.fullmatch(name):
                del self._shapes[name]
        for name in [name for name in self._shapes if "scale" not in name.rpartition(".")[2]]:
            if name in self._shapes and (weight := self._weight(name)):
                del self._shapes[name]
                found[re.sub(r"\.(qweight|weight_packed)$", ".weight", name)] = weight
        if self._method == "bitnet" and not found:
            raise ModelFileError("the checkpoint has no packed ternary weights, as its quantization_config says")
        return found

    def _weight(self, name: str) -> Joined | None:
        dtype, module = self._dtypes[name], name.rpartition(".")[0]
        if self._method == "bitnet":
            return self._ternary(name) if dtype == "U8" else None
        if self._method == "gptq":
            return self._gptq(name, module) if name.endswith(".qweight") else None
        if name.endswith("_blocks") and dtype == "U8":
            return self._mxfp4(name, name.removesuffix("blocks") + "scales", in_blocks=True)
        if name.endswith(".weight_packed") and dtype == "I32":
            return self._packed_integers(name, module)
        if dtype not in (*_FP8, "I8", "U8") or name.endswith("zero_point"):
            return None
        stem = name.removesuffix("_packed")
        names = [f"{stem}_scale_inv", f"{stem}_scale"]
        names += [f"{module}.scale", f"{module}.qscale_weight"] if name.endswith(".weight") else []
        scales = next((one for one in names if one in self._shapes), names[self._method not in _FP8_METHODS])
        if dtype not in _FP8 and self._dtypes.get(scales) in _EXPONENTS:
            return self._mxfp4(name, scales, in_blocks=False)
        if dtype == "U8" and f"{name}_amax" in self._shapes:
            return self._nvfp4_stack(name, scales)
        return self._nvfp4(name, scales, module) if dtype == "U8" else self._scaled(name, scales)

    def _take(self, name: str, part: str, dtypes: tuple[str, ...], *shapes: Shape) -> str:
        if self._shapes.pop(part, None) not in shapes:
            raise ModelFileError(f"{name} needs the tensor {part}, with shape {shapes[0]}")
        if self._dtypes[part] not in dtypes:
            raise ModelFileError(f"{part} has type {self._dtypes[part]}, but must be {' or '.join(dtypes)}")
        return part

    def _take_factor(self, name: str, part: str) -> Callable[[], float]:
        self._take(name, part, tuple(FLOAT_TYPES), (1,), (), (1, 1))
        return partial(self._factor, part)

    def _factor(self, part: str) -> float:
        if not 0 < (factor := float(self._mapped(part).astype(float).item())) < math.inf:
            raise ModelFileError(f"{part} is {factor}, but must be above 0")
        return factor

    def _matrix(self, name: str) -> tuple[int, int]:
        match self._shapes[name]:
            case (rows, columns) if rows and columns:
                return rows, columns
        raise ModelFileError(f"{name} holds packed weights, but is no matrix")

    def _bytes(self, name: str) -> Bytes:
        return self._mapped(name).view(np.uint8)

    def _floats(self, name: str) -> Floats:
        values = self._mapped(name).astype(np.float32)
        with np.errstate(over="ignore"):  # the encoder refuses what is not finite
            return np.exp2(values - 127) if self._dtypes[name] in _EXPONENTS else values

    def _schemes(self) -> list[Metadata]:
        """How each group of layers has its weights, in compressed-tensors."""
        groups = self._settings.get("config_groups")
        given = (
            [group.get("weights") for group in groups.values() if isinstance(group, dict)]
            if isinstance(groups, dict)
            else []
        )
        return [Metadata({k: v for k, v in one.items() if v is not None}) for one in given if isinstance(one, dict)]

    def _ternary(self, name: str) -> Joined:
        """The two classes of layer store scales that are each other's inverse."""
        require_setting(self._settings, "use_rms_norm", False)
        require_setting(self._settings, "linear_class", "bitlinear", "autobitlinear")
        require_setting(self._settings, "quantization_mode", "offline")
        factor, (height, width) = self._take_factor(name, f"{name}_scale"), self._matrix(name)
        power = 1 if self._settings.get("linear_class") == "autobitlinear" else -1
        return Joined(
            (4 * height, width),
            lambda rows: unpacking.ternary_rows(self._bytes(name), rows) * np.float32(factor() ** power),
        )

    def _mxfp4(self, name: str, scales: str, *, in_blocks: bool) -> Joined:
        shape = self._shapes[name]
        if (
            len(shape) < 2 + in_blocks
            or not all(shape)
            or (shape[-1] != 16 if in_blocks else shape[-1] % 16)
            or self._dtypes.get(scales, "U8") not in _EXPONENTS
        ):
            raise ModelFileError(f"{name} is not in blocks of 16 bytes, each with a byte for its scale")
        blocks = shape[:-1] if in_blocks else (*shape[:-1], shape[-1] // 16)
        self._take(name, scales, _EXPONENTS, blocks)

        def read(rows: slice) -> Bytes:
            return unpacking.mxfp4_rows(self._bytes(name)[rows], self._bytes(scales)[rows])

        return Joined((*blocks[:-1], 32 * blocks[-1]), read, GgmlType.MXFP4)

    def _nvfp4(self, name: str, scales: str, module: str) -> Joined:
        """ModelOpt stores the matrix's factor, and compressed-tensors its inverse."""
        height, width = self._matrix(name)
        if width % 8:
            raise ModelFileError(f"{name} is not in groups of 8 bytes")
        self._take(name, scales, ("F8_E4M3",), (height, width // 8))
        ends = {"weight_scale_2": 1, "weight_global_scale": -1}
        end = next((end for end in ends if f"{module}.{end}" in self._shapes), None)
        stored = self._take_factor(name, f"{module}.{end}") if end else lambda: 1.0

        def factor() -> float:
            return float(stored() ** ends.get(end or "", 1))

        def read(rows: slice) -> Floats:
            return unpacking.nvfp4_floats(self._bytes(name)[rows], self._bytes(scales)[rows]) * np.float32(factor())

        native = Native(GgmlType.NVFP4, lambda: unpacking.nvfp4_rows(self._bytes(name), self._bytes(scales)), factor)
        return Joined((height, 2 * width), read, native=native)

    def _nvfp4_stack(self, name: str, scales: str) -> Joined:
        """Experts as Inkling 2 has them: each one's factor is its largest weight, over a number that all share."""
        if len(shape := self._shapes[name]) != 3 or not all(shape) or shape[2] % 8:
            raise ModelFileError(f"{name} is not a stack of matrices in groups of 8 bytes")
        self._take(name, scales, ("F8_E4M3",), (*shape[:2], shape[2] // 8))
        largest = self._take(name, f"{name}_amax", tuple(FLOAT_TYPES), shape[:1])
        divisor = self._take_factor(name, f"{name}_outer_scale_denominator")

        def read(experts: slice) -> Floats:
            values = np.stack([*map(unpacking.nvfp4_floats, self._bytes(name)[experts], self._bytes(scales)[experts])])
            scaled: Floats = values * (self._floats(largest)[experts, None, None] / np.float32(divisor()))
            return scaled

        return Joined((*shape[:2], 2 * shape[2]), read)

    def _tile(self, name: str, scales: str) -> Shape:
        """The weights that share a scale. Only a tile that the settings name may overhang the tensor."""
        shape, counts = self._shapes[name], self._shapes.get(scales, ())
        if len(counts) == 2 * len(shape) and set(counts[1::2]) == {1}:  # ModelOpt's are shaped for broadcasting
            counts = counts[::2]
        counts += (1,) * (len(shape) - len(counts))
        named = [self._settings.get("weight_block_size"), *(one.get("block_structure") for one in self._schemes())]
        for given in filter(None, named):
            if not (isinstance(given, list) and [type(size) for size in given] == [int, int] and min(given) > 0):
                raise ModelFileError(f"a tile of scales must have two sizes above 0, but is {given!r:.60}")
            tile = (1,) * (len(shape) - 2) + tuple(given)
            expected = tuple(map(ceil_div, shape, tile))
            if len(shape) > 1 and (counts == expected or (len(shape) == 2 and given is named[0])):
                self._take(
                    name,
                    scales,
                    (*FLOAT_TYPES, *_EXPONENTS),
                    self._shapes.get(scales, expected) if counts == expected else expected,
                )
                return tile
        fits = len(counts) == len(shape) and all(
            n and size and size % n == 0 for size, n in zip(shape, counts, strict=True)
        )
        self._take(name, scales, (*FLOAT_TYPES, *_EXPONENTS), self._shapes.get(scales, ()) if fits else shape[:1])
        return tuple(size // count for size, count in zip(shape, counts, strict=True))

    def _scaled(self, name: str, scales: str) -> Joined:
        """FP8 or INT8, with a scale for the tensor, for each row, or for each tile."""
        if not (shape := self._shapes[name]) or not all(shape):
            raise ModelFileError(f"{name} holds 8-bit weights, but has the shape {shape}")
        tile = self._tile(name, scales)
        counts = tuple(map(ceil_div, shape, tile))

        def read(rows: slice) -> Floats:
            return unpacking.scaled_rows(self._mapped(name), self._floats(scales).reshape(counts), tile, rows)

        native = Native(GgmlType.F8_E4M3, partial(self._bytes, name), lambda: self._floats(scales).item())
        return Joined(shape, read, native=native if counts == (1, 1) and self._dtypes[name] == "F8_E4M3" else None)

    def _groups(self, name: str, part: str, width: int, size: int) -> tuple[int, Callable[[], Array]]:
        """How many groups a row has, and that of each column: as `part` lists them, or else in runs of `size`."""
        size = min(size, width) if size > 0 else width
        count = ceil_div(width, size)
        if part not in self._shapes:
            return count, lambda: np.arange(width) // size
        self._take(name, part, ("I32", "I64"), (width,))

        def listed() -> Array:
            if (groups := self._mapped(part)).min() < 0 or groups.max() >= count:
                raise ModelFileError(f"{part} names a group outside the {count} that there are")
            return groups

        return count, listed

    def _gptq(self, name: str, module: str) -> Joined:
        """Its tensors are transposed. The first version stores each zero point less one."""
        require_setting(self._settings, "bits", 4, 2, 8)
        form = "checkpoint_format" if "checkpoint_format" in self._settings else "format"
        require_setting(self._settings, form, "gptq", "gptq_v2")
        bits, (words, height) = self._settings.integer("bits"), self._matrix(name)
        if self._dtypes[name] != "I32":
            raise UnsupportedError(f"{name} is packed in {self._dtypes[name]}, but only I32 is supported")
        width, step = words * 32 // bits, int(self._settings.get(form, "gptq") == "gptq")
        count, groups = self._groups(name, f"{module}.g_idx", width, self._settings.integer("group_size", -1))
        scales = self._take(name, f"{module}.scales", tuple(FLOAT_TYPES), (count, height))
        zeros = self._take(name, f"{module}.qzeros", ("I32",), (count, ceil_div(height * bits, 32)))

        def read(rows: slice) -> Floats:
            codes = unpacking.unpacked(self._mapped(name)[:, rows].T, bits, np.arange(width))
            points = unpacking.unpacked(self._mapped(zeros), bits, np.arange(height)[rows]).T + step
            values: Floats = (codes - points[:, groups()]) * self._floats(scales)[:, rows].T[:, groups()]
            return values

        return Joined((height, width), read)

    def _packed_integers(self, name: str, module: str) -> Joined:
        """compressed-tensors' `pack-quantized`. Zero points are packed down the columns."""
        (height, words), scales, zeros = self._matrix(name), f"{module}.weight_scale", f"{module}.weight_zero_point"
        stated = self._mapped(self._take(name, f"{module}.weight_shape", ("I32", "I64"), (2,))).tolist()
        width, counts = stated[1], self._shapes.get(scales, ())[1:]
        schemes = {
            (one.count("num_bits", limit=8), one.integer("group_size", -1))
            for one in self._schemes()
            if one.get("type", "int") == "int"
        }
        fitting = [
            (bits, size) for bits, size in schemes if stated[0] == height and ceil_div(width, 32 // bits) == words
        ]
        fitting = [
            (bits, size)
            for bits, size in fitting
            if len(fitting) == 1 or counts == (ceil_div(width, size) if size > 0 else 1,)
        ]
        if len(fitting) != 1:
            raise ModelFileError(f"{name} with the shape {stated} does not fit exactly one of config_groups")
        [(bits, size)] = fitting
        count, groups = self._groups(name, f"{module}.weight_g_idx", width, size)
        self._take(name, scales, tuple(FLOAT_TYPES), (height, count))
        if has_zeros := zeros in self._shapes:
            self._take(name, zeros, ("I32",), (ceil_div(height, 32 // bits), count))

        def read(rows: slice) -> Floats:
            codes = unpacking.unpacked(self._mapped(name)[rows], bits, np.arange(width))
            codes -= (
                unpacking.unpacked(self._mapped(zeros).T, bits, np.arange(height)[rows]).T[:, groups()]
                if has_zeros
                else 2 ** (bits - 1)
            )
            values: Floats = codes * self._floats(scales)[rows][:, groups()]
            return values

        return Joined((height, width), read)

    def _sharded_tables(self) -> Iterator[tuple[str, Joined]]:
        """Those of FP8 share one scale."""
        tables: dict[str, dict[str, Shape]] = {}
        for found in sorted(filter(None, map(_SHARD.fullmatch, self._shapes)), key=lambda found: int(found[2])):
            shards = tables.setdefault(f"{found[1]}.weight", {})
            if int(found[2]) != len(shards):
                raise ModelFileError(f"the checkpoint has no tensor {found[1]}.shard_{len(shards)}.weight")
            shards[found[0]] = self._shapes.pop(found[0])
        for name, shards in tables.items():
            kinds = {(self._dtypes[shard], len(shape), shape[1:]) for shard, shape in shards.items()}
            dtype, axes, width = kinds.pop()
            if kinds or axes != 2 or dtype not in (*FLOAT_TYPES, *_FP8):
                raise ModelFileError(f"the shards of {name} are not matrices of one type of float and one width")
            factor = self._take_factor(name, f"{name}_scale") if dtype in _FP8 else None
            heights = {shard: shape[0] for shard, shape in shards.items()}
            read = partial(self._shard_rows, heights, factor)
            yield name, Joined((sum(heights.values()), *width), read, FLOAT_TYPES.get(dtype, GgmlType.F32))

    def _shard_rows(self, heights: dict[str, int], factor: Callable[[], float] | None, rows: slice) -> Array:
        span, parts, first = range(sum(heights.values()))[rows], [], 0
        for shard, height in heights.items():
            if (start := max(span.start - first, 0)) < (stop := min(span.stop - first, height)):
                parts.append(self._mapped(shard)[start:stop])
            first += height
        values = np.concatenate(parts)
        return values.astype(np.float32) * np.float32(factor()) if factor else values
