"""Logits that stay on their device. This one computes with the CPU's bits, so the CPU says what to expect."""

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.api.model import core_model, model_handle
from pyllama.backends.cpu import CpuBackend
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.common.generation.speculative.cost_model import CostModel
from pyllama.common.generation.speculative.draft_model import DraftModel
from pyllama.common.sampling import SamplingOptions
from pyllama.core.batch import BatchRequest
from pyllama.errors import ArgumentError, ComputeError, OutOfMemoryError, UnsupportedError
from pyllama.ggml import BackendScheduler, GgmlType, GgufFile, Graph, ReferenceBackend, constant, placeholder
from pyllama.ggml.extent import varying
from pyllama.ggml.ops.candidate_ops import TopCandidates, top_candidates
from pyllama.ggml.varying import compile_varying
from pyllama.runtime.model import open_model
from pyllama.runtime.offload import budget_of
from tests.support import engine
from tests.support import top_candidates as cases
from tests.support.fake_device import FakeBackend, FakeDevice, FakeProgram, install
from tests.support.sampler_cases import DIST, chain_of

ROW, TOP = 4 * cases.N_VOCAB, 8 * 128  # bytes
PROMPT, USUAL = [*range(300, 320)], [("penalties", 64, 1.2, 0.0, 0.0), ("top_k", 40), ("temp", 2.0), DIST]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return cases.write_model(tmp_path_factory.mktemp("wide"))


@pytest.fixture
def card(monkeypatch):
    return install(monkeypatch, FakeDevice("A"))[0]


@pytest.fixture
def models(path, card):
    """On the card, and on the CPU."""
    return engine.load(path, n_gpu_layers=99), engine.load(path, devices=[])


def downloaded(card):
    """The bytes since the last call."""
    return card.counts.pop("returned", 0) + card.counts.pop("read", 0)


def generate(ctx, steps, count):
    chain, tokens, picked = chain_of(steps), PROMPT, []
    for _ in range(count):
        assert api.llama_decode(ctx, api.llama_batch_get_one(tokens)) == 0
        picked += (tokens := [api.llama_sampler_sample(chain, ctx, -1)])
    return picked


@pytest.mark.parametrize("backend", [ReferenceBackend, lambda: CpuBackend(2)], ids=["reference", "CPU"])
@pytest.mark.parametrize(("width", "k"), cases.SHAPES)
def test_the_op_sorts_as_python_does(backend, width, k):
    cases.check(backend(), cases.hard_rows(width), k)


def test_more_rows_than_the_logits_have_are_refused_at_any_count():
    backend, logits = CpuBackend(1), placeholder((varying("tokens", 4), 9))
    node = top_candidates(logits, backend.zeros((4, 9), GgmlType.F32), varying("stored", 4), 2)
    with pytest.raises(ArgumentError, match="top_candidates needs 3 rows"):
        compile_varying(backend, Graph([node])).at({"tokens": 2, "stored": 3})


def test_the_store_is_never_copied_to_another_backend(card, monkeypatch):
    monkeypatch.setattr(FakeBackend, "supports", lambda _, node: False)
    own = card.backend()
    graph = Graph([top_candidates(placeholder((1, 9)), own.zeros((1, 9), GgmlType.F32), 1, 2)])
    with pytest.raises(UnsupportedError, match="no backend can compute TopCandidates"):
        BackendScheduler([own, CpuBackend(1)]).compile(graph)


@pytest.mark.parametrize("n_ubatch", [4, 512])
def test_a_context_takes_no_more_of_the_card_than_was_expected(path, card, n_ubatch):
    params = api.llama_context_params(n_ctx=512, n_ubatch=n_ubatch, n_seq_max=4)
    model = model_handle(open_model(path, api.llama_model_params(n_gpu_layers=99), budget_of(params)))
    ctx = api.llama_init_from_model(model, params)
    before = card.used
    api.llama_decode(ctx, engine.batch_of((300, 0, [sequence], True) for sequence in range(4)))
    assert min(n_ubatch, 64) * ROW < card.used - before <= core_model(model).placement.scratch[card]


@pytest.mark.parametrize("steps", [USUAL, [("greedy",)]], ids=["top-k", "greedy"])
def test_a_token_brings_back_only_its_top_candidates(models, card, steps):
    own, cpu = (generate(engine.context(model), steps, 30) for model in models)
    assert own == cpu
    assert downloaded(card) == 30 * TOP


def test_so_does_one_of_a_model_that_is_partly_on_the_cpu(path, models, card):
    assert generate(engine.context(engine.load(path, n_gpu_layers=1)), USUAL, 9) == generate(
        engine.context(models[1]), USUAL, 9
    )
    assert downloaded(card) == 9 * TOP


