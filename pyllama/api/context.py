"""Contexts: decoding, logits and threads. Calls on one context from several threads take turns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pyllama.api import constants as c
from pyllama.api.batch import llama_batch, read_batch
from pyllama.api.handles import Handle, free, owned_by, unwrap
from pyllama.api.memory import llama_memory_t
from pyllama.api.model import llama_model
from pyllama.api.offload import budget_of
from pyllama.api.params import check_params, llama_context_params, llama_sampler_seq_config, require_type
from pyllama.api.sampler_handle import AttachedSamplers, llama_sampler
from pyllama.backends.cpu import CpuBackend, host
from pyllama.backends.cpu.host import default_threads
from pyllama.core.batch import BatchRequest
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.context_size import HostFootprint, Neighbours, fitting_context
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.layers.rope import LONG_FACTORS, Rope
from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.core.running.context import Context, ContextOptions, Outcome
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.errors import ArgumentError, UnsupportedError, freeing_on_failure
from pyllama.ggml.types import Floats

_ROPE_SCALINGS = {
    c.LLAMA_ROPE_SCALING_TYPE_NONE: "none",
    c.LLAMA_ROPE_SCALING_TYPE_LINEAR: "linear",
    c.LLAMA_ROPE_SCALING_TYPE_YARN: "yarn",
    c.LLAMA_ROPE_SCALING_TYPE_LONGROPE: "longrope",
}
_IS_CAUSAL = {c.LLAMA_ATTENTION_TYPE_CAUSAL: True, c.LLAMA_ATTENTION_TYPE_NON_CAUSAL: False}
_ONLY_VALUES: dict[str, Any] = {
    "ctx_type": [c.LLAMA_CONTEXT_TYPE_DEFAULT],
    "rope_scaling_type": [c.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED, *_ROPE_SCALINGS],
    "pooling_type": [c.LLAMA_POOLING_TYPE_UNSPECIFIED, *Pooling],
    "attention_type": [c.LLAMA_ATTENTION_TYPE_UNSPECIFIED, *_IS_CAUSAL],
    "cb_eval": [None],
}
_WITHOUT_EFFECT = ("flash_attn_type", "defrag_thold", "op_offload", "kv_unified")


class Devices(Backends):
    """A context's backends, and the thread counts that it was given."""

    def __init__(self, model: Model, params: llama_context_params) -> None:
        self.cpu = CpuBackend()
        super().__init__(self.cpu, model, budget_of(params))
        self.set_threads(int(params.n_threads), int(params.n_threads_batch))

    def set_threads(self, n_threads: int, n_threads_batch: int) -> None:
        self.n_threads, self.n_threads_batch = (n if n > 0 else default_threads() for n in (n_threads, n_threads_batch))

    def prepare(self, *, batched: bool) -> None:
        self.cpu.set_threads(threads := self.n_threads_batch if batched else self.n_threads)
        for backend in self.queued:  # another machine has a default of its own
            backend.threads, backend.batched = 0 if threads == default_threads() else threads, batched


@dataclass(frozen=True)
class OpenContext:
    core: Context
    devices: Devices
    model: llama_model
    samplers: AttachedSamplers


class llama_context(Handle[OpenContext]):
    __slots__ = ()


def core_context(ctx: llama_context) -> Context:
    return unwrap(ctx, llama_context).core


def _rope(trained: Rope | None, params: llama_context_params) -> Rope | None:
    changes: dict[str, Any] = {
        "scaling": _ROPE_SCALINGS.get(params.rope_scaling_type),
        "base": params.rope_freq_base or None,
        "freq_scale": params.rope_freq_scale or None,
        "original_context": params.yarn_orig_ctx or None,
    }
    for name in ("ext_factor", "attn_factor", "beta_fast", "beta_slow"):
        changes[name] = None if (value := getattr(params, f"yarn_{name}")) < 0 else value
    changes = {name: value for name, value in changes.items() if value is not None}
    if trained is None:
        if changes:
            raise ArgumentError(f"this model has no RoPE, so RoPE's {next(iter(changes))} cannot be set")
        return None
    if changes.get("scaling", trained.scaling) == "none" and changes.get("freq_scale", 1) != 1:
        raise ArgumentError("rope_freq_scale cannot be set while the RoPE scaling type is none")
    return replace(trained, **changes | {"attn_factor": trained.attn_factor * changes.get("attn_factor", 1)})


