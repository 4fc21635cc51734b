"""The table of routes. Each family's handlers have a module or a package."""

from ..call import Handler
from . import chat, completions, embeddings, lora, metrics, slots, status, tokens
from .messages import handlers as anthropic
from .native import handlers as llama_cpp
from .responses import handlers as openai_responses

# The handler of each method, by paths with spaces between them. The first path that matches is taken.
ROUTES: dict[str, dict[str, Handler]] = {
    "/v1/chat/completions /chat/completions": {"POST": chat.complete},
    "/v1/chat/completions/input_tokens /chat/completions/input_tokens": {"POST": chat.count_tokens},
    "/apply-template": {"POST": chat.apply_template},
    "/v1/completions": {"POST": completions.complete},
    "/v1/embeddings": {"POST": embeddings.openai_embeddings},
    "/embedding /embeddings": {"POST": embeddings.native_embeddings},
    "/rerank /reranking /v1/rerank /v1/reranking": {"POST": embeddings.rerank},
    "/lora-adapters": {"GET": lora.list_adapters, "POST": lora.set_adapters},
    "/v1/messages": {"POST": anthropic.messages},
    "/v1/messages/count_tokens": {"POST": anthropic.count_tokens},
    "/metrics": {"GET": metrics.metrics},
    "/completion /completions": {"POST": llama_cpp.complete},
    "/infill": {"POST": llama_cpp.infill},
    "/v1/responses /responses": {"POST": openai_responses.create},
    "/v1/responses/input_tokens /responses/input_tokens": {"POST": openai_responses.count_tokens},
    "/v1/responses/{id} /responses/{id}": {"GET": openai_responses.retrieve, "DELETE": openai_responses.delete},
    "/slots": {"GET": slots.list_slots},
    "/slots/{id_slot}": {"POST": slots.act_on_slot},
    "/health /v1/health": {"GET": status.health},
    "/props": {"GET": status.props, "POST": status.change_props},
    "/models /v1/models": {"GET": status.models},
    "/models/{name:path} /v1/models/{name:path}": {"GET": status.one_model},
    "/tokenize": {"POST": tokens.tokenize},
    "/detokenize": {"POST": tokens.detokenize},
}
