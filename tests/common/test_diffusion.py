"""Sampling by unmasking, against a plain loop over whole rows of logits, and through each front end."""

from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.common.generation import Engine, GenerationParams
from pyllama.common.generation.diffusion import schedule
from pyllama.common.generation.params import DiffusionParams, UnmaskingOrder
from pyllama.common.sampling import SamplingOptions
from pyllama.errors import ArgumentError, UnsupportedError
from tests.support import commands, embedders, engine
from tests.support.embedders import MASK, TOKENS
from tests.support.server import serving

PROMPT, EOS = TOKENS[:6], 2
SIZES = {"n_ctx": 64, "n_threads": 1, "n_threads_batch": 1}
ENDLESS = SamplingOptions(temp=0, ignore_eos=True)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diffusion")
    return cache(lambda name: embedders.gguf(folder, name))


def engine_of(path, **params):
    return Engine(core_context(engine.context(engine.load(path), **SIZES | params)))


def unmasked(path, prompt, blocks, *, shift, sureness=lambda p: p.max(), guidance=0):
    """Greedily, as the authors of LLaDA and Dream describe it. A block is the counts that its steps unmask."""
    ctx, reply, end = engine.context(engine.load(path), **SIZES), np.full(sum(map(sum, blocks)), MASK), 0
    for counts in blocks:
        end += sum(counts)
        for count in counts:
            logits, bare = (
                engine.decode_all(ctx, [*start, *reply.tolist()]) for start in (prompt, [MASK] * len(prompt))
            )
            logits = np.float64(bare + (guidance + 1) * (logits - bare))[len(prompt) - shift :][:end]
            logits[:, MASK] = -np.inf
            p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
            places = sorted(np.flatnonzero(reply[:end] == MASK), key=lambda at: -sureness(p[at]))[:count]
            reply[places] = p[places].argmax(-1)
    return reply.tolist()


def until_the_end(tokens):
    return tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens


def entropy(p):
    return -(p[p > 0] * np.log(p[p > 0])).sum()


@pytest.mark.parametrize(
    ("name", "options", "blocks", "rules"),
    [
        ("llada", {"length": 40}, [[1] * 32, [1] * 8], {"shift": 0}),
        ("llada", {"length": 10, "steps": 4, "block_length": 5}, [[3, 2], [3, 2]], {"shift": 0}),
        ("llada-moe", {"length": 8, "steps": 4, "cfg_scale": 2.0}, [[2] * 4], {"shift": 0, "guidance": 2}),
        ("dream", {"length": 12, "steps": 4}, [[2, 3, 3, 4]], {"shift": 1}),
        (
            "dream",
            {"length": 12, "steps": 4, "order": 1},
            [[2, 3, 3, 4]],
            {"shift": 1, "sureness": lambda p: -entropy(p)},
        ),
        (
            "rnd1",
            {"length": 12, "steps": 3, "order": 2, "eps": 0.4},
            [[2, 2, 8]],
            {"shift": 1, "sureness": lambda p: np.diff(np.sort(p))[-1]},
        ),
    ],
)
def test_a_reply_is_that_of_the_authors_loop(file_of, name, options, blocks, rules):
    [reply] = engine_of(file_of(name)).run([(PROMPT, GenerationParams(diffusion=DiffusionParams(**options)))])
    assert reply.tokens == until_the_end(unmasked(file_of(name), PROMPT, blocks, **rules))
    assert len(reply.tokens) > 4


@pytest.mark.parametrize("block_length", [0, 1, 7, 32, 1000])
@pytest.mark.parametrize(("length", "steps"), [(1, 1), (5, 1), (33, 33), (100, 7), (490, 256)])
def test_any_schedule_fills_each_block_before_the_next(length, steps, block_length):
    plan = schedule(length, steps, 1e-3, block_length)
    filled = dict(zip((end for end, _ in plan), np.cumsum([count for _, count in plan]), strict=True))
    assert min(count for _, count in plan) > 0
    assert list(filled) == list(filled.values())
    assert max(filled) == length


