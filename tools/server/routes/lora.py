"""The scales of the adapters that the server was started with."""

from ..body import Fields
from ..call import Call, RouteResult, run_in_thread
from ..errors import HttpError, Json
from ..options import LoraScale
from .reports import lora_scales


class ScaleFields(Fields):
    lora: list[LoraScale]


async def list_adapters(call: Call) -> RouteResult:
    service, listed = call.service, []
    for scale, (path, lora) in zip(lora_scales(service, service.adapters), service.loras, strict=True):
        notes = {name: lora.metadata.string(f"adapter.lora.{name}", "") for name in ("task_name", "prompt_prefix")}
        entry: Json = scale | {"path": path} | notes
        if tokens := list(lora.invocation):
            entry["alora_invocation_tokens"] = tokens
            entry["alora_invocation_string"] = service.vocab.detokenize(tokens, False, True).decode(errors="replace")
        listed.append(entry)
    return listed


async def set_adapters(call: Call) -> RouteResult:
    """Requests that have already arrived keep theirs."""
    service = call.service
    if not isinstance(call.data, list):
        raise HttpError(400, "the body should be a list of objects, each with an id and a scale")
    service.adapters = await run_in_thread(lambda: service.adapters_for(ScaleFields.parse({"lora": call.data}).lora))
    return {"success": True}
