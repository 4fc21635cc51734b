"""A file whose keys are damaged is refused as it loads, with the cause."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.errors import LlamaError, ModelFileError
from pyllama.ggml import GgufFile
from tests.support import architectures, damage, embedders, encoder_models, engine, projectors, tiny_encoders, variants
from tests.support.fuzzing import accepts, refusable
from tests.support.variants import Variant

PAIR = np.array([1, 2], np.int32)


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        *((name, "block_count", 2**32 - 1, "at most 4096") for name in ("gemma3", "smollm3", "qwen35", "nemotron_h")),
        *((name, "attention.value_length", 2**32 - 1, "attn_qkv") for name in ("gpt2", "gptneox", "dbrx", "openelm")),
        *((name, "rope.freq_base_swa", -1.0, "freq_base_swa is -1") for name in ("gemma2", "gemma4", "gpt-oss")),
        ("llama", "attention.layer_norm_rms_epsilon", -1.0, "must not be negative"),
        ("mixtral", "expert_count", 2**16 + 1, "at most 65536"),
        ("gemma3", "rope.freq_base_swa", 0.0, "freq_base_swa is 0"),
        ("llama", "rope.freq_base", 1.0, r"llama\.rope\.freq_base is 1"),
        *(
            ("llama", key, 1e-40, rf"llama\.{key} is .*at least")
            for key in ("rope.scaling.factor", "rope.scale_linear")
        ),
        ("gptneox", "hidden_activation", PAIR, "hidden_activation must be of type str"),
        ("qwen1", "attention.layer_norm_epsilon", PAIR, "layer_norm_epsilon must be of type float"),
    ],
)
def test_a_damaged_key_is_refused(tmp_path, name, key, value, cause):
    with pytest.raises(ModelFileError, match=cause):
        engine.load(variants.write(tmp_path, Variant(name, {key: value})))


def test_key_heads_must_fit_nomic_berts_joined_matrix(tmp_path):
    path = encoder_models.gguf(tmp_path, "nomic-bert")
    with pytest.raises(ModelFileError, match="attn_qkv"):
        engine.load(engine.rewrite(path, tmp_path / "damaged.gguf", {"nomic-bert.attention.head_count_kv": 1}))


WRITERS = {
    **dict.fromkeys(architectures.CASES, lambda folder, name: variants.write(folder, Variant(name))),
    **dict.fromkeys(encoder_models.CONFIGS, encoder_models.gguf),
    **dict.fromkeys(embedders.NAMES, embedders.gguf),
    **dict.fromkeys(tiny_encoders.CONFIGS, tiny_encoders.gguf),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda write, name: write(tmp_path_factory.mktemp("sound"), name))


def damaged(path, edit):
    return engine.rewrite(path, path.with_name("damaged.gguf"), edit(GgufFile(path).metadata))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@accepts(0.1)
@settings(max_examples=60)
@given(st.sampled_from(list(WRITERS)), damage.to_keys)
def test_with_any_keys_a_model_runs_or_is_refused(written, name, edit):
    path = damaged(written(WRITERS[name], name), edit)
    with refusable(LlamaError):
        model = engine.load(path)
        ctx = engine.context(model, n_ctx=64)
        tokens = [5, *engine.api.llama_tokenize(engine.api.llama_model_get_vocab(model), "one é", True, True)]
        if name not in architectures.CASES:
            encoder_models.encode(ctx, tokens)
        assert np.isfinite(engine.decode_all(ctx, tokens)).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@accepts(0.1)
@settings(max_examples=60)
@given(st.sampled_from(list(projectors.CASES)), damage.to_keys)
def test_with_any_keys_a_projector_runs_or_is_refused(written, name, edit):
    model, projector = written(projectors.files, name)
    with refusable(LlamaError):
        vision = projectors.load(model, damaged(projector, edit))
        chunk = next(part for part in vision.parts(projectors.image(40, 30)) if not isinstance(part, str))
        assert np.isfinite(vision.encode(chunk)).all()
