"""The entries of sparse attention follow their cells, when pages are shared, grown, saved and erased."""

from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.errors import ArgumentError, ModelFileError, UnsupportedError
from pyllama.ggml import GgmlType
from tests.support import architectures, engine
from tests.support.architectures import TOKENS

SMALL = {"n_ctx": 256, "n_seq_max": 3, "n_threads": 1, "n_threads_batch": 1}
BY_TOKEN, BY_GROUP = "glm-dsa", "deepseek4"
both_kinds = pytest.mark.parametrize("name", [BY_TOKEN, BY_GROUP])


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    return cache(lambda name: architectures.gguf(tmp_path_factory.mktemp(name), name, "Q8_0"))


def decode(ctx, tokens, start, sequence):
    entries = [(token, start + at, [sequence], True) for at, token in enumerate(tokens)]
    assert api.llama_decode(ctx, engine.batch_of(entries)) == 0
    return api.llama_get_logits(ctx).copy()


@both_kinds
def test_sequences_that_part_within_a_page_survive_growth_and_a_saved_context(path_of, name):
    model = engine.load(path_of(name))
    texts = TOKENS, [*TOKENS[:70], *TOKENS[:30]]
    expected = [engine.decode_all(engine.context(model, **SMALL), text)[90:] for text in texts]
    ctx, other = engine.context(model, **SMALL), engine.context(model, **SMALL)
    decode(ctx, TOKENS[:70], 0, 0)
    api.llama_memory_seq_cp(api.llama_get_memory(ctx), 0, 1, -1, -1)
    for sequence, text in enumerate(texts):
        decode(ctx, text[70:90], 70, sequence)
    own = core_context(ctx).cache
    own.kv_pool.resize(2 * own.kv_pool.n_pages, own.pages.n_touched)
    api.llama_state_set_data(other, api.llama_state_get_data(ctx))
    for sequence, text in enumerate(texts):
        np.testing.assert_array_equal(decode(other, text[90:], 90, sequence), expected[sequence])


@both_kinds
def test_erasing_leaves_no_entry(path_of, name):
    ctx = engine.context(engine.load(path_of(name)), **SMALL)
    engine.decode_all(ctx, TOKENS * 2)
    entries = core_context(ctx).cache.kv_pool.entries.values()
    assert entries
    assert all(part.tensor.storage.read().any() for part in entries)
    api.llama_memory_clear(api.llama_get_memory(ctx), True)
    assert not any(part.tensor.storage.read().any() for part in entries)


def test_a_hole_takes_its_entries_with_it(path_of):
    """The first layer's entries follow from each token and its position alone."""
    model = engine.load(path_of(BY_TOKEN))
    cut, read = engine.context(model, **SMALL), engine.context(model, **SMALL)
    decode(cut, TOKENS, 0, 0)
    assert api.llama_memory_seq_rm(api.llama_get_memory(cut), 0, 10, 31)
    engine.decode_all(read, TOKENS)

    def rows(ctx):
        own = core_context(ctx).cache
        return own.kv_pool.entries[0, "indexer"].tensor.numpy().reshape(-1, 64)[own.pages.cell_ids(0)]

    np.testing.assert_array_equal(rows(cut), np.delete(rows(read), range(10, 31), axis=0))


def test_groups_refuse_holes_and_shifts(path_of):
    ctx = engine.context(engine.load(path_of(BY_GROUP)), swa_full=True, **SMALL)
    engine.decode_all(ctx, TOKENS)
    memory = api.llama_get_memory(ctx)
    assert not api.llama_memory_seq_rm(memory, 0, 10, 30)
    with pytest.raises(UnsupportedError, match="compresses tokens in groups"):
        api.llama_memory_seq_add(memory, 0, 50, -1, 4)
    with pytest.raises(ArgumentError, match="cannot have a hole"):
        api.llama_memory_seq_cp(memory, 0, 1, 50, -1)
    assert [api.llama_memory_seq_pos_max(memory, sequence) for sequence in (0, 1)] == [99, -1]


def test_an_indexers_keys_stay_floats_in_a_quantized_cache(path_of):
    ctx = engine.context(engine.load(path_of("minimax-m3")), type_k=GgmlType.Q8_0, type_v=GgmlType.Q8_0, **SMALL)
    assert np.isfinite(engine.decode_all(ctx, TOKENS)).all()
    assert {part.tensor.type for part in core_context(ctx).cache.kv_pool.entries.values()} == {GgmlType.F16}


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        (BY_TOKEN, "attention.indexer.types", np.array([False, True, True]), "first layer no indexer"),
        (BY_TOKEN, "attention.indexer.key_length", 8, "less than the 16 that RoPE rotates"),
        ("minimax-m3", "attention.indexer.head_count", 4, "a head for each of 2 KV heads"),
        ("mistral-large4", "attention.kv_source_map", np.array([0, 0, 0], np.int32), "has layer 1 read layer 0"),
    ],
)
def test_keys_that_cannot_work_are_refused(path_of, tmp_path, name, key, value, cause):
    with pytest.raises(ModelFileError, match=cause):
        engine.load(engine.rewrite(path_of(name), tmp_path / "damaged.gguf", {f"{name}.{key}": value}))
