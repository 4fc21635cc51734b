import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import include_api as api
from tests.support import probes


def chain_of(*steps):
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    for name, *arguments in steps:
        api.llama_sampler_chain_add(chain, getattr(api, f"llama_sampler_init_{name}")(*arguments))
    return chain


def apply(chain, logits):
    candidates = api.llama_token_data_array(np.arange(len(logits)), logits, np.zeros(len(logits)))
    api.llama_sampler_apply(chain, candidates)
    return candidates


def draws(chain, logits, count):
    return [int(picked.id[picked.selected]) for picked in (apply(chain, logits) for _ in range(count))]


@pytest.mark.parametrize("name", probes.CHAINS)
def test_chains_keep_and_draw_what_llama_cpp_does(name):
    expected, logits = probes.recorded("samplers")[name], probes.sampler_logits()
    chain, drawing = chain_of(*probes.CHAINS[name]), chain_of(*probes.CHAINS[name], ("dist", probes.DRAW_SEED))
    for token in probes.HISTORY:
        api.llama_sampler_accept(chain, token)
        api.llama_sampler_accept(drawing, token)
    left = apply(chain, logits)
    assert probes.digest(left.id.tolist()) == expected["ids"]
    np.testing.assert_allclose(left.logit[:20], expected["logits"], rtol=1e-6)
    assert draws(drawing, logits, probes.DRAWS) == expected["draws"]
    np.testing.assert_array_equal(logits, probes.sampler_logits())


@given(st.integers(1, 5000), st.integers(1, 400), st.sampled_from([3, 100, 10**6]))
def test_top_k_is_the_start_of_a_full_sort(size, k, distinct):
    logits = np.random.default_rng(size).integers(0, distinct, size).astype(np.float32)
    assert apply(chain_of(("top_k", k)), logits).id.tolist() == np.argsort(-logits, kind="stable")[:k].tolist()


def test_draws_follow_the_probabilities_and_never_a_banned_token():
    ban = ("logit_bias", 4, [api.llama_logit_bias(0, -math.inf)])
    shares = np.bincount(draws(chain_of(ban, ("dist", 7)), np.log([9, 0.1, 0.3, 0.6]), 4000), minlength=4) / 4000
    assert shares[0] == 0
    np.testing.assert_allclose(shares, [0, 0.1, 0.3, 0.6], atol=0.025)


def test_temperature_zero_is_greedy():
    assert set(draws(chain_of(("temp", 0.0), ("dist", 7)), [1.0, 1.1, 1.0], 50)) == {1}


def test_reset_starts_again_and_a_clone_carries_on():
    chain, logits = chain_of(("top_k", 50), ("dist", 7)), np.zeros(100)
    first = draws(chain, logits, 20)
    clone = api.llama_sampler_clone(chain)
    assert draws(chain, logits, 20) == draws(clone, logits, 20) != first
    api.llama_sampler_reset(chain)
    assert draws(chain, logits, 20) == first
    assert (api.llama_sampler_get_seed(clone), api.llama_sampler_chain_n(clone)) == (7, 2)


def test_a_random_seed_can_be_read_and_used_again():
    chain, logits = chain_of(("dist", api.LLAMA_DEFAULT_SEED)), np.zeros(100)
    assert draws(chain, logits, 20) == draws(chain_of(("dist", api.llama_sampler_get_seed(chain))), logits, 20)


@pytest.mark.parametrize(
    "steps", [[("greedy",)], [("dist", 1)], [("top_k", 2), ("greedy",)], [("min_p", 0.1, 0)], [("temp", 0.0)]]
)
@pytest.mark.parametrize(("logits", "words"), [([-math.inf] * 3, "every one is banned"), ([1, math.nan, 2], "is nan")])
def test_no_token_is_made_up_when_none_can_be_chosen(steps, logits, words):
    with pytest.raises(api.ComputeError, match=words):
        apply(chain_of(*steps), logits)


@pytest.mark.parametrize(
    "step",
    [
        ("temp", math.nan),
        ("top_p", math.inf, 0),
        ("penalties", 64, 0.0, 0, 0),
        ("logit_bias", 4, [api.llama_logit_bias(4, 1)]),
    ],
)
def test_meaningless_settings_are_refused(step):
    with pytest.raises(api.ArgumentError):
        chain_of(step)


def test_a_chain_owns_its_samplers():
    chain = chain_of(("top_k", 1), ("greedy",))
    top_k, greedy = (api.llama_sampler_chain_get(chain, i) for i in (0, 1))
    for misuse in (lambda: api.llama_sampler_free(top_k), lambda: api.llama_sampler_chain_add(chain, chain)):
        with pytest.raises(api.HandleError):
            misuse()
    assert api.llama_sampler_chain_remove(chain, 1) is greedy
    assert api.llama_sampler_chain_get(chain, 1) is None
    api.llama_sampler_free(chain)
    assert api.llama_sampler_name(greedy) == "greedy"
    with pytest.raises(api.HandleError, match="freed"):
        api.llama_sampler_name(top_k)


def test_a_single_candidate_takes_no_draw():
    chain, logits = chain_of(("dist", 7)), np.zeros(100)
    assert draws(chain, [1.0], 3) + draws(chain, logits, 5) == [0, 0, 0, *draws(chain_of(("dist", 7)), logits, 5)]
