"""The handlers of /v1/responses."""

from collections import defaultdict
from dataclasses import replace

from starlette.responses import Response

from pyllama.common.chat.openai import LogprobsFormat

from ...call import Call, PreparedReply, RouteResult, generating, in_thread
from ...errors import HttpError, Json, invalid
from ..reports import input_tokens, spelled
from .reply import ResponseOptions, ResponseWriter
from .request import ResponsesFields
from .store import ResponseStore
from .tools import ResponsesTools

# By client, so that none reads or pushes out what another stored.
_stores: dict[str, ResponseStore] = defaultdict(ResponseStore)


@generating
def create(call: Call) -> PreparedReply:
    service, fields = call.service, ResponsesFields.parse(call.data)
    items, tools = fields.items(_stores[service.client]), ResponsesTools(fields.tools)
    prompt = fields.chat_prompt(service, items, tools)
    max_tokens = 0 if fields.prompt_cache_options.prewarm else fields.max_output_tokens
    params = replace(service.params(fields, max_tokens, fields.stop, prompt), logprobs=fields.logprobs)
    (job,) = service.jobs(fields, [prompt.tokens], params, "input")

    def keep(response: Json) -> None:
        if fields.store:
            _stores[service.client].add(response, [item for _, item in items])

    head, format = {"model": service.name, **fields.echo(service)}, LogprobsFormat(service.vocab, spelled)
    seals_reasoning = "reasoning.encrypted_content" in fields.include
    shape = ResponseOptions(head, tools, format, seals_reasoning, fields.timings_per_token, keep)
    return ResponseWriter(job, prompt.parser(), shape).reply(call, fields.stream, fields.return_progress)


@in_thread
def count_tokens(call: Call) -> Json:
    service, fields = call.service, ResponsesFields.parse(call.data)
    prompt = fields.chat_prompt(service, fields.items(_stores[service.client]), ResponsesTools(fields.tools))
    return input_tokens(prompt)


def _not_found(response_id: str) -> HttpError:
    return HttpError(404, f"the response {response_id!r:.80} was not found")


async def retrieve(call: Call) -> RouteResult:
    if call.request.query_params.get("stream", "false") != "false":
        raise invalid("stream", "a stored response cannot be streamed again")
    if (response := _stores[call.service.client].response(response_id := call.request.path_params["id"])) is None:
        raise _not_found(response_id)
    return Response(response, media_type="application/json")


async def delete(call: Call) -> RouteResult:
    if not _stores[call.service.client].remove(response_id := call.request.path_params["id"]):
        raise _not_found(response_id)
    return {"id": response_id, "object": "response", "deleted": True}
