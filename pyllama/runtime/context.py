"""Opens contexts: chooses their sizes, and gives them their backends."""

from dataclasses import replace
from functools import partial
from typing import Any

from pyllama.backends.cpu import CpuBackend, host
from pyllama.backends.cpu.host import default_threads
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.context_size import HostFootprint, Neighbours, fitting_context
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.memory.kv_cache import CacheTypes
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.core.positions.rope import LONG_FACTORS, RopeConfig
from pyllama.core.running.context import Context, ContextOptions
from pyllama.core.running.encoder_decoder import EncoderDecoderContext
from pyllama.errors import ArgumentError, UnsupportedError, freeing_on_failure
from pyllama.runtime import constants as c
from pyllama.runtime.offload import budget_of
from pyllama.runtime.params import check_params, llama_context_params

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


class ThreadedBackends(Backends):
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


@freeing_on_failure
def open_context(model: Model, params: llama_context_params) -> Context:
    """Create a context, with its KV cache. `params.samplers` is left to the flat API."""
    check_params(params, llama_context_params, _ONLY_VALUES, _WITHOUT_EFFECT)
    n_ctx = int(params.n_ctx) or default_n_ctx(model, budget_of(params), Neighbours())
    # An encoder keeps nothing, so n_ctx does not bound its batches.
    n_batch = min(int(params.n_batch), n_ctx) if model.architecture.has_memory else int(params.n_batch)
    n_ubatch = min(int(params.n_ubatch) or n_batch, n_batch)
    if params.rope_scaling_type == c.LLAMA_ROPE_SCALING_TYPE_LONGROPE and LONG_FACTORS not in model.tensors:
        raise UnsupportedError(f"rope_scaling_type cannot be LongRoPE: this model has no {LONG_FACTORS}")
    rope, types = _rope(model.architecture.rope, params), CacheTypes.from_numbers(params.type_k, params.type_v)
    pooling = Pooling(params.pooling_type) if params.pooling_type >= 0 else model.architecture.pooling
    n_seq_max, n_rs_seq = int(params.n_seq_max) or 1, int(params.n_rs_seq)
    options = ContextOptions(n_ctx, n_ubatch, n_seq_max, types, n_rs_seq, bool(params.swa_full), n_batch, rope, pooling)
    backends = ThreadedBackends(model, replace(params, n_ctx=n_ctx))
    context = (EncoderDecoderContext if model.architecture.encoder else Context)(model, options, backends)
    context.causal = _IS_CAUSAL.get(params.attention_type, context.causal)
    context.gives_embeddings = bool(params.embeddings)
    if params.abort_callback:
        context.should_abort = partial(params.abort_callback, params.abort_callback_data)
    return context


def backends_of(context: Context) -> ThreadedBackends:
    assert isinstance(context.backends, ThreadedBackends)
    return context.backends


def draft_params(target: llama_context_params) -> llama_context_params:
    """The parameters of a draft model's context, from those of the target model's."""
    shared = ("n_ctx", "n_batch", "n_ubatch", "n_seq_max", "n_threads", "n_threads_batch", "offload_kqv")
    return llama_context_params(**{name: getattr(target, name) for name in shared})


def default_n_ctx(model: Model, budget: ContextBudget, beside: Neighbours) -> int:
    """The `n_ctx` that 0 stands for: the training context, shrunk to fit this machine."""
    return fitting_context(model, budget, host.total_memory(), beside)


def open_draft_context(draft: Model, target: Model, target_params: llama_context_params, n_ctx: int | None) -> Context:
    """Create a draft model's context. Without `n_ctx` it is at most the target's, in the memory that that leaves."""
    params = draft_params(target_params)
    if not n_ctx:
        taken = Neighbours(HostFootprint(target, budget_of(target_params)).total(params.n_ctx))
        n_ctx = fitting_context(draft, budget_of(params), host.total_memory(), taken, params.n_ctx)
    return open_context(draft, replace(params, n_ctx=n_ctx))


def _rope(trained: RopeConfig | None, params: llama_context_params) -> RopeConfig | None:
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
