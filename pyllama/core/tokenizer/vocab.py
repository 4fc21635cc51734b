"""A vocabulary: its tokens, the special ones that are cut out of text first, and the way back to bytes."""

import re
import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby, product
from typing import TypeVar

import numpy as np

from pyllama.core.tokenizer.encoder import KEY, SPACE, Tokens, WordCache, prefixes_first_only, raw_bytes
from pyllama.core.tokenizer.kinds import WITHOUT_TOKENS, find_kind
from pyllama.core.tokenizer.special import (
    NO_TOKEN,
    SPECIAL,
    TOKEN_TYPES,
    Attr,
    find_attributes,
    find_roles,
    listed_tokens,
)
from pyllama.core.tokenizer.spm import Spm
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Array
from pyllama.owner import owned_cache

_NORMAL = int(Attr.NORMAL)
_CONTROL = int(Attr.CONTROL | Attr.UNKNOWN)
_SPECIAL = int(SPECIAL)
_REMEMBERED_FRAGMENTS = 1 << 22  # characters
_MAX_OWNERS = 8  # whose fragments are remembered
_LONG = 32  # a shorter fragment costs far more memory than its characters, so fewer of those are kept
_MAX_BLANK_TOKENS = 1 << 24
_UNICODE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_MARK_DIGITS = tuple(map(chr, range(0xD800, 0xD900)))  # surrogates, which no text has; three tell 2**24 tokens apart
_MARK_DIGIT = re.compile("[\ud800-\ud8ff]")
_MARK = re.compile(f"({_MARK_DIGIT.pattern * 3})")  # with {3}, a search is several times slower
_SPACE_CLEANUPS = ((rb" ([?!.,])", rb"\1"), (rb" ' ", rb"'"), (rb" ('(?:s|m|re|ve))", rb"\1"))

T = TypeVar("T")
Fragment = str | int  # text, or a special token