def default_size(model: llama_model, use: ContextBudget, beside: Neighbours) -> int:
    """The `n_ctx` that 0 stands for: the training context, shrunk to fit this machine."""
    return fitting_context(unwrap(model, llama_model), use, host.total_memory(), beside)


def draft_size(draft: llama_model, use: ContextBudget, model: llama_model, model_use: ContextBudget) -> int:
    """The same for a draft model, in the room that `model` and its context leave, and no larger than that context."""
    assert model_use.n_ctx
    taken = Neighbours(HostFootprint(unwrap(model, llama_model), model_use).total(model_use.n_ctx))
    return fitting_context(unwrap(draft, llama_model), use, host.total_memory(), taken, model_use.n_ctx)


@freeing_on_failure
def llama_init_from_model(model: llama_model, params: llama_context_params) -> llama_context:
    """`n_ctx` is exact, and is one pool for all sequences. On the CPU, memory is taken only as it fills.

    0 is the model's training context, or as much of it as fits the machine's memory.
    """
    loaded = unwrap(model, llama_model)
    check_params(params, llama_context_params, _ONLY_VALUES, _WITHOUT_EFFECT)
    n_ctx = int(params.n_ctx) or default_size(model, budget_of(params), Neighbours())
    # An encoder keeps nothing, so n_ctx does not bound its batches.
    n_batch = min(int(params.n_batch), n_ctx) if loaded.architecture.generates else int(params.n_batch)
    n_ubatch = min(int(params.n_ubatch) or n_batch, n_batch)
    if params.rope_scaling_type == c.LLAMA_ROPE_SCALING_TYPE_LONGROPE and LONG_FACTORS not in loaded.tensors:
        raise UnsupportedError(f"rope_scaling_type cannot be LongRoPE: this model has no {LONG_FACTORS}")
    rope, types = _rope(loaded.architecture.rope, params), CacheTypes.from_numbers(params.type_k, params.type_v)
    pooling = Pooling(params.pooling_type) if params.pooling_type >= 0 else loaded.architecture.pooling
    n_seq_max, n_rs_seq = int(params.n_seq_max) or 1, int(params.n_rs_seq)
    options = ContextOptions(n_ctx, n_ubatch, n_seq_max, types, n_rs_seq, bool(params.swa_full), n_batch, rope, pooling)
    devices = Devices(loaded, replace(params, n_ctx=n_ctx))
    core = (EncoderDecoderContext if loaded.architecture.encoder else Context)(loaded, options, devices)
    core.causal, core.gives_embeddings = _IS_CAUSAL.get(params.attention_type, core.causal), bool(params.embeddings)
    ctx = llama_context(OpenContext(core, devices, model, AttachedSamplers()))
    owned_by(ctx).append(llama_memory_t(core))
    llama_set_abort_callback(ctx, params.abort_callback, params.abort_callback_data)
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
    return unwrap(ctx, llama_context).devices.n_threads


def llama_n_threads_batch(ctx: llama_context) -> int:
    return unwrap(ctx, llama_context).devices.n_threads_batch


def llama_set_n_threads(ctx: llama_context, n_threads: int, n_threads_batch: int) -> None:
    opened = unwrap(ctx, llama_context)
    with opened.core.lock.held():
        opened.devices.set_threads(int(n_threads), int(n_threads_batch))
        opened.core.forget_programs()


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
        if opened.samplers.by_sequence and outcome != Outcome.NO_ROOM:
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
