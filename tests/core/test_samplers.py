import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import include_api as api
from pyllama.core.sampling.ranking import largest
from pyllama.core.sampling.sums import sum_largest_first
from tests.core.test_sampling import apply, draws
from tests.support import engine, probes
from tests.support import sampler_cases as cases
from tests.support.sampler_cases import VOCAB, chain_of


@pytest.fixture(scope="module")
def vocab(smol_path, tmp_path_factory):
    return engine.load_vocab(cases.vocab_file(smol_path, tmp_path_factory.mktemp("vocab")))


@pytest.fixture(scope="module")
def rounds(vocab):
    made = cases.rounds(vocab)
    for each in made:
        each.ids.flags.writeable = each.logits.flags.writeable = False
    return made


@pytest.mark.parametrize("name", cases.CHAINS)
def test_each_leaves_and_draws_what_llama_cpp_does(name, vocab, rounds):
    chain, expected = chain_of(cases.CHAINS[name], vocab), probes.recorded("sampler_rounds")[name]
    answer = cases.summary(cases.play(chain, rounds)) | {"names": cases.names(chain)}
    assert answer == expected | {"sizes": pytest.approx(expected["sizes"], rel=1e-5)}


@pytest.mark.parametrize(
    "name", ["penalties", "xtc", "mirostat", "mirostat-v2", "adaptive-p", "dry", "dry-window", "infill", "all"]
)
def test_a_clone_carries_on_alone_and_a_reset_starts_again(name, vocab, rounds):
    chain = chain_of(cases.CHAINS[name], vocab)
    first = cases.summary(cases.play(chain, rounds[:20]))
    clone = api.llama_sampler_clone(chain)
    assert cases.summary(cases.play(chain, rounds[20:])) == cases.summary(cases.play(clone, rounds[20:]))
    api.llama_sampler_reset(chain)
    assert cases.summary(cases.play(chain, rounds[:20])) == first
    assert api.llama_sampler_get_seed(clone) == cases.SEED


def test_clones_share_the_vocabulary(vocab, monkeypatch):
    monkeypatch.setattr(type(vocab._target), "__deepcopy__", lambda *_: pytest.fail("copied"), raising=False)
    chain = chain_of([cases.CHAINS["dry"][0], ("infill", VOCAB)], vocab)
    assert cases.names(api.llama_sampler_clone(chain)) == [each.name for each in chain._target.clone().samplers]


