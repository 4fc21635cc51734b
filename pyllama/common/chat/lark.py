"""Writes llguidance's Lark for text and markup, some of which a vocabulary has as control tokens.

The lexer takes the longest match and never goes back, so free text and the markup that ends it are one terminal.
"""

from collections.abc import Iterable

from pyllama.common.chat.escaping import is_control
from pyllama.core.grammar.lark_rules import ANYTHING, Rules, quoted
from pyllama.core.tokenizer.vocab import Fragment, Vocab, join_texts

GAP = r"/[ \n]{1,4}/?"
# What follows something forbidden. Were it only text, the lexer would search a whole maxLength for a way past that.
ANY_BYTES = r"~/[^\s\S]/"
SPACES = r"/[ \t\r\n]*/"


def without(markers: Iterable[str], text: str = ANYTHING) -> str:
    """A terminal's expression for `text` that holds none of the markers."""
    return f"({' & '.join([text, *(f'~({ANYTHING} {quoted(marker)} {ANY_BYTES})' for marker in markers)])})"


class Lark(Rules):
    def __init__(self, vocab: Vocab) -> None:
        super().__init__()
        self._vocab = vocab

    def markup(self, text: str) -> str:
        return self._terms(self._fragments(text))

    def until(self, text: str, markup: str) -> str:
        """`text` is a terminal's expression that cannot hold the markup."""
        first, *rest = fragments = self._fragments(markup)
        if isinstance(first, str):
            return f"{self.terminal(f'{text} {quoted(first)}')} {self._terms(rest)}"
        return f"{self.terminal(text)} {self._terms(fragments)}"

    def _fragments(self, markup: str) -> list[Fragment]:
        """Control tokens, and the text between them."""
        vocab, parts = self._vocab, self._vocab.split_special(markup, True)
        return join_texts(vocab.texts[f] if isinstance(f, int) and not is_control(vocab, f) else f for f in parts)

    def _terms(self, fragments: list[Fragment]) -> str:
        return " ".join(quoted(f) if isinstance(f, str) else f"<[{f}]>" for f in fragments)
