import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.common.generation.speculative.cost_model import CostModel, DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken
from pyllama.common.sampling import SamplingOptions
from pyllama.ggml import GgufFile
from pyllama.models import all_architectures
from pyllama.runtime.context import draft_params, open_context
from tests.support import architectures, engine, lengths, model_table
from tests.support.architectures import CASES, EXACT, ROWS, TOKENS

every_case = pytest.mark.parametrize("name", CASES)
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1, "n_ctx": 256}


def test_every_architecture_has_a_case():
    assert set(model_table.oracles()) == {kind.name for kind in all_architectures()}


@every_case
def test_logits_are_the_recorded_ones(case_file, name):
    logits = engine.logits_of(case_file(name), TOKENS, **EXACT)[ROWS]
    assert engine.relative_error(logits, architectures.recorded(name)[1]) < CASES[name].tolerance


@every_case
def test_a_quantized_copy_runs_and_stays_near(case_file, name):
    path = case_file(name, "Q8_0")
    assert "Q8_0" in {tensor.type.name for tensor in GgufFile(path).tensors.values()}
    pairs = zip(
        engine.logits_of(path, TOKENS, n_ctx=256), engine.logits_of(case_file(name), TOKENS, **EXACT), strict=True
    )
    assert np.median([engine.relative_error(*pair) for pair in pairs]) < 0.1  # a few tokens may change experts


@every_case
def test_a_saved_model_has_its_files_tensors(case_file, name, tmp_path):
    api.llama_model_save_to_file(engine.load(path := case_file(name)), tmp_path / "copy.gguf")
    original, copy = (GgufFile(one).tensors for one in (path, tmp_path / "copy.gguf"))
    assert {key: tensor.type for key, tensor in copy.items()} == {key: tensor.type for key, tensor in original.items()}
    assert all(np.array_equal(copy[key].storage.read(), tensor.storage.read()) for key, tensor in original.items())


@every_case
def test_no_bit_depends_on_batching_neighbours_or_a_restored_state(case_file, name):
    model = engine.load(case_file(name, "Q8_0"))
    at_once = engine.decode_all(engine.context(model, n_ctx=256), TOKENS)

    singly = engine.context(model, **ONE_THREAD)
    np.testing.assert_array_equal(
        np.concatenate([engine.decode_all(singly, [token]) for token in TOKENS[:70]]), at_once[:70]
    )

    restored = engine.context(model, n_seq_max=2, n_ubatch=7, **ONE_THREAD)
    api.llama_state_seq_set_data(restored, api.llama_state_seq_get_data(singly, 0), 1)
    mixed = [
        entry for at in range(30) for entry in ((TOKENS[at], at, [0], True), (TOKENS[70 + at], 70 + at, [1], True))
    ]
    assert api.llama_decode(restored, engine.batch_of(mixed)) == 0
    np.testing.assert_array_equal(api.llama_get_logits(restored)[0::2], at_once[:30])
    np.testing.assert_array_equal(api.llama_get_logits(restored)[1::2], at_once[70:])


@every_case
def test_no_count_of_tokens_outputs_or_sequences_builds_a_graph(case_file, name):
    model = engine.load(case_file(name, "Q8_0"))
    lengths.assert_one_graph_serves_all(lambda: lengths.decode_batches(engine.context(model, **lengths.SIZES)))


@every_case
def test_a_cached_prefix_and_speculation_change_no_token(case_file, name, monkeypatch):
    model, params = engine.load(case_file(name, "Q8_0")), api.llama_context_params(**ONE_THREAD)
    prompt = [*TOKENS[:40], 9]

    def reply(loop, prompt):
        return loop.run([(prompt, GenerationParams(SamplingOptions(temp=0, ignore_eos=True), max_tokens=12))])[0]

    def lookup(text, most):
        """The model drafts for itself and is seldom wrong, so the first draft comes from here, and goes wrong."""
        if text not in (prompt, prompt + cold.tokens[:1]):
            return []
        right, wrong, after = cold.tokens[len(text) - len(prompt) :][:3]
        return [DraftToken(token, DraftSource("test", 0.99)) for token in (right, wrong ^ 1, after)]

    cold = reply(Engine(core_context(engine.context(model, **ONE_THREAD))), prompt)
    speculation = Speculation(3, lookup, open_context(core_model(model), draft_params(params)))
    speculating = Engine(core_context(api.llama_init_from_model(model, params)), speculation)
    # By the clock, a draft model as slow as its target never pays.
    monkeypatch.setattr(CostModel, "of", lambda self, size: 1.0 if self is speculating._speculator.costs else 0.01)
    reply(speculating, TOKENS)
    if api.llama_model_is_recurrent(model) or api.llama_model_is_hybrid(model):
        reply(speculating, [*TOKENS[:40], 8, *TOKENS])  # states are kept only where prompts are known to part
    warm = reply(speculating, prompt)
    assert (warm.tokens, warm.cached_tokens) == (cold.tokens, 40)
    assert warm.accepted > 1, "the draft model gave nothing"
    assert warm.drafted - warm.accepted >= 2


@every_case
def test_no_bit_depends_on_the_cells_that_a_window_has_dropped(case_file, name):
    model = engine.load(case_file(name, "Q8_0"))
    if not api.llama_model_n_swa(model):
        pytest.skip("not applicable: it has no window")
    windowed, full = (engine.context(model, n_ctx=1024, n_ubatch=25, swa_full=full) for full in (False, True))
    np.testing.assert_array_equal(engine.decode_all(windowed, TOKENS * 2), engine.decode_all(full, TOKENS * 2))
    assert api.llama_memory_seq_pos_min(api.llama_get_memory(windowed), 0) > 0


@every_case
def test_shifted_cells_act_as_if_they_had_been_read_there(case_file, name, monkeypatch):
    """Attention sees only distances, so this holds if each layer's keys are K-shifted by that layer's own RoPE."""
    model = engine.load(case_file(name))
    monkeypatch.setattr(core_model(model).architecture, "query_scale", lambda position: 1.5)  # which is no distance
    ctx = engine.context(model, **EXACT)
    if not api.llama_memory_can_shift(memory := api.llama_get_memory(ctx)):
        pytest.skip("not applicable: its positions are learned")
    if getattr(core_model(model).architecture, "qk_norm_after_rope", False):
        pytest.skip("not applicable: with weights after RoPE, its attention sees more than distances")
    expected = engine.decode_all(engine.context(model, **EXACT), TOKENS[:30])[20:]
    assert (
        api.llama_decode(ctx, engine.batch_of((token, 9 + at, [0], True) for at, token in enumerate(TOKENS[:20]))) == 0
    )
    api.llama_memory_seq_add(memory, 0, -1, -1, -9)
    assert engine.relative_error(engine.decode_all(ctx, TOKENS[20:30]), expected) < 1e-4
