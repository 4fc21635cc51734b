"""Compiled grammars, kept for each vocabulary so that a constraint that comes again is not compiled again."""

import weakref
from typing import TYPE_CHECKING, NamedTuple

from pyllama.core.grammar.alphabet import Alphabet
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.gbnf_lark import gbnf_as_lark
from pyllama.core.grammar.guidance import MAX_CACHED, compiled
from pyllama.core.tokenizer import Vocab
from pyllama.lru import LruCache
from pyllama.owner import OwnedCache

if TYPE_CHECKING:
    from llguidance import LLMatcher


class CompiledGrammar(NamedTuple):
    """A grammar's Lark and its first state. That is only ever copied, and the copies share one lexer."""

    lark: str
    start: "LLMatcher"


_CACHES: "weakref.WeakKeyDictionary[Vocab, OwnedCache[CompiledGrammar]]" = weakref.WeakKeyDictionary()


def compiled_grammar(constraint: Constraint, vocab: Vocab) -> CompiledGrammar:
    def make() -> CompiledGrammar:
        lark = gbnf_as_lark(constraint.grammar, vocab) if constraint.grammar else constraint.source
        return CompiledGrammar(lark, compiled(lark, Alphabet.of(vocab)))

    cache = _CACHES.setdefault(vocab, OwnedCache(LruCache(MAX_CACHED)))
    return cache.get_or_make((constraint.source, constraint.root), make)


def evict(grammar: CompiledGrammar, vocab: Vocab) -> None:
    _CACHES[vocab].discard(grammar)
