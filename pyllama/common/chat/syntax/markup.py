"""Markup: the fixed text around a reply's parts, with holes for what varies. Its white space is only layout."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

# Holes are private-use characters.
NAME = "\ue000"  # the function's
ECHO = "\ue001"  # the function's name again, which nothing depends on and which may be missing
KEY = "\ue002"  # an argument's name
WORD = "\ue003"  # a call's id or index, or a label
HOLES = NAME + ECHO + KEY + WORD

SPACE = " \t\r\n"
# MiniMax puts ]<]minimax[>[ before each tag.
_TAG = rf"(?:\]<\]\w+\[>\[)?<[^\s<>{HOLES}]*>?|\[/?[^\W\d][\w -]*\]"
_ATOM = re.compile(rf"{_TAG}|\w+|```|>>+|\S")
_PUNCTUATION = frozenset(["{", "}", "[", "]", "(", ")", ",", "```"])
_JOINS = re.compile(rf"[\w{HOLES}]{{2}}")
_HOLE = re.compile(f"([{HOLES}])")


class Word(NamedTuple):
    """Part of some markup: a hole or plain text, and whether white space may come before it."""

    text: str
    has_gap: bool
    needs_gap: bool  # or it would run into the word before it
    start: int


def is_tag(atom: str) -> bool:
    return len(atom) > 2 and atom[0] in "<[]" and atom[-1] in ">]"


def atoms(markup: str) -> list[str]:
    """Its tags, words and single marks."""
    return _ATOM.findall(markup)


@lru_cache(maxsize=1024)
def words(markup: str) -> tuple[Word, ...]:
    """Divide markup where models and templates differ over white space, and at its holes."""
    found, starts = list(_ATOM.finditer(markup)), [0]
    for before, after in pairwise(found):
        one, other = before[0], after[0]
        is_between_tags = one.endswith(">") or is_tag(one) or other[0] == "<" or is_tag(other)
        is_in_json = one in _PUNCTUATION or other in _PUNCTUATION or (one, other) in (('"', ":"), (":", '"'))
        if before.end() < after.start() or ((is_between_tags or is_in_json) and KEY not in (one, other)):
            starts.append(after.start())
    result: list[Word] = []
    for start, end in pairwise([*starts, len(markup)]):
        at = end - len(markup[start:end].lstrip(SPACE))
        for index, part in enumerate(filter(None, _HOLE.split(markup[at:end].rstrip(SPACE)))):
            is_apart = bool(result) and index == 0 and _JOINS.fullmatch(result[-1].text[-1] + part[0]) is not None
            result.append(Word(part, index == 0, is_apart, at))
            at += len(part)
    return tuple(result)


@lru_cache(maxsize=1024)
def units(markup: str) -> tuple[str, ...]:
    """Divide markup after each whole tag or bracket. `<|close|>call<|sep|>` is one unit, as a word joins its tags."""
    found = list(_ATOM.finditer(markup))
    ends = [one.end() for one, other in pairwise(found) if _is_cut(one, other) and one[0].endswith((*">]})", "```"))]
    return tuple(part for start, end in pairwise([0, *ends, len(markup)]) if (part := markup[start:end]).strip(SPACE))


def pattern(markup: str, names: Iterable[str]) -> str:
    """A regular expression for markup with any white space in it, and one of `names` in its NAME hole."""
    holes = dict.fromkeys(HOLES, r"\S*") | {NAME: f"(?:{'|'.join(map(re.escape, names))})"}
    return r"\s*".join(holes.get(word.text) or re.escape(word.text) for word in words(markup))


def trimmed(markup: str) -> str:
    """Without its outer white space, but for one that keeps a last word apart from the text after it."""
    kept = markup.rstrip(SPACE)
    return markup[: len(kept) + kept[-1:].isalnum()].lstrip(SPACE)


def after(text: str, prefix: str) -> str | None:
    """The text that follows a prefix, whatever the white space in either. None if it does not begin so."""
    match = re.match("".join(rf"\s*{re.escape(letter)}" for letter in "".join(prefix.split())), text)
    return match and text[match.end() :]


def before(text: str, suffix: str) -> str | None:
    """The same for a suffix."""
    rest = after(text[::-1], suffix[::-1])
    return rest and rest[::-1]


def without_prefixes(text: str, *prefixes: str) -> str:
    """Take off each prefix that is there, in turn."""
    for prefix in prefixes:
        text = text if (rest := after(text, prefix)) is None else rest
    return text


def common_prefix(text: str, other: str) -> str:
    """The start of `text` that `other` shares, in whole atoms."""
    shared = _shared(list(_ATOM.finditer(text)), list(_ATOM.finditer(other)))
    return text[: shared[-1].end()] if shared else ""


def common_suffix(text: str, other: str) -> str:
    """The end of `text` that `other` shares, in whole atoms."""
    shared = _shared(list(_ATOM.finditer(text))[::-1], list(_ATOM.finditer(other))[::-1])
    return text[shared[-1].start() :] if shared else ""


def _shared(ours: list[re.Match[str]], theirs: list[re.Match[str]]) -> list[re.Match[str]]:
    most = min(len(ours), len(theirs))
    count = next((at for at in range(most) if ours[at][0] != theirs[at][0]), most)
    while 0 < count < most and not _is_cut(*sorted(ours[count - 1 : count + 1], key=re.Match.start)):
        count -= 1
    return ours[:count]


def _is_cut(one: re.Match[str], other: re.Match[str]) -> bool:
    """Whether two neighbouring atoms can belong to different marks."""
    if one.end() < other.start():
        return True
    is_joined = (is_tag(one[0]) and other[0][0].isalnum()) or (one[0][0].isalnum() and is_tag(other[0]))
    return not (is_joined or (one[0][0] in "<]" and "<" in one[0] and not is_tag(one[0])))
