"""Reads values that are written as in Python, or with a model's own quotes, and gives them as JSON."""

import re

from pyllama.common.chat.reader import ParseStep, Reader, Sink
from pyllama.common.chat.syntax.description import PYTHON_QUOTES, PYTHON_WORDS, as_json
from pyllama.common.chat.syntax.markup import SPACE

_IN_KEY = r"""[^\s"'<>{}()=:,\\]"""
BARE_KEY = rf"""[^\s"'<>{{}}()=:,\\\[\]](({_IN_KEY}| )*{_IN_KEY})?"""  # a name that needs no quotes

_SCALAR = re.compile(r"[\w.+-]*")
_KEY = re.compile(f"({_IN_KEY}| )*")
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in PYTHON_QUOTES}
_HEX = re.compile("[0-9a-fA-F]")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Literals:
    """A streaming reader of literals. JSON's own pass through it as they are."""

    def __init__(self, reader: Reader, raw_quotes: tuple[str, str] | None = None) -> None:
        self._reader, self._raw_quotes = reader, raw_quotes

    def value(self, sink: Sink) -> ParseStep[bool]:
        """Pass on one value. False if anything else, or the end, comes first."""
        reader, brackets, last = self._reader, list[str](), ""
        while mark := (yield from reader.peek()):
            if mark in "{[":
                brackets.append(mark)
            elif mark in "}]" and brackets:
                brackets.pop()
            elif not (brackets and mark in ",:" + SPACE):
                is_key = brackets[-1:] == ["{"] and last in "{,"
                if not (yield from self.key(sink) if is_key else self._scalar(sink)):
                    return False
                mark = ""
            sink(reader.take(len(mark)))
            if not brackets:
                return True
            last = last if mark.isspace() else mark or "a"
        return False

    def key(self, sink: Sink) -> ParseStep[bool]:
        """Pass on a name, which need have no quotes, as a JSON string."""
        if (is_whole := (yield from self.string(sink))) is not None:
            return is_whole
        if name := (yield from self._reader.span(_KEY)).strip():
            sink(as_json(name))
        return bool(name)

    def string(self, sink: Sink, followers: str = "") -> ParseStep[bool | None]:
        """Pass on a string, and return whether it is whole. None if none comes next.

        With `followers`, a quote ends the string only before one of those characters.
        """
        reader = self._reader
        if self._raw_quotes and (yield from reader.skips(self._raw_quotes[0])):
            sink('"')
            end = yield from reader.until(self._raw_quotes[1:], lambda text: sink(as_json(text)[1:-1]))
            sink('"' if reader.take(len(end)) else "")
            return bool(end)
        if not (quote := (yield from reader.skips(*PYTHON_QUOTES))):
            return None
        sink('"')
        while True:
            yield from reader.run(_IN_STRING[quote], lambda text: sink(as_json(text)[1:-1]))
            if (mark := reader.take(1)) == "\\":
                sink((yield from self._escape()))
                continue
            gap = (yield from reader.spaces()) if followers else ""
            if not (mark and followers) or (yield from reader.peek()) in followers:
                sink('"' if mark else "")
                return bool(mark)
            sink(as_json(mark + gap)[1:-1])

    def _scalar(self, sink: Sink) -> ParseStep[bool]:
        if (is_whole := (yield from self.string(sink))) is not None:
            return is_whole
        word = yield from self._reader.span(_SCALAR)
        sink(PYTHON_WORDS.get(word, word))
        return bool(word)

    def _escape(self) -> ParseStep[str]:
        """JSON's spelling of what follows a backslash. As in Python, an escape that means nothing is text."""
        reader = self._reader
        yield from reader.peek()
        letter, digits = reader.take(1), ""
        if letter and letter in "\"\\/bfnrt'":
            return letter if letter == "'" else "\\" + letter
        while len(digits) < _HEX_DIGITS.get(letter, 0) and _HEX.match((yield from reader.peek())):
            digits += reader.take(1)
        if not digits or len(digits) < _HEX_DIGITS[letter] or (code := int(digits, 16)) > 0x10FFFF:
            return as_json("\\" + letter + digits)[1:-1]
        return f"\\u{code:04x}" if code < 0x10000 else chr(code)


def literal_as_json(text: str) -> str:
    """The JSON for a text that is one literal. Any other text is returned as it is."""
    reader, parts = Reader(), list[str]()
    reader.feed(text, True)
    is_whole = [False]

    def read() -> ParseStep[None]:
        is_whole[0] = (yield from Literals(reader).value(parts.append)) and not (yield from reader.peek())

    next(read(), None)
    return "".join(parts) if is_whole[0] else text
