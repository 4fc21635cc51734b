"""Draft tokens, and the sources of them that need no model: n-gram lookup and the grammar."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from pyllama.common.generation.speculative.cost_model import DraftSource
from pyllama.core.sampling.base import Sampler
from pyllama.errors import GrammarError


class DraftToken(NamedTuple):
    """A proposed next token, which the target model then accepts or rejects."""

    token: int
    source: DraftSource


Lookup = Callable[[list[int], int], list[DraftToken]]  # from the tokens so far, and the most to draft

_FORCED = DraftSource("grammar", 0.9)  # the text is sure, but the model may spell it in other tokens
_MATCHES = {
    length: DraftSource("n-gram", prior) for length, prior in ((16, 0.93), (8, 0.8), (4, 0.6), (3, 0.4), (2, 0.3))
}


def forced(sampler: Sampler, n_max: int) -> list[DraftToken]:
    """Draft the tokens that a grammar leaves no choice of."""
    try:
        return [DraftToken(token, _FORCED) for token in sampler.forced_tokens()[:n_max]]
    except GrammarError:  # looking ahead met a limit that the reply itself may never meet
        return []


def ngram_lookup(tokens: list[int], n_max: int) -> list[DraftToken]:
    """Prompt lookup: draft what followed the latest of the longest earlier occurrences of the last tokens."""
    text = array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")  # a character a token, to search in C
    for length in _MATCHES:
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            following = (tokens[at + length :][:n_max] * n_max)[:n_max]  # a match near the end is a loop
            return [DraftToken(token, _match_source(length + ahead)) for ahead, token in enumerate(following)]
    return []


def _match_source(length: int) -> DraftSource:
    return next(source for min_length, source in _MATCHES.items() if length >= min_length)
