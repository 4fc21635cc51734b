import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import include_api as api
from pyllama.api.context import core_context
from pyllama.common.generation import Engine, GenerationParams
from pyllama.common.sampling import SamplingOptions
from pyllama.core.memory.pages import common_length
from pyllama.core.sampling.base import Sampler
from pyllama.errors import ContextFullError
from tests.support import engine, tiny


class Forced(Sampler):
    name = "forced"

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def apply(self, candidates):
        candidates.selected = next(self.tokens)


def opened(model, **params):
    return Engine(core_context(engine.context(model, **params)))


def asking(loop, prompt, *limits, sampler=None, **more):
    more |= dict(zip(("max_tokens", "stops", "stop_rule", "n_keep"), limits, strict=False))
    sampling = SamplingOptions(seed=len(prompt), ignore_eos=True)
    return prompt, GenerationParams(sampling, wrap_sampler=sampler and (lambda _: sampler), **more)


def run(loop, prompt, *limits, **more):
    job = loop.job(*asking(loop, prompt, *limits, **more))
    assert "".join(chunk.text for chunk in loop.stream(job)) == job.reply.text
    return job.reply


@pytest.mark.parametrize("count", [1, 2, 3, 99])
def test_a_reply_cut_inside_a_character_streams_as_it_reads(smol, count):
    vocab = smol._target.vocab
    tokens = [*vocab.tokenize("🦙歪é", False, False), vocab.eos]
    reply = run(opened(smol), [5], count, sampler=Forced(tokens))
    assert reply.text == vocab.detokenize(tokens[:count], False, False).decode(errors="replace")
    assert reply.finish_reason == ("token limit" if count < 99 else "end of generation")


@pytest.mark.parametrize(("stop", "text"), [("o th", "one tw"), ("three!", "one two three"), ("tw", "one ")])
def test_stop_strings_cut_across_tokens(smol, stop, text):
    vocab = smol._target.vocab
    forced = Forced([*vocab.tokenize("one two three", False, False), vocab.eos])
    reply = run(opened(smol), [5], -1, [stop], sampler=forced)
    assert (reply.text, reply.stop) == (text, None if stop == "three!" else stop)


@pytest.mark.parametrize(("count", "replied"), [(127, 2), (128, 1)])
def test_a_reply_ends_where_the_context_does(tiny_model, count, replied):
    reply = run(opened(tiny_model, n_ctx=128), [5] * count)
    assert (len(reply.tokens), reply.finish_reason) == (replied, "context full")


@pytest.mark.parametrize("count", [129, 500])
def test_a_prompt_that_is_too_long_is_refused_with_both_counts(tiny_model, count):
    with pytest.raises(ContextFullError, match=f"{count} tokens, but the context holds 128"):
        run(opened(tiny_model, n_ctx=128), [5] * count)


def test_a_cached_prefix_is_not_read_again_and_changes_nothing(tiny_model):
    used, prompt = opened(tiny_model, n_batch=16), tiny.TOKENS[:90]
    run(used, prompt, 10)
    for following, read in ((prompt, 1), (prompt[:70] + [4] * 9, 9), (prompt[:30], 1)):
        reply = run(used, following, 10)
        assert (len(following) - reply.cached_tokens, reply.tokens) == (
            read,
            run(opened(tiny_model), following, 10).tokens,
        )


@pytest.mark.parametrize("seed", range(4))
def test_crowded_jobs_give_what_each_gives_alone(tiny_model, seed):
    rng = random.Random(seed)
    loop, alone = opened(tiny_model, n_ctx=200, n_seq_max=3, n_ubatch=32), opened(tiny_model)
    asked = [
        (tiny.TOKENS[: rng.choice([0, 70, 90])] + rng.choices(range(3, 60), k=rng.randint(1, 30)), rng.randint(1, 70))
        for _ in range(9)
    ]
    replies = loop.run([asking(loop, prompt, count) for prompt, count in asked])
    assert [reply.tokens for reply in replies] == [run(alone, prompt, count).tokens for prompt, count in asked]


def test_jobs_with_one_long_prefix_read_it_once(tiny_model):
    loop = opened(tiny_model, n_seq_max=4)
    replies = loop.run([asking(loop, [*tiny.TOKENS[:90], last], 2) for last in (3, 4, 5)])
    assert [reply.cached_tokens for reply in replies] == [0, 90, 90]


