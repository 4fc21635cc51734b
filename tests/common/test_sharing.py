"""One engine among many clients: they stay apart, and take turns."""

import random
import tracemalloc

import numpy as np
import pytest

from pyllama.api.context import core_context
from pyllama.common.embedding import embed, pooling_steps
from pyllama.common.generation.scheduler import Scheduler
from pyllama.core.pooling import Pooling
from pyllama.core.running import outputs
from pyllama.core.running.heads import Head
from pyllama.core.running.steps import run_steps
from tests.common import test_speculation
from tests.common.test_generation import asking, opened, run
from tests.common.test_speculation import priced  # noqa: F401 - a fixture
from tests.support import engine, tiny, tiny_encoders
from tests.support.fake_device import FakeDevice

PROMPT = tiny.TOKENS[:150]


@pytest.fixture(scope="module")
def model(tiny_path):
    return engine.load(tiny_path)


@pytest.mark.parametrize("n_seq_max", [1, 3])
def test_a_prefix_serves_only_its_owner(model, n_seq_max):
    loop = opened(model, n_ctx=1024, n_seq_max=n_seq_max)
    cached = [run(loop, PROMPT, 1, owner=owner).cached_tokens for owner in "aabb"]
    assert cached == [0, 149, 0, 149]


@pytest.mark.parametrize("seed", range(8))
def test_nothing_that_an_owner_sees_depends_on_another_owners_text(model, seed):
    def seen(secret):
        loop, rng, found = opened(model, n_ctx=1024, n_seq_max=3), random.Random(seed), []
        for _ in range(6):
            theirs = loop.job(*asking(loop, secret[: rng.randint(2, 150)], 2, owner="a"))
            ours = loop.job(*asking(loop, PROMPT[: rng.randint(2, 150)], 2, owner="b"))
            loop.submit(theirs)
            loop.submit(ours)
            steps = 0
            while not (theirs.reply.finish_reason and ours.reply.finish_reason):
                steps += not ours.reply.finish_reason
                loop.step()
            found.append((ours.reply.cached_tokens, ours.reply.slot, ours.reply.tokens, steps))
        return found

    assert seen(PROMPT) == seen(PROMPT[::-1])


@pytest.mark.usefixtures("priced")
def test_a_draft_model_reads_each_owners_prompt(model, tiny_path):
    loop = test_speculation.opened(model, tiny_path, n_ctx=1024, n_seq_max=2)
    timings, read = loop.speculation.draft.timings, []
    for owner in "aab":
        before = timings.prompt_tokens
        assert run(loop, PROMPT, 8, owner=owner).drafted
        read.append(timings.prompt_tokens - before >= len(PROMPT) - 1)
    assert read == [True, False, True]


@pytest.mark.parametrize(
    ("params", "length"),
    [({"n_seq_max": 1}, 3), ({"n_seq_max": 4}, 30), ({"n_seq_max": 8, "n_ctx": 256}, 30)],
    ids=["one slot", "no free slot", "no room"],
)
def test_a_short_request_does_not_wait_for_a_request_of_many_prompts(model, params, length):
    loop = opened(model, **{"n_ctx": 1024} | params)
    prompts = [tiny.TOKENS[at : at + 60] for at in range(12)]
    many = [loop.job(*asking(loop, prompt, length)) for prompt in prompts]
    short = loop.job(*asking(loop, tiny.TOKENS[200:260], 1))
    loop.submit(*many)
    loop.step()
    loop.submit(short)
    for _ in range(4):
        loop.step()
    assert short.reply.finish_reason == "token limit"
    while loop.step():
        pass
    alone = opened(model, n_ctx=1024)
    assert [job.reply.tokens for job in many] == [run(alone, prompt, length).tokens for prompt in prompts]


def test_a_request_of_many_prompts_is_not_starved_by_new_ones(model):
    loop = opened(model, n_ctx=256, n_seq_max=1)
    many = [loop.job(*asking(loop, [5 + at], 1)) for at in range(3)]
    loop.submit(*many)
    for _ in range(12):
        loop.submit(loop.job(*asking(loop, [9], 1)))
        loop.step()
    assert all(job.reply.finish_reason for job in many)


def test_equal_requests_share_the_slots_without_trading_them(model, monkeypatch):
    preempted, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda self, job: (preempted.append(job), preempt(self, job)))
    loop = opened(model, n_ctx=1024, n_seq_max=5)
    groups = [[loop.job(*asking(loop, [first + at], 50)) for at in range(8)] for first in (10, 30)]
    for jobs in groups:
        loop.submit(*jobs)
        for _ in range(10):
            loop.step()
    assert [sum(job in loop.scheduler.running for job in jobs) for jobs in groups] == [3, 2]
    assert len(preempted) == 2


def test_a_prompts_logits_come_a_few_rows_at_a_time_with_the_same_bits(model, monkeypatch):
    monkeypatch.setattr(outputs, "_BLOCK_BYTES", 7 * 4 * tiny.N_VOCAB)
    sizes, call, rows = [], Head.__call__, []
    monkeypatch.setattr(Head, "__call__", lambda self, states: (sizes.append(len(states)), call(self, states))[1])
    run(opened(model, n_ctx=256), PROMPT, 1, on_logits=lambda _, logits: rows.append(logits))
    assert sizes == [7] * 21 + [3]
    np.testing.assert_array_equal(rows, engine.decode_all(engine.context(model, n_ctx=256), PROMPT))


def test_echoed_logprobs_of_a_large_vocabulary_take_little_memory(smol):
    loop = opened(smol, n_ctx=1024, n_seq_max=8)
    run(loop, [5, 6], 1, logprobs=1, prompt_logprobs=True)
    requests = [asking(loop, list(range(at, at + 64)), 0, logprobs=1, prompt_logprobs=True) for at in range(100, 108)]
    tracemalloc.start()
    try:
        replies = loop.run(requests)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [len(reply.prompt_logprobs) for reply in replies] == [63] * 8
    assert peak < 512 * len(loop.vocab) * 4 / 2


def test_other_work_between_the_steps_of_an_embedding_changes_nothing(model):
    ctx = engine.context(model, n_ctx=256, n_ubatch=32)
    expected = [embed(ctx, [tokens], Pooling.MEAN) for tokens in (PROMPT, PROMPT[7:50])]
    steps, abandoned = (pooling_steps(core_context(ctx), [PROMPT], Pooling.MEAN) for _ in range(2))
    next(abandoned)
    next(steps)
    abandoned.close()
    np.testing.assert_array_equal(embed(ctx, [PROMPT[7:50]], Pooling.MEAN), expected[1])
    np.testing.assert_array_equal(run_steps(steps), expected[0])


@pytest.mark.parametrize("offloads", [False, True])
def test_an_encoder_pauses_after_each_layer_of_a_long_text(tmp_path, offloads):
    model = engine.load(tiny_encoders.gguf(tmp_path), devices=[FakeDevice()] * offloads)
    text, other = [5 + at % 50 for at in range(100)], [7] * 40
    whole, ctx = (engine.context(model, n_ctx=0, embeddings=True, n_ubatch=size) for size in (128, 32))
    steps = pooling_steps(core_context(ctx), [text], Pooling.NONE)
    next(steps)
    np.testing.assert_array_equal(embed(ctx, [other]), embed(whole, [other]))
    np.testing.assert_array_equal(run_steps(steps), embed(whole, [text], Pooling.NONE))
