import numpy as np
import pytest

import include_api as api
from tests.support import engine, tiny
from tests.support.engine import batch_of, context, decode_all


def last_position(ctx, sequence=0):
    return api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), sequence)


@pytest.mark.parametrize(("count", "result"), [(127, 0), (128, 0), (129, 1), (500, 1)])
def test_the_context_size_is_exact(tiny_model, count, result):
    ctx = context(tiny_model, n_ctx=128)
    assert api.llama_decode(ctx, api.llama_batch_get_one([5] * count)) == result
    assert last_position(ctx) == (-1 if result else count - 1)


def test_a_huge_context_costs_nothing_until_it_fills(smol):
    resource = pytest.importorskip("resource")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    ctx = context(smol, n_ctx=2_000_000)  # 46 GB of keys and values
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 2000
    np.testing.assert_array_equal(decode_all(ctx, [5, 6]), decode_all(context(smol), [5, 6]))


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ([(5, 2, [0], True), (tiny.N_VOCAB, 3, [0], True)], "token 1 of the batch has id 277"),
        ([(-1, 2, [0], True)], "id -1"),
        ([(5, 3, [0], True)], "continues at 2"),
        ([(5, 2, [0], True), (5, 2, [0], True)], "continues at 3"),
        ([(5, -4, [1], True)], "positions -4"),
        ([(5, 0, [2], True)], "no sequence 2"),
        ([(5, 0, [-1], True)], "no sequence -1"),
        ([(5, 2, [0, 1], True)], "earlier tokens differ"),
        ([(5, at, [1], True) for at in range(9)], "9 tokens, but n_batch is 8"),
    ],
)
def test_an_invalid_batch_changes_nothing(tiny_model, entries, words):
    ctx = context(tiny_model, n_seq_max=2, n_batch=8)
    before = decode_all(ctx, [5, 6])
    with pytest.raises(api.ArgumentError, match=words):
        api.llama_decode(ctx, batch_of(entries))
    assert (last_position(ctx, 0), last_position(ctx, 1)) == (1, -1)
    np.testing.assert_array_equal(api.llama_get_logits(ctx), before)


def test_a_token_one_past_a_real_vocabulary_raises(smol):
    with pytest.raises(api.ArgumentError, match="49152"):
        api.llama_decode(context(smol), api.llama_batch_get_one([49152]))


@pytest.mark.parametrize("tokens", [[], [1.5], "text", [[1]], [2**32 + 5], [2**70], None])
def test_tokens_that_are_no_list_of_ids_are_refused(tiny_model, tokens):
    with pytest.raises(api.ArgumentError):
        api.llama_decode(context(tiny_model), api.llama_batch_get_one(tokens))


def test_gpt2_has_no_positions_past_its_table(tmp_path):
    ctx = context(engine.load(engine.tiny_gguf(tmp_path, "gpt2")))
    with pytest.raises(api.ArgumentError, match="positions 0 to 319"):
        api.llama_decode(ctx, api.llama_batch_get_one([5] * 321))


def test_a_batch_can_be_filled_through_its_arrays(tiny_model):
    ctx, batch = context(tiny_model), api.llama_batch_init(8, 0, 1)
    batch.token[:3], batch.pos[:3], batch.logits[:3], batch.n_tokens = [5, 6, 7], [0, 1, 2], [1, 0, 1], 3
    assert api.llama_decode(ctx, batch) == 0
    expected = decode_all(context(tiny_model), [5, 6, 7])
    for index, row in {0: 0, 2: 2, -1: 2, -2: 0}.items():
        np.testing.assert_array_equal(api.llama_get_logits_ith(ctx, index), expected[row])
    for index in (1, 3, -3):
        with pytest.raises(api.ArgumentError, match=f"no logits for index {index}"):
            api.llama_get_logits_ith(ctx, index)
    batch.n_tokens = 9
    with pytest.raises(api.ArgumentError, match="n_tokens is 9"):
        api.llama_decode(ctx, batch)


def test_a_prompt_shared_by_sequences_is_stored_once(tiny_model):
    prompt, n_ctx = tiny.TOKENS[:70], 70 + 3 * 2
    ctx = context(tiny_model, n_ctx=n_ctx, n_seq_max=3)
    shared = [(token, at, [0, 1, 2], False) for at, token in enumerate(prompt)]
    own = [(10 + sequence, 70 + at, [sequence], True) for at in range(2) for sequence in range(3)]
    assert api.llama_decode(ctx, batch_of(shared + own)) == 0
    for sequence in range(3):
        alone = decode_all(context(tiny_model), [*prompt, 10 + sequence, 10 + sequence])
        np.testing.assert_array_equal(api.llama_get_logits(ctx)[sequence::3], alone[-2:])
    assert api.llama_decode(ctx, api.llama_batch_get_one([5])) == 1