def test_a_device_without_the_op_gives_whole_rows(models, card, monkeypatch):
    monkeypatch.setattr(FakeBackend, "supports", lambda _, node: not isinstance(node.op, TopCandidates))
    own, cpu = (generate(engine.context(model), USUAL, 5) for model in models)
    assert (own, downloaded(card)) == (cpu, 5 * ROW)


def test_candidates_are_given_up_while_whole_rows_are_read_and_are_tried_again_later(models, card):
    own, cpu = map(engine.context, models)
    assert generate(own, [DIST], 40) == generate(cpu, [DIST], 40)
    assert downloaded(card) == 40 * ROW + 2 * TOP
    assert generate(own, USUAL, 40) == generate(cpu, USUAL, 40)
    assert downloaded(card) == 26 * ROW + 14 * TOP


def test_a_prompt_that_is_scored_gets_no_candidates(models, card):
    own, cpu = (engine.decode_all(engine.context(model, n_seq_max=4), PROMPT) for model in models)
    np.testing.assert_array_equal(own, cpu)
    assert downloaded(card) == len(PROMPT) * ROW


def test_rows_outlast_other_programs_later_micro_batches_and_their_context(models, card):
    def logits(model):
        ctx = engine.context(model, n_ubatch=4)
        api.llama_decode(ctx, engine.batch_of((token, at, [0], at % 3 != 1) for at, token in enumerate(PROMPT)))
        api.llama_state_seq_set_data(ctx, api.llama_state_seq_get_data(ctx, 0), 0)
        core_context(ctx).hidden_states(BatchRequest(PROMPT), (1,))
        last, every = api.llama_get_logits_ith(ctx, -1), api.llama_get_logits(ctx)
        engine.decode_all(ctx, PROMPT[:3])
        api.llama_free(ctx)
        assert not last.flags.writeable
        return np.vstack([every, last])

    np.testing.assert_array_equal(*map(logits, models))


def test_a_refused_batch_leaves_the_last_logits(models):
    def logits(model):
        api.llama_decode(ctx := engine.context(model, n_ctx=30), api.llama_batch_get_one(PROMPT))
        assert api.llama_decode(ctx, api.llama_batch_get_one(PROMPT)) == 1
        with pytest.raises(ArgumentError):
            api.llama_decode(ctx, api.llama_batch_get_one([cases.N_VOCAB]))
        return api.llama_get_logits_ith(ctx, -1)

    np.testing.assert_array_equal(*map(logits, models))


def test_one_nan_among_the_logits_fails_the_decode(path, card, tmp_path):
    head = GgufFile(path).tensors["output.weight"].numpy().copy()
    head[1234, 0] = np.nan
    model = engine.load(engine.rewrite(path, tmp_path / "nan.gguf", tensors={"output.weight": constant(head)}))
    with pytest.raises(ComputeError, match="the logits are NaN or infinite"):
        api.llama_decode(engine.context(model), api.llama_batch_get_one(PROMPT))
    assert downloaded(card) == TOP


@pytest.mark.parametrize(("steps", "nbytes"), [(USUAL, TOP), ([("greedy",)], TOP + ROW)], ids=["top-k", "greedy"])
def test_an_attached_sampler_shows_the_same_candidates(models, card, steps, nbytes):
    def shown(model):
        api.llama_set_sampler(ctx := engine.context(model), 0, chain_of(steps))
        api.llama_decode(ctx, api.llama_batch_get_one(PROMPT))
        ids, logits = api.llama_get_sampled_candidates_ith(ctx, -1), api.llama_get_sampled_logits_ith(ctx, -1)
        return api.llama_get_sampled_token_ith(ctx, -1), ids.tolist(), logits.tolist()

    assert shown(models[0]) == shown(models[1])
    assert downloaded(card) == nbytes


def test_the_engine_downloads_only_the_rows_of_a_reply_with_logprobs(models, card):
    def replies(model):
        loop = Engine(core_context(engine.context(model, n_seq_max=3)))
        chains = [SamplingOptions(seed=seed, ignore_eos=True) for seed in range(3)]
        requests = [
            (PROMPT[at:], GenerationParams(chain, max_tokens=9, logprobs=None if at else 2))
            for at, chain in enumerate(chains)
        ]
        return [(reply.tokens, reply.logprobs) for reply in loop.run(requests)]

    assert replies(models[0]) == replies(models[1])
    assert downloaded(card) == 9 * (3 * TOP + ROW)


def test_a_draft_model_and_the_rows_that_check_it_need_only_candidates(models, card, monkeypatch):
    monkeypatch.setattr(CostModel, "of", lambda self, size: 1.0 if self is costs[-1] else 0.01)  # not by the clock
    costs = []

    def reply(model, speculation):
        loop = Engine(core_context(engine.context(model)), speculation)
        costs.append(loop._speculator.costs)
        return loop.run([(PROMPT, GenerationParams(SamplingOptions(temp=0, ignore_eos=True), max_tokens=30))])[0]

    drafted = reply(models[0], Speculation(draft=core_context(engine.context(models[0]))))
    assert drafted.tokens == reply(models[1], None).tokens
    assert drafted.accepted == drafted.drafted > 0
    assert card.counts["read"] == 0 == downloaded(card) % TOP


