"""A vocabulary: its tokens, the special ones that are cut out of text first, and the way back to bytes."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from pyllama.core.tokenizer.bpe import Bpe
from pyllama.core.tokenizer.pretokenizers import find_pre_tokenizer
from pyllama.core.tokenizer.special import NO_TOKEN, TOKEN_TYPES, Attr, find_roles
from pyllama.core.tokenizer.spm import Spm
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml.metadata import Metadata
from pyllama.ggml.types import Array

log = logging.getLogger(__name__)

_KEY = "tokenizer.ggml"
_NORMAL = int(Attr.NORMAL)
_CONTROL = int(Attr.CONTROL | Attr.UNKNOWN)
_SPECIAL = _CONTROL | int(Attr.USER_DEFINED)
_DEFAULT_ROLES = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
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
        self.kind = metadata.string(f"{_KEY}.model")
        if self.kind not in _DEFAULT_ROLES:
            raise UnsupportedError(f"the tokenizer {self.kind!r} is not supported; those that are: llama, gpt2")
        self.texts = metadata.strings(f"{_KEY}.tokens")
        self.scores = self._per_token(metadata, "scores", 0).astype(np.float32)
        ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        self.roles = find_roles(metadata, ids, len(self.texts), _DEFAULT_ROLES[self.kind])
        types = self._per_token(metadata, "token_type", TOKEN_TYPES.index(Attr.NORMAL)).astype(np.int64)
        self.attrs = np.array(TOKEN_TYPES)[np.where((types > 0) & (types < len(TOKEN_TYPES)), types, 0)]
        self.attrs[list(self.roles.found_by_text)] |= Attr.CONTROL

        self._encoder: Bpe | Spm
        if self.kind == "gpt2":
            if not metadata.string(f"{_KEY}.pre", ""):
                log.warning("the file names no pre-tokenizer, so the default is used; replies may be worse for it")
            pre = find_pre_tokenizer(metadata.string(f"{_KEY}.pre", "") or "default")
            add_bos, clean_spaces, self._space_prefix = pre.add_bos, pre.clean_spaces, False
            self._encoder = Bpe(ids, metadata.strings(f"{_KEY}.merges"), pre)
        else:
            add_bos, clean_spaces, self._space_prefix = True, False, metadata.flag(f"{_KEY}.add_space_prefix", True)
            tokens = zip(self.texts, self.scores.tolist(), self.attrs.tolist(), strict=True)
            ordinary = {text: score for text, score, attr in tokens if not attr & _CONTROL}
            self._encoder = Spm(ids, ordinary, self.roles.tokens["unk"], self._space_prefix)
        self._clean_spaces = metadata.flag(f"{_KEY}.clean_spaces", clean_spaces)
        self.add_bos = metadata.flag(f"{_KEY}.add_bos_token", add_bos) and self.bos != NO_TOKEN
        self.add_eos = metadata.flag(f"{_KEY}.add_eos_token", False) and self.eos != NO_TOKEN
        self.add_sep = metadata.flag(f"{_KEY}.add_sep_token", False)
        special = [token for token in np.flatnonzero(self.attrs & _SPECIAL).tolist() if self.texts[token]]
        self._special = sorted(special, key=lambda token: -len(self.texts[token].encode(errors="surrogateescape")))

    def _per_token(self, metadata: Metadata, name: str, default: int) -> Array:
        values = metadata.numbers(f"{_KEY}.{name}", np.full(len(self.texts), default))
        if len(values) < len(self.texts):
            raise ModelFileError(f"{_KEY}.{name} has {len(values)} entries for {len(self.texts)} tokens")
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
        return next(iter(self._encoder.encode("\n")), NO_TOKEN)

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
        return [self.bos] * (add_special and self.add_bos) + tokens + [self.eos] * (add_special and self.add_eos)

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
