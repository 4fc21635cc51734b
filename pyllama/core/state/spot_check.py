"""Checks cells from state that has no digest of its model, by computing an early layer of them again."""

import numpy as np

from pyllama.core.batch import BatchRequest
from pyllama.core.running.context import Context
from pyllama.core.running.runner import Timings
from pyllama.ggml import GgmlType
from pyllama.ggml.ops.paged import runs_of

# Of a cell's norm. Other CPUs and GPUs round differently, and a 4-bit cache turns a last bit into a whole step.
_TOLERANCE, _COARSE_TOLERANCE = 0.05, 0.25


def cells_match(context: Context, sequence: int, tokens: list[int]) -> bool:
    """Whether this model gives these tokens the sequence's values, in one layer that keeps every cell.

    That layer is the earliest that follows another, as the first one's norm would hide the length of an embedding.
    A model without such layers always matches. Hold the context's lock.
    """
    cache, layers = context.cache, sorted(context.cache.kv_pool.layers)
    tokens = tokens[: cache.pages.unmoved_length(sequence)]
    if not layers or not tokens:
        return True
    layer = next((layer for layer in layers if layer > 0), 0)
    runner = context.runner.up_to(layer, context.options)
    request, step = BatchRequest(tokens, outputs=[False] * len(tokens)), context.options.n_ubatch
    for part in request.checked(runner.cache.pages, context.model.architecture, False).micro_batches(step):
        runner.run(part, True, Timings())
    saved, fresh = cache.kv_pool.values[layer], runner.cache.kv_pool.values[layer]
    saved_cell_ids, fresh_cell_ids = cache.pages.cell_ids(sequence)[: len(tokens)], runner.cache.pages.cell_ids(0)
    tolerance = _COARSE_TOLERANCE if saved.tensor.type == GgmlType.Q4_0 else _TOLERANCE
    for start in range(0, len(tokens), step):
        found = saved.read_floats(runs_of(saved_cell_ids[start : start + step]))
        expected = fresh.read_floats(runs_of(fresh_cell_ids[start : start + step]))
        errors, norms = (np.linalg.norm(x, axis=(1, 2)) for x in (found - expected, expected))
        if not (errors <= tolerance * norms).all():
            return False
    return True
