import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.api.context import core_context
from pyllama.common.evaluation.chunks import separate_chunks
from pyllama.common.evaluation.divergence import compare_by_chunk
from pyllama.common.evaluation.logits_file import SavedLogits, save_logits
from pyllama.errors import ArgumentError, ModelFileError
from tests.support import engine, tiny
from tests.support.fuzzing import accepts, count

SIZE, ROWS_START, ROW_BYTES = 5, 20 + 4 * 10, 8 + 2 * (tiny.N_VOCAB + 1)
FIELDS = [*range(0, ROWS_START, 4), *(ROWS_START + row * ROW_BYTES + at for row in range(4) for at in (0, 4))]

words = st.binary(min_size=4, max_size=4) | st.one_of(
    st.sampled_from([-(2**31), -1, 0, 1, 3, 4, tiny.N_VOCAB, 2**31 - 1]).map(struct.Struct("<i").pack),
    st.floats(width=32).map(struct.Struct("<f").pack),
)


@pytest.fixture(scope="module")
def context(tiny_model):
    return core_context(engine.context(tiny_model, n_ctx=16))


@pytest.fixture(scope="module")
def saved(context, tmp_path_factory):
    path = tmp_path_factory.mktemp("logits") / "base.kld"
    list(save_logits(context, separate_chunks(tiny.TOKENS[: 2 * SIZE], SIZE), path))
    assert path.stat().st_size == ROWS_START + 4 * ROW_BYTES
    return path


@accepts(0.05)
@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(FIELDS), words, max_size=2), st.sampled_from([None, 1, 9]))
def test_a_damaged_file_is_refused_by_name_or_gives_finite_figures(context, saved, damage, limit):
    data, path = bytearray(saved.read_bytes()), saved.with_name("damaged.kld")
    for at, word in damage.items():
        data[at : at + 4] = word
    path.write_bytes(data)
    refusal = None
    try:
        *_, last = compare_by_chunk(context, SavedLogits(path, limit))
    except (ModelFileError, ArgumentError) as error:
        refusal = str(error)
    if damage:
        count(not refusal)
    if refusal:
        assert damage
        assert "damaged.kld" in refusal
    else:
        assert np.isfinite([*last.divergences, *last.delta_ps, last.extra_perplexity().value]).all()


@settings(max_examples=50)
@given(st.integers(0, ROWS_START + 4 * ROW_BYTES - 1))
def test_a_file_that_is_cut_anywhere_is_refused_at_once(saved, length):
    (path := saved.with_name("cut.kld")).write_bytes(saved.read_bytes()[:length])
    with pytest.raises(ModelFileError, match="cut short"):
        SavedLogits(path)
