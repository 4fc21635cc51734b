"""Writes llguidance's Lark for text and markup, some of which a vocabulary has as control tokens.

The lexer takes the longest match and never goes back, so free text and the markup that ends it are one terminal.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from pyllama.common.chat.escaping import is_control
from pyllama.common.chat.syntax.markup import ECHO, HOLES, NAME, WORD, trimmed, words
from pyllama.core.grammar.lark_rules import ANYTHING, Rules, either, quoted
from pyllama.core.tokenizer.vocab import Vocab, join_texts

# What follows something forbidden. Were it only text, the lexer would search a whole maxLength for a way past that.
ANY_BYTES = r"~/[^\s\S]/"
SPACES = r"/[ \t\r\n]*/"
MAX_SPACE = 16  # in one gap, so that a model cannot write it for ever
SOME_SPACES = rf"/[ \t\r\n]{{0,{MAX_SPACE}}}/"
NAME_CHARACTERS = r"/[\w.:\/-]{1,128}/"  # of a function
_WORD = "/[a-zA-Z0-9_-]{1,64}/"

Piece = str | int  # a terminal's expression, or a control token


def spelled(markup: str, space: str = SPACES, names: Iterable[str] = ()) -> str:
    """A terminal's expression for markup as text, with `space` in it, and one of `names` in its NAME hole."""
    holes = {NAME: either(map(quoted, names)), WORD: _WORD, ECHO: f"{NAME_CHARACTERS}?"}
    parts = enumerate(words(markup))
    return " ".join(f"{space * (w.has_gap and at > 0)} {holes.get(w.text) or quoted(w.text)}" for at, w in parts)


def without(markups: Iterable[str], text: str = ANYTHING) -> str:
    """A terminal's expression for `text` that holds none of the markups, which are expressions too."""
    found = list(dict.fromkeys(markups))
    return f"({text} & ~({ANYTHING} {either(found)} {ANY_BYTES}))" if found else text


def not_starting(text: str, starts: Iterable[str]) -> str:
    found = list(starts)
    return f"({text} & ~({SPACES} {either(found)} {ANY_BYTES}))" if found else text


class Lark(Rules):
    """Rules for one vocabulary. `reserved` has the words that the ECHO hole cannot be."""

    def __init__(self, vocab: Vocab, reserved: Iterable[str] = ()) -> None:
        super().__init__()
        self._vocab, self._pieces = vocab, cache(self._pieces_of)
        self._space = self.terminal(rf"/[ \t\r\n]{{1,{MAX_SPACE}}}/")
        self.gap = f"{self._space}?"
        echo = " & ~".join([f"{NAME_CHARACTERS}?", *map(quoted, reserved)])
        self._holes = {WORD: _WORD, ECHO: f"({echo})"}

    def markup(self, markup: str, previous: str = "", holes: Mapping[str, str] = {}) -> str:
        """The terms for markup with any white space between its words. It follows the hole or tag `previous`."""
        return self._terms(self._pieces(markup, previous), holes)

    def until(self, text: str, markup: str, holes: Mapping[str, str] = {}) -> str:
        """The terms for text and then markup. `text` is a terminal's expression that cannot hold the markup."""
        pieces = self._pieces(markup, "")
        return self._terms([text, *pieces[pieces[:1] == (self.gap,) :]], holes)

    def exact(self, markup: str, text: str = "") -> str:
        """The terms for markup as it is, perhaps after a text as in `until`."""
        return self._terms([text] * bool(text) + [quoted(f) if isinstance(f, str) else f for f in self._split(markup)])

    def is_token(self, markup: str) -> bool:
        """Whether it begins with a control token, which no text can hold."""
        return any(isinstance(fragment, int) for fragment in self._split(markup)[:1])

    def _split(self, markup: str) -> list[str | int]:
        """Control tokens, and the text between them."""
        vocab, parts = self._vocab, self._vocab.split_special(markup, True)
        return join_texts(vocab.texts[f] if isinstance(f, int) and not is_control(vocab, f) else f for f in parts)

    def _pieces_of(self, markup: str, previous: str) -> tuple[Piece, ...]:
        whole, pieces, done = previous + markup, list[Piece](), len(previous)
        tokens = dict(self._tokens_in(whole))
        for word in words(whole):
            end = word.start + len(word.text)
            if word.start >= done and word.has_gap:
                pieces.append(self._space if word.needs_gap else self.gap)
            done = max(done, word.start)
            while done < end:
                if done in tokens:
                    pieces.append(tokens[done])
                    done += len(self._vocab.texts[tokens[done]])
                else:
                    text = whole[done : min([end, *(start for start in tokens if start > done)])]
                    pieces.append(text if text in HOLES else quoted(text))
                    done += len(text)
        if pieces and trimmed(markup)[-1].isspace():
            pieces.append(r"/[ \t\r\n]/")
        return tuple(pieces)

    def _tokens_in(self, markup: str) -> Iterator[tuple[int, int]]:
        """Each control token, by its place."""
        at = 0
        for token in (fragment for fragment in self._split(markup) if isinstance(fragment, int)):
            yield (at := markup.index(text := self._vocab.texts[token], at)), token
            at += len(text)

    def _terms(self, pieces: Iterable[Piece], holes: Mapping[str, str] = {}) -> str:
        """Join what is between control tokens in one lexeme, but for a first gap, which all choices then share."""
        terms, run, fillings = list[str](), list[str](), {**self._holes, **holes}
        for piece in [*pieces, None]:
            if piece == self.gap and not run:
                terms.append(self.gap)
            elif isinstance(piece, str):
                run.append(fillings.get(piece, piece))
            else:
                terms += [self.terminal(" ".join(run))] if run else []
                terms += [] if piece is None else [f"<[{piece}]>"]
                run = []
        return " ".join(terms)
