"""The parameter structs' defaults."""

from dataclasses import dataclass

from pyllama.runtime.params import llama_context_params, llama_model_params


@dataclass(slots=True)
class llama_sampler_chain_params:
    no_perf: bool = True


def llama_model_default_params() -> llama_model_params:
    return llama_model_params()


def llama_context_default_params() -> llama_context_params:
    return llama_context_params()


def llama_sampler_chain_default_params() -> llama_sampler_chain_params:
    return llama_sampler_chain_params()
