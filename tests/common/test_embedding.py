import numpy as np
import pytest

import include_api as api
from pyllama.common.embedding import embed, hidden_states, normalize, rerank
from tests.support import embedding_cases as cases
from tests.support import engine, probes
from tests.support.tiny import TOKENS

INPUTS = [TOKENS[:3], TOKENS[3:4], TOKENS[4:9], TOKENS[9:11], TOKENS[:100], TOKENS[50:70], TOKENS[1:4]]


@pytest.mark.parametrize("attention", [api.LLAMA_ATTENTION_TYPE_CAUSAL, api.LLAMA_ATTENTION_TYPE_NON_CAUSAL])
@pytest.mark.parametrize("pooling", [api.LLAMA_POOLING_TYPE_NONE, api.LLAMA_POOLING_TYPE_MEAN])
def test_any_number_of_inputs_of_any_length_equal_single_decodes(tiny_model, pooling, attention):
    params = {"embeddings": True, "pooling_type": pooling, "attention_type": attention}
    results = embed(engine.context(tiny_model, n_ctx=100, n_batch=24, n_seq_max=3, **params), INPUTS)
    for tokens, result in zip(INPUTS, results, strict=True):
        ctx = engine.context(tiny_model, **params)
        api.llama_decode(ctx, api.llama_batch_get_one(tokens))
        expected = api.llama_get_embeddings_seq(ctx, 0) if pooling else api.llama_get_embeddings(ctx)
        assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ([], api.ArgumentError, "input 1 is empty"),
        (TOKENS[:17], api.ContextFullError, "input 1 has 17 tokens, but the context holds 16"),
        ([5, 277], api.ArgumentError, "input 1: there is no token 277"),
        ("text", api.ArgumentError, "input 1 must be a list of tokens"),
    ],
)
def test_a_bad_input_is_named(tiny_model, second, error, message):
    with pytest.raises(error, match=message):
        embed(engine.context(tiny_model, n_ctx=16, embeddings=True), [[5], second])


def test_the_abort_callback_cancels(tiny_model):
    with pytest.raises(api.CancelledError):
        embed(engine.context(tiny_model, abort_callback=lambda _: True), INPUTS)


def test_hidden_states_leave_the_context_as_it_was(tiny_model):
    ctx = engine.context(tiny_model, n_batch=8)
    logits = engine.decode_all(ctx, TOKENS[:5])
    last, first, again = hidden_states(ctx, TOKENS[:20], [-1, 0, 2])
    assert np.array_equal(last, embed(ctx, [TOKENS[:20]])[0])
    assert np.array_equal(last, again)
    assert first.shape == (20, 64)
    assert np.array_equal(api.llama_get_logits(ctx), logits)
    assert api.llama_memory_seq_pos_max(api.llama_get_memory(ctx), 0) == 4
    with pytest.raises(api.ArgumentError, match="no hidden state 3: this model has -3 to 2"):
        hidden_states(ctx, [5], [3])


def test_reranking_needs_a_classifier(tiny_model):
    with pytest.raises(api.UnsupportedError, match="no classification head"):
        rerank(engine.context(tiny_model), "one", ["two"])


@pytest.mark.parametrize(("kind", "divisor"), [(-1, 1), (0, 4 / 32760), (1, 7), (2, 5), (3, 91 ** (1 / 3)), (5000, 4)])
def test_normalizing_keeps_a_zero_vector(kind, divisor):
    assert np.allclose(normalize([[3, -4], [0, 0]], kind), [[3 / divisor, -4 / divisor], [0, 0]])


@pytest.mark.parametrize("name", cases.DECODERS)
def test_hidden_states_are_transformers(tmp_path, name):
    ctx = engine.context(engine.load(engine.tiny_gguf(tmp_path, name)), n_ubatch=16)
    found = hidden_states(ctx, cases.TOKENS, range(3))
    for ours, expected in zip(found, probes.recorded("embeddings")[f"states {name}"], strict=True):
        assert engine.relative_error(ours[cases.ROWS], expected) < 1e-3
