"""What the server says of itself and its model. Nothing here waits for the engine's thread."""

from contextlib import suppress
from datetime import UTC, datetime

import pyllama
from pyllama.common.chat.capabilities import Capabilities, capabilities_of
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.common.generation.prompt import MARKER
from pyllama.errors import TemplateError
from pyllama.runtime.model import VOCAB_TYPES

from ..call import Call, RouteResult, in_thread
from ..errors import HttpError, Json
from ..service import Service
from .reports import listed_params


async def health(call: Call) -> RouteResult:
    if call.service.worker.has_lost_model:
        raise HttpError(503, "a file of the model was changed while in use; restart the server")
    return {"status": "ok"}


def _abilities(template: str) -> Json:
    """What the template itself can show. Tools work without it, written into ordinary messages."""
    capabilities: Capabilities | None
    try:
        capabilities, tools = capabilities_of(template), tool_capabilities_of(template)
    except TemplateError:
        capabilities = tools = None
    found = {
        "string_content": capabilities and not capabilities.wants_parts,
        "typed_content": capabilities and capabilities.wants_parts,
        "system_role": capabilities and capabilities.has_system,
        "tools": tools and tools.lists_tools,
        "tool_calls": tools,
        "parallel_tool_calls": tools and tools.has_parallel,
        "object_arguments": tools and not tools.wants_text,
        "preserve_reasoning": capabilities and "reasoning_content" in template,
    }
    return {f"supports_{name}": bool(value) for name, value in found.items()}


@in_thread
def props(call: Call) -> Json:
    service, has_page = call.service, any(route.path == "/" for route in call.request.app.routes)
    settings, vocab = service.settings, service.vocab
    template = ""
    with suppress(TemplateError):  # the model cannot chat
        template = service.template if service.model.architecture.generates else ""
    ends = {"bos_token": vocab.bos, "eos_token": vocab.eos}
    return {
        "default_generation_settings": {
            "params": listed_params(service, settings.defaults),
            "n_ctx": service.context.max_seq_len,
        },
        "total_slots": len(service.engine.slots.all),
        "model_alias": service.name,
        "model_path": str(settings.model_path),
        "modalities": {"vision": service.image_gate is not None, "audio": False},
        "media_marker": MARKER,
        "endpoint_slots": settings.has_slots,
        "endpoint_props": False,
        "endpoint_metrics": settings.has_metrics,
        "ui": has_page,
        "ui_settings": {},
        "webui": has_page,
        "webui_settings": {},
        "chat_template": template,
        "chat_template_caps": _abilities(template),
        **{name: vocab.piece(end, True).decode(errors="replace") if end >= 0 else "" for name, end in ends.items()},
        "build_info": f"pyllama-{pyllama.__version__}",
        "is_sleeping": False,
        "cors_proxy_enabled": False,
    }


async def change_props(_: Call) -> RouteResult:
    raise HttpError(501, "this server does not support changing global properties")


def _model(service: Service, name: str) -> Json:
    """OpenAI's fields, Anthropic's and llama.cpp's, which do not clash."""
    model, max_seq_len = service.model, service.context.max_seq_len
    meta = {
        "vocab_type": VOCAB_TYPES[service.vocab.kind],
        "n_vocab": len(service.vocab),
        "n_ctx": max_seq_len,
        "n_ctx_train": model.hparams.n_ctx_train,
        "n_embd": model.hparams.n_embd,
        "n_params": model.n_params,
        "size": model.nbytes,
    }
    since = datetime.fromtimestamp(service.started, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return (
        {"id": name, "object": "model", "created": service.started, "owned_by": "pyllama"}
        | {
            "type": "model",
            "display_name": name,
            "created_at": since,
            "lifecycle": "active",
            "max_input_tokens": max_seq_len,
        }
        | {"aliases": list(service.settings.names), "tags": [], "meta": meta}
    )


def _as_ollama_lists_it(service: Service) -> Json:
    job = "completion" if service.model.architecture.generates else "embedding"
    details = dict.fromkeys(("parent_model", "family", "parameter_size", "quantization_level"), "")
    return dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), "") | {
        "name": service.name,
        "model": service.name,
        "type": "model",
        "tags": [""],
        "capabilities": [job, "multimodal"] if service.image_gate else [job],
        "details": details | {"format": "gguf", "families": [""]},
    }


async def models(call: Call) -> RouteResult:
    service = call.service
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return {"object": "list", "data": [_model(service, service.name)], "models": [_as_ollama_lists_it(service)]} | page


async def one_model(call: Call) -> RouteResult:
    service, name = call.service, call.request.path_params["name"]
    if name not in service.settings.names:
        raise HttpError(404, f"there is no model {name!r:.100}; this server's is {service.name!r}", "model")
    return _model(service, name)
