"""Carbon's hybrid tokenizer: DNA between `<dna>` and `</dna>` is cut into 6-mers, and all else is BPE."""

import re

from pyllama.core.tokenizer.bpe import Bpe
from pyllama.core.tokenizer.encoder import KEY, Tokens
from pyllama.core.tokenizer.pretokenizers import PreTokenizer
from pyllama.ggml.gguf.metadata import Metadata

_K = 6
_MARK = "\ue000"  # ends a k-mer's text, which a BPE token may have too
_TAGS = ("<dna>", "</dna>", "<oov>")
# Text, and then a tagged sequence, which may be left open; or a sequence that has only its closing tag.
_PARTS = re.compile(r"(.*?)(?:<dna>(.*?)(</dna>|\Z)|(</dna>)|\Z)", re.DOTALL)
_SPACED_BASES = re.compile(r"(?<![A-Za-z])[ACGT]{1,5}(?:[ \t]+[ACGT]{1,5}){5,}(?![A-Za-z])")
_NUCLEOTIDE_CODES = re.compile(f"[ACGTRYSWKMBDHVN]{{{_K},}}", re.IGNORECASE | re.ASCII)
_BASES = re.compile("[ACGT]+", re.IGNORECASE | re.ASCII)


def _closed_up(spaced: re.Match[str]) -> str:
    bases = "".join(spaced[0].split())
    return bases if len(bases) >= 2 * _K else spaced[0]


def _is_sequence(codes: str) -> bool:
    """A longer run may have a fifth of ambiguous codes."""
    ambiguous = len(_BASES.sub("", codes))
    return not ambiguous or (len(codes) >= 2 * _K and 5 * ambiguous <= len(codes))


class HybridDna(Bpe):
    def __init__(self, metadata: Metadata, tokens: Tokens, pre: PreTokenizer) -> None:
        super().__init__(metadata, tokens, pre)
        self._has_dna = all(tag in tokens.ids for tag in _TAGS)
        self._finds_untagged = metadata.flag(f"{KEY}.dna_auto_tags", False)
        self._padding = "N" if "A".ljust(_K, "N") + _MARK in tokens.ids else "A"

    def encode(self, text: str) -> list[int]:
        if not self._has_dna:
            return super().encode(text)
        tokens = []
        for before, tagged, closing, only_closing in map(re.Match.groups, _PARTS.finditer(text)):
            tokens += self._sequence(before, opens=False) if only_closing else self._untagged(before)
            tokens += [] if tagged is None else self._sequence(tagged, closes=bool(closing))
        return tokens

    def _untagged(self, text: str) -> list[int]:
        tokens, start = list[int](), 0
        if self._finds_untagged:
            text = _SPACED_BASES.sub(_closed_up, text)
            for run in _NUCLEOTIDE_CODES.finditer(text):
                if _is_sequence(run[0]):
                    tokens += super().encode(text[start : run.start()]) + self._sequence(run[0])
                    start = run.end()
        return tokens + super().encode(text[start:])

    def _sequence(self, bases: str, *, opens: bool = True, closes: bool = True) -> list[int]:
        (opening, closing, unknown), bases = (self._ids[tag] for tag in _TAGS), bases.strip()
        kmers = (bases[at : at + _K] for at in range(0, len(bases), _K))
        texts = (kmer.upper().ljust(_K, self._padding) + _MARK if _BASES.fullmatch(kmer) else "" for kmer in kmers)
        return [opening] * opens + [self._ids.get(text, unknown) for text in texts] + [closing] * closes

    def piece(self, text: str) -> bytes:
        return super().piece(text[:-1].rstrip("N") if text.endswith(_MARK) else text)
