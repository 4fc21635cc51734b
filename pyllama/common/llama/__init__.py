"""The Llama class, which takes llama-cpp-python's arguments and gives its results."""

from pyllama.common.llama.extras import (
    LlamaGrammar,
    LlamaRAMCache,
    LlamaState,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from pyllama.common.llama.llama import Llama

__all__ = ["Llama", "LlamaGrammar", "LlamaRAMCache", "LlamaState", "LogitsProcessorList", "StoppingCriteriaList"]
