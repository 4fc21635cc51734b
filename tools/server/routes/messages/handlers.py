"""The handlers of /v1/messages, and its reply."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import pydantic_core

from pyllama.common.chat import ReplyParser
from pyllama.common.generation import Job, TokenLogprobs

from ...call import Call, PreparedReply, generating, in_thread
from ...errors import HttpError, Json, invalid
from ..parts import Part, PartWriter, sealed
from ..reports import new_id
from .request import MessagesFields, PromptFields


def _input(arguments: str) -> Json:
    """Of a call that was cut short, the values that are whole, as the SDKs find them in a stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    finite = pydantic_core.from_json(pydantic_core.to_json(value, inf_nan_mode="null"))  # 1e999 is valid JSON
    return finite if isinstance(finite, dict) else {}


class _Writer(PartWriter):
    starts_at_once = False

    def __init__(self, job: Job, parser: ReplyParser, fields: MessagesFields, model: str, edits: list[Json]) -> None:
        super().__init__(job, parser)
        self._fields = fields
        self._edits = {"context_management": {"applied_edits": edits}} if fields.context_management else {}
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._hides_thinking = fields.thinking is not None and fields.thinking.display == "omitted"
        self._blocks: list[Json] = []

    def start(self) -> None:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
        self.send("message_start", message=self._head | empty)

    def begin_part(self, part: Part) -> None:
        if part.kind == "call":
            block: Json = {"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": {}}
        elif part.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        self.send("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)

    def _send_delta(self, kind: str, **text: str) -> None:
        self.send("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **text})

    def extend_part(self, part: Part, text: str, logprobs: Sequence[TokenLogprobs]) -> None:
        if part.kind == "call":
            self._send_delta("input_json_delta", partial_json=text)
        elif part.kind == "text":
            self._send_delta("text_delta", text=text)
        elif not self._hides_thinking:
            self._send_delta("thinking_delta", thinking=text)

    def end_part(self, part: Part, is_last: bool) -> None:
        block = self._blocks[-1]
        if part.kind == "call":
            block["input"] = _input(part.text)
        elif part.kind == "text":
            block["text"] = part.text
        else:
            if self._hides_thinking:
                block["signature"] = sealed(part.text)
            else:  # clients drop a block that has none
                block |= {"thinking": part.text, "signature": hashlib.sha256(part.text.encode()).hexdigest()}
            self._send_delta("signature_delta", signature=block["signature"])
        self.send("content_block_stop", index=len(self._blocks) - 1)

    def finish(self) -> Json:
        reason, usage = self._reason(), self._usage(len(self.job.reply.tokens))
        usage["output_tokens_details"] = {"thinking_tokens": self.reasoning_tokens}
        stop = {"stop_reason": reason, "stop_sequence": self.job.reply.stop if reason == "stop_sequence" else None}
        self.send("message_delta", delta=stop, usage=usage, **self._edits)
        self.send("message_stop")
        return self._head | {"content": self._blocks, **stop, "usage": usage} | self._edits

    def fail(self, error: HttpError) -> None:
        self.send("error", error=error.body("anthropic")["error"])

    def _reason(self) -> str:
        reply = self.job.reply
        if reply.finish_reason == "token limit":
            return "max_tokens"
        if reply.finish_reason == "context full":
            return "model_context_window_exceeded"
        if reply.stop in self._fields.stop_sequences:
            return "stop_sequence"
        return "tool_use" if self.has_calls else "end_turn"

    def _usage(self, made: int) -> Json:
        """Unlike OpenAI's, the counts of input do not overlap."""
        cached = self.job.reply.cached_tokens
        return {
            "input_tokens": len(self.job.prompt) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": made,
        }


@generating
def messages(call: Call) -> PreparedReply:
    service, fields = call.service, MessagesFields.parse(call.data)
    prompt, edits = fields.prompt(service)
    params = service.params(fields, fields.max_tokens, fields.stop_sequences, prompt)
    if fields.thinking and fields.thinking.type == "enabled" and (budget := fields.thinking.budget_tokens):
        # With that beta, the budget is for a whole series of calls.
        if budget >= fields.max_tokens and "interleaved-thinking" not in call.request.headers.get("anthropic-beta", ""):
            raise invalid("thinking.budget_tokens", "should be less than max_tokens")
        params = replace(params, reasoning_budget=budget)
    (job,) = service.jobs(fields, [prompt.tokens], params, "messages")
    return _Writer(job, prompt.parser(), fields, service.name, edits).reply(call, fields.stream)


@in_thread
def count_tokens(call: Call) -> Json:
    fields = PromptFields.parse(call.data)
    prompt, edits = fields.prompt(call.service)
    original = len(prompt.tokens) + sum(edit["cleared_input_tokens"] for edit in edits)
    managed = {"context_management": {"original_input_tokens": original}} if fields.context_management else {}
    return {"input_tokens": len(prompt.tokens), **managed}
