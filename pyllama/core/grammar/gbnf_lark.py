"""GBNF as llguidance's Lark, with its meaning kept.

A lexeme is one character, or else the whole text, so the greedy lexer has no choice to make.

llguidance reads a token in just one way, where GBNF follows them all. So token references are split into classes that
do not overlap, and a token that is also good as text is fed as OPEN, its id, its bytes, CLOSE. A reference takes all of
that, and text skips all but the bytes.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np

from pyllama.core.grammar.alphabet import Alphabet, Mask
from pyllama.core.grammar.gbnf import LAST_CHARACTER, Characters, Grammar, TokenTerminal
from pyllama.core.grammar.gbnf_rules import lark_lexeme, lark_rules
from pyllama.core.tokenizer import Vocab
from pyllama.errors import GrammarError
from pyllama.ggml.types import Array

MAX_REFERENCES = 256  # that differ; each takes a pass over the vocabulary, and may match all the others' tokens
_SURROGATES = (0xD800, 0xDFFF)
_NO_CHARACTER = r"/[^\s\S]/"


def token_references(grammar: Grammar) -> list[TokenTerminal]:
    items = (item for rule in grammar.rules for sequence in rule for item in sequence)
    return list(dict.fromkeys(item for item in items if isinstance(item, TokenTerminal)))


def gbnf_as_lark(grammar: Grammar, vocab: Vocab) -> str:
    if lexeme := lark_lexeme(grammar, cache(lambda item: _regex(item) or _NO_CHARACTER)):
        return "\n".join([f"start: R{grammar.root}", *lexeme])
    alphabet, references = Alphabet.of(vocab), token_references(grammar)
    if len(references) > MAX_REFERENCES:
        raise GrammarError(
            f"the grammar has {len(references)} token references, of {MAX_REFERENCES} allowed; list ids as in <[1,2]>"
        )
    terminals: dict[Characters | TokenTerminal, str] = {}
    lines = lark_rules(grammar, lambda item: terminals.setdefault(item, f"t{len(terminals)}"))
    skip = "skip" if references else ""
    opening, closing, never = (f"<[{mark}]>" for mark in (alphabet.open, alphabet.close, alphabet.never))
    classes, members = _classes([_matched(reference, vocab) for reference in references])
    for item, name in terminals.items():
        if isinstance(item, Characters):
            lines.append(f"{name}: {skip} {_regex(item) or never}")
        else:
            lines.append(f"{name}: skip ({name}_id | {opening} {name}_id /(?s:.)/+ {closing})")
            lines.append(f"{name}_id: {' | '.join(members[references.index(item)]) or never}")
    if references:
        lines.append(f"skip: {closing}? ({opening} ({' | '.join(classes) or never}))?")
    return "\n".join([f"start: r{grammar.root} {closing + '?' if references else ''}", *lines])


def _regex(item: Characters) -> str | None:
    """None if no character matches."""
    ranges = item.ranges if item.negated else _complement(item.ranges)
    allowed = _complement([*ranges, _SURROGATES])
    return "/[" + "".join(f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in allowed) + "]/" if allowed else None


def _complement(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for first, last in sorted((first, last) for first, last in ranges if first <= min(last, LAST_CHARACTER)):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return gaps + [(start, LAST_CHARACTER)] * (start <= LAST_CHARACTER)


def _matched(reference: TokenTerminal, vocab: Vocab) -> Mask:
    named = np.zeros(len(vocab), bool)
    if reference.text:
        tokens = vocab.tokenize(reference.text, False, True)
        if len(tokens) != 1:
            raise GrammarError(f"the grammar refers to {reference.text!r:.80}, which is not one token of this model")
        named[tokens] = True
    for first, last in reference.ranges:
        if last >= len(vocab):
            raise GrammarError(f"the grammar refers to token {last}, but ids run from 0 to {len(vocab) - 1}")
        named[first : last + 1] = True
    alphabet = Alphabet.of(vocab)
    if reference.negated:
        named[alphabet.eog] = True
    return alphabet.usable & (~named if reference.negated else named)


def _classes(masks: list[Mask]) -> tuple[list[str], list[list[str]]]:
    """Terms for the sets of tokens that no mask tells apart, and for each mask those that make it up."""
    if not masks:
        return [], []
    labels = np.zeros(len(masks[0]), np.int64)
    for mask in masks:
        labels = labels * 2 + mask
        labels = (np.cumsum(np.bincount(labels) > 0) - 1)[labels]  # numbered from 0 again
    terms = {}
    for label in _present(labels[np.logical_or.reduce(masks)]):
        edges = np.flatnonzero(np.diff(labels == label, prepend=False, append=False)).reshape(-1, 2)
        terms[label] = "<[" + ",".join(f"{first}-{after - 1}" for first, after in edges.tolist()) + "]>"
    return list(terms.values()), [[terms[label] for label in _present(labels[mask])] for mask in masks]


def _present(labels: Array) -> list[int]:
    found: list[int] = np.flatnonzero(np.bincount(labels)).tolist()
    return found
