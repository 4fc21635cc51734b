"""A reply as a series of parts, which is how the Responses and Messages routes both give it."""

import base64
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pyllama.common.chat import ReplyParser
from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs

from ..call import Call, Events, PreparedReply, run_in_thread
from ..encoding import event
from ..errors import HttpError, Json
from .reports import PromptProgress

_SEAL = "pyllama:"


def sealed(reasoning: str) -> str:
    """Encode reasoning for the opaque fields in which clients send it back. This hides nothing from them."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(text: str) -> str:
    """Decode `sealed` reasoning. Another service's, which only that can read, gives an empty text."""
    try:
        return base64.b64decode(text.removeprefix(_SEAL)).decode() if text.startswith(_SEAL) else ""
    except ValueError:
        return ""


@dataclass
class Part:
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of the function
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartWriter(ABC):
    """Writes a job's reply and its events at once, so a streamed reply and a whole one cannot differ."""

    starts_at_once = True  # or else after prefill, when the counts are known

    def __init__(self, job: Job, parser: ReplyParser) -> None:
        self.job, self._parser = job, parser
        self.has_calls = False
        self.reasoning_tokens = self._tokens = 0
        self._part: Part | None = None
        self._held: list[TokenLogprobs] = []  # of tokens whose text the parser has not yet given
        self._events: list[bytes] | None = None  # None unless the reply is streamed

    @abstractmethod
    def start(self) -> None:
        """Opens a stream."""

    def report_progress(self, report: Json) -> None:  # noqa: B027 - not every API has an event for it
        """Tell of progress in the prompt."""

    @abstractmethod
    def begin_part(self, part: Part) -> None: ...

    @abstractmethod
    def extend_part(self, part: Part, text: str, logprobs: Sequence[TokenLogprobs]) -> None: ...

    @abstractmethod
    def end_part(self, part: Part, is_last: bool) -> None: ...

    @abstractmethod
    def finish(self) -> Json:
        """The whole reply."""

    @abstractmethod
    def fail(self, error: HttpError) -> None:
        """Ends a stream."""

    def send(self, kind: str, **data: object) -> None:
        if self._events is not None:
            self._events.append(event({"type": kind, **data}, kind))

    def reply(self, call: Call, is_streamed: bool, with_progress: bool = False) -> PreparedReply:
        self._events = [] if is_streamed else None
        events = Events(self._stream(call, with_progress), self._failure)
        return PreparedReply([self.job], is_streamed, events, self._whole)

    def _whole(self) -> Json:
        for chunk in self.job.chunks:
            self._take(chunk)
        return self._end()

    async def _stream(self, call: Call, with_progress: bool) -> AsyncIterator[bytes]:
        progress = PromptProgress(call.service, self.job)
        if has_started := self.starts_at_once:
            self.start()
            yield self._sent()
        async for _, chunk in call.stream([self.job], with_progress):
            if not has_started:
                has_started = True
                self.start()
            for report in progress.news() if with_progress else ():
                self.report_progress(report)
            if chunk:
                self._take(chunk)
            else:
                await run_in_thread(self._end)
            if self._events:
                yield self._sent()

    def _failure(self, error: HttpError) -> bytes:
        self.fail(error)
        return self._sent()

    def _sent(self) -> bytes:
        events, self._events = self._events or [], []
        return b"".join(events)

    def _take(self, chunk: ReplyChunk, is_last: bool = False) -> None:
        self._tokens += len(chunk.tokens)
        if self._part and self._part.kind != "text":
            self._held = []  # they were markup
        self._held += chunk.logprobs
        for delta in self._parser.push(chunk.text, is_last):
            part, text = self._part_for(delta)
            logprobs, self._held = self._held if part.kind == "text" else [], []
            if part.kind == "reasoning":
                self.reasoning_tokens = self._tokens
            if text:
                part.pieces.append(text)
                part.logprobs += logprobs
                self.extend_part(part, text, logprobs)

    def _part_for(self, delta: Json) -> tuple[Part, str]:
        if "tool_calls" in delta:
            function, self.has_calls = delta["tool_calls"][0]["function"], True
            new, text = Part("call", function.get("name", "")), function["arguments"]
        else:
            new, (text,) = Part("text" if "content" in delta else "reasoning"), delta.values()
        if self._part is None or self._part.kind != new.kind or new.name:
            if self._part:
                self.end_part(self._part, False)
            self._part = new
            self.begin_part(new)
        return self._part, text

    def _end(self) -> Json:
        self._take(ReplyChunk("", [], []), is_last=True)
        if self._part:
            self.end_part(self._part, True)
        return self.finish()
