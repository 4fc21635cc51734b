"""Checks of the op that chooses top candidates, and a model whose vocabulary is large enough for it."""

import numpy as np

from benchmarks.gpu.models import MODELS
from pyllama.ggml import GgmlType, Graph, placeholder
from pyllama.ggml.ops.candidate_ops import top_candidates

N_VOCAB = 1500
SHAPES = [(1, 1), (130, 128), (512, 256), (513, 7), (N_VOCAB, 128)]  # the width, and k


def write_model(folder):
    model = MODELS["8B"].tiny()
    model = model._replace(recipe="F16", config=model.config | {"vocab_size": N_VOCAB, "num_hidden_layers": 1})
    model.write(model.path(folder))
    return model.path(folder)


def hard_rows(width):
    rng = np.random.default_rng(width)
    rows = rng.standard_normal((7, width), np.float32)
    rows[1] = rows[1].round()  # ties, and zeros of both signs
    rows[2] = -np.abs(rows[2].round())
    rows[3] = np.arange(width)
    rows[4, :: -(-width // 512)] += 9  # a GPU deals all of these to one group
    rows[5, rng.random(width) < 0.99] = -np.inf
    rows[6, rng.integers(0, width, 4)] = np.nan, np.inf, -np.nan, -np.inf
    return rows


def check(backend, rows, k):
    """Bit for bit, against a sort in Python. The last row of the logits and of the store are not to be touched."""
    count, width = rows.shape
    logits, store = placeholder((count + 1, width)), backend.zeros((count + 1, width), GgmlType.F32)
    program = backend.compile(Graph([top_candidates(logits, store, count, k)]))
    [result] = program.run({logits: np.concatenate([rows, np.ones((1, width), np.float32)])})
    for (values, columns), row in zip(result, rows, strict=True):
        keys = [(0, 0) if np.isnan(x) else (1, -x) for x in row.tolist()]
        expected = sorted(range(width), key=keys.__getitem__)[:k]
        assert columns.tolist() == expected
        assert values.tobytes() == row[expected].tobytes()
    assert store.storage.read().tobytes() == rows.tobytes() + bytes(4 * width)


def op_case(c):
    """With ties. A wrong column is out by far more than the tolerance."""
    c.state.append(store := c.backend.zeros((3, 600), GgmlType.F32))
    return [top_candidates(c.floats(2, 600, values=c.rng.integers(-99, 99, (2, 600)) / 4), store, 2, 9)]
