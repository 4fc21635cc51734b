"""Writes llguidance's Lark for text and markup, some of which a vocabulary has as control tokens.

The lexer takes the longest match and never goes back, so free text and the markup that ends it are one terminal.
"""

import json
import re
from collections.abc import Iterable

from pyllama.common.chat.disguise import is_control
from pyllama.core.tokenizer.vocab import Fragment, Vocab

ANYTHING = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/?"
SPACES = r"/[ \t\r\n]*/"
_REGEX_ITEM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(markers: Iterable[str], text: str = ANYTHING) -> str:
    """A terminal's expression for `text` that holds none of the markers."""
    return f"({' & '.join([text, *(f'~({ANYTHING} {quoted(marker)} {ANYTHING})' for marker in markers)])})"


def searched(pattern: str) -> str:
    """A terminal's expression for text in which JSON Schema's `pattern` is found."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for item in _REGEX_ITEM.findall(pattern):
        depth += (item == "(") - (item == ")")
        if item == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(item)

    def branch(items: list[str]) -> str:
        at_start, at_end = items[:1] == ["^"], items[-1:] == ["$"]
        inner = regex_to_lark("".join(items[at_start : len(items) - at_end]), "dw") or "()"
        return f"{'' if at_start else ANYTHING} /{inner}/ {'' if at_end else ANYTHING}"

    return either(map(branch, branches))


class Lark:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._names: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._names.setdefault(("rule", body), f"rule{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("terminal", body), f"TERMINAL{len(self._names)}")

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
        fragments: list[Fragment] = []
        for part in self._vocab.split_special(markup, True):
            if isinstance(part, int) and not is_control(self._vocab, part):
                part = self._vocab.texts[part]
            if isinstance(part, str) and fragments and isinstance(fragments[-1], str):
                part = str(fragments.pop()) + part
            fragments.append(part)
        return fragments

    def _terms(self, fragments: list[Fragment]) -> str:
        return " ".join(quoted(f) if isinstance(f, str) else f"<[{f}]>" for f in fragments)
