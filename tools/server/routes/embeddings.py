"""Embeddings, in OpenAI's shape and llama.cpp's, and reranking."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from pyllama.common.chat import openai
from pyllama.common.embedding import checked_input, joined_tokens, normalize, packed, pooling_steps, truncated
from pyllama.core.adapters import Adapters
from pyllama.core.pooling import Pooling
from pyllama.errors import UnsupportedError, field_errors
from pyllama.ggml.types import Floats

from ..body import Fields, Integer
from ..call import Call, RouteResult, run_in_thread
from ..errors import HttpError, Json, invalid
from ..options import Count, LoraScale
from ..prompts import PromptField, prompt_string, several, tokens_of
from ..service import MAX_JOBS, Service

MAX_TOKEN_VALUES = 1 << 22  # in a reply with a vector for each token: about 90 MB of JSON


class EmbeddingFields(Fields):
    input: PromptField | Json = Field(validation_alias=AliasChoices("input", "content"))
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None
    embd_normalize: Annotated[Integer, Field(ge=-1, le=1000)] | None = None
    truncate: bool | None = None
    lora: list[LoraScale] | None = None
    user: Any = None


class RerankFields(Fields):
    query: str
    documents: Annotated[list[str], Field(min_length=1, max_length=2 * MAX_JOBS)] = Field(
        validation_alias=AliasChoices("documents", "texts")
    )
    model: str | None = None
    top_n: Count | None = None
    return_text: bool = False
    return_documents: bool = False


class _TextPart(Fields):
    type: Literal["text"]
    text: str


class _ContentInput(Fields):
    content: list[_TextPart]


def _as_text(given: Any, place: str) -> Any:
    """The text of an input that is an object, with `prompt_string` or a chat's `content` parts."""
    if isinstance(given, dict) and given.get("multimodal_data"):
        raise invalid(f"{place}.multimodal_data", "only text can be embedded")
    if isinstance(given, dict) and "content" in given:
        return "".join(part.text for part in _ContentInput.parse(given, place).content)
    return prompt_string(given, place)


def _checked(service: Service, tokens: list[int], field: str) -> list[int]:
    service.require_fit(tokens, field)
    with field_errors(field):
        return checked_input(service.context, tokens, "the input")


@contextmanager
def _under(service: Service, adapters: Adapters) -> Iterator[None]:
    """Running jobs may have other adapters, which are put back. An encoder has no jobs, so it keeps its programs."""
    with service.context.lock.held():
        before = service.context.adapters
        service.context.adapt(adapters)
        try:
            yield
        finally:
            if service.model.architecture.generates:
                service.context.adapt(before)


async def _pooled(service: Service, inputs: list[list[int]], pooling: Pooling, adapters: Adapters) -> list[Floats]:
    """A micro-batch at a time, so that others are served between them, and a client that leaves stops the rest."""
    context, found, under = service.context, [], partial(_under, service, adapters)
    for group in packed(context, inputs):
        async with service.long_input if len(group[0]) > context.options.n_ubatch else nullcontext():
            found += await service.worker.do_steps(pooling_steps(context, group, pooling), under)
    return found


