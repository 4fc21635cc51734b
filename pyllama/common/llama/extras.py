"""The small classes that programs pass to a Llama, or get from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pyllama.core.grammar import Constraint
from pyllama.files import StrPath, read_text
from pyllama.ggml.types import Floats

TokenArray = NDArray[np.int32]
LogitsProcessor = Callable[[TokenArray, Floats], Floats]
StoppingCriteria = Callable[[TokenArray, Floats], bool]


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: TokenArray, scores: Floats) -> Floats:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[StoppingCriteria]):
    def __call__(self, input_ids: TokenArray, logits: Floats) -> bool:
        return any(criterion(input_ids, logits) for criterion in self)


@dataclass(frozen=True)
class LlamaGrammar:
    """A grammar for a Llama's calls. One that does not parse is refused as it is made. `verbose` has no effect."""

    constraint: Constraint

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls(Constraint.gbnf(grammar))

    @classmethod
    def from_file(cls, file: StrPath, verbose: bool = True) -> Self:
        return cls.from_string(read_text(file))

    @classmethod
    def from_json_schema(cls, json_schema: str | Mapping[str, Any], verbose: bool = True) -> Self:
        return cls(Constraint.json_schema(json_schema))

    @classmethod
    def from_regex(cls, pattern: str) -> Self:
        return cls(Constraint.regex(pattern))


@dataclass
class LlamaState:
    """A Llama's saved state, which can be pickled. `scores` has rows only under `logits_all`."""

    input_ids: TokenArray
    scores: Floats
    n_tokens: int
    llama_state: bytes
    llama_state_size: int
    seed: int


@dataclass
class LlamaRAMCache:
    """A stand-in for `set_cache`. It holds nothing, because a Llama has prefix caching in its context."""

    capacity_bytes: int = 2 << 30


@dataclass
class LlamaDiskCache:
    """A stand-in for `set_cache`. It holds nothing, and writes nothing; see `save_state`."""

    cache_dir: str = ".cache/llama_cache"
    capacity_bytes: int = 2 << 30


LlamaCache = LlamaRAMCache

# For annotations. Each is a plain dict.
ChatCompletionRequestMessage = ChatCompletionRequestSystemMessage = ChatCompletionRequestUserMessage = dict[str, Any]
ChatCompletionRequestAssistantMessage = ChatCompletionRequestToolMessage = ChatCompletionTool = dict[str, Any]
CreateCompletionResponse = CreateCompletionStreamResponse = CreateEmbeddingResponse = dict[str, Any]
CreateChatCompletionResponse = CreateChatCompletionStreamResponse = dict[str, Any]
