"""Embeddings between tokens, in the models that route experts or look up n-grams by token."""

import ctypes

import llama_cpp
import numpy as np
import pytest

import include_api as api
from tests.support import architectures, engine
from tests.support.architectures import EXACT, TOKENS

GIVEN = np.random.RandomState(0).standard_normal((5, 64)).astype(np.float32)
BEFORE, AFTER = TOKENS[:9], TOKENS[9:15]


def llama_cpp_logits(path):
    model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, n_threads=1, n_threads_batch=1, **EXACT)
    model.eval(BEFORE)
    batch = llama_cpp.llama_batch_init(*GIVEN.shape, 1)
    batch.n_tokens = len(GIVEN)
    ctypes.memmove(batch.embd, GIVEN.ctypes.data, GIVEN.nbytes)
    for at in range(len(GIVEN)):
        batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = len(BEFORE) + at, 1, 0, True
    assert llama_cpp.llama_decode(model.ctx, batch) == 0
    llama_cpp.llama_batch_free(batch)
    model.n_tokens += len(GIVEN)
    model.eval(AFTER)
    return model.scores[model.n_tokens - len(AFTER) : model.n_tokens]


@pytest.mark.parametrize("name", ["deepseek4", "deepseek41"])
def test_the_tokens_after_them_match_llama_cpp(tmp_path, name):
    path = architectures.gguf(tmp_path, name)
    ctx = engine.context(engine.load(path), **EXACT)
    engine.decode_all(ctx, BEFORE)
    assert api.llama_decode(ctx, api.llama_batch(n_tokens=len(GIVEN), embd=GIVEN)) == 0
    assert engine.relative_error(engine.decode_all(ctx, AFTER), llama_cpp_logits(path)) < 2e-3
