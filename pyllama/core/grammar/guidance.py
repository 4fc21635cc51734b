"""Checks and compiles Lark with llguidance, and words its complaints."""

import re
from typing import TYPE_CHECKING

from pyllama.core.grammar.alphabet import Alphabet
from pyllama.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

# Left to itself, llguidance allows only the usual tokenization of text that the grammar forces.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_PLACE = re.compile(r"(?:at )?(\d+)\((\d+)\): ")


def _limits() -> "LLParserLimits":
    """A lexeme for each character makes far more Earley items than llguidance's defaults expect."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=100_000,
        step_max_items=50_000_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=5_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )


def split_complaint(message: str) -> tuple[str, str]:
    """The place, which may be empty, and the cause on one line."""
    place = _PLACE.match(message)
    cause = re.split(r"\n *\d+ \| |\n<non-verbose/>", message[place.end() if place else 0 :])[0]
    if found := re.search(r"regex parse error:\n {4}(.*)\n {4}( *)\^+\nerror: (.*)", cause):
        cause = f"{found[3]}, at character {len(found[2]) + 1} of /{found[1]:.200}/"
    return f" at line {place[1]}, column {place[2]}" if place else "", " ".join(cause.split())[:400]


def complaint(lark: str) -> tuple[str, str] | None:
    """What is wrong with a grammar whatever the vocabulary, if anything is."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark), limits=_limits())
    return split_complaint(messages[0]) if failed else None


def compiled(lark: str, alphabet: Alphabet) -> "LLMatcher":
    from llguidance import LLMatcher

    matcher = LLMatcher(alphabet.tokenizer, LLMatcher.grammar_from_lark(lark + _OPTIONS), log_level=0, limits=_limits())
    if matcher.is_error():
        raise GrammarError(f"the grammar cannot be used with this model: {split_complaint(matcher.get_error())[1]}")
    return matcher
