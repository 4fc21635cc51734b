"""WordPiece, as in BERT. A GGUF file marks the pieces that start a word with "▁", and not the others with "##"."""

import re
import string
import unicodedata
from collections.abc import Callable
from functools import cached_property, partial

from pyllama.core.tokenizer.encoder import KEY, SPACE, Tokens, WordCache, all_known, with_spaces
from pyllama.core.tokenizer.special import Attr
from pyllama.ggml.gguf.metadata import Metadata

_IDEOGRAPH = (  # slow to compile, so that waits for its first use
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)
_INVISIBLE = ("Cc", "Cf", "Co", "Cs")
_LONGEST_WORD = 100


class _Translation(dict[int, str]):
    """A table for str.translate, filled as characters turn up."""

    def __init__(self, rule: Callable[[str], str]) -> None:
        self._rule = rule

    def __missing__(self, code: int) -> str:
        self[code] = self._rule(chr(code))
        return self[code]


def _cleaned(letter: str, spaces: str) -> str:
    category = unicodedata.category(letter)
    if letter in spaces or category[0] == "Z":
        return " "
    return "" if letter == "\ufffd" or category in _INVISIBLE else letter


def _as_llama_cpp(letter: str) -> str:
    """It keeps only the start of a decomposition, even of a Hangul syllable, and it drops every combining mark."""
    first = _cleaned(unicodedata.normalize("NFD", letter)[0], "\t\n\v\f\r\x85")
    if unicodedata.category(letter)[0] == "M":
        return ""
    return f" {first} " if re.match(_IDEOGRAPH, first) else first.lower()


def _punctuation_apart(letter: str) -> str:
    return f" {letter} " if letter in string.punctuation or unicodedata.category(letter)[0] == "P" else letter


class WordPiece:
    """A file that describes its normalizer is read as BERT's own tokenizer would. Any other is read as by llama.cpp."""

    def __init__(self, metadata: Metadata, tokens: Tokens) -> None:
        self._tokens = tokens
        self._described = any(f"{KEY}.normalizer.{name}" in metadata for name in ("lowercase", "strip_accents"))
        self._lowercase = metadata.flag(f"{KEY}.normalizer.lowercase", True)
        self._strip_accents = metadata.flag(f"{KEY}.normalizer.strip_accents", self._lowercase)
        self._split_ideographs = metadata.flag(f"{KEY}.normalizer.split_ideographs", True)
        self._longest_word = metadata.count(f"{KEY}.max_word_length", _LONGEST_WORD) if self._described else None
        self._normalized = _Translation(self._as_bert if self._described else _as_llama_cpp)
        self._spaced = _Translation(_punctuation_apart)
        self._words = WordCache(partial(map, self._encode_between_spaces))

    def _as_bert(self, letter: str) -> str:
        text = _cleaned(letter, "\t\n\r")
        if self._split_ideographs and re.match(_IDEOGRAPH, text):
            text = f" {text} "
        if self._strip_accents:
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        return text.lower() if self._lowercase else text

    @cached_property
    def _lengths(self) -> list[int]:
        """Those that pieces have, falling."""
        return sorted(set(map(len, self._tokens.texts)), reverse=True)

    @cached_property
    def _added(self) -> dict[str, int]:
        """The tokens that a fine-tune added. They are found anywhere in the normalized text."""
        tokens = self._tokens.having(Attr.USER_DEFINED) if self._described else []
        return {self._normalize(self._tokens.texts[token].removeprefix(SPACE)): token for token in tokens}

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        texts = sorted(filter(None, self._added), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        tokens = []
        for index, part in enumerate(self._added_pattern.split(self._normalize(text)) if self._added else [text]):
            tokens += [self._added[part]] if index % 2 else self._words.encode(part.split(" "))
        return all_known(tokens)

    def _encode_between_spaces(self, text: str) -> list[int]:
        words = self._normalize(text).translate(self._spaced).split()
        return [token for word in words for token in self._encode_word(word)]

    def _normalize(self, text: str) -> str:
        return text.translate(self._normalized)

    def _encode_word(self, word: str) -> list[int]:
        """The longest piece each time. One dead end makes the whole word unknown."""
        if self._longest_word and len(word) > self._longest_word:
            return [self._tokens.unknown]
        word, ids, tokens, start = SPACE + word, self._tokens.ids, [], 0
        if word in ids:  # as most are
            return [ids[word]]
        while (left := len(word) - start) > 0:
            for length in self._lengths:
                if length <= left and (piece := word[start : start + length]) in ids:
                    break
            else:
                return [self._tokens.unknown]
            tokens.append(ids[piece])
            start += length
        return tokens

    piece = staticmethod(with_spaces)
