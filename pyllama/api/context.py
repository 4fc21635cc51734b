"""Contexts: decoding, logits, embeddings and threads. Calls on one context from several threads take turns."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyllama.api.batch import llama_batch, read_batch
from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.api.memory import llama_memory_t
from pyllama.api.model import core_model, llama_model
from pyllama.api.sampler_handle import AttachedSamplers, llama_sampler
from pyllama.core.batch import BatchRequest
from pyllama.core.pooling import Pooling
from pyllama.core.running.context import Context, Outcome
from pyllama.errors import freeing_on_failure
from pyllama.ggml.types import Floats
from pyllama.runtime.context import backends_of, open_context
from pyllama.runtime.params import llama_context_params, llama_sampler_seq_config, require_type

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenContext:
    """What a llama_context stands for: the context, and what only the flat API keeps beside it."""

    core: Context
    model: llama_model
    samplers: AttachedSamplers


class llama_context(Handle[OpenContext]):
    __slots__ = ()


def core_context(ctx: llama_context) -> Context:
    """The context that a handle stands for."""
    return unwrap(ctx, llama_context).core


def context_handle(context: Context, model: llama_model) -> llama_context:
    """A new handle, through which the flat functions reach `context`. `model` is the handle of its model."""
    ctx = llama_context(OpenContext(context, model, AttachedSamplers()))
    owned_by(ctx).append(llama_memory_t(context))
    return ctx


def llama_context_default_params() -> llama_context_params:
    return llama_context_params()


@freeing_on_failure
def llama_init_from_model(model: llama_model, params: llama_context_params) -> llama_context:
    """`n_ctx` is exact, and is one pool for all sequences. On the CPU, memory is taken only as it fills.

    0 is the model's training context, or as much of it as fits the machine's memory.
    """
    ctx = context_handle(open_context(core_model(model), params), model)
    for config in params.samplers or ():
        require_type(config, llama_sampler_seq_config)
        llama_set_sampler(ctx, config.seq_id, config.sampler)
    return ctx


def llama_set_sampler(ctx: llama_context, seq_id: int, smpl: llama_sampler | None) -> bool:
    """Each decode then applies `smpl` to the sequence's logits; see llama_get_sampled_token_ith. None detaches it."""
    opened = unwrap(ctx, llama_context)
    with opened.core.lock.held():
        opened.core.cache.pages.length(seq_id)  # refuses a wrong id
        opened.samplers.attach(seq_id, smpl)
    return True


def llama_free(ctx: llama_context) -> None:
    free(ctx, llama_context)


def llama_get_model(ctx: llama_context) -> llama_model:
    return unwrap(ctx, llama_context).model


def llama_get_memory(ctx: llama_context) -> llama_memory_t:
    core_context(ctx)
    memory: llama_memory_t = owned_by(ctx)[0]
    return memory


def llama_n_ctx(ctx: llama_context) -> int:
    return core_context(ctx).options.n_ctx


def llama_n_ctx_seq(ctx: llama_context) -> int:
    """One sequence may fill the whole context."""
    return llama_n_ctx(ctx)


def llama_n_batch(ctx: llama_context) -> int:
    return core_context(ctx).options.n_batch


def llama_n_ubatch(ctx: llama_context) -> int:
    return core_context(ctx).options.n_ubatch


def llama_n_seq_max(ctx: llama_context) -> int:
    return core_context(ctx).options.n_seq_max


def llama_n_rs_seq(ctx: llama_context) -> int:
    """The snapshots of recurrent state that each sequence keeps. A model without such state has none."""
    context = core_context(ctx)
    return context.options.n_rs_seq if context.cache.states.tensors else 0


def llama_n_threads(ctx: llama_context) -> int:
    """The count that was asked for. No more run than the machine allows."""
    return backends_of(core_context(ctx)).n_threads


def llama_n_threads_batch(ctx: llama_context) -> int:
    return backends_of(core_context(ctx)).n_threads_batch


def llama_set_n_threads(ctx: llama_context, n_threads: int, n_threads_batch: int) -> None:
    core = core_context(ctx)
    with core.lock.held():
        backends_of(core).set_threads(int(n_threads), int(n_threads_batch))
        core.forget_programs()


