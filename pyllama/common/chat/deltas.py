"""An assistant's message as it is written, and the same as OpenAI's stream deltas."""

import secrets
from collections import defaultdict
from itertools import groupby
from operator import itemgetter

from pyllama.common.chat.fields import Json
from pyllama.common.chat.syntax.markup import SPACE

DeltaKey = str | int  # a key of the message, or the index of a call


class MessageBuilder:
    """Collects a message's content, reasoning and calls, and tells what is new of them."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str]] = []  # id and name
        self._texts: dict[DeltaKey, list[str]] = defaultdict(list)
        self._new: list[tuple[DeltaKey, str]] = []
        self._announced = 0

    def add(self, field: DeltaKey, text: str) -> None:
        if text:
            self._texts[field].append(text)
            self._new.append((field, text))

    def begin_call(self, name: str) -> None:
        self._new.append((len(self.calls), ""))
        self.calls.append((f"call_{secrets.token_hex(12)}", name))

    def add_arguments(self, text: str) -> None:
        self.add(len(self.calls) - 1, text)

    def add_calls(self, other: "MessageBuilder") -> None:
        for index, (_, name) in enumerate(other.calls):
            self.begin_call(name)
            self.add_arguments("".join(other._texts[index]))

    def deltas(self) -> list[Json]:
        """What is new since the last time."""
        deltas: list[Json] = []
        for field, group in groupby(self._new, itemgetter(0)):
            text = "".join(text for _, text in group)
            if isinstance(field, str):
                deltas.append({field: text})
            else:
                call = self._call(field, text) if field == self._announced else {"function": {"arguments": text}}
                deltas.append({"tool_calls": [{"index": field, **call}]})
                self._announced = field + 1
        self._new = []
        return deltas

    def whole(self) -> Json:
        content, reasoning = ("".join(self._texts[field]) for field in ("content", "reasoning_content"))
        message: Json = {"role": "assistant", "content": content or (None if self.calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [self._call(i, "".join(self._texts[i])) for i in range(len(self.calls))]
        return message

    def _call(self, index: int, arguments: str) -> Json:
        call_id, name = self.calls[index]
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Prose:
    """Writes one field. White space waits for the text after it, because beside markup it is only layout."""

    def __init__(self, message: MessageBuilder, field: str) -> None:
        self._message, self._field = message, field
        self._held: list[str] = []
        self._is_empty, self._trims_start = True, False

    def __call__(self, text: str) -> None:
        if kept := text.rstrip(SPACE):
            whole = "".join(self._held) + kept
            self._message.add(self._field, whole.lstrip(SPACE) if self._is_empty and self._trims_start else whole)
            self._held, self._is_empty = [], False
        self._held.append(text[len(kept) :])

    def trim_start(self) -> None:
        self._trims_start = True

    def keep_end(self) -> None:
        if not (self._is_empty and self._trims_start):
            self._message.add(self._field, "".join(self._held))
        self._held = []
