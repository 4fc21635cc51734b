"""Samplers that keep the output to a GBNF grammar."""

from collections.abc import Sequence

from pyllama.api.handles import unwrap
from pyllama.api.sampler_handle import llama_sampler
from pyllama.api.vocab import llama_vocab
from pyllama.core.sampling.base import Sampler
from pyllama.core.sampling.candidates import Candidates
from pyllama.core.tokenizer.vocab import as_text


class _EmptyGrammar(Sampler):
    name = "grammar"

    def apply(self, candidates: Candidates) -> None:
        """Allows every token."""


def llama_sampler_init_grammar(
    vocab: llama_vocab, grammar_str: str | bytes, grammar_root: str | bytes
) -> llama_sampler:
    """Put it first in a chain. An empty string allows everything, and one that does not parse raises GrammarError."""
    return _grammar_sampler(vocab, grammar_str, grammar_root, None)


def llama_sampler_init_grammar_lazy_patterns(
    vocab: llama_vocab,
    grammar_str: str | bytes,
    grammar_root: str | bytes,
    trigger_patterns: Sequence[str | bytes],
    trigger_tokens: Sequence[int],
) -> llama_sampler:
    """The grammar applies from a trigger token on, or from the first group of a pattern that the output matches."""
    return _grammar_sampler(vocab, grammar_str, grammar_root, (trigger_patterns, trigger_tokens))


def _grammar_sampler(
    vocab: llama_vocab,
    text: str | bytes,
    root: str | bytes,
    triggers: tuple[Sequence[str | bytes], Sequence[int]] | None,
) -> llama_sampler:
    from pyllama.core.grammar import Constraint, GrammarSampler

    tokens = unwrap(vocab, llama_vocab)
    if not as_text(text):
        return llama_sampler(_EmptyGrammar())
    constraint = Constraint.gbnf(as_text(text), as_text(root))
    return llama_sampler(GrammarSampler(tokens, constraint.lazy(*triggers) if triggers else constraint))