def llama_set_abort_callback(
    ctx: llama_context, abort_callback: Callable[[Any], bool] | None, abort_callback_data: Any
) -> None:
    """The callback is asked before each micro-batch. True makes llama_decode return 2."""
    core_context(ctx).should_abort = (lambda: abort_callback(abort_callback_data)) if abort_callback else None


def llama_decode(ctx: llama_context, batch: llama_batch) -> int:
    """0 on success. 1 if the context has no room, and nothing changes. 2 if aborted: finished micro-batches stay.

    By default tokens continue sequence 0, and only the last is an output, or all are if the context gives embeddings.
    An invalid batch raises, and changes nothing. For an encoder that gives embeddings, this is llama_encode.
    """
    return decode_request(ctx, read_batch(batch, core_context(ctx).model.architecture))


def decode_request(ctx: llama_context, request: BatchRequest) -> int:
    opened = unwrap(ctx, llama_context)
    with opened.core.lock.held():
        if opened.core.gives_embeddings and not opened.core.model.architecture.generates:
            return int(opened.core.encode(request))
        outcome = opened.core.decode(request)
        if opened.samplers.by_sequence and outcome != Outcome.CACHE_FULL:
            opened.samplers.apply(opened.core, request, outcome)
        return int(outcome)


def llama_synchronize(ctx: llama_context) -> None:
    """Wait for a decode that another thread is running."""
    with core_context(ctx).lock.held():
        pass


def llama_get_logits(ctx: llama_context) -> Floats:
    """One row for each token of the last batch that asked for logits."""
    core = core_context(ctx)
    with core.lock.held():
        return core.all_logits()


def llama_get_logits_ith(ctx: llama_context, i: int) -> Floats:
    """The logits of token `i` of the last batch. -1 gives the last that there are."""
    core = core_context(ctx)
    with core.lock.held():
        return core.logits(i)


def llama_encode(ctx: llama_context, batch: llama_batch) -> int:
    """Compute a batch's embeddings, without reading the memory. 0 on success, and 2 if aborted.

    Ahead of a decoder, they become the inputs of their sequences, which are emptied. Otherwise the memory stays.
    """
    core = core_context(ctx)
    request = read_batch(batch, core.model.architecture)
    with core.lock.held():
        return int(core.encode(request))


def llama_set_embeddings(ctx: llama_context, embeddings: bool) -> None:
    """Whether later batches give embeddings, beside their logits."""
    core = core_context(ctx)
    with core.lock.held():
        core.gives_embeddings = bool(embeddings)


def llama_set_causal_attn(ctx: llama_context, causal_attn: bool) -> None:
    """With False, each token of a later batch also sees those after it in its sequence."""
    core = core_context(ctx)
    with core.lock.held():
        core.causal = bool(causal_attn)


def llama_set_warmup(ctx: llama_context, warmup: bool) -> None:
    """In llama.cpp a warm-up batch goes to every expert, to read their weights in. Here it changes nothing."""
    core_context(ctx)
    if warmup:
        log.info("warmup=True has no effect here")


def llama_pooling_type(ctx: llama_context) -> int:
    """The one that was asked for, or else the model's."""
    return int(core_context(ctx).options.pooling)


def llama_get_embeddings(ctx: llama_context) -> Floats | None:
    """One row for each output of the last batch. None if it gave no embeddings, or if an encoder pooled them."""
    core = core_context(ctx)
    is_pooled = core.options.pooling != Pooling.NONE and not core.model.architecture.generates
    with core.lock.held():
        found = core.outputs.embeddings
        return found.of_outputs if found and not is_pooled else None


def llama_get_embeddings_ith(ctx: llama_context, i: int) -> Floats:
    """The embedding of token `i` of the last batch. -1 gives the last that there is."""
    core = core_context(ctx)
    with core.lock.held():
        return core.outputs.embedding(i)


def llama_get_embeddings_seq(ctx: llama_context, seq_id: int) -> Floats | None:
    """The sequence's tokens in the last batch, pooled: (n_embd,), or (n_cls_out,) for ranks. None if there are none."""
    core = core_context(ctx)
    with core.lock.held():
        found = core.outputs.embeddings
    return found.of_sequences.get(seq_id) if found else None
