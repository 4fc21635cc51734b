"""Perplexity: how surprised a model is by a text, with the uncertainty of that figure."""

import math
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from pyllama.common.evaluation.chunks import Chunks, predictions
from pyllama.core.running.context import Context
from pyllama.ggml.types import Floats

_LARGEST_EXPONENT = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # one standard error

    def exp(self) -> "Estimate":
        value = math.inf if self.value > _LARGEST_EXPONENT else math.exp(self.value)
        return Estimate(value, value * self.error)


@dataclass
class Mean:
    """A running mean, with its error. Welford's update keeps the variance from going negative."""

    count: int = 0
    value: float = 0.0
    _squares: float = 0.0  # of the distances from the mean

    def add(self, sample: float) -> None:
        self.count += 1
        step = sample - self.value
        self.value += step / self.count
        self._squares += step * (sample - self.value)

    def estimate(self) -> Estimate:
        return Estimate(self.value, math.sqrt(self._squares / self.count / (self.count - 1)) if self.count > 1 else 0.0)


def log_softmax(logits: Floats) -> Floats:
    """The logprobs of one row, which stays in the CPU's cache through all the passes, as a batch would not."""
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def surprise_by_chunk(
    context: Context, chunks: Chunks, keep: Callable[[Floats], object] | None = None
) -> Generator[Estimate, None, None]:
    """After each chunk, the mean of -ln p(token) so far. Its `exp` is the perplexity. `keep` gets each row of ln p."""
    surprise = Mean()
    for index in range(chunks.count):
        for logits, token in predictions(context, chunks.chunk(index, context.model.vocab), chunks.scored):
            log_probs = log_softmax(logits)
            surprise.add(-float(log_probs[token]))
            if keep:
                keep(log_probs)
        yield surprise.estimate()
