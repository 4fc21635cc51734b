"""Settings of a config.json, and keys of a file, that change what a model computes: each is applied or refused."""

import json

import numpy as np
import pytest

import include_api as api
from pyllama.api.model import core_model
from pyllama.common.embedding import embed
from tests.support import architectures, engine, settings, variants
from tests.support.architectures import EXACT, ROWS, TOKENS
from tests.support.variants import Variant


@pytest.mark.parametrize("name", settings.SETTINGS)
def test_a_checkpoint_computes_what_it_does_in_transformers(tmp_path, name):
    model = engine.load(architectures.converted(settings.write(tmp_path / name, name)))
    logits = engine.decode_all(engine.context(model, **EXACT), TOKENS)
    assert engine.relative_error(logits[-1], settings.recorded(name)) < 1e-4
    windows = [own.window for own in core_model(model).architecture.attentions.values()]
    assert windows == (settings.SETTINGS[name].windows or [0] * len(windows))


@pytest.mark.parametrize("name", ["mistral", "qwen2"])
def test_no_bit_depends_on_the_cells_that_a_window_has_dropped(tmp_path, name):
    model = engine.load(architectures.converted(settings.write(tmp_path / name, name)))
    windowed, full = (engine.context(model, n_ctx=1024, n_ubatch=25, swa_full=full) for full in (False, True))
    np.testing.assert_array_equal(engine.decode_all(windowed, TOKENS * 2), engine.decode_all(full, TOKENS * 2))
    assert api.llama_memory_seq_pos_min(api.llama_get_memory(windowed), 0) > 0


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_window_that_llama_cpp_would_not_use_is_not_taken_from_another_writers_file(tmp_path, name):
    path = variants.write(
        tmp_path, Variant(name, {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2})
    )
    assert engine.relative_error(engine.logits_of(path, TOKENS, **EXACT)[ROWS], architectures.recorded(name)[1]) < 1e-4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"embedding_length_out": 32}),
        ("llama", {"attention.sliding_layers": np.ones(1, bool), "attention.sliding_window": 8}),
        ("gemma3", {"attention.key_length_swa": 8}),
        ("gemma4", {"attention.value_length_swa": 8}),
        ("gpt-oss", {"rope.dimension_count_swa": 4096}),
        ("qwen35", {"rope.section_order": "xyzt"}),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(tmp_path, name, keys):
    with pytest.raises(api.LlamaError, match=next(iter(keys))):
        engine.load(variants.write(tmp_path, Variant(name, keys)))


@pytest.mark.parametrize(("scales", "context"), [(True, 512), (False, 1024)])
def test_the_first_qwens_context_ends_where_its_own_code_would_start_to_scale(tmp_path, scales, context):
    folder = architectures.write_checkpoint(tmp_path / "qwen1", "qwen1", architectures.recorded("qwen1")[0])
    config = architectures.CASES["qwen1"].config | {"seq_length": 512, "use_dynamic_ntk": scales}
    (folder / "config.json").write_text(json.dumps(config))
    assert api.llama_model_n_ctx_train(engine.load(architectures.converted(folder))) == context


@pytest.mark.parametrize("name", variants.CLASSIFIERS)
def test_a_classifier_pools_and_activates_as_its_keys_say(tmp_path, name):
    ctx = engine.context(engine.load(variants.write_classifier(tmp_path, variants.CLASSIFIERS[name])), **EXACT)
    scores = embed(ctx, [variants.CLASSIFIED])[0]
    assert engine.relative_error(scores[:2], variants.recorded(f"classifier {name}")) < 2e-3


def test_an_unknown_activation_of_a_classifier_is_refused_by_name(tmp_path):
    with pytest.raises(api.LlamaError, match=r"classifier\.activation is 'mish'"):
        engine.load(variants.write_classifier(tmp_path, {"bert.classifier.activation": "mish"}))
