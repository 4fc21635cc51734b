"""Reads text that is still arriving. Each step is a coroutine, which yields when it needs more."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
ParseStep = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<`]*')


class Reader:
    """A cursor over streamed text. It takes linear time, and no step depends on how the text was divided."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.has_ended = False
        self.tape: list[str] = []  # what `take` has passed, for a caller that may have to give it back

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.has_ended = self._text[self._at :] + text, 0, last

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.tape.append(text)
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

    def ends_within(self, *options: str) -> ParseStep[bool]:
        """Whether all that is left is less than one of the options. If so, it is dropped."""
        while any(len(self._text) - self._at < len(one) and one.startswith(self._text[self._at :]) for one in options):
            if self.has_ended:
                self._at = len(self._text)
                return True
            yield
        return False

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
