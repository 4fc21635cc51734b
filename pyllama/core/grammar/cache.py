"""Compiled grammars, kept for each vocabulary so that a constraint that comes again is not compiled again."""

import threading
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from pyllama.core.grammar.alphabet import Alphabet
from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.gbnf_lark import gbnf_as_lark
from pyllama.core.grammar.guidance import MAX_CACHED, compiled
from pyllama.core.tokenizer import Vocab
from pyllama.owner import cache_owner

if TYPE_CHECKING:
    from llguidance import LLMatcher


class CompiledGrammar(NamedTuple):
    """A grammar's Lark and its first state. That is only ever copied, and the copies share one lexer."""

    lark: str
    start: "LLMatcher"


_Cache = OrderedDict[tuple[str, str, str | None], CompiledGrammar]  # by owner, source and root; the oldest first

_CACHES: "weakref.WeakKeyDictionary[Vocab, _Cache]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def compiled_grammar(constraint: Constraint, vocab: Vocab) -> CompiledGrammar:
    key = cache_owner.get(), constraint.source, constraint.root
    with _LOCK:
        cache = _CACHES.setdefault(vocab, OrderedDict())
        if key in cache:
            cache.move_to_end(key)
            return cache[key]
    lark = gbnf_as_lark(constraint.grammar, vocab) if constraint.grammar else constraint.source
    grammar = CompiledGrammar(lark, compiled(lark, Alphabet.of(vocab)))  # unlocked, as it can take seconds
    with _LOCK:
        cache[key] = grammar
        if len(cache) > MAX_CACHED:
            cache.popitem(last=False)
    return grammar


def evict(grammar: CompiledGrammar, vocab: Vocab) -> None:
    with _LOCK:
        cache = _CACHES[vocab]
        for key in [key for key, each in cache.items() if each is grammar]:
            del cache[key]
