"""A Llama's completions: OpenAI's shapes, where llama-cpp-python's habits differ from the server's."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence

from pyllama.common.chat import openai
from pyllama.common.chat.fields import Json
from pyllama.common.generation import ReplyChunk, TokenLogprobs
from pyllama.common.generation.prompt import as_tokens


class LlamaTextChoice(openai.TextChoice):
    """A text choice whose echo is a chunk by itself. An added BOS, EOG and the last chunk have no logprobs."""

    def deltas(self, chunk: ReplyChunk | None) -> list[Json]:
        parts = [*([self.part("", [])] if self.owes_prompt else []), *super().deltas(chunk)]
        return parts if chunk else [*parts[:-1], parts[-1] | {"logprobs": None}]

    def _columns(self, logprobs: Sequence[TokenLogprobs], is_last: bool) -> Json:
        if not self.owes_prompt:
            return self.format.columns(logprobs)
        first = [] if self._has_added_bos() else as_tokens(self.job.prompt)[:1]
        return self.format.columns([*first, *self.job.reply.prompt_logprobs, *logprobs])


class LlamaCompletion:
    """The completion of one job."""

    def __init__(self, model: str, choice: LlamaTextChoice | openai.ChatChoice) -> None:
        self.job, self._choice = choice.job, choice
        self._completion = openai.Completion(choice, str(uuid.uuid4()), model)

    def whole(self) -> Json:
        reply, choice = self.job.reply, self._choice.whole()
        if "message" in choice and not reply.logprobs:
            choice["logprobs"] = None
        made = len(reply.tokens) - (reply.finish_reason == "end of generation")
        return self._completion.wrap([choice], is_chunk=False) | {"usage": openai.usage(len(self.job.prompt), made)}

    def streamed(self, chunks: Iterable[ReplyChunk]) -> Iterator[Json]:
        if isinstance(self._choice, openai.ChatChoice):
            yield self._completion.wrap([openai.choice(0, delta={"role": "assistant"})], is_chunk=True)
        for chunk in itertools.chain(chunks, [None]):
            yield from (self._completion.wrap([delta], is_chunk=True) for delta in self._choice.deltas(chunk))
