"""OpenAI's shapes of a reply, for the server and the Llama class: completions, choices, logprobs and embeddings."""

import codecs
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from pyllama.common.chat.custom_tools import InputDecoder
from pyllama.common.chat.fields import Json
from pyllama.common.chat.format import ChatPrompt
from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs
from pyllama.common.generation.prompt import as_tokens
from pyllama.core.tokenizer import Vocab

_FINISH_REASONS = {"token limit": "length", "context full": "length", "cancelled": "cancelled"}


class LogprobsFormat:
    """Writes logprobs as OpenAI does. `spell` gives a token's text from its bytes, which may be part of a character."""

    def __init__(self, vocab: Vocab, spell: Callable[[bytes], str]) -> None:
        self.vocab, self._spell = vocab, spell
        self.offset = 0  # of the next token in the text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def spelling(self, token: int) -> str:
        return self._spell(self.vocab.piece(token, True))

    def entries(self, logprobs: Sequence[TokenLogprobs]) -> list[Json]:
        """The logprobs in a chat completion's shape."""
        return [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.spelling(token), "logprob": logprob, "bytes": list(self.vocab.piece(token, True))}

    def columns(self, logprobs: Sequence[TokenLogprobs | int]) -> Json:
        """The logprobs in a text completion's shape. Moves the offset. A bare token, the prompt's first, has none."""
        columns: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for one in logprobs:
            token, logprob, top = one if isinstance(one, TokenLogprobs) else (one, None, None)
            named: dict[str, float] = {}
            for other, value in [*top, (token, logprob)] if top is not None and logprob is not None else ():
                named.setdefault(self.spelling(other), value)
            for column, entry in zip(columns, (self.spelling(token), self.offset, logprob, named or None), strict=True):
                columns[column].append(entry)
            self.offset += len(self._decoder.decode(self.vocab.piece(token, True)))
        return columns


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def embeddings(model: str, vectors: Sequence[object], n_tokens: int) -> Json:
    data = [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)]
    counts = {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
    return {"object": "list", "model": model, "data": data, "usage": counts}


def finish_reason(job: Job) -> str:
    return _FINISH_REASONS.get(job.reply.finish_reason or "", "stop")


def choice(index: int, logprobs: Json | None = None, reason: str | None = None, **content: object) -> Json:
    """One of a completion's choices. `content` is a text, a message or a delta."""
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


@dataclass
class TextChoice:
    """A job's reply as a choice of a text completion. `text` is the prompt as it was written; offsets count from it."""

    id_prefix: ClassVar = "cmpl-"
    kinds: ClassVar = "text_completion", "text_completion"  # of the whole object, and of a chunk

    index: int
    job: Job
    format: LogprobsFormat
    text: str
    echo: bool

    def __post_init__(self) -> None:
        self.owes_prompt, self.format.offset = self.echo, 0 if self.echo else len(self.text)

    def whole(self) -> Json:
        return self.part(self.job.reply.text, self.job.reply.logprobs, is_last=True)

    def deltas(self, chunk: ReplyChunk | None) -> list[Json]:
        """The streamed choices for a chunk, or for None at the end."""
        return [self.part(chunk.text, chunk.logprobs) if chunk else self.part("", [], is_last=True)]

    def part(self, text: str, logprobs: Sequence[TokenLogprobs], is_last: bool = False) -> Json:
        """The choice for a piece of text. The first has the echo of the prompt too."""
        columns = None if self.job.params.logprobs is None else self._columns(logprobs, is_last)
        text, self.owes_prompt = self.text * self.owes_prompt + text, False
        return choice(self.index, columns, finish_reason(self.job) if is_last else None, text=text)

    def _columns(self, logprobs: Sequence[TokenLogprobs], is_last: bool) -> Json:
        reply, format, runs = self.job.reply, self.format, []
        if self.owes_prompt:
            runs.append(format.columns(as_tokens(self.job.prompt)[:1]))
            format.offset = 0 if self._has_added_bos() else format.offset
            runs.append(format.columns(reply.prompt_logprobs))
            format.offset = len(self.text)
        # Scorers drop an echo's last entry as the generated token, so that is there even if it ends the text.
        eog = [reply.eog_logprobs] if is_last and self.echo and reply.eog_logprobs else []
        runs.append(format.columns([*logprobs, *eog]))
        return {name: [entry for run in runs for entry in run[name]] for name in runs[0]}

    def _has_added_bos(self) -> bool:
        bos = self.format.vocab.bos
        return self.job.prompt[0] == bos and not self.text.startswith(self.format.spelling(bos))


@dataclass
class ChatChoice:
    """A job's reply as a choice of a chat completion, whole or as deltas."""

    id_prefix: ClassVar = "chatcmpl-"
    kinds: ClassVar = "chat.completion", "chat.completion.chunk"

    index: int
    job: Job
    format: LogprobsFormat
    prompt: ChatPrompt
    function_call: Literal["beside", "instead"] | None  # of `tool_calls`: the first call in that older field

    def __post_init__(self) -> None:
        self.parser = self.prompt.parser()
        self._inputs: dict[int, InputDecoder] = {}  # of the calls to custom tools, by index

    def whole(self) -> Json:
        reply = self.job.reply
        self.parser.push(reply.text, last=True)
        logprobs = None if self.job.params.logprobs is None else self._logprobs(reply.logprobs)
        return choice(self.index, logprobs, self._reason(), message=self._shaped(self.parser.message()))

    def deltas(self, chunk: ReplyChunk | None) -> list[Json]:
        """The streamed choices for a chunk, whose logprobs go with the first, or for None at the end."""
        logprobs = self._logprobs(chunk.logprobs) if chunk and chunk.logprobs else None
        deltas = self.parser.push(chunk.text if chunk else "", not chunk) or [{"content": ""}] * bool(logprobs)
        parts = [choice(self.index, None if at else logprobs, delta=self._shaped(one)) for at, one in enumerate(deltas)]
        return parts if chunk else [*parts, choice(self.index, None, self._reason(), delta={})]

    def _logprobs(self, logprobs: Sequence[TokenLogprobs]) -> Json:
        return {"content": self.format.entries(logprobs), "refusal": None}

    def _shaped(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        message["tool_calls"] = [self._call(call, at) for at, call in enumerate(message["tool_calls"])]
        if not self.function_call:
            return message
        call = (message.pop("tool_calls") if self.function_call == "instead" else message["tool_calls"])[0]
        return message if call.get("index") or "custom" in call else message | {"function_call": call["function"]}

    def _call(self, call: Json, position: int) -> Json:
        """A call, or a delta of one, in a custom tool's shape if it is to one."""
        index, function = call.get("index", position), call["function"]
        if function.get("name") in self.prompt.constraints.custom:
            self._inputs[index], call = InputDecoder(), call | {"type": "custom"}
        if index not in self._inputs:
            return call
        name = {"name": function["name"]} if "name" in function else {}
        head = {key: value for key, value in call.items() if key != "function"}
        return head | {"custom": name | {"input": self._inputs[index].push(function["arguments"])}}

    def _reason(self) -> str:
        if (reason := finish_reason(self.job)) != "stop" or "tool_calls" not in self.parser.message():
            return reason
        return "function_call" if self.function_call == "instead" else "tool_calls"


class Completion:
    """The objects of one completion, which hold its choices: the whole one, or the chunks of a stream."""

    def __init__(self, first: TextChoice | ChatChoice, id: str, model: str) -> None:
        self._head, self._kinds = {"id": first.id_prefix + id, "created": int(time.time()), "model": model}, first.kinds

    def wrap(self, choices: list[Json], is_chunk: bool) -> Json:
        return self._head | {"object": self._kinds[is_chunk], "choices": choices}
