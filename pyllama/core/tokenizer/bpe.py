"""BPE with a list of merges. Most are byte-level, like GPT-2: tokens spell each byte as one printable character."""

import codecs
import logging
import operator
import re
import unicodedata
from collections.abc import Iterator
from functools import cache, cached_property, partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Literal

from pyllama.core.tokenizer.encoder import KEY, SPACE, Tokens, WordCache, all_known, joined, raw_bytes, word_starts
from pyllama.core.tokenizer.merges import Merges
from pyllama.core.tokenizer.pretokenizers import FROM_THE_RIGHT, WHITE_SPACE, PreTokenizer, lowercase
from pyllama.ggml.gguf.metadata import Metadata

if TYPE_CHECKING:
    import regex

log = logging.getLogger(__name__)

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = {byte: 0x100 + rank for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
_SPELLING = "".join(chr(_STAND_INS.get(byte, byte)) for byte in range(256))
_SPELLED_SPACE = _SPELLING[ord(" ")]
_HIDDEN_SPACE = "\ud801"  # is in no text
_ACCENT = r"[\p{M}\uff9e\uff9f]"  # NFKC makes marks of those two
_PLAIN_WORD = re.compile("[A-Z]?[a-z]+").fullmatch
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(_SPELLING)}


def spelled(data: bytes) -> str:
    """As a byte-level vocabulary writes it."""
    return codecs.charmap_decode(data, "strict", _SPELLING)[0]


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex

    direction = regex.REVERSE if pattern.startswith(FROM_THE_RIGHT) else 0
    return regex.compile(f"({pattern.removeprefix(FROM_THE_RIGHT)})", regex.VERSION1 | direction)


def cut(pieces: list[str], pattern: str) -> list[str]:
    split, step = _compiled(pattern).split, -1 if pattern.startswith(FROM_THE_RIGHT) else 1
    # Left to itself, the library releases the GIL at each match, which is slow.
    return [part for piece in pieces for part in split(piece, concurrent=False)[::step] if part]


def composed(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    """Normalize. Python takes quadratic time on a pile of accents, so one higher than any language has is cut up."""
    if text.isascii():
        return text
    return "".join(unicodedata.normalize(form, part) for part in cut([text], f"(?<={_ACCENT}{{64}}){_ACCENT}{{1,64}}"))


class Bpe:
    def __init__(self, metadata: Metadata, tokens: Tokens, pre: PreTokenizer) -> None:
        self._ids, self._unknown, self._pre = tokens.ids, tokens.unknown, pre
        self._whole_words = metadata.flag(f"{KEY}.ignore_merges", pre.whole_words)
        is_exact = metadata.flag(f"{KEY}.pre_exact", False)
        self._patterns = pre.original if is_exact and pre.original else pre.patterns
        self._composes = is_exact and metadata.flag(f"{KEY}.normalizer.nfc", False)
        self._folds = metadata.flag(f"{KEY}.normalizer.nfkc", False)
        lacks_merges = metadata.string(f"{KEY}.pre", "") == "kimi-k2" and f"{KEY}.merges" not in metadata
        self._merge_list = [] if lacks_merges else metadata.strings(f"{KEY}.merges")
        self._words = WordCache(self._encode_words)
        self._stretches = WordCache(self._encode_stretches)

    @cached_property
    def _merges(self) -> Merges:
        return Merges(self._merge_list)

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        return word_starts(merge.replace(" ", "") for merge in self._merge_list if SPACE in merge[1:])

    def encode(self, text: str) -> list[int]:
        if self._folds or self._composes:
            text = composed(text, "NFKC" if self._folds else "NFC")
        text = self._pre.normalize(text)
        if not self._pre.byte_level:
            lines = (line.replace(" ", self._pre.space) for line in self._cut(text))
            return self._words.encode([word for line in lines for word in self._word_starts.split(line) if word])
        stretches = re.sub(self._pre.unsure_spaces, _HIDDEN_SPACE, text).split(" ")  # twice as quick as re.split
        return self._words.encode(self._cut(stretches.pop(0))) + self._stretches.encode(stretches)

    def _cut(self, text: str) -> list[str]:
        words = [text.replace(_HIDDEN_SPACE, " ")]
        for pattern in self._patterns:
            words = cut(words, pattern)
        return words

    def _encode_stretches(self, stretches: list[str]) -> list[list[int]]:
        """Each follows a space at which a word is sure to start. Most are one plain word, which no pattern cuts."""
        are_plain = list(map(bool, map(_PLAIN_WORD, stretches)))
        plain = self._encode_spelled(list(map(_SPELLED_SPACE.__add__, compress(stretches, are_plain))))
        cut_up = [self._cut(" " + text) for text in compress(stretches, map(operator.not_, are_plain))]
        tokens = self._words.find(chain.from_iterable(cut_up))
        sources = (joined(words, tokens) for words in cut_up), iter(plain)
        return [next(sources[is_plain]) for is_plain in are_plain]

    def _encode_words(self, words: list[str]) -> list[list[int]]:
        if self._pre.byte_level:
            words = [spelled(raw_bytes(word)) for word in words]
        return self._encode_spelled(words)

    def _encode_spelled(self, words: list[str]) -> list[list[int]]:
        find, line_ends = self._ids.get, self._pre.whole_line_ends
        wholes = (
            map(find, words) if self._whole_words else (find(w) if line_ends and w[0] == "\n" else None for w in words)
        )
        pairs = list(zip(words, wholes, strict=True))
        merged = self._merges.apply([word for word, token in pairs if token is None])
        return [self._tokens_of(merged[word]) if token is None else [token] for word, token in pairs]

    def _tokens_of(self, pieces: list[str]) -> list[int]:
        ids = self._ids
        try:
            return [ids[piece] for piece in pieces]
        except KeyError:
            return [token for piece in pieces for token in ([ids[piece]] if piece in ids else self._bytes_of(piece))]

    def _bytes_of(self, piece: str) -> Iterator[int]:
        if not self._pre.has_byte_tokens:
            yield from all_known([self._unknown])
            return
        for byte in self.piece(piece) if self._pre.byte_level else raw_bytes(piece):
            text = _SPELLING[byte] if self._pre.byte_level else f"<0x{byte:02X}>"
            if text in self._ids:
                yield self._ids[text]
            else:
                _warn_missing(byte)

    def piece(self, text: str) -> bytes:
        if not self._pre.byte_level:
            return raw_bytes(text.replace(self._pre.space, " "))
        return b"".join([_BYTES.get(letter) or raw_bytes(letter) for letter in text])


class WhitespaceBpe(Bpe):
    """BPE on what lies between white space, which is dropped. It may lower case."""

    def __init__(self, metadata: Metadata, tokens: Tokens, pre: PreTokenizer) -> None:
        super().__init__(metadata, tokens, pre)
        self._lowers = metadata.flag(f"{KEY}.normalizer.lowercase", metadata.string(f"{KEY}.pre", "") != "whitespace")
        self._dotted_i = "İ" if metadata.flag(f"{KEY}.pre_exact", False) else "i"  # llama.cpp drops the dot
        self._parts = WordCache(partial(map, super().encode))

    def encode(self, text: str) -> list[int]:
        text = lowercase(text.replace("İ", self._dotted_i)) if self._lowers else text
        return self._parts.encode([part for part in WHITE_SPACE.split(text) if part])


@cache
def _warn_missing(byte: int) -> None:
    log.warning("the vocabulary has no token for the byte 0x%02X, so it is left out", byte)
