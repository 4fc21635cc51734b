import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from tests.support import engine
from tests.support.tiny import TOKENS

MEAN, CLS, LAST = api.LLAMA_POOLING_TYPE_MEAN, api.LLAMA_POOLING_TYPE_CLS, api.LLAMA_POOLING_TYPE_LAST
NON_CAUSAL = api.LLAMA_ATTENTION_TYPE_NON_CAUSAL
INPUTS = [TOKENS[:70], TOKENS[70:73], TOKENS[73:74], TOKENS[80:100]]


def token_embeddings(model, tokens, **params):
    ctx = engine.context(model, embeddings=True, **params)
    assert api.llama_decode(ctx, api.llama_batch_get_one(tokens)) == 0
    return api.llama_get_embeddings(ctx)


def entries(inputs):
    return [(token, at, [member], True) for member, own in enumerate(inputs) for at, token in enumerate(own)]


def test_embeddings_come_beside_the_same_logits(tiny_model):
    ctx = engine.context(tiny_model, embeddings=True, n_ubatch=16)
    assert np.array_equal(
        engine.decode_all(ctx, TOKENS[:40]), engine.decode_all(engine.context(tiny_model), TOKENS[:40])
    )
    found = api.llama_get_embeddings(ctx)
    assert found.shape == (40, api.llama_model_n_embd_out(tiny_model))
    assert not found.flags.writeable
    assert api.llama_get_embeddings_seq(ctx, 0) is None

    api.llama_set_embeddings(ctx, False)
    api.llama_decode(ctx, api.llama_batch_get_one([5]))
    assert api.llama_get_embeddings(ctx) is None
    with pytest.raises(api.ArgumentError, match="no embeddings"):
        api.llama_get_embeddings_ith(ctx, -1)


def test_only_outputs_have_embeddings_but_pooling_counts_every_token(tiny_model):
    whole = token_embeddings(tiny_model, TOKENS[:6])
    ctx = engine.context(tiny_model, embeddings=True, pooling_type=MEAN)
    api.llama_decode(ctx, engine.batch_of((token, at, [0], at in (1, 4)) for at, token in enumerate(TOKENS[:6])))
    assert np.array_equal(api.llama_get_embeddings(ctx), whole[[1, 4]])
    assert np.array_equal([api.llama_get_embeddings_ith(ctx, i) for i in (1, -1)], whole[[1, 4]])
    assert np.allclose(api.llama_get_embeddings_seq(ctx, 0), whole.mean(0), atol=1e-6)
    with pytest.raises(api.ArgumentError, match="index 2"):
        api.llama_get_embeddings_ith(ctx, 2)


@pytest.mark.parametrize("attention", [api.LLAMA_ATTENTION_TYPE_CAUSAL, NON_CAUSAL])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pooling", [MEAN, CLS, LAST])
def test_a_batch_of_sequences_equals_each_alone(tiny_model, pooling, interleaved, attention):
    params = {"pooling_type": pooling, "attention_type": attention}
    ctx = engine.context(tiny_model, embeddings=True, n_seq_max=5, n_ubatch=16, **params)
    batch = sorted(entries(INPUTS), key=lambda entry: entry[1] * interleaved)
    assert api.llama_decode(ctx, engine.batch_of(batch)) == 0
    assert api.llama_pooling_type(ctx) == pooling
    assert api.llama_get_embeddings_seq(ctx, 4) is None
    for member, tokens in enumerate(INPUTS):
        alone = token_embeddings(tiny_model, tokens, **params)
        expected = {MEAN: alone.astype(float).mean(0).astype(np.float32), CLS: alone[0], LAST: alone[-1]}[pooling]
        assert np.array_equal(api.llama_get_embeddings_seq(ctx, member), expected)


def test_without_causal_attention_the_first_token_sees_the_last(tiny_model):
    ctx = engine.context(tiny_model, embeddings=True, n_ubatch=4)

    def first_changes():
        firsts = []
        for last in (5, 6):
            api.llama_encode(ctx, api.llama_batch_get_one([*TOKENS[:9], last]))
            firsts.append(api.llama_get_embeddings_ith(ctx, 0))
        return not np.array_equal(*firsts)

    assert not first_changes()
    api.llama_set_causal_attn(ctx, False)
    assert first_changes()


def test_a_shared_token_needs_causal_attention(tiny_model):
    ctx = engine.context(tiny_model, n_seq_max=2, attention_type=NON_CAUSAL)
    with pytest.raises(api.ArgumentError, match="several sequences"):
        api.llama_decode(ctx, engine.batch_of([(5, 0, [0, 1], True)]))


def test_encoding_neither_reads_nor_changes_the_memory(tiny_model):
    ctx = engine.context(tiny_model, n_ctx=16)
    engine.decode_all(ctx, TOKENS[:15])
    assert api.llama_encode(ctx, api.llama_batch_get_one(TOKENS[20:30])) == 0
    assert np.array_equal(api.llama_get_embeddings(ctx), token_embeddings(tiny_model, TOKENS[20:30]))
    expected = engine.decode_all(engine.context(tiny_model), TOKENS[:16])[15:]
    assert np.array_equal(engine.decode_all(ctx, TOKENS[15:16]), expected)
    api.llama_set_abort_callback(ctx, lambda _: True, None)
    assert api.llama_encode(ctx, api.llama_batch_get_one([5])) == 2
    assert api.llama_get_embeddings(ctx) is None


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_batch_of_embeddings_equals_its_tokens(tmp_path, name):
    model = engine.load(engine.tiny_gguf(tmp_path, name))
    ctx = engine.context(model, n_ubatch=8)
    batch = api.llama_batch_init(30, api.llama_model_n_embd_inp(model), 1)
    batch.embd[:20] = core_context(ctx).model.tensors["token_embd.weight"].numpy()[TOKENS[:20]]
    batch.n_tokens, batch.pos[:], batch.logits[:] = 20, range(30), 1
    assert api.llama_decode(ctx, batch) == 0
    found = [*api.llama_get_logits(ctx), *engine.decode_all(ctx, TOKENS[20:28])]
    assert np.array_equal(found, engine.decode_all(engine.context(model), TOKENS[:28]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"embd": np.zeros((1, 63))}, r"\(1, 64\)"),
        ({"embd": np.zeros(64)}, "tokens, n_embd"),
        ({"embd": np.zeros((0, 64))}, "0 rows"),
        ({"embd": np.full((1, 64), np.nan)}, "NaN"),
        ({"embd": np.zeros((1, 64)), "token": np.zeros(1, np.int32)}, "not both"),
    ],
)
def test_a_wrong_batch_of_embeddings_is_refused(tiny_model, fields, message):
    with pytest.raises(api.ArgumentError, match=message):
        api.llama_decode(engine.context(tiny_model), api.llama_batch(n_tokens=1, **fields))


def test_a_model_without_a_classifier_cannot_rank(tiny_model):
    with pytest.raises(api.UnsupportedError, match="no classification head"):
        engine.context(tiny_model, pooling_type=api.LLAMA_POOLING_TYPE_RANK)


def test_a_plain_decoder_describes_itself(tiny_model):
    expected = {"has_decoder": True, "n_cls_out": 1, "decoder_start_token": -1, "n_swa": 0, "n_embd_inp": 64}
    expected |= dict.fromkeys(("has_encoder", "is_recurrent", "is_hybrid", "is_diffusion"), False)
    assert {name: getattr(api, f"llama_model_{name}")(tiny_model) for name in expected} == expected
    assert api.llama_model_cls_label(tiny_model, 0) is None
