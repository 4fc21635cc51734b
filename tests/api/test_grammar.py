import numpy as np
import pytest

import include_api as api
from tests.support import engine, tiny


def generate(model, chain):
    ctx, vocab = engine.context(model, n_ctx=64, n_threads=1), api.llama_model_get_vocab(model)
    tokens = [5]
    while not api.llama_vocab_is_eog(vocab, tokens[-1]):
        assert api.llama_decode(ctx, api.llama_batch_get_one(tokens[-1:])) == 0
        tokens.append(api.llama_sampler_sample(chain, ctx, -1))
    return api.llama_detokenize(vocab, tokens[1:], False, False).decode()


def surviving(smpl, ids):
    candidates = api.llama_token_data_array(ids, [0.0] * len(ids), [0.0] * len(ids))
    api.llama_sampler_apply(smpl, candidates)
    return candidates.id[np.isfinite(candidates.logit)].tolist()


def test_a_chain_with_a_grammar_generates_clones_and_resets(tiny_model):
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    grammar = api.llama_sampler_init_grammar(api.llama_model_get_vocab(tiny_model), 'go ::= "🦙歪é"', b"go")
    api.llama_sampler_chain_add(chain, grammar)
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(1))
    twin = api.llama_sampler_clone(chain)
    assert api.llama_sampler_name(grammar) == "grammar"
    assert (generate(tiny_model, chain), generate(tiny_model, chain)) == ("🦙歪é", "")
    api.llama_sampler_reset(chain)
    assert generate(tiny_model, chain) == generate(tiny_model, twin) == "🦙歪é"


def test_a_lazy_grammar_waits_again_after_a_reset(tiny_model):
    a, b, c = tiny.byte_tokens(b"abc")
    vocab = api.llama_model_get_vocab(tiny_model)
    smpl = api.llama_sampler_init_grammar_lazy_patterns(vocab, 'root ::= "ab" | "ca"', "root", [b"b(a)"], [c])
    for accepted, left in (([a, b], [c, b, a]), ([a, b, a], [b]), ([b, c], [a]), ([], [c, b, a])):
        api.llama_sampler_reset(smpl)
        for token in accepted:
            api.llama_sampler_accept(smpl, token)
        assert surviving(smpl, [c, b, a]) == left


def test_an_empty_grammar_allows_everything_and_bad_input_raises(tiny_model):
    vocab = api.llama_model_get_vocab(tiny_model)
    assert surviving(api.llama_sampler_init_grammar(vocab, "", "root"), [0, 1, 9]) == [0, 1, 9]
    with pytest.raises(api.GrammarError, match="line 1, column 10"):
        api.llama_sampler_init_grammar(vocab, "root ::= missing", "root")
    with pytest.raises(api.HandleError):
        api.llama_sampler_init_grammar(tiny_model, 'root ::= "a"', "root")
    for token in (-1, tiny.N_VOCAB):
        with pytest.raises(api.ArgumentError, match=f"no token {token}"):
            surviving(api.llama_sampler_init_grammar(vocab, 'root ::= "a"', "root"), [3, token])
