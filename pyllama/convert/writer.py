"""Writes a GGUF file, holding one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pyllama import progress
from pyllama.errors import ModelFileError
from pyllama.files import replacing
from pyllama.ggml import GgmlType
from pyllama.ggml.types import Array, Floats, Shape

_Value = gguf.GGUFValueType
_SCALAR_TYPES = {bool: _Value.BOOL, int: _Value.UINT32, float: _Value.FLOAT32, str: _Value.STRING}
_LARGEST = {GgmlType.F16: 65504.0, GgmlType.Q8_0: 127 * 65504.0}


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: Shape
    type: GgmlType
    data: Callable[[], Array]  # encoded in `type`

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


def encode(name: str, values: Floats, type: GgmlType) -> Array:
    largest = max(float(values.max()), -float(values.min()))
    if not largest <= _LARGEST.get(type, float(np.finfo(np.float32).max)):
        raise ModelFileError(f"the tensor {name} holds {largest:g}, which {type.name} cannot store as a weight")
    return np.ascontiguousarray(gguf.quants.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType(type)))


def write_gguf(target: Path, keys: Mapping[str, Any], tensors: Sequence[PlannedTensor]) -> None:
    """Integers are written as uint32, and floats as float32. `target` is replaced only by a whole file."""
    with replacing(target) as partial:
        writer = gguf.GGUFWriter(partial, keys["general.architecture"])
        try:
            for key, value in keys.items():
                _add_key(writer, key, value)
            for tensor in tensors:
                raw_type = gguf.GGMLQuantizationType(tensor.type)
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            done, total = 0, sum(tensor.nbytes for tensor in tensors)
            for tensor in tensors:
                progress.report(f"Writing {target.name}", done, total)
                writer.write_tensor_data(tensor.data())
                done += tensor.nbytes
            progress.report(f"Writing {target.name}", done, total)
        finally:
            writer.close()


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), _Value.ARRAY, getattr(_Value, value.dtype.name.upper()))
    elif isinstance(value, list):
        writer.add_key_value(key, value, _Value.ARRAY, _Value.STRING)
    elif (isinstance(value, int) and not 0 <= value < 2**32) or (isinstance(value, float) and abs(value) > 3.4e38):
        raise ModelFileError(f"{key} is {value}, which does not fit in a GGUF file")
    elif key != "general.architecture":  # the writer has added that one
        writer.add_key_value(key, value, _SCALAR_TYPES[type(value)])