def test_a_stream_of_short_prompts_does_not_keep_a_long_one_waiting(tiny_model):
    loop = opened(tiny_model, n_seq_max=2, n_ubatch=16)
    loop.submit(long := loop.job(*asking(loop, tiny.TOKENS[:160], 1)))
    for token in range(3, 25):
        loop.run([asking(loop, [token] * 16, 1)])
    assert long.reply.finish_reason == "token limit"


def test_an_empty_prompt_blames_a_missing_bos_only_if_there_is_none(tiny_model):
    with pytest.raises(api.ArgumentError, match=r"the prompt is empty$"):
        run(opened(tiny_model), [])


def test_two_conversations_both_stay_cached(tiny_model):
    loop, chats = opened(tiny_model, n_seq_max=2), ([3, *tiny.TOKENS[:80]], [4, *tiny.TOKENS[:80]])
    assert [run(loop, chat, 3).cached_tokens for chat in chats * 2] == [0, 0, 80, 80]


@pytest.mark.parametrize("sequences", [1, 2])
def test_a_stream_that_is_left_waiting_holds_up_nothing_and_goes_on_later(tiny_model, sequences):
    loop = opened(tiny_model, n_ctx=100, n_seq_max=sequences)
    job = loop.job(*asking(loop, tiny.TOKENS[:50], 40))
    chunks = loop.stream(job)
    next(chunks)
    made = len(job.reply.tokens)
    assert (len(run(loop, [7] * 60, 30).tokens), len(job.reply.tokens)) == (30, made)
    list(chunks)
    assert job.reply.tokens == run(opened(tiny_model), tiny.TOKENS[:50], 40).tokens


def test_threads_share_an_engine(tiny_model):
    loop, prompts = opened(tiny_model, n_seq_max=2), [tiny.TOKENS[:count] for count in range(5, 11)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda prompt: run(loop, prompt, 20).tokens, prompts))
    assert together == [run(loop, prompt, 20).tokens for prompt in prompts]


def test_a_cancelled_job_stops_within_a_micro_batch_of_its_prompt(tiny_model):
    loop, seen = opened(tiny_model, n_ubatch=16), []

    def on_logits(position, _):
        seen.append(position)
        loop.cancel_all()

    reply = run(loop, tiny.TOKENS[:90], 5, on_logits=on_logits)
    assert (reply.finish_reason, reply.tokens, seen) == ("cancelled", [], list(range(16)))
    assert run(loop, tiny.TOKENS[:90], 5).cached_tokens == 16


def test_a_sampler_that_fails_ends_only_its_job(tiny_model):
    loop = opened(tiny_model, n_seq_max=2)
    bad, good = loop.job(*asking(loop, [5], 9, sampler=Forced([7, -5]))), loop.job(*asking(loop, [6], 9))
    loop.submit(bad)
    loop.finish([good])
    assert (bad.reply.finish_reason, len(good.reply.tokens)) == ("failed", 9)
    assert "picked no token" in str(bad.reply.error)


def test_logprobs_are_those_of_the_logits_even_with_a_cached_prompt(tiny_model):
    loop, prompt = opened(tiny_model), tiny.TOKENS[:80]
    run(loop, prompt, 1)
    reply = run(loop, prompt, 5, logprobs=3, prompt_logprobs=True)
    tokens = prompt + reply.tokens
    expected = engine.log_softmax(engine.decode_all(engine.context(tiny_model), tokens[:-1]))
    for logprobs, token, row in zip(reply.prompt_logprobs + reply.logprobs, tokens[1:], expected, strict=True):
        assert (logprobs.token, logprobs.logprob) == (token, pytest.approx(row[token], abs=1e-5))
        assert [other for other, _ in logprobs.top] == np.argsort(-row)[:3].tolist()


def test_a_wrong_token_is_refused_before_it_can_fail_a_batch(tiny_model):
    with pytest.raises(api.ArgumentError, match="no token 99999"):
        run(opened(tiny_model), [5, 99999])


@given(st.lists(st.integers(0, 2)), st.sampled_from([[], [3], [3, 5]]), st.sampled_from([[], [4], [4, 5, 5]]))
def test_the_common_length_is_that_of_the_shared_start(start, one, other):
    assert common_length(start + one, start + other) == len(start)
