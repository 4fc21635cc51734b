import numpy as np
import pytest

from pyllama.api.context import core_context
from pyllama.common.evaluation import chunks
from pyllama.common.evaluation.perplexity import Estimate
from tests.support import engine, tiny


@pytest.mark.parametrize(("n_batch", "scored"), [(64, 19), (7, 39), (64, 0), (1, 5)])
def test_logits_come_in_bounded_batches_and_are_those_of_one_batch(tiny_model, monkeypatch, n_batch, scored):
    monkeypatch.setattr(chunks, "_LOGITS_BYTES", 4 * 4 * tiny.N_VOCAB)
    tokens, context = tiny.TOKENS[:40], core_context(engine.context(tiny_model, n_ctx=40, n_batch=n_batch))
    expected = engine.decode_all(engine.context(tiny_model), tokens)
    for _ in range(2):  # the second starts from a full cache
        found = [(*pair, len(context.all_logits())) for pair in chunks.predictions(context, tokens, scored)]
        assert [token for _, token, _ in found] == tokens[40 - scored :]
        for (logits, _, held), row in zip(found, expected[39 - scored : 39], strict=True):
            np.testing.assert_array_equal(logits, row)
            assert held <= 4


def test_a_perplexity_too_large_for_a_float_is_infinite():
    assert Estimate(800.0, 1.0).exp().value == np.inf
