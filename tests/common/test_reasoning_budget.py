"""The reasoning budget, through each front end."""

import pytest

from pyllama import Llama, LlamaGrammar
from tests.support import commands
from tests.support.server import serving

# The model would think for ever, since "x" is favoured over the end tag.
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think></think> #}"
GRAMMAR, OPEN = 'root ::= "<think>" "x"* "</think>Hi"', 'root ::= "x"* "</think>Hi"'
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"grammar": GRAMMAR, "logit_bias": {"x": 100}}


@pytest.fixture(scope="module")
def llm(tiny_path):
    with Llama(tiny_path, n_ctx=128, n_threads=1, chat_format=TEMPLATE, reasoning_budget=3) as llm:
        yield llm


@pytest.fixture(scope="module")
def x(llm):
    return llm.tokenize("x", add_bos=False)[-1]


@pytest.fixture(scope="module")
def server(tiny_path):
    with serving("-m", tiny_path, "-c", 256, "-t", 1, "--chat-template", TEMPLATE, "--reasoning-budget", 3) as server:
        yield server


@pytest.mark.parametrize(("budget", "count"), [(None, 3), (0, 0), (5, 5)])
def test_llama(llm, x, budget, count):
    options = {"logit_bias": {x: 100}, "max_tokens": 60, "reasoning_budget": budget}

    def completed(prompt, grammar):
        return llm(prompt, grammar=LlamaGrammar.from_string(grammar), **options)["choices"][0]["text"]

    chat = llm.create_chat_completion(HELLO, grammar=LlamaGrammar.from_string(GRAMMAR), **options)
    message = chat["choices"][0]["message"]
    assert (message.get("reasoning_content", ""), message["content"]) == ("x" * count, "Hi")
    assert completed("<think>a</think>", GRAMMAR) == f"<think>{'x' * count}</think>Hi"
    assert completed("<think>Let me", OPEN) == f"{'x' * count}</think>Hi"


def test_a_reply_that_does_not_reason_or_has_no_budget_is_left_alone(llm, x):
    for prompt, budget in (("Hello", 0), ("<think>", -1)):
        assert llm(prompt, logit_bias={x: 100}, max_tokens=9, reasoning_budget=budget)["choices"][0]["text"] == "x" * 9


@pytest.mark.parametrize(
    "mode", [("-no-cnv", "--no-display-prompt"), ("--chat-template", TEMPLATE, "--reasoning-format", "none")]
)
def test_llama_cli(tiny_path, x, mode):
    flags = ("-p", "Hello", "-n", "60", "-l", f"{x}+100", "--grammar", GRAMMAR, "--reasoning-budget", "3")
    assert commands.output_here("llama-cli", "-m", tiny_path, *flags, *mode) == "<think>xxx</think>Hi\n"


@pytest.mark.parametrize(
    ("own", "count"), [({}, 3), ({"reasoning_budget_tokens": 5}, 5), ({"thinking_budget_tokens": 1}, 1)]
)
def test_every_generating_route(server, own, count):
    def post(path, **fields):
        return server.post(path, **ENDLESS, **own, **fields)

    thought, raw = "x" * count, f"<think>{'x' * count}</think>Hi"
    message = post("/v1/chat/completions", messages=HELLO, max_tokens=60)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (thought, "Hi")
    assert post("/v1/completions", prompt="Hello", max_tokens=60)["choices"][0]["text"] == raw
    assert post("/completion", prompt="Hello", n_predict=60, n_probs=2, post_sampling_probs=True)["content"] == raw
    output = post("/v1/responses", input="Hello", max_output_tokens=60)["output"]
    assert [item["content"][0]["text"] for item in output] == [thought, "Hi"]
    blocks = post("/v1/messages", messages=HELLO, max_tokens=60, thinking={"type": "adaptive"})["content"]
    assert (blocks[0]["thinking"], blocks[1]["text"]) == (thought, "Hi")
