"""A vocabulary: its tokens, the special ones that are cut out of text first, and the way back to bytes."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from pyllama.core.tokenizer.encoder import KEY, Tokens
from pyllama.core.tokenizer.kinds import find_kind
from pyllama.core.tokenizer.special import NO_TOKEN, TOKEN_TYPES, Attr, find_roles
from pyllama.core.tokenizer.spm import Spm
from pyllama.errors import ArgumentError, ModelFileError
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Array

_NORMAL = int(Attr.NORMAL)
_CONTROL = int(Attr.CONTROL | Attr.UNKNOWN)
_SPECIAL = _CONTROL | int(Attr.USER_DEFINED)
_SPACE_CLEANUPS = ((rb" ([?!.,])", rb"\1"), (rb" ' ", rb"'"), (rb" ('(?:s|m|re|ve))", rb"\1"))

Fragment = str | int  # text, or a special token


def as_text(text: str | bytes) -> str:
    """Bytes that are not UTF-8 are carried as surrogate escapes. A str must be real Unicode."""
    if isinstance(text, bytes | bytearray):
        return text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        raise ArgumentError(f"text must be str or bytes, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text has a lone surrogate, U+{ord(text[error.start]):X}, at {error.start}") from None
    return text


class Vocab:
    def __init__(self, metadata: Metadata) -> None:
        self.kind = metadata.string(f"{KEY}.model")
        kind = find_kind(metadata)
        self.texts = metadata.strings(f"{KEY}.tokens")
        self.scores = self._per_token(metadata, "scores", 0).astype(np.float32)
        ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        self.roles = find_roles(metadata, ids, len(self.texts), kind.roles)
        types = self._per_token(metadata, "token_type", TOKEN_TYPES.index(Attr.NORMAL)).astype(np.int64)
        self.attrs = np.array(TOKEN_TYPES)[np.where((types > 0) & (types < len(TOKEN_TYPES)), types, 0)]
        self.attrs[list(self.roles.found_by_text)] |= Attr.CONTROL

        self._encoder = kind.encoder(
            metadata, Tokens(self.texts, ids, self.scores, self.attrs, self.roles.tokens["unk"])
        )
        self._space_prefix = metadata.flag(f"{KEY}.add_space_prefix", kind.space_prefix)
        self._clean_spaces = metadata.flag(f"{KEY}.clean_spaces", kind.clean_spaces)
        self.add_bos = metadata.flag(f"{KEY}.add_bos_token", kind.add_bos) and self.bos != NO_TOKEN
        self.add_eos = metadata.flag(f"{KEY}.add_eos_token", kind.add_eos) and self.eos != NO_TOKEN
        self.add_sep = metadata.flag(f"{KEY}.add_sep_token", kind.add_sep)
        # What add_special puts before and after a text.
        self.opening, self.closing = (
            [self.roles.tokens[role] for role in roles if self.roles.tokens[role] != NO_TOKEN]
            for roles in kind.frame or (("bos",) * self.add_bos, ("eos",) * self.add_eos)
        )
        special = [token for token in np.flatnonzero(self.attrs & _SPECIAL).tolist() if self.texts[token]]
        self._special = sorted(special, key=lambda token: -len(self.texts[token].encode(errors="surrogateescape")))

    def _per_token(self, metadata: Metadata, name: str, default: int) -> Array:
        values = metadata.numbers(f"{KEY}.{name}", np.full(len(self.texts), default))
        if len(values) < len(self.texts):
            raise ModelFileError(f"{KEY}.{name} has {len(values)} entries for {len(self.texts)} tokens")
        return values[: len(self.texts)]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def bos(self) -> int:
        return self.roles.tokens["bos"]

    @property
    def eos(self) -> int:
        return self.roles.tokens["eos"]

    @cached_property
    def newline(self) -> int:
        if isinstance(self._encoder, Spm):
            return self._encoder.byte_tokens[ord("\n")]
        return next(iter(self._encoder.encode("\n")), self.roles.tokens["pad"])

    def checked(self, token: int) -> int:
        if not isinstance(token, int | np.integer) or not 0 <= token < len(self.texts):
            raise ArgumentError(f"there is no token {token!r}: ids run from 0 to {len(self.texts) - 1}")
        return token

    def control_texts_in(self, text: str) -> list[str]:
        return [self.texts[t] for t in self._special if self.texts[t] in text and self.attrs[t] & _CONTROL]

    def split_special(self, text: str, parse_control: bool) -> list[Fragment]:
        """Cut out user-defined tokens, and control tokens if asked. The longest go first."""
        fragments: list[Fragment] = [text]
        for token in self._special:
            if self.texts[token] in text and (parse_control or not self.attrs[token] & _CONTROL):
                fragments = [part for fragment in fragments for part in _split(fragment, self.texts[token], token)]
        return [fragment for fragment in fragments if fragment != ""]

    def encode_fragments(self, fragments: Iterable[Fragment]) -> list[int]:
        return [t for part in fragments for t in (self._encoder.encode(part) if isinstance(part, str) else [part])]

    def tokenize(self, text: str | bytes, add_special: bool, parse_special: bool) -> list[int]:
        tokens = self.encode_fragments(self.split_special(as_text(text), parse_special))
        return self.opening + tokens + self.closing if add_special else tokens

    def piece(self, token: int, special: bool) -> bytes:
        """The token's bytes. A control token has none, unless `special`."""
        text, attr = self.texts[self.checked(token)], self.attrs.item(token)
        if attr == _NORMAL:
            return self._encoder.piece(text)
        if attr & _SPECIAL:
            return text.encode(errors="surrogateescape") if special or not attr & _CONTROL else b""
        if attr == Attr.BYTE and (match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(match[1])
        return b""

    def detokenize(self, tokens: Sequence[int], remove_special: bool, unparse_special: bool) -> bytes:
        pieces = [self.piece(token, unparse_special) for token in tokens]
        if pieces and remove_special and self.add_bos and tokens[0] == self.bos:
            pieces[0] = b""
        elif pieces and self._space_prefix:
            pieces[0] = pieces[0].removeprefix(b" ")
        if pieces and remove_special and self.add_eos and tokens[-1] == self.eos:
            pieces.pop()
        text = b"".join(pieces)
        for pattern, replacement in _SPACE_CLEANUPS if self._clean_spaces else ():
            text = re.sub(pattern, replacement, text)
        return text


def _split(fragment: Fragment, text: str, token: int) -> list[Fragment]:
    if isinstance(fragment, int):
        return [fragment]
    joined: list[Fragment] = [item for part in fragment.split(text) for item in (token, part)]
    return joined[1:]
