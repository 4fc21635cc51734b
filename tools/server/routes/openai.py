"""What OpenAI's two completion routes have in common."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

import pyllama
from pyllama.common.chat.openai import head
from pyllama.common.generation import Job

from ..body import Fields, Integer
from ..encoding import event
from ..errors import Json
from ..options import MAX_CHOICES, CountOrAll, GenerationFields, Stop
from ..reports import DONE, new_id, timings, usage

Temperature = Annotated[float, Field(ge=0, le=2)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class OpenAiFields(GenerationFields):
    temperature: Temperature | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_tokens: CountOrAll | None = None
    n_predict: CountOrAll | None = None
    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | None = None
    stream_options: StreamOptions | None = None
    user: Any = None


class Envelope:
    """Puts choices in the objects of one completion."""

    def __init__(self, prefix: str, model: str, fields: OpenAiFields, jobs: Sequence[Job]) -> None:
        self._fields, self._jobs = fields, jobs
        self._head = head(new_id(prefix), model) | {"system_fingerprint": f"pyllama-{pyllama.__version__}"}
        self._streams_usage = bool(fields.stream_options and fields.stream_options.include_usage)

    def whole(self, kind: str, choices: list[Json]) -> Json:
        counts = {"usage": usage(self._jobs, self._fields.n), "timings": timings(self._jobs[0])}
        return self._head | {"object": kind, "choices": choices} | counts

    def chunk(self, kind: str, choice: Json) -> bytes:
        chunk = self._head | {"object": kind, "choices": [choice]} | ({"usage": None} if self._streams_usage else {})
        if choice["finish_reason"] or self._fields.timings_per_token:
            chunk["timings"] = timings(self._jobs[choice["index"]])
        return event(chunk)

    def last(self, kind: str) -> bytes:
        return (event(self.whole(kind, [])) if self._streams_usage else b"") + DONE