@pytest.mark.parametrize("options", [{"order": UnmaskingOrder.RANDOM}, {"order_temp": 5.0}])
def test_a_seed_fixes_the_order_whatever_runs_beside_it(file_of, options):
    def job(seed):
        sampling = SamplingOptions(seed=seed, temp=0, ignore_eos=True)
        return PROMPT, GenerationParams(sampling, diffusion=DiffusionParams(length=16, steps=4, **options))

    loop = engine_of(file_of("dream"), n_seq_max=2)
    first, other, again = (reply.tokens for reply in loop.run([job(1), job(2), job(1)]))
    assert first == again != other
    assert len(first) == 16
    assert MASK not in first


def test_a_reply_ends_at_its_end_token_its_limit_or_the_contexts_end(file_of):
    loop, steps = engine_of(file_of("llada")), []
    ending = SamplingOptions(temp=0, logit_bias={EOS: 100})
    watched = DiffusionParams(on_step=lambda step, *_: steps.append(step))
    requests = [GenerationParams(ending, diffusion=watched), GenerationParams(ENDLESS, max_tokens=5)]
    requests += [GenerationParams(ENDLESS, max_tokens=0), GenerationParams(ENDLESS)]
    found = [(len(reply.tokens), reply.finish_reason) for reply in loop.run((PROMPT, own) for own in requests)]
    assert found == [(1, "end of generation"), (5, "token limit"), (0, "token limit"), (58, "context full")]
    assert len(steps) <= 32  # no later block is begun


def test_the_flat_api_keeps_nothing_between_batches(file_of):
    ctx = engine.context(model := engine.load(file_of("dream")), **SIZES)
    expected = engine.decode_all(ctx, PROMPT)
    assert api.llama_decode(ctx, api.llama_batch_get_one(PROMPT)) == 0
    np.testing.assert_array_equal(api.llama_get_logits(ctx), expected[-1:])
    assert api.llama_model_is_diffusion(model)


def test_llama_the_command_line_and_the_server_all_unmask(file_of):
    path, messages = file_of("llada"), [{"role": "user", "content": "hello"}]
    with Llama(path, n_ctx=128, n_threads=1) as llama:
        tokens = until_the_end(unmasked(path, llama.tokenize("hello"), [[1] * 8], shift=0))
        text = llama.detokenize(tokens).decode(errors="replace")
        assert llama("hello", max_tokens=8, temperature=0)["choices"][0]["text"] == text
        answer = llama.create_chat_completion(messages, max_tokens=8, temperature=0)["choices"][0]["message"]["content"]
        with pytest.raises(UnsupportedError, match="llada, a diffusion model"):
            llama.eval(PROMPT)
    flags = ("-m", path, "-p", "hello", "-n", 8, "--temp", 0, "-t", 1)
    assert commands.output("llama-cli", *flags, "-no-cnv") == f"hello{text}\n"
    assert commands.output("llama-cli", *flags, "--diffusion-visual", "--diffusion-steps", 8) == f"{answer}\n"
    with serving("-m", path, "-t", 1) as server:
        assert server.post("/completion", prompt="hello", n_predict=8, temperature=0)["content"] == text
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=8, temperature=0)
        assert reply["choices"][0]["message"]["content"] == answer
        for fields in ({"grammar": 'root ::= "a"'}, {"n_probs": 2}):
            assert "diffusion model" in server.refusal("/completion", prompt="hello", **fields)["message"]


def test_what_cannot_be_done_is_refused_by_name(file_of, tiny_path, tmp_path):
    path = file_of("dream")
    assert "needs a diffusion model" in commands.refusal("llama-cli", "-m", tiny_path, "--diffusion-steps", 4)
    both = ("--diffusion-eps", 0.1, "--diffusion-block-length", 4)
    assert "not both" in commands.refusal("llama-cli", "-m", path, "-p", "a", *both)
    assert "cannot be measured" in commands.refusal("llama-bench", "-m", path)
    with pytest.raises(ArgumentError, match="eps"):
        DiffusionParams(eps=float("nan"))
    maskless = engine.rewrite(path, tmp_path / "maskless.gguf", {"tokenizer.ggml.mask_token_id": None})
    with pytest.raises(UnsupportedError, match="mask_token_id"):
        engine_of(maskless).job(PROMPT, GenerationParams())
