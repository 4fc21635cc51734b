"""A Llama's completions: OpenAI's shapes, where llama-cpp-python's habits differ from the server's."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence

from pyllama.common.chat import ReplyParser, openai
from pyllama.common.chat.openai import Json
from pyllama.common.generation import Job, ReplyChunk, TokenLogprobs
from pyllama.common.generation.prompt import as_tokens
from pyllama.core.tokenizer import Vocab


class _Result:
    def __init__(self, prefix: str, model: str, vocab: Vocab, job: Job) -> None:
        self.job, self._head = job, openai.head(f"{prefix}-{uuid.uuid4()}", model)
        self._format = openai.LogprobsFormat(vocab, lambda piece: piece.decode(errors="ignore"))

    def _wrap(self, kind: str, choice: Json) -> Json:
        return self._head | {"object": kind, "choices": [choice]}

    def _usage(self) -> Json:
        made = len(self.job.reply.tokens) - (self.job.reply.finish_reason == "end of generation")
        return {"usage": openai.usage(len(self.job.prompt), made)}


class TextResult(_Result):
    """`text` is the prompt as it was written, from whose start offsets count."""

    def __init__(self, model: str, vocab: Vocab, job: Job, text: str, echo: bool) -> None:
        super().__init__("cmpl", model, vocab, job)
        self._text, self._echo, self._bos, self._format.offset = text, echo, vocab.bos, len(text)

    def _part(self, text: str, logprobs: Sequence[TokenLogprobs | int] | None, is_last: bool = False) -> Json:
        columns = None if logprobs is None or self.job.params.logprobs is None else self._format.columns(logprobs)
        reason = openai.finish_reason(self.job) if is_last else None
        return self._wrap("text_completion", openai.choice(0, columns, reason, text=text))

    def _prompt_logprobs(self) -> list[TokenLogprobs | int]:
        self._format.offset, first = 0, as_tokens(self.job.prompt)[0]
        has_bos = first == self._bos and not self._text.startswith(self._format.spelling(self._bos))
        return [*([] if has_bos else [first]), *self.job.reply.prompt_logprobs]

    def whole(self) -> Json:
        logprobs = [*(self._prompt_logprobs() if self._echo else ()), *self.job.reply.logprobs]
        return self._part(self._text * self._echo + self.job.reply.text, logprobs, is_last=True) | self._usage()

    def streamed(self, chunks: Iterable[ReplyChunk]) -> Iterator[Json]:
        for at, chunk in enumerate(itertools.chain(chunks, [None])):
            if self._echo and not at:
                yield self._part(self._text, self._prompt_logprobs())
            yield self._part(chunk.text, chunk.logprobs) if chunk else self._part("", None, is_last=True)


class ChatResult(_Result):
    """With `legacy`, the first tool call is also given as `function_call`."""

    def __init__(self, model: str, vocab: Vocab, job: Job, parser: ReplyParser, legacy: bool) -> None:
        super().__init__("chatcmpl", model, vocab, job)
        self._choice = openai.ChatChoice(0, job, parser, self._format, "beside" if legacy else None)

    def whole(self) -> Json:
        choice = self._choice.whole() | ({} if self.job.reply.logprobs else {"logprobs": None})
        return self._wrap("chat.completion", choice) | self._usage()

    def streamed(self, chunks: Iterable[ReplyChunk]) -> Iterator[Json]:
        yield self._wrap("chat.completion.chunk", openai.choice(0, delta={"role": "assistant"}))
        for chunk in itertools.chain(chunks, [None]):
            yield from (self._wrap("chat.completion.chunk", delta) for delta in self._choice.deltas(chunk))
