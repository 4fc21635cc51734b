import itertools

import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.core.memory.kv_cache import CACHE_TYPES
from pyllama.ggml import GgufFile, constant
from tests.support import engine, one_layer
from tests.support.engine import context, decode_all, relative_error
from tests.support.tiny import TOKENS

# Each type on each side. The bound is for the coarser type: about its rounding step, relative to the values.
PAIRS = [
    ("f32", "bf16", 4e-3),
    ("bf16", "f32", 8e-3),
    ("q8_0", "q8_0", 2e-2),
    ("q4_0", "f16", 0.2),
    ("f16", "q4_0", 0.2),
]
each_pair = pytest.mark.parametrize(("keys", "values", "bound"), PAIRS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return engine.load(one_layer.gguf(tmp_path_factory.mktemp("one")))


def typed(model, keys, values, **params):
    return context(model, type_k=CACHE_TYPES[keys], type_v=CACHE_TYPES[values], **params)


@each_pair
def test_the_same_numbers_whatever_the_batch_and_after_copying_and_restoring(model, keys, values, bound):
    tokens = TOKENS * 2
    whole = decode_all(typed(model, keys, values, n_ctx=600, n_threads_batch=1), tokens)
    assert 0 < relative_error(whole[-1], one_layer.last_logits(tokens, range(600))) < bound
    first, second = (typed(model, keys, values, n_ctx=700, n_seq_max=2, n_ubatch=37, n_threads=2) for _ in range(2))
    np.testing.assert_array_equal(decode_all(first, tokens[:590]), whole[:590])
    api.llama_memory_seq_cp(api.llama_get_memory(first), 0, 1, 0, 70)
    np.testing.assert_array_equal(decode_all(first, tokens[70:80], 1), whole[70:80])
    api.llama_state_set_data(second, api.llama_state_get_data(first))
    np.testing.assert_array_equal([decode_all(second, [token])[0] for token in tokens[590:]], whole[590:])


@each_pair
def test_context_shift_goes_on_past_the_context(model, keys, values, bound):
    ctx, held = typed(model, keys, values, n_ctx=128), []
    memory = api.llama_get_memory(ctx)
    for at in range(0, 300, 30):
        if api.llama_decode(ctx, api.llama_batch_get_one(TOKENS[at : at + 30])) == 1:
            api.llama_memory_seq_rm(memory, 0, 4, 64)
            api.llama_memory_seq_add(memory, 0, 64, -1, -60)
            del held[4:64]
            decode_all(ctx, TOKENS[at : at + 30])
        held += TOKENS[at : at + 30]
        expected = one_layer.last_logits(held, range(len(held)))
        assert relative_error(api.llama_get_logits_ith(ctx, -1), expected) < bound
    assert len(held) == 120


def test_each_pairing_takes_its_own_bytes_and_no_others_state(model):
    row_bytes = {"f32": 256, "f16": 128, "bf16": 128, "q8_0": 68, "q4_0": 36}
    assert row_bytes.keys() == CACHE_TYPES.keys()
    state = api.llama_state_get_data(context(model))
    for keys, values in itertools.product(row_bytes, repeat=2):
        ctx = typed(model, keys, values)
        cache = core_context(ctx).cache
        taken = [part.tensor.storage.read().size / (cache.pages.n_pages * 64 * 2) for part in cache.keys + cache.values]
        assert taken == [row_bytes[keys], row_bytes[values]]
        if (keys, values) != ("f16", "f16"):
            with pytest.raises(api.StateError, match=f"types f16 and f16, but this context has {keys} and {values}"):
                api.llama_state_set_data(ctx, state)


@pytest.mark.parametrize("part", ["k", "v"])
def test_a_nan_is_not_rounded_away(tmp_path, part):
    def damage(values):
        values = values.numpy().copy()
        values[3, 3] = np.nan
        return {name: constant(values)}

    path, name = one_layer.gguf(tmp_path), f"blk.0.attn_{part}.weight"
    model = engine.load(engine.rewrite(path, tmp_path / "nan.gguf", tensors=damage(GgufFile(path).tensors[name])))
    for keys, values, _ in PAIRS:
        with pytest.raises(api.ComputeError):
            decode_all(typed(model, keys, values), TOKENS[:3])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"type_k": api.GGML_TYPE_Q8_0}, "type_k cannot be q8_0: this model's heads are 16 wide"),
        ({"type_v": api.GGML_TYPE_Q4_0}, "type_v cannot be q4_0: this model's heads are 16 wide"),
        ({"type_v": api.GGML_TYPE_Q5_1}, "type_v cannot be q5_1: the cache's types are f32, f16"),
        ({"type_k": 99}, "type_k cannot be 99"),
    ],
)
def test_a_type_that_cannot_be_used_is_named(tiny_model, params, message):
    with pytest.raises(api.UnsupportedError, match=message):
        context(tiny_model, **params)
