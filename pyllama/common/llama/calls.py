"""The arguments of a Llama's generating methods, and the generation params that they stand for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np

from pyllama.common.chat.fields import Json
from pyllama.common.chat.request import Effort
from pyllama.common.generation import GenerationParams
from pyllama.common.llama.extras import (
    LlamaGrammar,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)
from pyllama.common.sampling import SamplingOptions
from pyllama.core.sampling.base import Sampler, WrappingSampler, finite
from pyllama.core.sampling.candidates import Candidates
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.types import Floats

TextOrTokens = str | bytes | Sequence[int]


@dataclass(kw_only=True)
class SamplingCall:
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    tfs_z: float = 1.0
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None
    grammar: LlamaGrammar | None = None
    stopping_criteria: StoppingCriteria | Sequence[StoppingCriteria] | None = None

    def __post_init__(self) -> None:
        if self.tfs_z != 1:
            raise UnsupportedError("tail-free sampling (tfs_z) is not supported; llama.cpp has dropped it too")
        if not isinstance(self.grammar, LlamaGrammar | None):
            raise ArgumentError(f"grammar must be a LlamaGrammar, not {self.grammar!r:.60}")

    def params(self, temperature: float, seed: int, last_n: int, history: Callable[[], list[int]]) -> GenerationParams:
        """As in llama-cpp-python, penalties see only the reply. Logits processors are given `history()`."""
        processors = self.logits_processor
        return GenerationParams(
            self._options(temperature, seed, last_n),
            penalizes_prompt=False,
            constraint=self.grammar.constraint if self.grammar else None,
            wrap_sampler=partial(LogitsProcessing, processors=processors, history=history) if processors else None,
            stop_rule=self.stop_rule(),
        )

    def _options(self, temperature: float, seed: int, last_n: int) -> SamplingOptions:
        """Below zero, a temperature means the model's own probabilities."""
        try:
            biases = {int(token): float(bias) for token, bias in (self.logit_bias or {}).items()}
        except (TypeError, ValueError, AttributeError):
            raise ArgumentError(f"logit_bias must map token ids to numbers, unlike {self.logit_bias!r:.60}") from None
        is_plain = finite("the temperature", temperature) < 0
        return SamplingOptions(
            seed=seed,
            temp=1.0 if is_plain else temperature,
            top_k=0 if is_plain else self.top_k,
            top_p=1.0 if is_plain else self.top_p,
            min_p=0.0 if is_plain else self.min_p,
            typ_p=self.typical_p if temperature > 0 else 1.0,
            penalty_last_n=last_n,
            penalty_repeat=self.repeat_penalty,
            penalty_freq=self.frequency_penalty,
            penalty_present=self.presence_penalty,
            mirostat=self.mirostat_mode if temperature > 0 else 0,
            mirostat_tau=self.mirostat_tau,
            mirostat_eta=self.mirostat_eta,
            logit_bias=biases,
        )

    def stop_rule(self) -> Callable[[list[int], Floats], bool] | None:
        if not (given := self.stopping_criteria):
            return None
        criteria = given if callable(given) else StoppingCriteriaList(given)
        return lambda tokens, logits: bool(criteria(np.array(tokens, np.int32), logits))


@dataclass(kw_only=True)
class SampleCall(SamplingCall):
    temp: float = 0.8
    penalize_nl: bool = True
    idx: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.penalize_nl:
            raise UnsupportedError("penalize_nl=False is not supported; llama.cpp has dropped it too")


@dataclass
class GenerateCall(SampleCall):
    tokens: Sequence[int]
    _: KW_ONLY
    reset: bool = True


@dataclass(kw_only=True)
class ReplyCall(SamplingCall):
    temperature: float = 0.8
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stream: bool = False
    seed: int | None = None
    model: str | None = None
    reasoning_budget: int | None = None  # None for the Llama's

    def keywords(self) -> Json:
        """For a caller's override or handler, which need not know of the reasoning options unless they are given."""
        return {
            name: value for name, value in vars(self).items() if value is not None or not name.startswith("reasoning_")
        }

    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if not all(isinstance(stop, str) for stop in stops):
            raise ArgumentError(f"stop must be a string or a list of strings, not {self.stop!r:.60}")
        return stops


@dataclass
class CompletionCall(ReplyCall):
    prompt: TextOrTokens
    _: KW_ONLY
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool = False


@dataclass
class ChatCall(ReplyCall):
    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    temperature: float = 0.2
    max_tokens: int | None = None
    functions: Sequence[Json] | None = None
    function_call: str | Json | None = None
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: Effort | None = None


class LogitsProcessing(WrappingSampler):
    """Runs a caller's logits processors, once for each token, before another sampler."""

    name = "logits-processor"

    def __init__(self, sampler: Sampler, processors: Any, history: Callable[[], list[int]]) -> None:
        super().__init__(sampler)
        self._history = history
        self._process = processors if callable(processors) else LogitsProcessorList(processors)

    def apply(self, candidates: Candidates) -> None:
        logits = np.asarray(self._process(np.array(self._history(), np.int32), candidates.logit.copy()), np.float32)
        if logits.shape != candidates.logit.shape:
            raise ArgumentError(f"a logits processor gave the shape {logits.shape}, not {candidates.logit.shape}")
        candidates.logit = logits
        self.sampler.apply(candidates)
