"""Shifted and quantized caches, against llama.cpp's."""

import os

import llama_cpp
import numpy as np
import pytest

import include_api as api
from pyllama.core.memory.kv_cache import CACHE_TYPES
from tests.support import engine
from tests.support.tiny import CONFIGS, TOKENS


class Theirs:
    def __init__(self, path, **settings):
        params = llama_cpp.llama_context_default_params()
        for name, value in {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, **settings}.items():
            setattr(params, name, value)
        self.model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
        self.ctx = llama_cpp.llama_init_from_model(self.model, params)
        self.memory = llama_cpp.llama_get_memory(self.ctx)

    def decode_all(self, tokens):
        start = llama_cpp.llama_memory_seq_pos_max(self.memory, 0) + 1
        batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.logits[at] = token, start + at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert llama_cpp.llama_decode(self.ctx, batch) == 0
        n_vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.ctx), (len(tokens), n_vocab)).copy()


SCRIPTS = {
    "shift": [("rm", 4, 60), ("add", 60, -1, -56)],
    "below zero": [("add", -1, -1, -30)],
    "past others": [("add", 10, 40, 250)],
    "self-extend": [("div", 0, 128, 4), ("add", 128, -1, -96)],
}
# llama.cpp's own division rotates keys the wrong way, so there each position is moved to its quotient instead.
THEIR_SCRIPTS = SCRIPTS | {"self-extend": [*(("add", p, p + 1, p // 4 - p) for p in range(128)), ("add", 128, -1, -96)]}
# It also multiplies keys by YaRN's magnitude again at each shift, which only a magnitude of 1 hides.
UNIT_YARN = {"rope_scaling": CONFIGS["llama-yarn"]["rope_scaling"] | {"attention_factor": 1.0}}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama-llama3", "llama-yarn"])
def test_shifted_logits_match(tmp_path, name, script):
    path = engine.tiny_gguf(tmp_path, name, config=UNIT_YARN if name == "llama-yarn" else {})
    theirs, ours = Theirs(path), engine.context(engine.load(path))
    theirs.decode_all(TOKENS[:200])
    engine.decode_all(ours, TOKENS[:200])
    for library, memory, steps in (
        (llama_cpp, theirs.memory, THEIR_SCRIPTS),
        (api, api.llama_get_memory(ours), SCRIPTS),
    ):
        for operation, *arguments in steps[script]:
            getattr(library, f"llama_memory_seq_{operation}")(memory, 0, *arguments)
    error = engine.relative_error(engine.decode_all(ours, TOKENS[200:220]), theirs.decode_all(TOKENS[200:220]))
    print(f"{name}, {script}: {error:.5f}")
    assert error < 1e-3


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_quantized_cache_diverges_no_more_than_theirs(smol_path, smol, name):
    text = engine.public_data("wikitext-2-test-head.txt").read_text(encoding="utf-8")
    tokens = api.llama_tokenize(api.llama_model_get_vocab(smol), text[:5000], False, False)[:512]
    both = [{}, {"type_k": CACHE_TYPES[name], "type_v": CACHE_TYPES[name]}]
    ours = engine.mean_kl(*(engine.decode_all(engine.context(smol, **types), tokens) for types in both))
    theirs = engine.mean_kl(*(Theirs(smol_path, **types).decode_all(tokens) for types in both))
    print(f"{name}: KL {ours:.5f}, and {theirs:.5f} in llama.cpp")
    assert ours < 1.2 * theirs
