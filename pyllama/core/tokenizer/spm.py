"""SentencePiece BPE, as in Llama 2. The library does the merging, on a model rebuilt from the GGUF tokens."""

import re
from functools import cached_property
from typing import Any

from pyllama.core.tokenizer.encoder import KEY, Tokens, all_known, prefixes_first_only, with_spaces
from pyllama.core.tokenizer.sentencepiece_proto import bpe_model_proto
from pyllama.core.tokenizer.special import Attr
from pyllama.ggml.gguf.metadata import Metadata

_INVALID_BYTE = re.compile("([\udc80-\udcff])")  # as surrogateescape spells it
_UNUSABLE = re.compile(r"[\0\udc80-\udcff]|^(<0x[0-9A-F]{2}>|<unk>)\Z")


class Spm:
    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        ids, unknown = tokens.ids, tokens.unknown
        control = set(tokens.having(Attr.CONTROL | Attr.UNKNOWN))  # left out, so that no text can merge into one
        scored = enumerate(zip(tokens.texts, tokens.scores.tolist(), strict=True))
        self._scores = {text: score for id, (text, score) in scored if id not in control and not _UNUSABLE.search(text)}
        self._prefix = " " * (metadata.flag(f"{KEY}.add_space_prefix", True) and not prefixes_first_only(metadata))
        self.byte_tokens = [
            ids.get(f"<0x{byte:02X}>", ids.get(chr(byte), unknown) if byte < 128 else unknown) for byte in range(256)
        ]
        self._tokens = [*self.byte_tokens, unknown, *map(ids.__getitem__, self._scores)]  # by the rebuilt model's ids

    @cached_property
    def _processor(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=bpe_model_proto(self._scores))

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, part in enumerate(_INVALID_BYTE.split(self._prefix + text)):
            found = [ord(part) & 0xFF] if index % 2 else self._processor.encode(part)
            tokens += [self._tokens[piece] for piece in found]
        return all_known(tokens)

    piece = staticmethod(with_spaces)
