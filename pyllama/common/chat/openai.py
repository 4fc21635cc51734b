"""OpenAI's shapes of a reply, for the server and the Llama class: choices, logprobs, finish reasons and usage."""

import codecs
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pyllama.common.chat.parser import ReplyParser
from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs
from pyllama.core.tokenizer import Vocab

Json = dict[str, Any]

_FINISH_REASONS = {"token limit": "length", "context full": "length", "cancelled": "cancelled"}


class LogprobsFormat:
    """Writes logprobs as OpenAI does. `spell` gives a token's text from its bytes, which may be part of a character."""

    def __init__(self, vocab: Vocab, spell: Callable[[bytes], str], offset: int = 0) -> None:
        self._vocab, self._spell = vocab, spell
        self.offset = offset  # of the next token in the text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def spelling(self, token: int) -> str:
        return self._spell(self._vocab.piece(token, True))

    def entries(self, logprobs: Sequence[TokenLogprobs]) -> list[Json]:
        """As in a chat completion."""
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.spelling(token), "logprob": logprob, "bytes": list(self._vocab.piece(token, True))}

    def columns(self, logprobs: Sequence[TokenLogprobs | int]) -> Json:
        """As in a text completion. Moves the offset on. A bare token is the prompt's first, which has no logprobs."""
        columns: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for one in logprobs:
            token, logprob, top = one if isinstance(one, TokenLogprobs) else (one, None, None)
            named: dict[str, float] = {}
            for other, value in [*top, (token, logprob)] if top is not None and logprob is not None else ():
                named.setdefault(self.spelling(other), value)
            for column, entry in zip(columns, (self.spelling(token), self.offset, logprob, named or None), strict=True):
                columns[column].append(entry)
            self.offset += len(self._decoder.decode(self._vocab.piece(token, True)))
        return columns


def head(id: str, model: str) -> Json:
    """What each object of one completion repeats."""
    return {"id": id, "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def finish_reason(job: Job) -> str:
    return _FINISH_REASONS.get(job.reply.finish_reason or "", "stop")


def choice(index: int, logprobs: Json | None = None, reason: str | None = None, **content: object) -> Json:
    """`content` is a text, a message or a delta."""
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice:
    """A job's reply as a choice of a chat completion, whole or as deltas.

    `function_call` says whether the first tool call is given in that older field: beside `tool_calls`, or instead.
    """

    def __init__(
        self,
        index: int,
        job: Job,
        parser: ReplyParser,
        format: LogprobsFormat,
        function_call: Literal["beside", "instead"] | None,
    ) -> None:
        self.job, self._index, self._parser, self._format, self._function_call = (
            job,
            index,
            parser,
            format,
            function_call,
        )

    def whole(self) -> Json:
        reply = self.job.reply
        self._parser.push(reply.text, last=True)
        logprobs = None if self.job.params.logprobs is None else self._logprobs(reply.logprobs)
        return choice(self._index, logprobs, self._reason(), message=self._shaped(self._parser.message()))

    def deltas(self, chunk: ReplyChunk | None) -> list[Json]:
        """For a chunk, whose logprobs go with the first, or for None at the end."""
        logprobs = self._logprobs(chunk.logprobs) if chunk and chunk.logprobs else None
        deltas = self._parser.push(chunk.text if chunk else "", not chunk) or [{"content": ""}] * bool(logprobs)
        parts = [
            choice(self._index, None if at else logprobs, delta=self._shaped(one)) for at, one in enumerate(deltas)
        ]
        return parts if chunk else [*parts, choice(self._index, None, self._reason(), delta={})]

    def _logprobs(self, logprobs: Sequence[TokenLogprobs]) -> Json:
        return {"content": self._format.entries(logprobs), "refusal": None}

    def _shaped(self, message: Json) -> Json:
        if not self._function_call or "tool_calls" not in message:
            return message
        call = (message.pop("tool_calls") if self._function_call == "instead" else message["tool_calls"])[0]
        return message if call.get("index") else message | {"function_call": call["function"]}

    def _reason(self) -> str:
        if (reason := finish_reason(self.job)) != "stop" or "tool_calls" not in self._parser.message():
            return reason
        return "function_call" if self._function_call == "instead" else "tool_calls"
