"""Reads a SentencePiece model, by the field numbers of sentencepiece_model.proto."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pyllama.core.tokenizer.special import TOKEN_TYPES, Attr

Entry = tuple[str, float, Attr]  # a token's text, score and type

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_UNIGRAM = 1


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number, and where it stops."""
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError("the SentencePiece model is cut short or damaged")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a protocol buffer. A value is an integer or bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            number, at = _varint(data, at)
            yield tag >> 3, number
            continue
        size, start = _varint(data, at) if tag & 7 == _SIZED else (_FIXED_SIZES.get(tag & 7, len(data)), at)
        if (at := start + size) > len(data):
            raise ValueError("the SentencePiece model is cut short or damaged")
        yield tag >> 3, data[start:at]


def _entry(data: bytes) -> Entry:
    piece = dict(_fields(data))
    return piece[1].decode(), struct.unpack("<f", piece.get(2, bytes(4)))[0], TOKEN_TYPES[piece.get(3, 1)]


@dataclass(frozen=True)
class SentencePieceModel:
    entries: list[Entry]
    is_unigram: bool
    has_bytes: bool
    charsmap: bytes
    space_prefix: bool
    merge_spaces: bool

    @classmethod
    def parse(cls, data: bytes) -> Self:
        fields = list(_fields(data))
        parts = dict(fields)
        if not {1, 2, 3} <= parts.keys():
            raise ValueError("the SentencePiece model is cut short or damaged")
        trainer, normalizer = dict(_fields(parts[2])), dict(_fields(parts[3]))
        return cls(
            entries=[_entry(value) for number, value in fields if number == 1],
            is_unigram=trainer.get(3, _UNIGRAM) == _UNIGRAM,
            has_bytes=bool(trainer.get(35)),
            charsmap=normalizer.get(2, b""),
            space_prefix=bool(normalizer.get(3, True)),
            merge_spaces=bool(normalizer.get(4, True)),
        )
