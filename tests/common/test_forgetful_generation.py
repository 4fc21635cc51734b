"""Prefix reuse, speculation and prompt caches, for models that keep windows or recurrent states."""

import random
from functools import cache

import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation, ngram_lookup
from pyllama.common.generation.speculative.cost_model import CostModel
from pyllama.common.prompt_cache import PromptCache
from pyllama.common.sampling import SamplingOptions
from pyllama.core.memory.snapshots import MAX_LASTING
from pyllama.runtime.context import draft_params, open_context
from tests.support import forgetful
from tests.support.forgetful import ONE_THREAD, text

every_kind = pytest.mark.parametrize("kind", ["Windowed", "Recurrent", "WindowedHybrid"])


@pytest.fixture(scope="module")
def opened(tiny_path):
    model_of = cache(lambda kind: forgetful.load(tiny_path, kind))

    def open_engine(kind, drafts=False, lookup=None, **given):
        params = api.llama_context_params(**{"n_ctx": 4000, "n_ubatch": 32} | ONE_THREAD | given)
        ctx = api.llama_init_from_model(model_of(kind), params)
        return Engine(
            core_context(ctx),
            Speculation(5, lookup, open_context(core_model(model_of(kind)), draft_params(params)) if drafts else None),
        ), ctx

    return open_engine


@pytest.fixture
def free_drafts(monkeypatch):
    monkeypatch.setattr(CostModel, "of", lambda self, size: 1.0)
    monkeypatch.setattr("pyllama.common.generation.speculative.speculation.Speculator._more_pays", lambda *_: True)


def asking(loop, prompt, count=6, n_keep=None, temp=0.0):
    sampling = SamplingOptions(seed=1, ignore_eos=True, temp=temp)
    return prompt, GenerationParams(sampling, max_tokens=count, n_keep=n_keep, logprobs=2)


def generate(loop, prompt, *arguments, **options):
    return loop.run([asking(loop, prompt, *arguments, **options)])[0]


@every_kind
def test_prompts_resume_near_where_they_part_from_earlier_ones(opened, kind):
    loop, first = opened(kind)[0], text(0, 700)

    def cached(prompt):
        warm, cold = generate(loop, prompt), generate(opened(kind, n_ubatch=512)[0], prompt)
        assert warm.logprobs == cold.logprobs
        return warm.cached_tokens

    reply = generate(loop, first, 250)
    assert cached(first + reply.tokens + [5]) == 949
    assert cached(first) == 699
    generate(loop, first, 250)
    assert 691 <= cached(first[:-4] + text(1, 300)) <= 696  # a template rewrote the start of the reply
    assert 256 <= cached(first[:400] + text(2, 300)) <= 400
    assert cached(first[:400] + text(3, 300)) == 400  # now known as a place where prompts part


@every_kind
def test_prompts_that_arrive_together_read_their_common_start_once(opened, kind):
    loop = opened(kind, n_seq_max=3, n_ubatch=512)[0]
    replies = loop.run([asking(loop, [*text(0, 200), 3 + at, *text(at, 60)]) for at in range(3)])
    assert [reply.cached_tokens for reply in replies] == [0, 200, 200]


def test_a_long_chat_keeps_few_snapshots(opened):
    (loop, ctx), prompt = opened("Recurrent"), []
    for turn in range(25):
        prompt += text(turn, 20)
        prompt += generate(loop, prompt).tokens
    own = core_context(ctx).cache
    assert len(own.snapshots.of(0)) == MAX_LASTING + 1
    assert max(snapshot.state_id for snapshot in own.snapshots.of(0).values()) <= MAX_LASTING + 5
    assert generate(loop, prompt[:-6]).cached_tokens == len(prompt) - 7


@every_kind
@pytest.mark.usefixtures("free_drafts")
def test_rejected_draft_tokens_cost_no_second_reading(opened, kind):
    (loop, _), prompt = opened(kind, drafts=True), text(0, 300)
    reply, plain = (generate(each, prompt, 60, temp=0.3) for each in (loop, opened(kind)[0]))
    assert reply.logprobs == plain.logprobs
    assert 0 < reply.accepted < reply.drafted
    own, draft = loop.context.timings, loop.speculation.draft.timings
    assert own.prompt_tokens + own.generated_tokens <= 300 + 60 + reply.drafted - reply.accepted
    assert draft.prompt_tokens + draft.generated_tokens <= 300 + 60 + reply.drafted


@pytest.mark.usefixtures("free_drafts")
def test_large_states_allow_fewer_draft_tokens(opened, monkeypatch):
    monkeypatch.setattr("pyllama.common.generation.prefix_cache._DRAFT_STATE_BYTES", 0)
    reply = generate(opened("Recurrent", drafts=True)[0], text(0, 10), 13)
    assert (reply.drafted, reply.accepted) == (9, 9)  # one token from the prompt, and three batches of four


@every_kind
@pytest.mark.usefixtures("free_drafts")
def test_no_token_changes_however_crowded(opened, kind):
    rng = random.Random(0)
    prompts = [text(0, rng.choice([5, 90, 170])) + text(at % 4, rng.randrange(1, 20)) * 3 for at in range(7)]
    loop, alone = (
        opened(kind, drafts=True, lookup=ngram_lookup, n_ctx=330, n_seq_max=3)[0],
        opened(kind, swa_full=True)[0],
    )
    for prompt, reply in zip(prompts, loop.run([asking(loop, one, 50, temp=0.3) for one in prompts]), strict=True):
        alone.slots.truncate(alone.slots.all[0], 0)
        assert reply.logprobs == generate(alone, prompt, 50, temp=0.3).logprobs


def test_a_window_that_cannot_be_shifted_is_read_again(opened):
    loop, prompt = opened("Windowed", n_ctx=300)[0], text(0, 295)
    reply = generate(loop, prompt, 12, n_keep=4)
    shortened = prompt[:4] + prompt[152:] + reply.tokens[:6]
    assert reply.was_shifted
    assert reply.logprobs[6:] == generate(opened("Windowed")[0], shortened).logprobs


def test_states_carry_on_across_a_shift(opened):
    reply = generate(opened("Recurrent", n_ctx=64)[0], text(0, 60), 80, n_keep=4)
    assert reply.was_shifted
    assert reply.logprobs == generate(opened("Recurrent")[0], text(0, 60), 80).logprobs


@every_kind
def test_a_prompt_cache_keeps_the_snapshots(opened, kind, tmp_path):
    def run(prompt):
        loop, _ = opened(kind)
        reading = PromptCache(tmp_path / "cache", "the first prompt", loop).keep_prompt(prompt)
        reply = generate(loop, prompt)
        return (reading or reply).cached_tokens, reply.logprobs

    (_, cold), warm = run(text(0, 400)), run(text(0, 400))
    assert warm == (399, cold)
    assert run(text(0, 400) + text(1, 30))[0] == 400
    run(text(0, 200) + text(2, 300))
    assert run(text(0, 200) + text(3, 300))[0] == 200
