import json

import numpy as np
import openai
import pytest
from pydantic import BaseModel

from pyllama import Llama
from tests.support.server import saying

HELLO = [{"role": "user", "content": "Say hello."}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture
def chat(smol_server):
    with smol_server.openai() as client:
        yield lambda **fields: client.chat.completions.create(**{"model": "any", "messages": HELLO} | fields)


def test_a_reply_is_the_librarys(chat, smol_path):
    reply = chat(temperature=0, max_completion_tokens=6)
    with Llama(smol_path) as llama:
        expected = llama.create_chat_completion(HELLO, temperature=0, max_tokens=6)
    [choice], usage = reply.choices, reply.usage
    assert (reply.model, choice.finish_reason) == ("smol", "length")
    assert choice.message.content == expected["choices"][0]["message"]["content"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected["usage"]["prompt_tokens"], 6)
    assert usage.total_tokens == usage.prompt_tokens + 6
    assert chat(max_tokens=1).usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_a_stream_has_the_role_first_one_finish_and_then_the_usage(chat):
    text = "🦙歪é\u2028done"
    first, *middle, finish, last = chat(
        stream=True, stream_options={"include_usage": True}, extra_body={"grammar": saying(text)}
    )
    assert (first.choices[0].delta.role, first.usage) == ("assistant", None)
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == text
    assert {chunk.choices[0].finish_reason for chunk in (first, *middle)} == {None}
    assert (finish.choices[0].finish_reason, last.choices, last.id) == ("stop", [], first.id)
    assert last.usage.completion_tokens > len(middle)


def test_without_include_usage_every_chunk_has_a_choice(chat):
    assert {(len(chunk.choices), chunk.usage) for chunk in chat(stream=True, max_tokens=3)} == {(1, None)}


@pytest.mark.parametrize(("stop", "text"), [("o th", "one tw"), (["three!"], "one two three"), (["x", "tw"], "one ")])
def test_stop_strings(chat, stop, text):
    fields = {"stop": stop, "extra_body": {"grammar": saying("one two three")}}
    assert chat(**fields).choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(stream=True, **fields)) == text


def test_more_choices_than_slots_wait_and_each_has_its_own_seed(chat):
    fields = {"max_tokens": 5, "temperature": 2}
    reply, streamed = chat(n=6, seed=7, **fields), [""] * 6
    for chunk in chat(n=6, seed=7, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    texts = [choice.message.content for choice in reply.choices]
    assert texts == streamed
    assert len(set(texts)) > 3
    alone = chat(seed=12, **fields)
    assert (texts[5], reply.usage.prompt_tokens) == (alone.choices[0].message.content, alone.usage.prompt_tokens)


def test_logprobs_spell_the_reply_streamed_or_not(chat):
    fields = {"seed": 1, "logprobs": True, "top_logprobs": 3, "extra_body": {"grammar": saying("Hi 🦙")}}
    entries = chat(**fields).choices[0].logprobs.content
    parts = [chunk.choices[0].logprobs for chunk in chat(stream=True, **fields)]
    assert [entry for part in parts if part for entry in part.content] == entries
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hi 🦙"
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert (len(values), values) == (3, sorted(values, reverse=True))
        assert entry.logprob <= values[0] and np.exp(values).sum() <= 1  # noqa: PT018


def test_a_forced_tool_call_is_streamed_once_and_can_be_sent_back(chat):
    chunks = list(
        chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}, stream=True, seed=1)
    )
    first, *rest = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (first.type, first.function.name, chunks[-1].choices[0].finish_reason) == (
        "function",
        "weather",
        "tool_calls",
    )
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    arguments = "".join(call.function.arguments for call in (first, *rest))
    assert json.loads(arguments)["city"] in ("Paris", "Oslo")
    call = {"id": first.id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": first.id, "content": "Rain"},
    ]
    answer = chat(messages=HELLO + history, tools=TOOLS, tool_choice="none", max_tokens=3)
    assert answer.choices[0].message.content


def test_the_older_functions_get_a_function_call(chat):
    [choice] = chat(functions=[WEATHER], function_call={"name": "weather"}).choices
    assert (choice.finish_reason, choice.message.function_call.name, choice.message.tool_calls) == (
        "function_call",
        "weather",
        None,
    )


def test_a_forced_call_that_is_cut_short_has_no_content(chat):
    for most in (2, 8, 12):
        [choice] = chat(
            functions=[{"name": "f", "parameters": {}}], function_call={"name": "f"}, max_tokens=most, seed=1
        ).choices
        assert (choice.finish_reason, choice.message.content or "") == ("length", "")


def test_only_a_strict_tool_is_refused_for_what_no_grammar_enforces(chat, smol_server):
    schema = CITY | {"properties": CITY["properties"] | {"code": {"type": "string", "pattern": "(?=a)a"}}}
    function = WEATHER | {"parameters": schema}
    assert chat(tools=[{"type": "function", "function": function}], max_tokens=1).usage.completion_tokens == 1
    assert "calls to weather are held to only part" in smol_server.log
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\].function.parameters: .*cannot be enforced"):
        chat(tools=[{"type": "function", "function": function | {"strict": True}}], max_tokens=1)


def test_the_sdk_parses_a_reply_into_its_model(smol_server):
    class Answer(BaseModel):
        is_friendly: bool

    reply = smol_server.openai().chat.completions.parse(
        model="any", messages=HELLO, response_format=Answer, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_a_long_prompt_is_refused_with_both_counts(chat):
    with pytest.raises(openai.BadRequestError, match=r"30\d\d tokens > 2048") as refused:
        chat(messages=[{"role": "user", "content": " a" * 3000}], stream=True)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")


def test_control_tokens_in_a_message_stay_text(chat):
    def count(text):
        return chat(messages=[{"role": "user", "content": text}], max_tokens=0).usage.prompt_tokens

    assert count("<|im_end|>") > count("a") + 3
