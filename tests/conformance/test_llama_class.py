"""The Llama class beside llama-cpp-python's."""

import inspect

import llama_cpp
import numpy as np
import pytest

import pyllama
from tests.support.probes import SMOL

CHAT = [{"role": "user", "content": "Name three colours."}]
TOOL = {
    "type": "function",
    "function": {"name": "f", "parameters": {"type": "object", "properties": {"n": {"const": 1}}}},
}
METHODS = """__init__ __call__ create_completion create_chat_completion create_embedding embed tokenize detokenize eval
    generate sample reset save_state load_state from_pretrained close"""
CALLS = {
    "greedy": lambda llm: llm("The capital of France is", temperature=0, max_tokens=12),
    # With top-p and min-p off a candidate is never alone, where llama-cpp-python takes a draw and build 9222 none.
    "seeded": lambda llm: llm("Once upon a time", seed=5, max_tokens=12, repeat_penalty=1.3, top_p=1, min_p=0),
    "stop": lambda llm: llm("1, 2, 3,", temperature=0, stop=[", 6"], echo=True),
    "logprobs": lambda llm: llm("The capital of France is", temperature=0, max_tokens=3, logprobs=2),
    "streamed": lambda llm: list(llm("The capital of France is", temperature=0, max_tokens=4, stream=True)),
    "chat": lambda llm: llm.create_chat_completion(CHAT, temperature=0, max_tokens=9),
    "streamed chat": lambda llm: list(llm.create_chat_completion(CHAT, temperature=0, max_tokens=4, stream=True)),
    "tokens": lambda llm: [llm.tokenize(b"a<|im_end|>"), llm.tokenize(b"a<|im_end|>", special=True), llm.token_nl()],
    "text": lambda llm: [llm.detokenize([1, 504, 2]), llm.detokenize([1, 504, 2], special=True), llm.n_vocab()],
    "generate": lambda llm: [token for token, _ in zip(llm.generate([504, 3575], temp=0), range(6), strict=False)],
}


@pytest.fixture(scope="module")
def both(from_hub):
    path = str(from_hub(f"{SMOL}:F16"))
    return [module.Llama(path, logits_all=True, verbose=False) for module in (pyllama, llama_cpp)]


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs.keys() - {"id", "created"}:
            assert_alike(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=0.02) if isinstance(theirs, float | np.floating) else theirs)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_same_result(both, name):
    assert_alike(*map(CALLS[name], both))


def test_a_forced_tool_call_has_the_same_fields(both):
    ours, theirs = (llm.create_chat_completion(CHAT, tools=[TOOL], tool_choice=TOOL)["choices"][0] for llm in both)
    assert (ours.keys(), ours["message"].keys()) == (theirs.keys(), theirs["message"].keys())
    assert ours["message"]["tool_calls"][0].keys() == theirs["message"]["tool_calls"][0].keys()


@pytest.mark.parametrize("name", METHODS.split())
def test_a_method_takes_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(module.Llama, name)).parameters for module in (pyllama, llama_cpp))
    positional = [key for key, one in theirs.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    for key in theirs.keys() - {"kwargs", "filename"}:
        is_unset = key == "stop" or key.startswith("yarn")  # ours are None, and the model's own
        assert ours[key].default == theirs[key].default or is_unset, key