def join_texts(parts: Iterable[T]) -> list[T | str]:
    """Join the texts that meet, so that they are tokenized as one."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run)]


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
    """A model's tokenizer: its tokens and their roles, with tokenizing and detokenizing."""

    def __init__(self, metadata: Metadata) -> None:
        self.kind = metadata.string(f"{KEY}.model")
        kind = find_kind(metadata)
        self.texts = _blank_texts(metadata) if self.kind in WITHOUT_TOKENS else _texts(metadata)
        self.scores = self._per_token(metadata, "scores", 0).astype(np.float32)
        ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        self.roles = find_roles(metadata, ids, len(self.texts), kind.roles, kind.eog_texts)
        usual = Attr.UNDEFINED if self.kind in WITHOUT_TOKENS else Attr.NORMAL
        types = self._per_token(metadata, "token_type", TOKEN_TYPES.index(usual)).astype(np.int64)
        self.attrs = find_attributes(metadata, types, self.texts, ids, self.roles)

        self._encoder = kind.encoder(
            metadata, Tokens(self.texts, ids, self.scores, self.attrs, self.roles.tokens["unk"])
        )
        encode_all = partial(map, self._encoder.encode)
        self._fragment_caches = owned_cache(_MAX_OWNERS)(
            lambda: (WordCache(encode_all), WordCache(encode_all, _REMEMBERED_FRAGMENTS))
        )
        self._space_prefix = metadata.flag(f"{KEY}.add_space_prefix", kind.space_prefix)
        self._prefixes_first = prefixes_first_only(metadata)
        self._clean_spaces = metadata.flag(f"{KEY}.clean_spaces", kind.clean_spaces)
        padding = kind.roles.get("pad", NO_TOKEN)  # what llama.cpp gives where a line end is dropped
        self._no_newline = padding if padding < len(self.texts) else NO_TOKEN
        self._shown = _NORMAL | (int(Attr.UNUSED) if kind.shows_unused else 0)
        self.add_bos = (metadata.flag(f"{KEY}.add_bos_token", kind.add_bos) or kind.needs_bos) and self.bos != NO_TOKEN
        self.add_eos = metadata.flag(f"{KEY}.add_eos_token", kind.add_eos) and self.eos != NO_TOKEN
        self.add_sep = metadata.flag(f"{KEY}.add_sep_token", kind.add_sep)
        # Between the texts of a pair. To WordPiece without add_eos_token, add_sep_token means the one that ends a text.
        is_wordpiece = self.kind == "bert"
        self.doubles_sep = metadata.flag(f"{KEY}.add_sep_token", not is_wordpiece) and (
            not is_wordpiece or metadata.flag(f"{KEY}.add_eos_token", False)
        )
        self.ranking_prompt = metadata.string("tokenizer.chat_template.rerank", "")  # with {query} and {document}
        self.suppressed = listed_tokens(metadata, "suppress_tokens", len(self.texts))  # never to be sampled
        # What add_special puts before and after a text.
        self.opening, self.closing = (
            [self.roles.tokens[role] for role in roles if self.roles.tokens[role] != NO_TOKEN]
            for roles in kind.frame or (("bos",) * self.add_bos, ("eos",) * self.add_eos)
        )
        special = np.flatnonzero(self.attrs & _SPECIAL).tolist()
        self._special = sorted(special, key=lambda token: -len(raw_bytes(self.texts[token])))
        lists_strips = any(f"{KEY}.{side}_token_ids" in metadata for side in ("lstrip", "rstrip"))
        self._white_space = string.whitespace + _UNICODE_SPACES * lists_strips  # llama.cpp strips only ASCII
        self._special_starts = {self.texts[token][:2] for token in special}
        self._user_defined = [token for token in self._special if not self.attrs.item(token) & _CONTROL]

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
        with suppress(ArgumentError, UnsupportedError):  # it cannot be spelled
            return next(iter(self._encoder.encode("\n")), self._no_newline)
        return NO_TOKEN

    def checked(self, token: int) -> int:
        if not isinstance(token, int | np.integer) or not 0 <= token < len(self.texts):
            raise ArgumentError(f"there is no token {token!r}: ids run from 0 to {len(self.texts) - 1}")
        return token

    def _found_in(self, text: str, tokens: list[int]) -> list[int]:
        """There can be thousands, but they start in few ways."""
        starts = {start for start in self._special_starts if start in text}
        return [t for t in tokens if self.texts[t][:2] in starts and self.texts[t] in text] if starts else []

    def control_texts_in(self, text: str) -> list[str]:
        """Those that text from a user should not bring into a prompt as tokens."""
        found = self._found_in(text, self._special)
        return [self.texts[token] for token in found if self.attrs[token] & _CONTROL or token in self.roles.markers]

    def split_special(self, text: str, parse_control: bool) -> list[Fragment]:
        """Cut out user-defined tokens, and control tokens if asked. The longest go first.

        Each is replaced by a mark in the one string. A pass over a list of fragments for each would be quadratic.
        """
        if not (found := self._found_in(text, self._special if parse_control else self._user_defined)):
            return [text] if text else []
        if _MARK_DIGIT.search(text):
            as_text(text)  # refuses it
        marks = dict(zip(map("".join, product(_MARK_DIGITS, repeat=3)), found, strict=False))
        for mark, token in marks.items():
            text = mark.join(self._around(text, token))
        return [marks.get(part, part) for part in _MARK.split(text) if part]

    def _around(self, text: str, token: int) -> list[str]:
        parts, attr = text.split(self.texts[token]), self.attrs.item(token)
        if attr & Attr.LSTRIP:
            parts[:-1] = [part.rstrip(self._white_space) for part in parts[:-1]]
        if attr & Attr.RSTRIP:
            parts[1:] = [part.lstrip(self._white_space) for part in parts[1:]]
        return parts

    def encode_fragments(self, fragments: Iterable[Fragment], starts_text: bool = False) -> list[int]:
        """The tokens of what `split_special` gave. Some vocabularies put a space before what `starts_text`."""
        tokens = []
        for at, fragment in enumerate(fragments):
            if self._prefixes_first and starts_text and at == 0 and isinstance(fragment, str):
                fragment = fragment if fragment.startswith((" ", SPACE)) else SPACE + fragment
            tokens += self._encoder.encode(fragment) if isinstance(fragment, str) else [fragment]
        return tokens

    def encode_repeated(self, fragments: Sequence[Fragment]) -> list[int]:
        """As `encode_fragments`, for those that are likely to come again, as a chat's do with each turn."""
        texts = {one for one in fragments if isinstance(one, str)}
        short_fragments, long_fragments = self._fragment_caches()
        short = short_fragments.find([text for text in texts if len(text) < _LONG])
        long = long_fragments.find([text for text in texts if len(text) >= _LONG])
        tokens: list[int] = []
        for one in fragments:
            tokens += (short if len(one) < _LONG else long)[one] if isinstance(one, str) else (one,)
        return tokens

    def tokenize(self, text: str | bytes, add_special: bool, parse_special: bool) -> list[int]:
        tokens = self.encode_fragments(self.split_special(as_text(text), parse_special), starts_text=True)
        return self.opening + tokens + self.closing if add_special else tokens

    def piece(self, token: int, special: bool) -> bytes:
        """The token's bytes. A control token has none, unless `special`."""
        text, attr = self.texts[self.checked(token)], self.attrs.item(token)
        if attr & _SPECIAL:
            return raw_bytes(text) if special or not attr & _CONTROL else b""
        if attr & self._shown:
            return self._encoder.piece(text)
        if attr == Attr.BYTE and (match := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(match[1])
        return b""

    def detokenize(self, tokens: Sequence[int], remove_special: bool, unparse_special: bool) -> bytes:
        pieces = [self.piece(token, unparse_special) for token in tokens]
        if pieces and remove_special and self.add_bos and tokens[0] == self.bos:
            pieces[0] = b""
        elif pieces and self._space_prefix and not self._prefixes_first:
            pieces[0] = pieces[0].removeprefix(b" ")
        if self._prefixes_first and (first := next(filter(None, pieces), b"")):
            pieces[pieces.index(first)] = first.removeprefix(b" ")
        if pieces and remove_special and self.add_eos and tokens[-1] == self.eos:
            pieces.pop()
        text = b"".join(pieces)
        for pattern, replacement in _SPACE_CLEANUPS if self._clean_spaces else ():
            text = re.sub(pattern, replacement, text)
        return text


def _texts(metadata: Metadata) -> list[str]:
    texts = metadata.strings(f"{KEY}.tokens")
    return texts if all(texts) else [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)]


def _blank_texts(metadata: Metadata) -> list[str]:
    """A model with no tokenizer still has token ids."""
    key = f"{metadata.string('general.architecture', '')}.vocab_size"
    if not 0 <= metadata.integer(key, 0) <= _MAX_BLANK_TOKENS:
        raise ModelFileError(f"{key} is {metadata[key]}, but the limit is {_MAX_BLANK_TOKENS}")
    return [""] * metadata.integer(key, 0)
