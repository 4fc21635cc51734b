"""Reads text that is still arriving. Each step is a coroutine, which yields when it needs more."""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from pyllama.common.chat.syntax.markup import ECHO, KEY, NAME, SPACE, WORD, Word, words

T = TypeVar("T")
ParseStep = Generator[None, None, T]
Sink = Callable[[str], object]

MAX_GAP = 64  # white space inside markup
MAX_NAME = 256  # of what fills a hole

_SPACES = re.compile(f"[{SPACE}]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')
_NAME = re.compile(r"[\w.:/-]*")


class Found(NamedTuple):
    """Markup that comes next. If `is_cut`, the text has ended before all of it."""

    length: int
    name: str = ""  # in its NAME hole
    is_cut: bool = False


class Reader:
    """A cursor over streamed text. It takes linear time, and no step depends on how the text was divided."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.has_ended = False
        self.tape: list[str] = []  # what `take` has passed, for a caller that may have to give it back
        self.copy: list[str] | None = None  # the same, for a caller whose callees clear the tape

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.has_ended = self._text[self._at :] + text, 0, last

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.tape.append(text)
        if self.copy is not None:
            self.copy.append(text)
        return text

    def peek(self) -> ParseStep[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *options: str) -> ParseStep[str]:
        """The first option that comes next, or ""."""
        for option in options:
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self.has_ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def finds(self, markup: str, names: Collection[str] = (), key: str = "") -> ParseStep[Found | None]:
        """Look for markup, whatever its white space. `names` may be in its NAME hole, and `key` is in its KEY."""
        found = yield from self._finds(words(markup), 0, names, key)
        if found and not found.is_cut and markup[-1:].isspace() and markup.rstrip(SPACE)[-1:].isalnum():
            last = yield from self._ahead(found.length, 1)  # which parts a last word from the text
            return found._replace(length=found.length + len(last)) if last in SPACE else None
        return found

    def passes(self, markups: Iterable[str], key: str = "") -> ParseStep[str]:
        """Take the first of the markups that comes next, and return it. Otherwise return ""."""
        for markup in markups:
            if markup and (found := (yield from self.finds(markup, key=key))) and not found.is_cut:
                self.take(found.length)
                return markup
        return ""

    def drops_cut(self, markups: Iterable[str], names: Collection[str] = (), key: str = "") -> ParseStep[bool]:
        """Whether the text ends before or within one of the markups. If so, the rest is taken."""
        for markup in markups:
            if (found := (yield from self.finds(markup, names, key))) and found.is_cut:
                self.take(found.length)
                return True
        return False

    def is_last(self, length: int) -> ParseStep[bool]:
        """Whether only white space follows the next `length` characters."""
        length += len((yield from self._span_ahead(length, _SPACES, MAX_GAP)))
        return not (yield from self._ahead(length, 1))

    def _finds(self, parts: Sequence[Word], at: int, names: Collection[str], key: str) -> ParseStep[Found | None]:
        for index, (text, has_gap, needs_gap, _) in enumerate(parts):
            at += len(gap := (yield from self._span_ahead(at, _SPACES, MAX_GAP)) if has_gap else "")
            if needs_gap and not gap and (yield from self._ahead(at, 1)):
                return None
            if text == NAME:
                return (yield from self._finds_name(parts[index + 1 :], at, names, key))
            if text in (ECHO, WORD):
                at += len(filling := (yield from self._span_ahead(at, _NAME, MAX_NAME)))
                if text == WORD and not filling and (yield from self._ahead(at, 1)):
                    return None
                continue
            text = key if text == KEY else text
            while (ahead := self._text[self._at + at : self._at + at + len(text)]) != text:
                if not text.startswith(ahead):
                    return None
                if self.has_ended:
                    return Found(at + len(ahead), is_cut=True)
                yield
            at += len(text)
        return Found(at)

    def _finds_name(self, rest: Sequence[Word], at: int, names: Collection[str], key: str) -> ParseStep[Found | None]:
        """What follows a name may look like more of it, as in `find:0`."""
        span = yield from self._span_ahead(at, _NAME, MAX_NAME)
        for length in range(len(span), 0, -1) if rest else [len(span)]:
            if span[:length] in names and (found := (yield from self._finds(rest, at + length, names, key))):
                return found._replace(name=span[:length])
        is_cut = not (yield from self._ahead(at + len(span), 1)) and any(name.startswith(span) for name in names)
        return Found(at + len(span), is_cut=True) if is_cut else None

    def _ahead(self, at: int, count: int) -> ParseStep[str]:
        while len(self._text) < self._at + at + count and not self.has_ended:
            yield
        return self._text[self._at + at : self._at + at + count]

    def _span_ahead(self, at: int, characters: re.Pattern[str], most: int) -> ParseStep[str]:
        while True:
            start = self._at + at
            span = match[0] if (match := characters.match(self._text, start, start + most)) else ""
            if self.has_ended or len(span) == most or start + len(span) < len(self._text):
                return span
            yield

    def skips(self, *options: str) -> ParseStep[str]:
        return self.take(len((yield from self.sees(*options))))

    def run(self, characters: re.Pattern[str], sink: Sink) -> ParseStep[None]:
        """Pass on as much as matches a pattern of the form [...]*."""
        while (yield from self.peek()) and (match := characters.match(self._text, self._at)) and match[0]:
            sink(self.take(len(match[0])))

    def span(self, characters: re.Pattern[str]) -> ParseStep[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def spaces(self) -> ParseStep[str]:
        return self.span(_SPACES)

    def until(self, markers: Sequence[str], sink: Sink) -> ParseStep[str]:
        """Pass text on, and stop before the first marker. Returns that, or "" at the end."""
        pattern, starts = _finder(tuple(markers))
        while not (match := pattern.search(self._text, self._at)):
            left = len(self._text) - self._at
            held = next((len(s) for s in starts if not self.has_ended and self._text.endswith(s, self._at)), 0)
            sink(self.take(left - held))
            if self.has_ended:
                return ""
            yield
        sink(self.take(match.start() - self._at))
        return match[0]

    def until_markup(self, markups: Sequence[str], sink: Sink, drops_cut: bool = False) -> ParseStep[str]:
        """The same as `until`, for markups that begin with no hole. With `drops_cut`, part of one is no text."""
        firsts = [markup.lstrip(SPACE)[0] for markup in markups]
        while (yield from self.until(firsts, sink)):
            for markup in markups:
                found, mark = (yield from self.finds(markup)), markup[0]
                if not found or found.is_cut:
                    continue
                if markup.strip(mark) or (yield from self._ahead(found.length, 1)) != mark:  # `>>>` ends `<b>>>>`
                    return markup
            if not (drops_cut and (yield from self.drops_cut(markups))):
                sink(self.take(1))
        return ""

    def json_value(self, sink: Sink) -> ParseStep[bool]:
        """Pass on one value, going by its quotes and brackets alone. False if markup or the end comes first."""
        if (yield from self.peek()) not in ('"', "{", "["):
            sink(scalar := (yield from self.span(_SCALAR)))
            return bool(scalar)
        depth = 0
        while (mark := (yield from self.peek())) not in ("", "<", "`"):
            sink(self.take(1))
            if mark == '"' and not (yield from self._rest_of_string(sink)):
                return False
            depth += (mark in "{[") - (mark in "}]")
            if depth == 0:
                return True
            yield from self.run(_BETWEEN_STRINGS, sink)
        return False

    def _rest_of_string(self, sink: Sink) -> ParseStep[bool]:
        while True:
            yield from self.run(_IN_STRING, sink)
            sink(mark := self.take(1))
            if mark != "\\":
                return mark == '"'
            yield from self.peek()
            sink(self.take(1))


@lru_cache(maxsize=64)
def _finder(markers: tuple[str, ...]) -> tuple[re.Pattern[str], list[str]]:
    """A pattern for any marker, and the texts that could grow into one, longest first."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    return re.compile("|".join(map(re.escape, markers)) or "(?!)"), sorted(starts, key=len, reverse=True)
