"""Turns the bytes of tokens into text that is safe to show at once."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half characters, and text that may be the start of a stop string.

    The chunks join to the same text however the bytes were divided. Bytes that are not UTF-8 become U+FFFD.
    """

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stop: str | None = None  # the stop string that ended the text, which is not part of it

    def push(self, piece: bytes, *, last: bool = False) -> str:
        if self.stop is not None:
            return ""
        text = self._held + self._decoder.decode(piece, last)
        if not self._stops:
            return text
        # The stop string that is completed first wins, as it would if the bytes came one at a time.
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.stop = min(found)
            return text[:at]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]
