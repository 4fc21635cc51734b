"""Runs a model's heads by themselves, on final hidden states. The bits are those of one whole graph."""

from collections.abc import Callable

import numpy as np

from pyllama.core.builder import RowBuilder, Setup
from pyllama.core.devices.backends import Backends
from pyllama.core.running.runner import not_finite
from pyllama.core.weights import Layer
from pyllama.errors import UnsupportedError
from pyllama.ggml import Graph, Program, Tensor, placeholder
from pyllama.ggml.types import Floats

_MOST_KEPT_ROWS = 64  # of a program that is kept while others run


class Head:
    """A function from (rows, n_embd) to a read-only array with as many rows."""

    def __init__(
        self, gives: str, build: Callable[[RowBuilder, Layer, Tensor], Tensor], setup: Setup, backends: Backends
    ) -> None:
        self._gives, self._build, self._setup, self._backends = gives, build, setup, backends
        self._programs: dict[int, tuple[Tensor, Program]] = {}  # by the number of rows

    def __call__(self, states: Floats) -> Floats:
        if (rows := len(states)) not in self._programs:
            self._programs = {count: kept for count, kept in self._programs.items() if count <= _MOST_KEPT_ROWS}
            x, g = placeholder(states.shape), RowBuilder(self._setup)
            self._programs[rows] = x, self._backends.compile(Graph([self._build(g, g.weights, x)]), batched=rows > 1)
        x, program = self._programs[rows]
        [result] = program.run({x: states})
        if not np.isfinite(result).all():
            raise not_finite(self._gives)
        result.flags.writeable = False
        return result


class Heads:
    def __init__(self, setup: Setup, backends: Backends) -> None:
        self._model = model = setup.model
        self.logits = Head("logits", model.architecture.head, setup, backends)
        self._scores = Head("scores", model.architecture.classify, setup, backends)

    def scores(self, states: Floats) -> Floats:
        """The score of each class, for one text."""
        pooled = self._model.architecture.classifier_pooling.of(states, self.scores)
        scores: Floats = self._scores(pooled[None])[0]
        return scores

    def require_classifier(self) -> None:
        if not self._model.classifies:
            raise UnsupportedError("this model cannot rank: it has no classification head (cls.output.weight)")
