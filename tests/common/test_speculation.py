import random
from dataclasses import replace

import numpy as np
import pytest

import include_api as api
from pyllama import Llama, LlamaPromptLookupDecoding
from pyllama.api.context import core_context
from pyllama.api.model import core_model
from pyllama.common.generation import Engine, GenerationParams, Speculation, ngram_lookup
from pyllama.common.generation.speculative.cost_model import CostModel, DraftSource
from pyllama.common.generation.speculative.draft_tokens import DraftToken
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar import Constraint
from pyllama.ggml import GgmlType
from pyllama.runtime.context import draft_params, open_context
from tests.support import commands, engine, tiny

SAMPLING = [{"temp": 0}, {"temp": 0.3}, {"temp": 0.2, "mirostat": 2}, {"temp": 0, "penalty_repeat": 1.2}]


@pytest.fixture(scope="module")
def rough_path(tmp_path_factory):
    """The tiny model in fewer bits, so that it often agrees."""
    return engine.tiny_gguf(tmp_path_factory.mktemp("rough"), type=GgmlType.Q4_0)


@pytest.fixture
def priced(monkeypatch):
    """Costs that do not depend on the clock: 1 for a batch, more for each token, and little for the draft model."""

    def price(each=0.02):
        monkeypatch.setattr(CostModel, "of", lambda self, size: 1 + each * (size - 1) if self in batches else 0.01)

    batches, make = [], Engine.__init__

    def opening(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        batches.append(self._speculator.costs)

    monkeypatch.setattr(Engine, "__init__", opening)
    price()
    return price


def opened(model, draft=None, lookup=None, n_max=16, **given):
    params = api.llama_context_params(**given)
    draft = draft and open_context(core_model(engine.load(draft)), draft_params(params))
    return Engine(core_context(api.llama_init_from_model(model, params)), Speculation(n_max, lookup, draft))


def asking(loop, prompt, limits, **options):
    return prompt, replace(limits, sampling=SamplingOptions(seed=len(prompt), ignore_eos=True, **options), logprobs=2)


def essence(reply):
    return reply.tokens, reply.text, reply.logprobs, reply.finish_reason


@pytest.mark.parametrize("kind", ["draft", "lookup", "both"])
@pytest.mark.parametrize("seed", range(3))
def test_speculation_changes_no_token_however_crowded(tiny_model, rough_path, priced, kind, seed):
    rng, sizes = random.Random(seed), {"n_ctx": 160, "n_seq_max": 3, "n_ubatch": 32}
    loop = opened(tiny_model, kind != "lookup" and rough_path, ngram_lookup if kind != "draft" else None, **sizes)
    plain = opened(tiny_model, n_max=0, **sizes)
    asked = [
        (
            tiny.TOKENS[: rng.choice([3, 70])] + rng.choices(range(3, 9), k=rng.randint(1, 30)),
            GenerationParams(max_tokens=rng.randint(1, 140), stops=rng.choice([(), ["e"]])),
            rng.choice(SAMPLING),
        )
        for _ in range(8)
    ]
    replies, expected = (
        each.run([asking(each, p, limits, **options) for p, limits, options in asked]) for each in (loop, plain)
    )
    assert list(map(essence, replies)) == list(map(essence, expected))
    assert 0 < sum(reply.accepted for reply in replies) < sum(reply.drafted for reply in replies)


def test_speculation_changes_no_token_across_a_context_shift(tiny_model, rough_path, priced):
    loops = opened(tiny_model, rough_path, n_ctx=64), opened(tiny_model, n_ctx=64)
    reply, expected = (
        loop.run([asking(loop, tiny.TOKENS[:20], GenerationParams(max_tokens=200, n_keep=4), temp=0)])[0]
        for loop in loops
    )
    assert (essence(reply), reply.was_shifted, reply.accepted > 20) == (essence(expected), True, True)


def test_a_draft_model_that_is_the_model_is_always_right(tiny_model, tiny_path, priced):
    loop = opened(tiny_model, tiny_path, n_max=4)
    [reply] = loop.run([asking(loop, tiny.TOKENS[:20], GenerationParams(max_tokens=101), temp=0)])
    assert 70 < reply.accepted == reply.drafted <= 80


@pytest.mark.parametrize(
    ("is_right", "each", "drafted"), [(True, 0.02, range(85, 100)), (False, 0.3, range(12)), (True, 1.1, [0])]
)
def test_draft_tokens_are_verified_only_while_they_pay(tiny_model, priced, is_right, each, drafted):
    plain, prompt = opened(tiny_model), tiny.TOKENS[:9]
    truth = prompt + plain.run([asking(plain, prompt, GenerationParams(max_tokens=100), temp=0)])[0].tokens
    priced(each)

    def lookup(tokens, n_max):
        return [
            DraftToken(token if is_right else token ^ 1, DraftSource("test", 0.6))
            for token in truth[len(tokens) :][:n_max]
        ]

    loop = opened(tiny_model, lookup=lookup)
    assert loop.run([asking(loop, prompt, GenerationParams(max_tokens=100), temp=0)])[0].drafted in drafted


def test_forced_text_is_drafted_and_stays_the_models_own_spelling(smol, priced):
    rule = Constraint.gbnf(
        'root ::= "The quick brown fox jumps over the lazy dog, " ("twice" | "once") ", and then sleeps."'
    )

    def run(n_max):
        loop = opened(smol, n_max=n_max)
        return loop.run([([504], GenerationParams(SamplingOptions(temp=0), constraint=rule, logprobs=2))])[0]

    drafted, plain = run(16), run(0)
    assert (essence(drafted), drafted.accepted >= 5, plain.drafted) == (essence(plain), True, 0)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [4, 9, 2]),  # the longest match, and not the latest
        ([1, 2, 7, 8, 9, 1, 2, 4, 5, 6, 1, 2], [4, 5, 6]),
        ([0xD800, 0xDC00, 7, 0xD800, 0xDC00], [7, 0xD800, 0xDC00]),
        ([5, 5, 5], [5, 5, 5]),
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
)
def test_ngram_lookup(tokens, expected):
    assert [drafted.token for drafted in ngram_lookup(tokens, 3)] == expected


