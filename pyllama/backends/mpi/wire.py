"""A message: the length of its header, the header in JSON, and the bytes of its arrays. Nothing is pickled."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyllama.ggml.types import Array, round_up

WORD = 8  # bytes. Each part is padded to whole words, which is also what MPI counts, so that 16 GiB fit in one message.

_LENGTH = struct.Struct("<Q")
_TYPES = {name: np.dtype(name) for name in ("<f4", "<i4", "|u1")}


class WireMessage(NamedTuple):
    fields: dict[str, Any]
    arrays: Sequence[Array] = ()


def pack(message: WireMessage) -> bytes:
    outline = [(array.dtype.str, array.shape) for array in message.arrays]
    header = json.dumps([message.fields, outline], separators=(",", ":"), default=np.generic.item).encode()
    parts: list[bytes | memoryview] = [_LENGTH.pack(len(header)), header, bytes(-len(header) % WORD)]
    for array in message.arrays:
        parts += [np.ascontiguousarray(array).data, bytes(-array.nbytes % WORD)]
    return b"".join(parts)


def unpack(data: bytes | bytearray) -> WireMessage:
    """Its arrays are views of `data`."""
    (length,) = _LENGTH.unpack_from(data)
    fields, outline = json.loads(data[_LENGTH.size : _LENGTH.size + length])
    arrays, offset = [], _LENGTH.size + round_up(length, WORD)
    for name, shape in outline:
        arrays.append(np.frombuffer(data, _TYPES[name], math.prod(shape), offset).reshape(shape))
        offset += round_up(arrays[-1].nbytes, WORD)
    return WireMessage(fields, arrays)
