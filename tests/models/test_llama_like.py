"""What the tests of every architecture do not reach in the models of llama_like.py."""

import numpy as np
import pytest

import include_api as api
from pyllama.errors import ModelFileError, UnsupportedError
from pyllama.ggml import GgufFile, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models import find_architecture
from tests.support import architectures, engine, variants
from tests.support.architectures import EXACT, TOKENS, without
from tests.support.variants import Variant

PROMPT = TOKENS[:30]


def last_logits_of_embeddings(path, factor=1.0):
    rows = GgufFile(path).tensors["token_embd.weight"].numpy()[PROMPT] * np.float32(factor)
    ctx = engine.context(engine.load(path), **EXACT)
    assert api.llama_decode(ctx, api.llama_batch(len(PROMPT), embd=rows)) == 0
    return api.llama_get_logits(ctx)[-1]


def assert_alike(found, expected):
    assert engine.relative_error(found, expected) < 1e-4


def test_gemma3n_takes_embeddings_unscaled_with_the_per_layer_input_of_token_0(tmp_path):
    path, name = architectures.gguf(tmp_path, "gemma3n"), "per_layer_token_embd.weight"
    table = GgufFile(path).tensors[name].numpy()
    padded = engine.rewrite(path, tmp_path / "padded.gguf", tensors={name: constant(table[[0] * len(table)])})
    assert_alike(last_logits_of_embeddings(path, 8.0), engine.logits_of(padded, PROMPT, **EXACT)[-1])


def test_gemma3n_gives_the_first_per_layer_embedding_to_tokens_that_have_none(tmp_path):
    table = GgufFile(architectures.gguf(tmp_path, "gemma3n")).tensors["per_layer_token_embd.weight"].numpy()
    is_first, n_own = (
        (table == table[0]).all(axis=1),
        architectures.CASES["gemma3n"].config["vocab_size_per_layer_input"],
    )
    assert n_own < len(table)
    assert np.flatnonzero(is_first).tolist() == [0, *range(n_own, len(table))]


def test_gemma3n_takes_the_count_of_shared_layers_as_the_float_that_its_first_files_have(tmp_path):
    path = architectures.gguf(tmp_path, "gemma3n")
    older = engine.rewrite(path, tmp_path / "older.gguf", {"gemma3n.attention.shared_kv_layers": 1.0})
    np.testing.assert_array_equal(engine.logits_of(older, PROMPT, **EXACT), engine.logits_of(path, PROMPT, **EXACT))


@pytest.mark.parametrize("name", ["exaone4", "exaone-moe"])
def test_exaone_may_spell_its_windows_in_letters(name):
    config = without(architectures.CASES[name].config, "layer_types")
    config |= {"sliding_window_pattern": "LGL", "num_hidden_layers": 5}
    kind = find_architecture(name)
    keys = kind.keys_from_hf(Metadata(kind.hf_defaults | config))
    assert keys["attention.sliding_window_pattern"].tolist() == [True, False, True, True, False]


def test_cogvlm_gives_embeddings_to_its_visual_expert(tmp_path):
    path = architectures.gguf(tmp_path, "cogvlm")
    visual = {
        name.replace("vis_attn", "attn").replace("vis_", "ffn_"): tensor
        for name, tensor in GgufFile(path).tensors.items()
        if ".vis_" in name
    }
    swapped = engine.rewrite(path, tmp_path / "swapped.gguf", tensors=visual)
    assert_alike(last_logits_of_embeddings(path), engine.logits_of(swapped, PROMPT, **EXACT)[-1])


@pytest.mark.parametrize("name", ["limite", "graniteswitch"])
def test_models_that_need_tokens_refuse_embeddings(tmp_path, name):
    with pytest.raises(UnsupportedError, match="cannot take embeddings"):
        last_logits_of_embeddings(architectures.gguf(tmp_path, name))


def test_keys_that_are_normed_after_rope_can_be_shifted(tmp_path):
    """With one layer, keys depend on nothing but their own token and position."""
    path = architectures.gguf(tmp_path, "hunyuan-dense")
    second = dict.fromkeys(name for name in GgufFile(path).tensors if name.startswith("blk.1."))
    path = engine.rewrite(path, tmp_path / "one.gguf", {"hunyuan-dense.block_count": 1}, second)
    ctx = engine.context(engine.load(path), **EXACT)
    early = engine.batch_of((token, 9 + at, [0], True) for at, token in enumerate(PROMPT[:20]))
    assert api.llama_decode(ctx, early) == 0
    api.llama_memory_seq_add(api.llama_get_memory(ctx), 0, -1, -1, -9)
    assert_alike(engine.decode_all(ctx, PROMPT[20:]), engine.logits_of(path, PROMPT, **EXACT)[20:])


def test_the_first_minicpm_files_take_the_multipliers_of_minicpm_2b(tmp_path):
    """Its config.json has scale_emb 12, scale_depth 1.4 and dim_model_base 256."""
    path = architectures.gguf(tmp_path, "minicpm")
    keys = {"minicpm.embedding_scale": 12.0, "minicpm.residual_scale": 1.4 / 2**0.5, "minicpm.logit_scale": 64 / 256}
    said, unsaid = (
        engine.rewrite(path, tmp_path / f"{at}.gguf", one) for at, one in enumerate((keys, dict.fromkeys(keys)))
    )
    assert_alike(engine.logits_of(unsaid, PROMPT, **EXACT), engine.logits_of(said, PROMPT, **EXACT))


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("gemma3n", "attention.shared_kv_layers", 2, "no earlier one of its kind"),
        ("gemma3n", "activation_sparsity_scale", np.full(3, np.nan, np.float32), "standard deviations"),
        ("nanbeige", "num_loops", 2**31, "at most 2048"),
        ("hrm_text", "hrm.l_cycles", 3, "its cycles run 16 layers"),
        ("limite", "mudd.tap_indices", np.array([0, 1, 0, 1], np.int32), "does not precede it"),
        ("graniteswitch", "adapters.token_ids_substitute", np.array([1, 2, 10**6], np.int32), "a token for each"),
        ("hunyuan_vl", "rope.scaling.alpha", 1e-9, "at least 1"),
    ],
)
def test_a_damaged_key_is_refused(tmp_path, name, key, value, cause):
    with pytest.raises(ModelFileError, match=cause):
        engine.load(variants.write(tmp_path, Variant(name, {key: value})))