def test_a_cost_is_its_least_sample_and_is_forgotten_in_time():
    costs = CostModel()
    for size, seconds in ((1, 1.0), (1, 9.0), (4, 60.0), (4, 50.0)):
        costs.note(size, seconds)
    assert (costs.of(1), costs.of(4)) == (1, 50)
    for _ in range(300):
        costs.note(1, 1.0)
    assert costs.of(4) < 4


def test_a_draft_model_that_was_once_slow_is_tried_again(tiny_model, tiny_path):
    loop = opened(tiny_model, tiny_path)
    for _ in range(2):
        loop._speculator._draft_costs.note(1, 1000.0)
    first, later = (
        loop.run([asking(loop, [5], GenerationParams(max_tokens=count), temp=0)])[0] for count in (200, 100)
    )
    assert (first.drafted, (loop._speculator._draft_costs.of(1) or 0) < 1000, len(later.tokens)) == (0, True, 100)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, smol_path):
    with pytest.raises(api.ArgumentError, match="another vocabulary"):
        opened(tiny_model, smol_path)


def test_llama_takes_each_kind_of_draft_model(tiny_path, rough_path, priced):
    def text(draft_model):
        with Llama(tiny_path, draft_model=draft_model) as llama:
            return llama("a b a b", max_tokens=40, temperature=0)["choices"][0]["text"]

    seen = []
    drafters = (
        rough_path,
        Llama(rough_path),
        LlamaPromptLookupDecoding(),
        lambda ids: seen.append(ids) or np.array([7]),
    )
    assert {text(drafter) for drafter in drafters} == {text(None)}
    assert seen


def test_llama_cli_drafts_and_prints_the_same(smol_path):
    flags = (
        "-m",
        smol_path,
        "-no-cnv",
        "-p",
        "one two three four five six; " * 4,
        "-n",
        48,
        "--temp",
        0,
        "--show-timings",
    )
    plain, drafted = commands.run("llama-cli", *flags), commands.run("llama-cli", *flags, "--spec-type", "ngram-simple")
    assert (drafted.stdout, b"Drafts accepted" in drafted.stderr, b"Drafts" in plain.stderr) == (
        plain.stdout,
        True,
        False,
    )
