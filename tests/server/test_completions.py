import numpy as np
import pytest

import include_api as api
from tests.support import engine
from tests.support.server import saying

TEXT = "The capital of France is Paris"


@pytest.fixture
def complete(smol_server):
    with smol_server.openai() as client:
        yield lambda prompt, **fields: client.completions.create(model="any", prompt=prompt, **fields)


def test_sixteen_tokens_are_the_default(complete):
    reply = complete("1, 2, 3,", temperature=0)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")
    assert reply.choices[0].text.startswith(" 4, 5, 6")


def test_an_echo_scores_every_token_as_the_library_does(smol_server, smol):
    vocab = api.llama_model_get_vocab(smol)
    tokens = api.llama_tokenize(vocab, TEXT, False, False)
    expected = engine.log_softmax(engine.decode_all(engine.context(smol), tokens))
    asked = {"prompt": [TEXT, tokens], "echo": True, "logprobs": 2, "max_tokens": 0}
    for choice in smol_server.post("/v1/completions", **asked)["choices"]:
        logprobs = choice["logprobs"]
        assert choice["text"] == "".join(logprobs["tokens"]) == TEXT
        assert [
            TEXT[at:].startswith(token) for at, token in zip(logprobs["text_offset"], logprobs["tokens"], strict=True)
        ] == [True] * 6
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
        np.testing.assert_allclose(logprobs["token_logprobs"][1:], expected[range(5), tokens[1:]], atol=1e-5)
        np.testing.assert_allclose(
            [max(top.values()) for top in logprobs["top_logprobs"][1:]], expected[:5].max(1), atol=1e-5
        )


def test_an_echo_has_an_entry_for_a_token_that_ends_the_text(smol_server):
    """A scorer asks for one token, and drops the last entry."""
    asked = {"prompt": [[504, 3575, 282]], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    [choice] = smol_server.post("/v1/completions", **asked)["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["token_logprobs"])) == ("stop", 4)


def test_prompts_and_choices_are_numbered_in_order_streamed_or_not(smol_server, complete):
    asked = {"prompt": ["One", "Two"], "n": 2, "seed": 3, "max_tokens": 4, "echo": True}
    whole, streamed = complete(**asked), [""] * 4
    for chunk in smol_server.events("/v1/completions", **asked):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert [choice.text for choice in whole.choices] == streamed
    assert [text[:3] for text in streamed] == ["One", "One", "Two", "Two"]
    assert whole.usage.prompt_tokens == 2


def test_part_of_a_character_is_spelled_as_bytes(complete):
    logprobs = complete("A", logprobs=0, extra_body={"grammar": saying("🦙")}).choices[0].logprobs
    assert "".join(token.removeprefix("bytes:") for token in logprobs.tokens) == r"\xf0\x9f\xa6\x99"
    assert logprobs.text_offset == [1] * len(logprobs.tokens)


def test_a_reply_that_fills_the_context_ends_with_length(tiny_server):
    reply = tiny_server.post("/v1/completions", prompt=[5] * 250, max_tokens=100, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 7)
