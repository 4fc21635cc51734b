"""Reads and writes SentencePiece models, which are protobuf, by the field numbers of sentencepiece_model.proto."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from pyllama.core.tokenizer.special import TOKEN_TYPES, Attr

Entry = tuple[str, float, Attr]  # a token's text, score and type

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5  # wire types
_FIXED_SIZES = {_FIXED64: 8, _FIXED32: 4}
_UNIGRAM, _BPE = 1, 2  # model types
_NORMAL, _UNKNOWN, _BYTE = 1, 2, 6  # piece types
_DAMAGED = "the SentencePiece model is cut short or damaged"


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it stops."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError(_DAMAGED)


def _read_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a protocol buffer. A value is an integer or bytes."""
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        if tag & 7 == _VARINT:
            number, at = _read_varint(data, at)
            yield tag >> 3, number
            continue
        size, start = _read_varint(data, at) if tag & 7 == _SIZED else (_FIXED_SIZES.get(tag & 7, len(data)), at)
        if (at := start + size) > len(data):
            raise ValueError(_DAMAGED)
        yield tag >> 3, data[start:at]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, value: int | float | bytes) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | _SIZED) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | _FIXED32) + struct.pack("<f", value)
    return _varint(number << 3 | _VARINT) + _varint(value)


def bpe_model_proto(scores: Mapping[str, float]) -> bytes:
    """A BPE model that does no normalizing. Its pieces are the 256 bytes, the unknown piece, and then these."""
    pieces = [(f"<0x{byte:02X}>", 0.0, _BYTE) for byte in range(256)]
    pieces += [("<unk>", 0.0, _UNKNOWN), *((text, score, _NORMAL) for text, score in scores.items())]
    model = [_field(1, _field(1, text.encode()) + _field(2, score) + _field(3, kind)) for text, score, kind in pieces]
    trainer = _field(3, _BPE) + _field(35, True)  # model_type, byte_fallback
    normalizer = _field(3, False) + _field(4, False)  # add_dummy_prefix, remove_extra_whitespaces
    return b"".join([*model, _field(2, trainer), _field(3, normalizer)])


def _entry(data: bytes) -> Entry:
    piece = dict(_read_fields(data))
    return piece[1].decode(), struct.unpack("<f", piece.get(2, bytes(4)))[0], TOKEN_TYPES[piece.get(3, _NORMAL)]


class SentencePieceModel(NamedTuple):
    """What conversion needs of a tokenizer.model file."""

    entries: list[Entry]
    is_unigram: bool
    has_bytes: bool
    charsmap: bytes
    space_prefix: bool
    merge_spaces: bool

    @classmethod
    def parse(cls, data: bytes) -> Self:
        fields = list(_read_fields(data))
        parts = dict(fields)
        if not {1, 2, 3} <= parts.keys():
            raise ValueError(_DAMAGED)
        trainer, normalizer = dict(_read_fields(parts[2])), dict(_read_fields(parts[3]))
        return cls(
            entries=[_entry(value) for number, value in fields if number == 1],
            is_unigram=trainer.get(3, _UNIGRAM) == _UNIGRAM,
            has_bytes=bool(trainer.get(35)),
            charsmap=normalizer.get(2, b""),
            space_prefix=bool(normalizer.get(3, True)),
            merge_spaces=bool(normalizer.get(4, True)),
        )
