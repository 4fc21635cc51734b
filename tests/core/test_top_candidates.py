"""Samplers on rows of which only the top candidates are at hand. Whole rows are checked against llama.cpp elsewhere."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import include_api as api
from pyllama.common.chat import limit_reasoning
from pyllama.common.chat.syntax.description import Layout, ReplyForm
from pyllama.common.generation.reasoning_budget import ReasoningTags
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar import Constraint, constrained
from pyllama.core.sampling.candidates import DeviceLogits
from pyllama.errors import ComputeError, NoCandidateError
from tests.support.fuzzing import accepts, count
from tests.support.sampler_cases import DIST, VOCAB, chain_of

N_VOCAB = 3000
TOP_K = ("top_k", 40)
PENALTIES = ("penalties", 64, 1.3, 0.25, 0.5)
DRY = ("dry", VOCAB, 8192, 0.8, 1.75, 1, -1, ())


@pytest.fixture(scope="module")
def vocab(smol):
    return api.llama_model_get_vocab(smol)


def on_device(row, downloads, count=128):
    def whole():
        downloads.append(row)
        return row

    ids = np.argsort(-row, kind="stable")[:count].astype(np.int32)
    ids.flags.writeable = (values := row[ids]).flags.writeable = row.flags.writeable = False
    return DeviceLogits(ids, values, whole)


def rows(count, seed=0, step=None, size=N_VOCAB):
    """The same tokens are likely in each, so penalties bite. With `step`, many logits are equal."""
    rng = np.random.default_rng(seed)
    made = 3 * rng.standard_normal(size) + rng.standard_normal((count, size))
    return (np.round(made / step) * step if step else made).astype(np.float32)


def downloads_for(make, logits, count=128):
    """How many of the rows were needed whole. The tokens must be those that whole rows give."""
    sampler, twin, downloads = make(), make(), []
    assert [sampler.sample(on_device(row, downloads, count)) for row in logits] == list(map(twin.sample, logits))
    return len(downloads)


@pytest.mark.parametrize(
    "steps",
    [
        [("greedy",)],
        [("top_k", 128), DIST],
        [("top_k", 0), ("top_p", 1.0, 0), ("min_p", 0.05, 0), ("temp", 3.0), DIST],
        [PENALTIES, DRY, ("top_n_sigma", -1.0), TOP_K, ("top_p", 0.95, 0), ("min_p", 0.05, 0), ("temp", 0.8), DIST],
        [("logit_bias", N_VOCAB, [(5, 0.25), (9, -math.inf)]), ("temp", 4.0), TOP_K, DIST],
        [("temp_ext", 2.0, 0.0, 1.0), PENALTIES, ("greedy",)],
        [TOP_K, ("penalties", 64, 0.5, -1.0, 0.0), ("xtc", 0.5, 0.1, 0, 7), ("mirostat_v2", 7, 5.0, 0.1)],
    ],
)
def test_chains_that_need_only_the_best_download_nothing(vocab, steps):
    assert downloads_for(lambda: chain_of(steps, vocab)._target, rows(80)) == 0


@pytest.mark.parametrize(
    "steps",
    [
        [DIST],
        [("top_k", 129), DIST],
        [("top_p", 0.5, 0), TOP_K, DIST],
        [("min_p", 1e-9, 0), DIST],
        [("min_p", 0.5, 200), DIST],
        [("penalties", 64, 0.1, 0.0, 0.0), TOP_K, DIST],
        [("penalties", 64, 1.0, 0.0, -20.0), TOP_K, DIST],
        [("dry", VOCAB, 8192, -9.0, 1.75, 0, -1, ()), TOP_K, DIST],
        [("logit_bias", N_VOCAB, [(5, 30.0)]), TOP_K, DIST],
        [("temp_ext", 1.0, 0.5, 1.0), TOP_K, DIST],
        [("xtc", 0.5, 0.1, 0, 7), TOP_K, DIST],
        [("greedy",), ("temp", 9.0), DIST],
    ],
)
def test_other_chains_download_every_row(vocab, steps):
    assert downloads_for(lambda: chain_of(steps, vocab)._target, rows(20)) == 20


def test_a_row_is_downloaded_when_bans_leave_too_few_of_its_top():
    [row] = rows(1)
    best = np.argsort(-row).tolist()

    def banning(count):
        return lambda: chain_of([("logit_bias", N_VOCAB, [(t, -math.inf) for t in best[:count]]), TOP_K, DIST])._target

    assert [downloads_for(banning(count), [row]) for count in (87, 88, 128)] == [0, 1, 1]


def test_equal_logits_need_no_download():
    assert downloads_for(lambda: chain_of([TOP_K, DIST])._target, np.zeros((9, N_VOCAB), np.float32)) == 0


_STEPS = st.one_of(
    st.tuples(st.just("top_k"), st.integers(0, 10)),
    st.tuples(st.just("min_p"), st.sampled_from([0.0, 0.01, math.exp(-1), 0.9, 1.0]), st.integers(0, 10)),
    st.tuples(st.just("top_p"), st.sampled_from([0.5, 1.0]), st.just(0)),
    st.tuples(st.just("temp"), st.sampled_from([0.0, 0.5, 1.0, 7.0])),
    st.tuples(st.just("penalties"), st.just(6), *[st.sampled_from(of) for of in ([0.5, 1, 2], [0, 1], [-1, 0, 1])]),
    st.tuples(
        st.just("logit_bias"),
        st.just(40),
        st.lists(st.tuples(st.integers(0, 39), st.sampled_from([-math.inf, -1.0, 1.0, 9.0])), max_size=9),
    ),
)


@accepts(0.5)
@example([("top_k", 1), ("logit_bias", 40, [(39, -math.inf)])], DIST, None, 0)  # which bans all that is left
@given(st.lists(_STEPS, max_size=4), st.sampled_from([DIST, ("greedy",)]), st.sampled_from([None, 1]), st.integers(0))
def test_any_chain_picks_as_from_whole_rows(steps, last, step, seed):
    def picks(logits):
        sampler = chain_of([*steps, last])._target
        for row in logits:
            try:
                yield sampler.sample(row)
            except NoCandidateError:
                yield None

    logits = rows(12, seed, step, size=40)
    expected = list(picks(logits))
    assert list(picks(on_device(row, [], 8) for row in logits)) == expected
    count(None not in expected)


@pytest.mark.parametrize("steps", [[("greedy",)], [("min_p", 0.5, 0), DIST], [("top_k", 1), DIST]])
def test_candidates_that_are_wrongly_marked_as_sorted_still_give_the_best(steps):
    given = api.llama_token_data_array([0, 1, 2], [1.0, 9.0, 2.0], [0, 0, 0], sorted=True)
    api.llama_sampler_apply(chain_of(steps), given)
    assert given.id[given.selected] == 1


def test_candidates_may_be_fields_of_packed_records():
    records = np.array([(0, 9.0), (1, 8.9), (2, 1.0)], [("id", "i1"), ("logit", "f4")])
    given = api.llama_token_data_array(records["id"], records["logit"], [0, 0, 0], sorted=True)
    api.llama_sampler_apply(chain_of([("min_p", 0.5, 0)]), given)
    assert given.id.tolist() == [0, 1]


def test_a_row_of_banned_tokens_is_refused():
    with pytest.raises(ComputeError, match="every one is banned"):
        chain_of([TOP_K, DIST])._target.sample(on_device(np.full(N_VOCAB, -np.inf, np.float32), []))


def test_a_grammar_downloads_the_row_only_when_it_rejects_the_pick(vocab):
    own = vocab._target
    logits = rows(12, size=len(own))
    logits[::3, own.tokenize("7", False, False)] = 99

    def digits():
        return constrained(SamplingOptions(seed=1).chain(own), own, Constraint.gbnf("root ::= [0-9]{99}"))

    assert downloads_for(digits, logits) == 8


def test_a_limit_on_reasoning_downloads_only_to_force_its_tag(vocab):
    own = vocab._target
    form = ReplyForm(None, Layout(ReasoningTags("<|im_start|>", "<|im_end|>")), "reasoning")
    assert downloads_for(lambda: limit_reasoning(SamplingOptions(seed=1).chain(own), own, form, 4), rows(9)) == 1