def _inputs(call: Call, pooling: Pooling) -> tuple[EmbeddingFields, list[list[int]]]:
    service, defaults = call.service, call.service.settings.embedding
    if not defaults.is_on:
        raise HttpError(
            501,
            f"this server does not support embeddings: {service.name} is a model that generates text; "
            "serve an embedding model, or start this one with --embeddings",
        )
    fields, vocab, inputs, n_values = EmbeddingFields.parse(call.data), service.vocab, [], 0
    if pooling == Pooling.RANK:
        raise HttpError(400, "this model ranks texts, at /rerank, and gives no embeddings")
    if (fields.dimensions or 0) > service.model.n_embd_out:
        raise invalid("dimensions", f"this model has {service.model.n_embd_out}")
    name = "input" if call.data.get("input") is not None else "content"
    if isinstance(texts := _as_text(fields.input, name), list):
        texts = [_as_text(one, f"{name}[{at}]") if isinstance(one, dict) else one for at, one in enumerate(texts)]
    for at, given in enumerate(prompts := several(texts, name)):
        field = f"{name}[{at}]" if prompts is texts else name
        if not given:
            raise invalid(field, "cannot be empty")
        tokens = tokens_of(vocab, given, field, lambda text: vocab.tokenize(text, True, True))
        if defaults.truncate if fields.truncate is None else fields.truncate:
            tokens = truncated(service.context, tokens)
        inputs.append(_checked(service, tokens, field))
        n_values += len(tokens) * service.model.n_embd_out
        if pooling == Pooling.NONE and n_values > MAX_TOKEN_VALUES:
            limit = f"{MAX_TOKEN_VALUES} numbers, or {MAX_TOKEN_VALUES // service.model.n_embd_out} tokens"
            raise invalid(name, f"without pooling, a reply can have {limit}; send fewer, or use /v1/embeddings")
    return fields, inputs


def _finished(service: Service, fields: EmbeddingFields, vector: Floats) -> Floats:
    """As in llama.cpp, only what has been pooled is normalized."""
    kind = service.settings.embedding.normalize if fields.embd_normalize is None else fields.embd_normalize
    return normalize(vector[..., : fields.dimensions], kind if vector.ndim == 1 else -1)


async def openai_embeddings(call: Call) -> RouteResult:
    service, pooling = call.service, call.service.context.options.pooling or Pooling.MEAN
    fields, inputs = await run_in_thread(lambda: _inputs(call, pooling))
    vectors = await _pooled(service, inputs, pooling, service.adapters_for(fields.lora))

    def written(vector: Floats) -> object:
        vector = _finished(service, fields, vector)
        is_text = fields.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else vector

    n_tokens = sum(map(len, inputs))
    return await run_in_thread(lambda: openai.embeddings(service.name, list(map(written, vectors)), n_tokens))


async def native_embeddings(call: Call) -> RouteResult:
    service, pooling = call.service, call.service.context.options.pooling
    fields, inputs = await run_in_thread(lambda: _inputs(call, pooling))
    vectors = await _pooled(service, inputs, pooling, service.adapters_for(fields.lora))

    def rows(vector: Floats) -> Floats:
        return np.atleast_2d(_finished(service, fields, vector))

    return await run_in_thread(
        lambda: [{"index": index, "embedding": rows(vector)} for index, vector in enumerate(vectors)]
    )


def _pairs(call: Call) -> tuple[RerankFields, list[list[int]]]:
    service = call.service
    try:
        service.context.heads.require_classifier()
    except UnsupportedError as error:
        raise HttpError(501, str(error)) from None
    fields = RerankFields.parse(call.data)
    pairs = (joined_tokens(service.vocab, [fields.query, document]) for document in fields.documents)
    return fields, [_checked(service, pair, f"documents[{at}]") for at, pair in enumerate(pairs)]


async def rerank(call: Call) -> RouteResult:
    """In Jina's shape or, for a request with `texts`, in that of Text Embeddings Inference."""
    fields, pairs = await run_in_thread(lambda: _pairs(call))
    scores = [float(outputs[0]) for outputs in await _pooled(call.service, pairs, Pooling.RANK, call.service.adapters)]
    best = sorted(range(len(scores)), key=lambda at: -scores[at])[: fields.top_n]
    if "texts" in call.data:
        return [
            {"index": at, "score": scores[at]} | ({"text": fields.documents[at]} if fields.return_text else {})
            for at in best
        ]
    results: list[Json] = [{"index": at, "relevance_score": scores[at]} for at in best]
    for result in results if fields.return_documents else ():
        result["document"] = {"text": fields.documents[result["index"]]}
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, pairs)))
    return {"model": call.service.name, "object": "list", "usage": usage, "results": results}