def test_drafts_keep_a_pass_on_a_device_within_the_rows_that_are_exact(models):
    on_card, on_cpu = (Engine(core_context(engine.context(model, n_ubatch=64))).slots for model in models)
    assert [on_card.max_draft_tokens(sequences) for sequences in (1, 3, 16, 20)] == [15, 13, 0, 44]
    assert on_cpu.max_draft_tokens(1) == 63


@pytest.mark.parametrize("n_replies", [3, 8, 15, 16])
def test_a_draft_model_drafts_no_more_than_a_pass_has_room_for(models, monkeypatch, n_replies):
    ctx, draft = (engine.context(models[0], n_seq_max=n_replies, n_ctx=1024, n_ubatch=64) for _ in range(2))
    loop, drafted, propose = Engine(core_context(ctx), Speculation(draft=core_context(draft))), [], DraftModel.draft
    monkeypatch.setattr(CostModel, "of", lambda self, size: 1.0 if self is loop._speculator.costs else 0.001)
    monkeypatch.setattr(DraftModel, "draft", lambda self, texts: drafted.extend(texts) or propose(self, texts))
    greedy = SamplingOptions(temp=0, ignore_eos=True)
    jobs = [loop.job([300 + at], GenerationParams(greedy)) for at in range(n_replies)]
    loop.submit(*jobs)
    for _ in range(6):
        loop.step()
    assert len(drafted) == sum(job.reply.drafted for job in jobs)
    assert bool(drafted) == (n_replies < 16)


def test_llama_generates_from_candidates_and_still_has_its_scores(path, card):
    def results(n_gpu_layers):
        llama = Llama(str(path), n_gpu_layers=n_gpu_layers, n_ctx=128, seed=1, verbose=False)
        tokens = [token for _, token in zip(range(9), llama.generate(PROMPT, repeat_penalty=1.1), strict=False)]
        assert downloaded(card) == (9 * TOP if n_gpu_layers else 0)
        llama.engine.run([(PROMPT[::-1], GenerationParams(SamplingOptions(seed=1), max_tokens=3))])
        return tokens, llama.scores[llama.n_tokens - 1].tolist(), llama(PROMPT, max_tokens=9)["choices"][0]["text"]

    assert results(0) == results(99)


def test_the_last_logits_outlive_a_batch_that_finds_no_memory(path, card):
    model = engine.load(path, n_gpu_layers=99)
    ctx, other = (engine.context(model, n_ctx=512) for _ in range(2))
    for own in (ctx, other):
        api.llama_decode(own, api.llama_batch_get_one([300, 301]))
    card.take(hog := FakeDevice("hog"), card.memory().free)
    with pytest.raises(OutOfMemoryError):
        api.llama_decode(ctx, api.llama_batch_get_one([300] * 400))
    del hog
    np.testing.assert_array_equal(api.llama_get_logits_ith(ctx, -1), api.llama_get_logits_ith(other, -1))


def test_a_batch_is_known_to_fit_only_if_one_with_as_many_tokens_and_outputs_did(path, card, monkeypatch):
    def batch(n_tokens, n_outputs):
        api.llama_memory_clear(api.llama_get_memory(ctx), False)
        return engine.batch_of((300, at, [0], at >= n_tokens - n_outputs) for at in range(n_tokens))

    def no_room(*_):
        raise OutOfMemoryError("no room")

    ctx = engine.context(engine.load(path, n_gpu_layers=99), n_ctx=512)
    for sizes in ((40, 40), (400, 1)):
        api.llama_decode(ctx, batch(*sizes))
    expected = api.llama_get_logits_ith(ctx, -1)
    monkeypatch.setattr(FakeProgram, "run", no_room)
    with pytest.raises(OutOfMemoryError):
        api.llama_decode(ctx, batch(400, 40))
    np.testing.assert_array_equal(api.llama_get_logits_ith(ctx, -1), expected)
    with pytest.raises(OutOfMemoryError):
        api.llama_decode(ctx, batch(300, 1))
    with pytest.raises(ArgumentError, match="no logits for index -1: the last decode did not finish"):
        api.llama_get_logits_ith(ctx, -1)


def test_a_card_with_no_room_to_keep_logits_gives_whole_rows(models, card):
    own, cpu = (engine.context(model, n_seq_max=32) for model in models)  # which would keep 512 rows
    card.take(card, card.memory().free - 500 * ROW)
    assert (generate(own, USUAL, 5), downloaded(card)) == (generate(cpu, USUAL, 5), 5 * ROW)
