"""Runs a model's heads by themselves, on final hidden states. The bits are those of one whole graph."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pyllama.core.builder import GraphConfig, RowBuilder
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.programs import Programs
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.core.running.runner import not_finite
from pyllama.core.weights import Layer
from pyllama.errors import UnsupportedError
from pyllama.ggml import Graph, Tensor, placeholder
from pyllama.ggml.types import Floats


class Head:
    """A function from (rows, n_embd) to a read-only array with as many rows."""

    def __init__(
        self, gives: str, build: Callable[[RowBuilder, Layer, Tensor], Tensor], config: GraphConfig, backends: Backends
    ) -> None:
        self._gives, self._build, self._config = gives, build, config
        self._programs: Programs[Tensor] = Programs(backends)

    def _graph(self, width: int, rows: int) -> tuple[Graph, Tensor]:
        x, g = placeholder((rows, width)), RowBuilder(self._config)
        return Graph([self._build(g, g.weights, x)]), x

    def __call__(self, states: Floats) -> Floats:
        program, x = self._programs.for_rows(len(states), partial(self._graph, states.shape[1]))
        [result] = program.run({x: states})
        if not np.isfinite(result).all():
            raise not_finite(self._gives)
        result.flags.writeable = False
        return result


class OutputHeads:
    """A model's language-model head, its classifier, and the Dense modules of its embeddings."""

    def __init__(self, model: Model, config: GraphConfig, backends: Backends) -> None:
        self._model = model
        self.logits = Head("logits", model.architecture.head, config, backends)
        self._scores = Head("scores", model.architecture.classify, config, backends)
        self._dense = Head("embeddings", model.dense.project, config, backends) if model.dense else None

    def embeddings(self, states: Floats, pooling: Pooling) -> Floats:
        """A new array from one text's final states: pooled, and then through any Dense modules."""
        pooled = pooling.of(states, self.scores)
        if self._dense is None or pooling == Pooling.RANK:
            return pooled
        if not len(pooled):
            return np.empty((0, self._model.n_embd_out), np.float32)
        return np.array(self._dense(np.atleast_2d(pooled))).reshape(*pooled.shape[:-1], -1)

    def scores(self, states: Floats) -> Floats:
        """The score of each class, for one text."""
        pooled = self._model.architecture.classifier_pooling.of(states, self.scores)
        scores: Floats = self._scores(pooled[None])[0]
        return scores

    def require_classifier(self) -> None:
        if not self._model.classifies:
            raise UnsupportedError("this model cannot rank: it has no classification head (cls.output.weight)")