@pytest.mark.parametrize(
    "step",
    [
        lambda seed: ("xtc", 0.5, 0.01, 0, seed),
        lambda seed: ("mirostat", 50, seed, 5, 0.1, 100),
        lambda seed: ("mirostat_v2", seed, 5, 0.1),
        lambda seed: ("adaptive_p", 0.3, 0.9, seed),
    ],
)
def test_a_random_seed_can_be_read_and_used_again(step):
    def selections(sampler):
        return [(left.size, left.selected) for left in (apply(sampler, np.linspace(0, 1, 50)) for _ in range(40))]

    sampler = cases.sampler(step(api.LLAMA_DEFAULT_SEED))
    assert selections(sampler) == selections(cases.sampler(step(api.llama_sampler_get_seed(sampler))))


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([3, 100, 10**6]))
def test_the_largest_are_the_start_of_a_stable_sort(size, count, distinct):
    noise = np.random.default_rng(size)
    values = np.float32(noise.integers(0, distinct, size)) * noise.choice(np.float32([-0.5, 0.5]), size)
    values[noise.integers(0, size, size // 3)] = -math.inf
    assert largest(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()


@pytest.mark.parametrize("spread", [1, 4, 8])
def test_the_terms_that_a_sum_skips_would_have_been_rounded_away(spread):
    terms = np.exp(np.random.default_rng(spread).standard_normal(50000, np.float32) * spread)
    assert sum_largest_first(terms) == np.cumsum(np.sort(terms)[::-1])[-1]


def dry_losses(vocab, tokens, *settings):
    sampler = api.llama_sampler_init_dry(vocab, 10**6, *settings)
    for token in tokens:
        api.llama_sampler_accept(sampler, token)
    logits = apply(sampler, np.zeros(api.llama_vocab_n_tokens(vocab))).logit
    return {token: -logits[token] for token in logits.nonzero()[0].tolist()}


@pytest.mark.parametrize("seed", range(12))
def test_dry_matches_its_definition_however_tokens_arrive(seed, vocab):
    chance, history = random.Random(seed), []
    window, allowed = chance.choice([7, 50, 1000]), chance.choice([1, 2, 4])
    sampler = api.llama_sampler_init_dry(vocab, 1000, 0.5, 1.25, allowed, window, None)
    for _ in range(12):
        for token in chance.choices(range(3), [6, 2, 1], k=chance.choice([0, 1, 1, 3, 40])):
            history.append(token)
            api.llama_sampler_accept(sampler, token)
        recent, expected = history[-window:], np.zeros(3)
        for end in range(len(recent)):
            for length in (n for n in range(allowed, end + 1) if recent[end - n : end] == recent[-n:]):
                expected[recent[end]] = min(expected[recent[end]], -0.5 * 1.25 ** (length - allowed))
        np.testing.assert_allclose(apply(sampler, np.zeros(3)).logit, expected, rtol=1e-6)


def test_dry_counts_a_very_long_repeat(vocab):
    assert dry_losses(vocab, [99] * 131072, 1.0, 1 + 2**-16, 2, -1, ["\n"]) == {
        99: pytest.approx((1 + 2**-16) ** (131071 - 2))
    }


def test_dry_finds_a_breaker_that_is_split_within_a_character(vocab):
    tokens, (follower,) = (api.llama_tokenize(vocab, text, False, False) for text in ("a🦙 b c d a🦙 b c", " d"))
    assert dry_losses(vocab, tokens, 1.0, 2.0, 2, -1, ["🦙"]) == {follower: 1}
    assert dry_losses(vocab, tokens, 1.0, 2.0, 2, -1, [])[follower] > 4


CHOOSING = [
    [("typical", 0.9, 0), ("dist", 1)],
    [("temp_ext", 1.0, 0.5, 1.0), ("dist", 1)],
    [("top_n_sigma", 5.0), ("dist", 1)],
    [("xtc", 1.0, 0.0, 0, 1), ("dist", 1)],
    [("mirostat", 5, 1, 5.0, 0.1, 100)],
    [("mirostat_v2", 1, 500.0, 0.1)],
    [("adaptive_p", 0.0, 0.9, 1)],
    [("infill", VOCAB), ("dist", 1)],
]


@pytest.mark.parametrize("steps", CHOOSING)
def test_banned_tokens_stay_banned(steps, vocab):
    logits = np.full(100, -math.inf)
    logits[[70, 80, 90]] = 1.0, 0.9, 0.5
    assert set(draws(chain_of(steps, vocab), logits, 200)) <= {70, 80, 90}
    logits[[70, 90]] = -math.inf
    assert draws(chain_of(steps, vocab), logits, 3) == [80] * 3


@pytest.mark.parametrize("steps", CHOOSING)
@pytest.mark.parametrize(
    ("logits", "words"), [([-math.inf] * 3, "is banned"), ([], "is banned"), ([1, math.nan, 2], "is nan")]
)
def test_no_token_is_made_up_when_none_can_be_chosen(steps, logits, words, vocab):
    with pytest.raises(api.ComputeError, match=words):
        apply(chain_of(steps, vocab), logits)


@pytest.mark.parametrize("step", [("mirostat", 3, 1, 5.0, 1.0, 100), ("mirostat_v2", 1, 5.0, 1.0)])
def test_mirostat_keeps_every_token_while_it_cannot_reach_its_target(step):
    assert set(draws(chain_of([step]), [1.0, 0.5, 0.0], 600)[-100:]) == {0, 1, 2}


@pytest.mark.parametrize(
    "step",
    [
        ("typical", math.nan, 0),
        ("typical", "0.5", 0),
        ("temp_ext", 1.0, 0.5, -1.0),
        ("temp_ext", 1e39, 0.0, 1.0),
        ("xtc", 0.5, 0.1, 1.5, 1),
        ("top_n_sigma", None),
        ("top_k", math.nan),
        ("mirostat", 0, 1, 5.0, 0.1, 100),
        ("mirostat_v2", None, 5.0, 0.1),
        ("adaptive_p", 0.5, math.inf, 1),
        ("dry", VOCAB, 64, 1.0, 1.75, 2, -2, []),
        ("dry", VOCAB, 64, 1.0, 1.75, 2, -1, "abc"),
        ("dry", VOCAB, 64, 1.0, 1.75, 2, -1, [7]),
    ],
)
def test_meaningless_settings_are_refused(step, vocab):
    with pytest.raises(api.ArgumentError):
        cases.sampler(step, vocab)
