"""What OpenAI's two completion routes have in common."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field

import pyllama
from pyllama.common.chat import openai
from pyllama.common.chat.openai import ChatChoice, TextChoice
from pyllama.common.generation import ReplyChunk

from ..body import Fields, Integer
from ..call import Call, Events, PreparedReply, run_in_thread
from ..encoding import event
from ..errors import Json
from ..options import MAX_CHOICES, CountOrAll, GenerationFields, Stop
from .reports import PromptProgress, new_id, timings

_DONE = b"data: [DONE]\n\n"

TemperatureRange = Annotated[float, Field(ge=0, le=2)]
PenaltyRange = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class OpenAiFields(GenerationFields):
    temperature: TemperatureRange | None = None
    presence_penalty: PenaltyRange | None = None
    frequency_penalty: PenaltyRange | None = None
    max_tokens: CountOrAll | None = None
    n_predict: CountOrAll | None = None
    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool = False
    user: Any = None


Choices = Sequence[TextChoice | ChatChoice]


class _Envelope:
    """One completion, with what the server adds: its fingerprint, usage and timings."""

    def __init__(self, model: str, fields: OpenAiFields, choices: Choices) -> None:
        self._fields, self._choices, self.jobs = fields, choices, [choice.job for choice in choices]
        self._completion = openai.Completion(choices[0], new_id(""), model)
        self._streams_usage = bool(fields.stream_options and fields.stream_options.include_usage)

    def whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        for choice in choices:
            if "message" in choice:
                choice["message"]["refusal"] = None
        return self._wrap(choices, is_chunk=False) | self._counts()

    async def events(self, call: Call) -> AsyncIterator[bytes]:
        begun, with_progress = set(), self._fields.return_progress
        progress = [PromptProgress(call.service, job) for job in self.jobs]
        async for index, chunk in call.stream(self.jobs, with_progress):
            choice = self._choices[index]
            is_chat = isinstance(choice, ChatChoice)
            if is_chat and index not in begun:
                begun.add(index)
                yield self._chunk(openai.choice(index, delta={"role": "assistant", "content": ""}))
            for report in progress[index].news() if with_progress else ():
                yield self._chunk(openai.choice(index, delta={}) if is_chat else openai.choice(index, text=""), report)
            if chunk is None or chunk.text or chunk.tokens:
                write = partial(self._chunks, index, chunk)
                yield await run_in_thread(write) if isinstance(choice, TextChoice) and choice.owes_prompt else write()
        yield (event(self._wrap([], is_chunk=True) | self._counts()) if self._streams_usage else b"") + _DONE

    def _chunks(self, index: int, chunk: ReplyChunk | None) -> bytes:
        return b"".join(map(self._chunk, self._choices[index].deltas(chunk)))

    def _chunk(self, choice: Json, report: Json | None = None) -> bytes:
        chunk = self._wrap([choice], is_chunk=True) | ({"usage": None} if self._streams_usage else {})
        if choice["finish_reason"] or self._fields.timings_per_token:
            chunk["timings"] = timings(self.jobs[choice["index"]])
        return event(chunk | (report or {}))

    def _wrap(self, choices: list[Json], is_chunk: bool) -> Json:
        return self._completion.wrap(choices, is_chunk) | {"system_fingerprint": f"pyllama-{pyllama.__version__}"}

    def _counts(self) -> Json:
        """A prompt counts once, however many replies it has."""
        firsts, made = self.jobs[:: self._fields.n], sum(len(job.reply.tokens) for job in self.jobs)
        usage = openai.usage(sum(len(job.prompt) for job in firsts), made)
        usage["prompt_tokens_details"] = {"cached_tokens": sum(job.reply.cached_tokens for job in firsts)}
        return {"usage": usage, "timings": timings(self.jobs[0])}


def prepared_reply(call: Call, fields: OpenAiFields, choices: Choices) -> PreparedReply:
    envelope = _Envelope(call.service.name, fields, choices)
    events = Events(envelope.events(call), lambda error: event(error.body("openai")))
    return PreparedReply(envelope.jobs, fields.stream, events, envelope.whole)
