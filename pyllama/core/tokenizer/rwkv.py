"""RWKV's World tokenizer: the longest token each time. A file spells tokens as Python does the inside of b'...'."""

import re
from functools import cached_property

from pyllama.core.tokenizer.encoder import Lexicon, Tokens, all_known, raw_bytes
from pyllama.ggml.gguf.metadata import Metadata

_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.?))", re.DOTALL)
_CONTROLS = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _CONTROLS.get(match[2], match[2])


class RwkvEncoder:
    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        self._tokens = tokens

    @cached_property
    def _lexicon(self) -> Lexicon[bytes]:
        return Lexicon({self.piece(text): token for token, text in enumerate(self._tokens.texts)})

    def encode(self, text: str) -> list[int]:
        data, tokens, start = raw_bytes(text), [], 0
        while start < len(data):
            start, token = max(self._lexicon.matches(data, start), default=(start + 1, self._tokens.unknown))
            tokens.append(token)
        return all_known(tokens)

    @staticmethod
    def piece(text: str) -> bytes:
        return _ESCAPE.sub(_unescaped, raw_bytes(text))
