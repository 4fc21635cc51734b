import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.api.context import core_context
from pyllama.common.generation import Engine, GenerationParams
from pyllama.common.prompt_cache import PromptCache
from pyllama.errors import StateError
from tests.support import engine, tiny

PROMPT = tiny.TOKENS[:20]
prompts = st.builds(
    lambda shared, own: PROMPT[:shared] + own, st.integers(1, len(PROMPT)), st.lists(st.integers(3, 99), max_size=3)
)


def run(model, prompt, path=None, saves="nothing"):
    """As llama-cli does, in a new context. The result is the reply's tokens, and how much was not read again."""
    ctx = engine.context(model, n_ctx=32)
    runner = Engine(core_context(ctx))
    cache = path and PromptCache(path, saves, runner)
    reading = cache and cache.keep_prompt(prompt)
    [reply] = runner.run([(prompt, GenerationParams(max_tokens=3))])
    if cache:
        cache.keep_reply(prompt + reply.tokens)
    return reply.tokens, (reading or reply).cached_tokens


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "cache.bin"
    run(tiny_model, PROMPT, path, "the first prompt")
    assert run(tiny_model, PROMPT, path)[1] == len(PROMPT) - 1
    return path


@settings(max_examples=15)
@given(st.lists(st.tuples(prompts, st.sampled_from(["nothing", "the first prompt", "everything"])), max_size=3))
def test_any_series_of_runs_gives_cold_runs_replies(tiny_model, saved, runs):
    (path := saved.with_name("series.bin")).write_bytes(saved.read_bytes())
    for prompt, saves in runs:
        assert run(tiny_model, prompt, path, saves)[0] == run(tiny_model, prompt)[0]


@settings(max_examples=60)
@given(st.data())
def test_a_file_with_any_damage_is_refused_and_kept(tiny_model, saved, data):
    whole = saved.read_bytes()
    at = data.draw(st.integers(1, 400) | st.integers(1, len(whole) - 1))
    changed = bytes([whole[at] ^ data.draw(st.integers(1, 255))])
    damaged = whole[:at] + data.draw(st.sampled_from([b"", whole[at + 1 :], changed + whole[at + 1 :]]))
    (path := saved.with_name("damaged.bin")).write_bytes(damaged)
    with pytest.raises(StateError, match=r"damaged\.bin"):
        run(tiny_model, PROMPT, path, "everything")
    assert path.read_bytes() == damaged
