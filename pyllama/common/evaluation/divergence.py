"""How far a model's predictions are from a base model's: the KL divergence, and llama.cpp's other statistics."""

import math
from array import array
from collections.abc import Iterator

import numpy as np

from pyllama.common.evaluation.chunks import predictions
from pyllama.common.evaluation.logits_file import DEPTH, SavedLogits
from pyllama.common.evaluation.perplexity import Estimate, Mean, log_softmax
from pyllama.core.running.context import Context
from pyllama.ggml.types import Floats


class Comparison:
    """A model against its base, as running means of KL divergence and the like over the scored tokens.

    A surprise is -ln p, and Δp the change in p, of the text's own token.
    """

    def __init__(self) -> None:
        self.surprise, self.base_surprise, self.extra_surprise = Mean(), Mean(), Mean()
        self.divergence, self.delta_p, self.same_top = Mean(), Mean(), Mean()
        self._squared_delta_p = Mean()
        self.divergences, self.delta_ps = array("d"), array("d")  # of each token, for percentiles

    def add(self, log_probs: Floats, base: Floats, token: int) -> None:
        likely = np.flatnonzero(base > -DEPTH)  # the file has no true figure for the rest
        divergence = float((np.exp(base[likely]) * (base[likely] - log_probs[likely])).sum(dtype=np.float64))
        surprise, base_surprise = -float(log_probs[token]), -float(base[token])
        delta_p = math.exp(-surprise) - math.exp(-base_surprise)
        self.surprise.add(surprise)
        self.base_surprise.add(base_surprise)
        self.extra_surprise.add(surprise - base_surprise)
        self.divergence.add(divergence)
        self.delta_p.add(delta_p)
        self._squared_delta_p.add(delta_p * delta_p)
        self.same_top.add(float(log_probs.argmax() == base.argmax()))
        self.divergences.append(divergence)
        self.delta_ps.append(delta_p)

    def rms_delta_p(self) -> Estimate:
        square = self._squared_delta_p.estimate()
        root = math.sqrt(square.value)
        return Estimate(root, square.error / (2 * root) if root else 0.0)

    def correlation(self) -> float:
        """Of the two models' surprises. NaN if either is constant."""
        ours, base, extra = (mean.estimate().error for mean in (self.surprise, self.base_surprise, self.extra_surprise))
        return (ours**2 + base**2 - extra**2) / (2 * ours * base) if ours * base else math.nan

    def extra_perplexity(self) -> Estimate:
        ours, base = self.surprise.estimate().exp(), self.base_surprise.estimate().exp()
        shared = 2 * self.correlation() * ours.error * base.error if ours.error * base.error else 0.0
        variance = ours.error * ours.error + base.error * base.error - shared
        return Estimate(ours.value - base.value, math.sqrt(max(variance, 0.0)))


def compare_by_chunk(context: Context, saved: SavedLogits) -> Iterator[Comparison]:
    """Compare a model with saved logits. One comparison is yielded again as each chunk is added to it."""
    saved.require_vocabulary(context.model.hparams.n_vocab)
    comparison, chunks, rows = Comparison(), saved.chunks, saved.rows()
    for index in range(chunks.count):
        for logits, token in predictions(context, chunks.chunk(index, context.model.vocab), chunks.scored):
            comparison.add(log_softmax(logits), next(rows), token)
        yield comparison
