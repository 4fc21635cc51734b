"""Embeddings: of tokens, and pooled over sequences."""

import logging

from pyllama.api.batch import llama_batch, read_batch
from pyllama.api.context import core_context, llama_context
from pyllama.core.pooling import Pooling
from pyllama.ggml.types import Floats

log = logging.getLogger(__name__)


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
    with core.lock.held():
        found = core.outputs.embeddings
    is_pooled = core.options.pooling != Pooling.NONE and not core.model.architecture.generates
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
