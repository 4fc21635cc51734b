"""Checks that graphs built at a capacity serve every count, with the bits of graphs built for each."""

from unittest.mock import patch

import numpy as np

import include_api as api
from pyllama.core.devices.backends import Backends
from pyllama.core.devices.programs import Programs
from tests.support import engine, tiny

SIZES = {"n_ctx": 256, "n_ubatch": 16, "n_seq_max": 2, "n_threads": 1, "n_threads_batch": 1}
# The tokens of each of two sequences, and how many of them give logits.
BATCHES = [(5, 0, 1), (1, 0, 1), (2, 1, 3), (3, 0, 0), (0, 4, 2), (9, 7, 16), (0, 1, 1), (7, 0, 0), (30, 5, 2)]


def decode_batches(ctx):
    """All the logits of BATCHES."""
    memory, found = api.llama_get_memory(ctx), []
    for *counts, n_outputs in BATCHES:
        starts = [api.llama_memory_seq_pos_max(memory, sequence) + 1 for sequence in (0, 1)]
        places = [
            (at, sequence) for sequence in (0, 1) for at in range(starts[sequence], starts[sequence] + counts[sequence])
        ]
        entries = [
            (tiny.TOKENS[at + 99 * sequence], at, [sequence], row >= len(places) - n_outputs)
            for row, (at, sequence) in enumerate(places)
        ]
        assert api.llama_decode(ctx, engine.batch_of(entries)) == 0
        found += [api.llama_get_logits(ctx)] if n_outputs else []
    return np.concatenate(found)


def graphs_and_result(work):
    with patch.object(Backends, "compile", autospec=True, side_effect=Backends.compile) as compiling:
        result = work()
    return compiling.call_count, result


def assert_one_graph_serves_all(work, n_graphs=2):
    """`work` makes a context, and gives an array. It may build `n_graphs`: usually one for few tokens, one for more."""
    count, found = graphs_and_result(work)
    assert count == n_graphs
    with patch.object(Programs, "_at_capacity", return_value=None):
        count, expected = graphs_and_result(work)
    assert count > n_graphs
    np.testing.assert_array_equal(found, expected)
