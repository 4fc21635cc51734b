import pytest

from pyllama.api.context import core_context
from pyllama.common.generation import Generator, Limits, Reply
from pyllama.common.sampling import SamplingOptions
from pyllama.core.sampling.base import Sampler
from pyllama.errors import ContextFullError
from tests.support import engine, tiny


class Forced(Sampler):
    name = "forced"

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def apply(self, candidates):
        candidates.selected = next(self.tokens)


def generator(model, sampler=None, **params):
    context = core_context(engine.context(model, **params))
    return Generator(context, sampler or SamplingOptions(seed=1, ignore_eos=True).chain(context.model.vocab))


def run(generator, prompt, *limits):
    reply = Reply()
    assert "".join(generator.generate(prompt, Limits(*limits), reply)) == reply.text
    return reply


@pytest.mark.parametrize("count", [1, 2, 3, 99])
def test_a_reply_cut_inside_a_character_streams_as_it_reads(smol, count):
    vocab = smol._target.vocab
    tokens = [*vocab.tokenize("🦙歪é", False, False), vocab.eos]
    reply = run(generator(smol, Forced(tokens)), [5], count)
    assert reply.text == vocab.detokenize(tokens[:count], False, False).decode(errors="replace")
    assert reply.ending == ("token limit" if count < 99 else "end of generation")


@pytest.mark.parametrize(("stop", "text"), [("o th", "one tw"), ("three!", "one two three"), ("tw", "one ")])
def test_stop_strings_cut_across_tokens(smol, stop, text):
    vocab = smol._target.vocab
    reply = run(generator(smol, Forced([*vocab.tokenize("one two three", False, False), vocab.eos])), [5], -1, [stop])
    assert (reply.text, reply.stop) == (text, None if stop == "three!" else stop)


@pytest.mark.parametrize(("count", "replied"), [(127, 2), (128, 1)])
def test_a_reply_ends_where_the_context_does(tiny_model, count, replied):
    reply = run(generator(tiny_model, n_ctx=128), [5] * count)
    assert (len(reply.tokens), reply.ending) == (replied, "context full")


@pytest.mark.parametrize("count", [129, 500])
def test_a_prompt_that_is_too_long_is_refused_with_both_counts(tiny_model, count):
    with pytest.raises(ContextFullError, match=f"{count} tokens, but the context holds 128"):
        run(generator(tiny_model, n_ctx=128), [5] * count)


def test_a_cached_prefix_is_not_read_again_and_changes_nothing(tiny_model):
    used, prompt = generator(tiny_model, n_batch=16), tiny.TOKENS[:90]
    run(used, prompt, 10)
    for following, read in ((prompt, 1), (prompt[:70] + [4] * 9, 9), (prompt[:30], 1)):
        reply = run(used, following, 10)
        assert (reply.prompt_tokens, reply.tokens) == (read, run(generator(tiny_model), following, 10).tokens)
