"""A reply of OpenAI's Responses API, and its events."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import pydantic_core

from pyllama.common.chat import ReplyParser
from pyllama.common.chat.custom_tools import InputDecoder
from pyllama.common.chat.openai import LogprobsFormat
from pyllama.common.generation import Job, TokenLogprobs

from ...errors import HttpError, Json
from ..parts import Part, PartWriter, sealed
from ..reports import new_id, timings, was_cut
from .client_tools import ClientTool
from .tools import ResponsesTools


@dataclass(frozen=True)
class ResponseOptions:
    """What the request decides of its response."""

    head: Json  # the model's name, and what is repeated
    tools: ResponsesTools
    logprobs: LogprobsFormat
    seals_reasoning: bool
    with_timings: bool
    on_finish: Callable[[Json], None]  # before the client hears of it


def _whole_object(arguments: str) -> Json | None:
    try:
        value = pydantic_core.from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _without_bytes(entries: list[Json]) -> list[Json]:
    """As the events about text give logprobs."""

    def short(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [short(entry) | {"top_logprobs": list(map(short, entry["top_logprobs"]))} for entry in entries]


class ResponseWriter(PartWriter):
    def __init__(self, job: Job, parser: ReplyParser, shape: ResponseOptions) -> None:
        super().__init__(job, parser)
        self._shape, self._numbers = shape, count()
        self._output: list[Json] = []
        self._decoder = InputDecoder()  # of the latest call to a custom tool
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            **shape.head,
            "output": self._output,
            "usage": None,
        }

    def send(self, kind: str, **data: object) -> None:
        super().send(kind, sequence_number=next(self._numbers), **data)

    def _timings(self) -> Json:
        return {"timings": timings(self.job)} if self._shape.with_timings else {}

    def _send_about_item(self, kind: str, **data: object) -> None:
        data |= self._timings() if kind.endswith(".delta") else {}
        self.send(f"response.{kind}", item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **data)

    def start(self) -> None:
        self.send("response.created", response=self._response)
        self.send("response.in_progress", response=self._response)

    def report_progress(self, report: Json) -> None:
        self.send("response.in_progress", response=self._response, **report)

    def begin_part(self, part: Part) -> None:
        tools = self._shape.tools
        if part.name in tools.client_tools:
            return
        if part.kind == "text":
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        elif part.kind == "reasoning":
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        elif (offered := tools.offered.get(part.name)) and offered.kind == "custom":
            self._decoder = InputDecoder()
            item = {"id": new_id("ctc_"), "type": "custom_tool_call", "input": ""}
        else:
            item = {"id": new_id("fc_"), "type": "function_call", "arguments": ""}
        if part.kind == "call":
            item |= {"call_id": new_id("call_"), **tools.names.get(part.name, {"name": part.name})}
        self._add_item(item)
        if part.kind != "call":
            self._send_about_item("content_part.added", content_index=0, part=self._content(part))

    def _add_item(self, item: Json) -> None:
        item["status"] = "in_progress"
        self.send("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)

    def _close_item(self, status: str) -> None:
        self._output[-1]["status"] = status
        self.send("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _add_client_call(self, tool: ClientTool, text: str) -> None:
        """Its item comes all at once. One that was cut short has none, since half a command must not be run."""
        if (arguments := _whole_object(text)) is not None:
            head = {"id": new_id(tool.id_prefix), "type": tool.item_type, "call_id": new_id("call_")}
            self._add_item(tool.item(arguments) | head)
            self._close_item("completed")

    def _content(self, part: Part) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        logprobs = self._shape.logprobs.entries(part.logprobs)
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}

    def extend_part(self, part: Part, text: str, logprobs: Sequence[TokenLogprobs]) -> None:
        if part.kind == "text":
            entries = _without_bytes(self._shape.logprobs.entries(logprobs))
            self._send_about_item("output_text.delta", content_index=0, delta=text, logprobs=entries)
        elif part.kind == "reasoning":
            self._send_about_item("reasoning_text.delta", content_index=0, delta=text)
        elif part.name in self._shape.tools.client_tools:
            return
        elif self._output[-1]["type"] == "custom_tool_call":
            if delta := self._decoder.push(text):
                self._send_about_item("custom_tool_call_input.delta", delta=delta)
        else:
            self._send_about_item("function_call_arguments.delta", delta=text)

    def end_part(self, part: Part, is_last: bool) -> None:
        if tool := self._shape.tools.client_tools.get(part.name):
            self._add_client_call(tool, part.text)
            return
        item = self._output[-1]
        if item["type"] == "custom_tool_call":
            item["input"] = InputDecoder().push(part.text)
            self._send_about_item("custom_tool_call_input.done", input=item["input"])
        elif part.kind == "call":
            item["arguments"] = part.text
            # Earlier SDKs require the name.
            self._send_about_item("function_call_arguments.done", name=item["name"], arguments=part.text)
        else:
            item["content"] = [content := self._content(part)]
            logprobs = {"logprobs": _without_bytes(content["logprobs"])} if part.kind == "text" else {}
            self._send_about_item(f"{content['type']}.done", content_index=0, text=part.text, **logprobs)
            self._send_about_item("content_part.done", content_index=0, part=content)
        if part.kind == "reasoning" and self._shape.seals_reasoning:
            item["encrypted_content"] = sealed(part.text)
        self._close_item("incomplete" if is_last and was_cut(self.job) else "completed")

    def finish(self) -> Json:
        response, read, made = self._response, len(self.job.prompt), len(self.job.reply.tokens)
        if was_cut(self.job) and made:  # with no tokens, the request was only to warm the cache
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self.job.reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": read + made,
        }
        self._shape.on_finish(response)
        self.send(f"response.{response['status']}", response=response, **self._timings())
        return response | self._timings()

    def fail(self, error: HttpError) -> None:
        problem = {"code": "invalid_prompt" if error.status < 500 else "server_error", "message": error.message}
        output = [item for item in self._output if item["status"] != "in_progress"]
        self.send("error", **problem, param=error.field)
        self.send("response.failed", response=self._response | {"status": "failed", "error": problem, "output": output})
