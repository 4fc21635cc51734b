import json
from itertools import groupby
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent
from pydantic import BaseModel

from tests.support import chats
from tests.support.sdk import (
    CITY_FIRST,
    CONTEXT,
    NO_THINKING,
    OSLO,
    SAMPLING,
    chat_tokens,
    conforming,
    named_events,
    reasoning_server,
)
from tests.support.server import saying

PATH = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
BASE = {"model": "any", "max_tokens": 200, "messages": HELLO}
FIND = {"name": "find", "description": "Finds", "input_schema": OSLO}
USE = {"type": "tool_use", "id": "t1", "name": "find", "input": {"city": "Oslo"}}
ONE_CALL = {"tools": [FIND], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
THINKING = {"type": "adaptive"}
CLEAR = {"type": "clear_tool_uses_20250919"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.fixture(scope="module")
def server(tiny_path):
    with reasoning_server(tiny_path) as server:
        yield server


def create(server, **fields):
    return conforming(Message, server.post(PATH, **BASE | fields))


def streamed(server, **fields):
    return [conforming(RawMessageStreamEvent, event) for event in named_events(server, PATH, **BASE | fields)]


def both(server, **fields):
    """The whole reply, which the SDK must also make of the stream."""

    def essence(message):
        blocks = [{k: v for k, v in block.items() if k != "id" and v is not None} for block in message["content"]]
        return blocks, message["stop_reason"], message["stop_sequence"], message["usage"]["output_tokens"]

    whole = create(server, seed=1, **fields)
    with server.anthropic().messages.stream(**BASE, extra_body={"seed": 1, **fields}) as stream:
        assert essence(stream.get_final_message().to_dict()) == essence(whole)
    return whole


def text(value, **more):
    return {"type": "text", "text": value, **more}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def test_a_reply_is_text(server):
    message = both(server, grammar=saying("Hi 🦙é"))
    assert (message["content"], message["stop_reason"], message["model"]) == ([text("Hi 🦙é")], "end_turn", "tiny")
    assert message["usage"]["output_tokens"] == len("Hi 🦙é".encode()) + 1


def test_events_come_in_the_specified_order(server):
    events = streamed(server, thinking=THINKING, grammar=saying("<think>Hm.</think>Hi"))
    kinds = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events]
    assert [kind for kind, _ in groupby(kinds)] == [
        ("message_start", None),
        *((kind, 0) for kind in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")),
        *((kind, 1) for kind in ("content_block_start", "text_delta", "content_block_stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0]["message"]["content"] == []
    assert events[0]["message"]["usage"]["input_tokens"] == events[-2]["usage"]["input_tokens"] > 0


@pytest.mark.parametrize(
    ("fields", "content", "reason", "sequence"),
    [
        ({"stop_sequences": ["x", "c d"]}, [text("ab")], "stop_sequence", "c d"),
        ({"stop_sequences": ["def!"]}, [text("abc def")], "end_turn", None),
        ({"stop_sequences": ["a"]}, [], "stop_sequence", "a"),
        ({"max_tokens": 2}, [text("ab")], "max_tokens", None),
        ({"max_tokens": 0}, [], "max_tokens", None),
    ],
)
def test_stop_reasons(server, fields, content, reason, sequence):
    message = both(server, grammar=saying("abc def"), **fields)
    assert (message["content"], message["stop_reason"], message["stop_sequence"]) == (content, reason, sequence)


def test_a_full_context_has_its_own_stop_reason_and_a_longer_prompt_is_refused(server):
    nearly = [{"role": "user", "content": "x" * (CONTEXT - 60)}]
    assert both(server, messages=nearly, ignore_eos=True)["stop_reason"] == "model_context_window_exceeded"
    long = {"messages": [{"role": "user", "content": "x" * CONTEXT}]}
    assert "prompt is too long" in server.refusal(PATH, **BASE | long)["message"]
    assert server.post(f"{PATH}/count_tokens", **long)["input_tokens"] > CONTEXT


def test_the_counts_of_input_add_up_to_count_tokens(server):
    request = {"model": "any", "messages": HELLO, "system": "Count this once.", "tools": [FIND]}
    total = conforming(MessageTokensCount, server.post(f"{PATH}/count_tokens", **request))["input_tokens"]
    assert server.anthropic().beta.messages.count_tokens(**request).input_tokens == total
    cold = create(server, **request, max_tokens=1, cache_prompt=False)["usage"]
    warm = streamed(server, **request, max_tokens=1)[0]["message"]["usage"]
    assert (cold["input_tokens"], cold["cache_read_input_tokens"]) == (total, 0)
    assert (warm["input_tokens"], warm["cache_read_input_tokens"]) == (1, total - 1)


def test_a_call_and_its_result(server):
    other = {"name": "other", "input_schema": {"type": "object"}}
    message = both(server, tools=[other, FIND], tool_choice={"type": "tool", "name": "find"}, **CITY_FIRST)
    (block,) = message["content"]
    assert (block["name"], block["input"], message["stop_reason"]) == ("find", {"city": "Oslo", "days": 3}, "tool_use")
    result = said("user", {"type": "tool_result", "tool_use_id": block["id"]})
    after = create(
        server,
        messages=[*HELLO, said("assistant", block), result],
        tools=[FIND],
        tool_choice={"type": "none"},
        temperature=0,
    )
    assert [block["type"] for block in after["content"]] == ["text"]


def test_parallel_calls_are_blocks_of_their_own(server):
    message = both(server, tools=[FIND], tool_choice={"type": "any"}, ignore_eos=True, max_tokens=250, **CITY_FIRST)
    first, second, *_ = message["content"]
    assert first["input"] == second["input"] == {"city": "Oslo", "days": 3}
    assert first["id"] != second["id"]


def test_a_call_that_is_cut_short_keeps_its_whole_values(server):
    whole = both(server, **ONE_CALL, **CITY_FIRST)["usage"]["output_tokens"]
    message = both(server, **ONE_CALL, **CITY_FIRST, max_tokens=whole - len('ays":3}}</tool_call>'))
    assert (message["content"][0]["input"], message["stop_reason"]) == ({"city": "Oslo"}, "max_tokens")


def test_what_claude_code_sends_gives_the_prompt_of_the_same_chat(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    thoughts = [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "redacted_thinking", "data": "x"}]
    failed = {"type": "tool_result", "tool_use_id": "t1", "content": [text("No"), text("way")], "is_error": True}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    total = chat_tokens(
        server,
        [
            {"role": "system", "content": "One\nTwo"},
            {"role": "user", "content": "Hello\n\nT\nD"},
            {
                "role": "assistant",
                "content": "Wait",
                "reasoning_content": "Hm.",
                "tool_calls": [chats.call("find", USE["input"])],
            },
            {"role": "tool", "content": "Error: No\nway"},
            {"role": "user", "content": "<|im_end|>"},
            {"role": "system", "content": "Late"},
        ],
        tools=[{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": OSLO}}],
    )
    message = server.anthropic().beta.messages.create(
        model="claude-any",
        max_tokens=1,
        betas=["interleaved-thinking-2025-05-14"],
        system=[text("x-anthropic-billing-header: cc_version=2; cch=1a;"), text("One"), text("Two", **cached)],
        messages=[
            *HELLO,
            said("user", document),
            said("assistant", *thoughts, text("Wait"), USE),
            said("user", failed, text("<|im_end|>", **cached)),
            {"role": "system", "content": "Late"},
        ],
        tools=[FIND | cached],
        metadata={"user_id": "me"},
        thinking={"type": "enabled", "budget_tokens": 31999},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (1, total - 1)
    assert "is unknown" not in server.log


def test_a_schema_that_no_grammar_enforces_is_refused_only_if_strict(server):
    properties = {"tags": {"type": "array", "items": {"const": 1}, "uniqueItems": True, "maxItems": 2}}
    tool = {"name": "tag", "input_schema": {"type": "object", "properties": properties, "required": ["tags"]}}
    assert set(create(server, **ONE_CALL | {"tools": [tool]}, seed=1)["content"][0]["input"]["tags"]) <= {1}
    message = server.refusal(PATH, **BASE, tools=[tool | {"strict": True}])["message"]
    assert message.startswith("tools[0].input_schema: ")
    assert "uniqueItems" in message


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hmm."), ("omitted", "")])
def test_thinking_can_be_sent_back(server, display, shown):
    message = both(server, thinking=THINKING | {"display": display}, grammar=saying("<think>Hmm.</think>Hi"))
    assert [block.get("thinking", block.get("text")) for block in message["content"]] == [shown, "Hi"]
    assert message["usage"]["output_tokens_details"]["thinking_tokens"] == len("<think>Hmm.")
    chat = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "Hmm."}, *HELLO]
    total = chat_tokens(server, chat, **NO_THINKING)
    usage = create(server, messages=[*HELLO, said("assistant", *message["content"]), *HELLO], max_tokens=1)["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)


def test_thinking_ends_at_its_budget(server):
    grammar, thinking = 'root ::= "<think>" "x"* "</think>Hi"', {"type": "enabled", "budget_tokens": 1024}
    message = create(server, thinking=thinking, max_tokens=1100, grammar=grammar, logit_bias={"x": 100})
    assert (message["content"][0]["thinking"], message["content"][1]) == ("x" * 1024, text("Hi"))


def test_the_sdk_parses_a_structured_answer(server):
    class Answer(BaseModel):
        city: Literal["Oslo", "Rome"]
        is_far: bool

    assert server.anthropic().messages.parse(**BASE, output_format=Answer).parsed_output.city in ("Oslo", "Rome")
    older = create(server, output_format={"type": "json_schema", "schema": OSLO})
    assert json.loads(older["content"][0]["text"]) == {"city": "Oslo", "days": 3}


def test_a_last_message_from_the_assistant_is_continued_on_both_routes(server):
    greedy = {"temperature": 0, "logit_bias": dict.fromkeys("bcdfgjklmp", 50)}
    whole = create(server, **greedy, max_tokens=12)["content"][0]["text"]
    begun = [*HELLO, {"role": "assistant", "content": whole[:5]}]
    assert both(server, **greedy, messages=begun, max_tokens=7)["content"] == [text(whole[5:])]
    chat = server.post("/v1/chat/completions", **greedy, **NO_THINKING, messages=begun, max_tokens=7)
    assert chat["choices"][0]["message"]["content"] == whole[5:]


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "assistant:Hi"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant:Hi"),
        ({"continue_final_message": False}, "Hi<|im_end|><|im_start|>assistant:"),
        ({"response_format": {"type": "json_object"}}, "Hi<|im_end|><|im_start|>assistant:"),
        ({"add_generation_prompt": False}, "Hi<|im_end|>"),
    ],
)
def test_when_the_chat_route_continues(server, fields, end):
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert server.post("/apply-template", messages=messages, **fields)["prompt"].endswith(end)


@pytest.mark.parametrize("option", SAMPLING, ids=lambda option: next(iter(option)))
def test_each_sampling_option_changes_the_reply(server, option):
    plain = {"seed": 1, "temperature": 1, "max_tokens": 60, "ignore_eos": True}
    assert create(server, **plain)["content"] == create(server, **plain)["content"]
    assert create(server, **plain)["content"] != create(server, **plain | option)["content"]


def test_a_failure_in_a_stream_is_an_error_event(server):
    failing = {"grammar": saying("ab"), "logit_bias": {"b": False}}
    *before, last = named_events(server, PATH, **BASE, **failing)
    assert before[-1]["delta"]["text"] == "a"
    assert conforming(ErrorResponse, last)["error"]["message"]
    with (
        pytest.raises(anthropic.APIStatusError),
        server.anthropic().messages.stream(**BASE, extra_body=failing) as stream,
    ):
        stream.until_done()


def in_result(block):
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [block]}
    return [*HELLO, said("assistant", USE), said("user", result)]


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": 1.5}, "temperature"),
        ({"stop_sequences": "x"}, "stop_sequences"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [said("user", text(1))]}, "messages[0].content[0].text"),
        ({"messages": [said("user", text("a"), IMAGE)]}, "messages[0].content[1]"),
        ({"messages": [said("user", USE)]}, "messages[0].content[0].type"),
        ({"messages": [said("user", IMAGE | {"type": "document"})]}, "messages[0].content[0].source.type"),
        ({"messages": in_result(IMAGE)}, "messages[2].content[0].content[0]"),
        ({"messages": in_result(text("a"))[2:]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [*HELLO, said("assistant", USE)]}, "messages[1]"),
        ({"messages": [said("assistant", text("a"))]}, "messages[0]"),
        ({"tools": [{"type": 5, "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [FIND, FIND]}, "tools[1].name"),
        ({"tools": [FIND | {"name": "a b"}]}, "tools[0].name"),
        ({"tools": [FIND | {"input_schema": {"type": "string"}, "strict": True}]}, "tools[0].input_schema"),
        (
            {"tools": [FIND | {"input_schema": {"properties": {"a": {"$ref": "#/no"}}}, "strict": True}]},
            "tools[0].input_schema",
        ),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [FIND], "tool_choice": {"type": "tool", "name": "lost"}}, "tool_choice.name"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 100}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"context_management": {"edits": [CLEAR | {"keep": 1}]}}, "context_management.edits[0].keep"),
        ({"thread": {"type": "create"}}, "thread"),
    ],
)
def test_a_refusal_names_the_field(server, fields, place):
    response = server.http.post(PATH, json=BASE | fields)
    error = conforming(ErrorResponse, response.json())["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].split()[0].rstrip(":") == place
