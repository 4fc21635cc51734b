"""Timings. They cost next to nothing, so they are kept whatever `no_perf` says."""

import logging
from dataclasses import dataclass

from pyllama.api.context import core_context, llama_context
from pyllama.api.sampler_handle import llama_sampler
from pyllama.api.sampling import core_chain
from pyllama.core.running.runner import Timings

log = logging.getLogger(__name__)


@dataclass(slots=True)
class llama_perf_context_data:
    t_start_ms: float
    t_load_ms: float
    t_p_eval_ms: float
    t_eval_ms: float
    n_p_eval: int
    n_eval: int
    n_reused: int


@dataclass(slots=True)
class llama_perf_sampler_data:
    t_sample_ms: float
    n_sample: int


def llama_perf_context(ctx: llama_context) -> llama_perf_context_data:
    core = core_context(ctx)
    timings = core.timings
    return llama_perf_context_data(
        t_start_ms=1e3 * timings.started,
        t_load_ms=1e3 * core.model.load_seconds,
        t_p_eval_ms=1e3 * timings.prompt_seconds,
        t_eval_ms=1e3 * timings.generation_seconds,
        n_p_eval=timings.prompt_tokens,
        n_eval=timings.generated_tokens,
        n_reused=timings.programs_reused,
    )


def llama_perf_context_print(ctx: llama_context) -> None:
    """Logs at level INFO."""
    data = llama_perf_context(ctx)
    log.info("load: %.1f ms", data.t_load_ms)
    log.info("prompt: %d tokens in %.1f ms", data.n_p_eval, data.t_p_eval_ms)
    log.info("generation: %d tokens in %.1f ms", data.n_eval, data.t_eval_ms)


def llama_perf_context_reset(ctx: llama_context) -> None:
    core_context(ctx).timings = Timings()


def llama_perf_sampler(chain: llama_sampler) -> llama_perf_sampler_data:
    return llama_perf_sampler_data(1e3 * core_chain(chain).seconds, core_chain(chain).n_accepted)


def llama_perf_sampler_print(chain: llama_sampler) -> None:
    """Logs at level INFO."""
    data = llama_perf_sampler(chain)
    log.info("sampling: %d tokens in %.1f ms", data.n_sample, data.t_sample_ms)


def llama_perf_sampler_reset(chain: llama_sampler) -> None:
    core = core_chain(chain)
    core.seconds, core.n_accepted = 0.0, 0
