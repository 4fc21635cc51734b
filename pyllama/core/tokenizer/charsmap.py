"""SentencePiece's precompiled normalization rules, which replace the longest matching bytes at each place.

The layout: the size of a double-array trie in bytes, as uint32; its uint32 units; the replacements, each ended by NUL.
A unit has its label in bits 0 to 7, "a key ends here" in bit 8, and in bits 10 to 31 the offset of its children, which
bit 9 shifts left by 8. The unit at that offset itself has bit 31 set, and in the rest the place of the replacement.
"""

import re
import struct
from functools import cached_property

from pyllama.core.tokenizer.encoder import KEY
from pyllama.errors import ModelFileError

_IS_VALUE, _KEY_ENDS, _WIDE_OFFSET = 1 << 31, 1 << 8, 1 << 9
_LONGEST_KEY = 256  # a damaged trie can have a loop
_INVALID_BYTE = re.compile("[\udc80-\udcff]")


def _damaged(why: str) -> ModelFileError:
    return ModelFileError(f"{KEY}.precompiled_charsmap is damaged: {why}")


def _offset(unit: int) -> int:
    return unit >> 10 << (8 if unit & _WIDE_OFFSET else 0)


class CharsMap:
    def __init__(self, data: bytes) -> None:
        size = int.from_bytes(data[:4], "little")
        if data and not (4 <= size <= len(data) - 4 and size % 4 == 0):
            raise _damaged(f"it has {len(data)} bytes, and gives its table {size}")
        self._units: tuple[int, ...] = struct.unpack_from(f"<{size // 4}I", data, 4) if data else (0,)
        self._replacements = data[4 + size :]

    def _child(self, node: int, byte: int) -> int | None:
        child = node ^ _offset(self._units[node]) ^ byte
        return child if byte and child < len(self._units) and self._units[child] & (_IS_VALUE | 0xFF) == byte else None

    def _replacement(self, node: int) -> bytes:
        at = node ^ _offset(self._units[node])
        start = self._units[at] & ~_IS_VALUE if at < len(self._units) else len(self._replacements)
        if (stop := self._replacements.find(b"\0", start)) < 0:
            raise _damaged("a replacement lies beyond its end")
        return self._replacements[start:stop]

    def _longest_rule(self, data: bytes, start: int) -> tuple[int, bytes] | None:
        node, found = 0, None
        for stop in range(start + 1, min(len(data), start + _LONGEST_KEY) + 1):
            if (child := self._child(node, data[stop - 1])) is None:
                break
            node = child
            if self._units[node] & _KEY_ENDS:
                found = stop, node
        return found and (found[0], self._replacement(found[1]))

    @cached_property
    def _untouched(self) -> re.Pattern[bytes]:
        """A run of ASCII where no rule can start, or else one character. Rules start at a letter for its accents."""

        def is_inert(byte: int) -> bool:
            node = self._child(0, byte)
            return node is None or not (self._units[node] & _KEY_ENDS or any(self._child(node, b) for b in range(128)))

        inert = re.escape(bytes(byte for byte in range(128) if is_inert(byte)))
        return re.compile(rb"(?s)[%b]+(?![\x80-\xff])|.[\x80-\xbf]{0,3}" % inert)

    def apply(self, text: str) -> str:
        """Each byte that is not UTF-8 becomes U+FFFD, to which no rule applies."""
        return "\ufffd".join(self._replaced(part.encode()) for part in _INVALID_BYTE.split(text))

    def _replaced(self, data: bytes) -> str:
        parts, start = [], 0
        while match := self._untouched.match(data, start):
            start, part = self._longest_rule(data, start) or (match.end(), match[0])
            parts.append(part)
        return b"".join(parts).decode(errors="replace")
