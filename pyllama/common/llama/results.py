"""Replies in the shapes of OpenAI's API, as llama-cpp-python gives them."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

from pyllama.common.chat import ReplyParser
from pyllama.common.generation import Chunk, Job, Odds
from pyllama.common.llama.calls import Json
from pyllama.common.logprobs import Logprobs
from pyllama.core.tokenizer import Vocab

_REASONS = {"token limit": "length", "context full": "length", "cancelled": "cancelled"}


class _Result:
    def __init__(self, prefix: str, model: str, vocab: Vocab, job: Job) -> None:
        self._head = {"id": f"{prefix}-{uuid.uuid4()}", "created": int(time.time()), "model": model}
        self._vocab, self._prompt, self._reply = vocab, job.request.prompt, job.reply
        self._odds = Logprobs(vocab, lambda piece: piece.decode(errors="ignore"))

    def _wrap(self, kind: str, **choice: object) -> Json:
        return {
            **self._head,
            "object": kind,
            "choices": [{"index": 0, "logprobs": None, "finish_reason": None} | choice],
        }

    def _usage(self) -> Json:
        read, made = len(self._prompt), len(self._reply.tokens) - (self._reply.ending == "end of generation")
        return {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}

    def _reason(self) -> str:
        return _REASONS.get(self._reply.ending or "", "stop")


class TextResult(_Result):
    """`text` is the prompt as it was written, from whose start offsets count."""

    def __init__(self, model: str, vocab: Vocab, job: Job, text: str) -> None:
        super().__init__("cmpl", model, vocab, job)
        self._text, self._has_odds = text, job.request.odds is not None
        self._odds.offset = len(text)

    def _logprobs(self, odds: Sequence[Odds | int]) -> Json | None:
        return self._odds.columns(odds) if self._has_odds else None

    def _echo(self) -> list[Odds | int]:
        self._odds.offset = 0
        has_bos = self._prompt[0] == self._vocab.bos and not self._text.startswith(self._odds.spelling(self._vocab.bos))
        return [*([] if has_bos else [self._prompt[0]]), *self._reply.prompt_odds]

    def whole(self, echo: bool) -> Json:
        logprobs = self._logprobs([*(self._echo() if echo else ()), *self._reply.odds])
        text = self._text * echo + self._reply.text
        return self._wrap("text_completion", text=text, logprobs=logprobs, finish_reason=self._reason()) | self._usage()

    def streamed(self, chunks: Iterable[Chunk], echo: bool) -> Iterator[Json]:
        for chunk in itertools.chain(chunks, [None]):
            if echo:
                yield self._wrap("text_completion", text=self._text, logprobs=self._logprobs(self._echo()))
                echo = False
            if chunk:
                yield self._wrap("text_completion", text=chunk.text, logprobs=self._logprobs(chunk.odds))
        yield self._wrap("text_completion", text="", finish_reason=self._reason())


class ChatResult(_Result):
    """With `legacy`, the first tool call is also given as `function_call`."""

    def __init__(self, model: str, vocab: Vocab, job: Job, parser: ReplyParser, legacy: bool) -> None:
        super().__init__("chatcmpl", model, vocab, job)
        self._parser, self._legacy = parser, legacy

    def _logprobs(self, odds: Sequence[Odds]) -> Json | None:
        return {"content": self._odds.entries(odds), "refusal": None} if odds else None

    def _with_legacy(self, message: Json) -> Json:
        first = next(iter(message.get("tool_calls") or ()), None)
        is_wanted = self._legacy and first and first.get("index", 0) == 0
        return message | {"function_call": first["function"]} if is_wanted and first else message

    def _reason(self) -> str:
        reason = super()._reason()
        return "tool_calls" if reason == "stop" and self._parser.message().get("tool_calls") else reason

    def whole(self) -> Json:
        self._parser.push(self._reply.text, last=True)
        message, logprobs = self._with_legacy(self._parser.message()), self._logprobs(self._reply.odds)
        choice = self._wrap("chat.completion", message=message, logprobs=logprobs, finish_reason=self._reason())
        return choice | self._usage()

    def streamed(self, chunks: Iterable[Chunk]) -> Iterator[Json]:
        kind = "chat.completion.chunk"
        yield self._wrap(kind, delta={"role": "assistant"})
        for chunk in itertools.chain(chunks, [None]):
            deltas = self._parser.push(chunk.text) if chunk else self._parser.push("", last=True)
            odds = chunk.odds if chunk else []
            for delta in deltas or [{"content": ""}] * bool(odds):
                yield self._wrap(kind, delta=self._with_legacy(delta), logprobs=self._logprobs(odds))
                odds = []
        yield self._wrap(kind, delta={}, finish_reason=self._reason())