def test_removing_the_middle_equals_never_having_seen_it(tmp_path):
    # With one layer, a cell depends on its own token and position alone.
    def keep_one_layer(tensors):
        for name in [name for name in tensors if ".layers.1." in name]:
            del tensors[name]

    model = engine.load(engine.tiny_gguf(tmp_path, config={"num_hidden_layers": 1}, edit=keep_one_layer))
    tokens, ctx = tiny.TOKENS[:200], context(model, n_seq_max=3)
    memory = api.llama_get_memory(ctx)
    decode_all(ctx, tokens)
    assert api.llama_memory_seq_rm(memory, 0, 10, 90)
    assert api.llama_decode(ctx, batch_of((tokens[at], at, [1], False) for at in range(10))) == 0
    assert api.llama_decode(ctx, batch_of((tokens[at], at, [2], False) for at in range(90, 200))) == 0
    api.llama_memory_seq_cp(memory, 2, 1, -1, -1)
    np.testing.assert_array_equal(decode_all(ctx, [5], 0), decode_all(ctx, [5], 1))

    assert api.llama_memory_seq_rm(memory, 0, 0, 90)
    np.testing.assert_array_equal(decode_all(ctx, [6], 0), decode_all(ctx, [5, 6], 2)[1:])
    api.llama_memory_seq_keep(memory, 2)
    assert [api.llama_memory_seq_pos_min(memory, sequence) for sequence in range(3)] == [-1, -1, 90]


def test_clearing_with_data_overwrites_the_cache(tiny_model):
    ctx = context(tiny_model)
    expected = decode_all(ctx, tiny.TOKENS)
    values = ctx._target.core.cache.values[1].tensor.numpy()
    assert values.any()
    api.llama_memory_clear(api.llama_get_memory(ctx), True)
    assert not values.any()
    np.testing.assert_array_equal(decode_all(ctx, tiny.TOKENS), expected)


def test_an_abort_keeps_the_finished_micro_batches(tiny_model):
    answers = iter([False, False, True])
    ctx = context(tiny_model, n_ubatch=10, abort_callback=next, abort_callback_data=answers)
    assert api.llama_decode(ctx, api.llama_batch_get_one(tiny.TOKENS[:50])) == 2
    assert last_position(ctx) == 19
    api.llama_set_abort_callback(ctx, None, None)
    expected = decode_all(context(tiny_model), tiny.TOKENS[:50])[20:]
    np.testing.assert_array_equal(decode_all(ctx, tiny.TOKENS[20:50]), expected)


@pytest.mark.parametrize(
    ("params", "error"),
    [
        ({"type_k": api.GGML_TYPE_Q5_1}, api.UnsupportedError),
        ({"pooling_type": 9}, api.UnsupportedError),
        ({"attention_type": 2}, api.UnsupportedError),
        ({"rope_scaling_type": api.LLAMA_ROPE_SCALING_TYPE_LONGROPE}, api.UnsupportedError),
        ({"n_ctx": -1}, api.ArgumentError),
        ({"n_ctx": "big"}, api.ArgumentError),
        ({"n_batch": 0}, api.ArgumentError),
        ({"n_seq_max": 257}, api.ArgumentError),
    ],
)
def test_parameters_that_cannot_work_are_refused_by_name(tiny_model, params, error):
    with pytest.raises(error, match=next(iter(params))):
        context(tiny_model, **params)


def test_parameters_of_speed_alone_are_accepted_and_logged(tiny_path, caplog):
    caplog.set_level("INFO")
    context(engine.load(tiny_path, use_mlock=True, n_gpu_layers=99, devices=[]), flash_attn_type=0)
    assert all(
        f"{name} has no effect" in caplog.text for name in ("use_mlock=True", "n_gpu_layers=99", "flash_attn_type=0")
    )


def test_cells_can_be_removed_and_copied_in_a_full_context(tiny_model):
    tokens, results = (tiny.TOKENS * 2)[:512], []
    for n_ctx in (512, 8192):
        ctx = context(tiny_model, n_ctx=n_ctx, n_seq_max=2)
        memory = api.llama_get_memory(ctx)
        decode_all(ctx, tokens[:511])
        decode_all(ctx, tokens[511:])
        assert api.llama_memory_seq_rm(memory, 0, 4, 20)
        api.llama_memory_seq_cp(memory, 0, 1, 1, -1)
        results.append([decode_all(ctx, [5], sequence) for sequence in (0, 1) * 8])
        assert api.llama_decode(ctx, api.llama_batch_get_one([5])) == (n_ctx == 512)
    np.testing.assert_array_equal(*results)


def test_arguments_of_the_wrong_kind_are_refused(tiny_model, tiny_path):
    for misuse in (
        lambda: engine.load(None),
        lambda: engine.load("a\0b"),
        lambda: engine.load(tiny_path, kv_overrides={"key": 1}),
        lambda: api.llama_batch_add(None, 5, 0, [0], True),
        lambda: api.llama_sampler_init_logit_bias(9, [(1, 2.0)]),
        lambda: api.llama_memory_seq_rm(api.llama_get_memory(context(tiny_model)), 0, 0, None),
        lambda: context(tiny_model, rope_scaling_type=api.LLAMA_ROPE_SCALING_TYPE_NONE, rope_freq_scale=0.5),
    ):
        with pytest.raises(api.ArgumentError):
            misuse()
