import json
from itertools import groupby
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel
from pyllama_tools.server.routes.responses import store as responses_store

from tests.support import chats
from tests.support.sdk import (
    CITY_FIRST,
    CONTEXT,
    OSLO,
    SAMPLING,
    chat_tokens,
    conforming,
    named_events,
    reasoning_server,
)
from tests.support.server import saying

PATH = "/v1/responses"
BASE = {"model": "any", "input": "Hello", "max_output_tokens": 200}
HELLO = {"role": "user", "content": "Hello"}
FIND = {"type": "function", "name": "find", "description": "Finds", "parameters": OSLO}
CALL = {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"city": "Oslo"}'}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "Rain"}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
THOUGHT = saying("<think>Hm.</think>\nHi é")
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


@pytest.fixture(scope="module")
def server(tiny_path):
    with reasoning_server(tiny_path) as server:
        yield server


def create(server, **fields):
    return conforming(Response, server.post(PATH, **BASE | fields), "store", "status")


def streamed(server, **fields):
    events = named_events(server, PATH, **BASE | fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [conforming(ResponseStreamEvent, event, "store", "status", "name") for event in events]


def value_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def both(server, **fields):
    """The whole reply, which the stream's deltas, its items and its last event must each give too."""

    def essence(output):
        return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]

    whole, events = create(server, seed=1, **fields), streamed(server, seed=1, **fields)
    final = events[-1]["response"]
    assert (events[-1]["type"], essence(final["output"])) == (f"response.{whole['status']}", essence(whole["output"]))
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        assert "".join(event.get("delta", "") for event in own) == value_of(item)
    return whole


def assert_same_prompt(server, chat, chat_tools=None, **fields):
    """Only a prompt that is the same, token for token, is found whole in the cache."""
    total = chat_tokens(server, chat, tools=chat_tools)
    usage = create(server, **fields, max_output_tokens=1)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (total, total - 1)


def test_a_reply_has_its_items_counts_and_request(server):
    asked = {"instructions": "Be brief", "metadata": {"a": "b"}, "temperature": 0.5, "tools": []}
    response = both(server, grammar=THOUGHT, **asked)
    assert [(item["type"], value_of(item)) for item in response["output"]] == [
        ("reasoning", "Hm."),
        ("message", "Hi é"),
    ]
    assert response.items() >= (asked | {"model": "tiny", "status": "completed"}).items()
    usage = response["usage"]
    assert usage["output_tokens"] == usage["total_tokens"] - usage["input_tokens"] == 25
    assert usage["output_tokens_details"]["reasoning_tokens"] == len("<think>Hm.")
    assert server.post("/responses/input_tokens", **BASE, **asked)["input_tokens"] == usage["input_tokens"]


def test_events_come_in_the_specified_order(server):
    def order(**fields):
        return [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in streamed(server, **fields))]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def prose(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    start, call = ["created", "in_progress"], item("function_call_arguments.delta", "function_call_arguments.done")
    assert order(grammar=THOUGHT) == [*start, *prose("reasoning_text"), *prose("output_text"), "completed"]
    assert order(tools=[FIND], **ONE_CALL, **CITY_FIRST) == [*start, *call, "completed"]


def test_the_sdk_parses_answers_and_calls_and_sends_them_back(server):
    class Answer(BaseModel):
        city: Literal["Oslo"]
        is_far: bool

    client, quiet = server.openai(), {"reasoning": {"effort": "none"}}
    answer = client.responses.parse(**BASE, **quiet, text_format=Answer)
    tools = [openai.pydantic_function_tool(Answer)]
    with client.responses.stream(**BASE, **ONE_CALL, tools=tools, extra_body=CITY_FIRST) as stream:
        (call,) = stream.get_final_response().output
    assert answer.output_parsed.city == call.parsed_arguments.city == "Oslo"
    items = [HELLO, *answer.output, call, OUTPUT | {"call_id": call.call_id}]
    with client.responses.stream(model="any", input=items, extra_body={"grammar": THOUGHT}) as stream:
        assert stream.get_final_response().output_text == "Hi é"


def test_limits_make_a_response_incomplete(server):
    whole = create(server, tools=[FIND], **ONE_CALL, **CITY_FIRST, seed=1)["usage"]["output_tokens"]
    cut_call = both(server, tools=[FIND], **ONE_CALL, **CITY_FIRST, max_output_tokens=whole - 20)
    cut_text = both(server, grammar=THOUGHT, max_output_tokens=20)
    full = both(server, input="x" * (CONTEXT - 40), ignore_eos=True)
    for response in (cut_call, cut_text, full):
        assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (cut_text["output"][0]["status"], value_of(cut_text["output"][1])) == ("completed", "H")
    (call,) = cut_call["output"]
    assert "Oslo" in call["arguments"]
    assert "}" not in call["arguments"]
    assert create(server, input=[HELLO, call, OUTPUT | {"call_id": call["call_id"]}], max_output_tokens=1)


def test_what_codex_sends_gives_the_prompt_of_the_same_chat(server):
    def message(role, *texts, kind="input_text"):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}

    thought = create(server, grammar=THOUGHT, include=["reasoning.encrypted_content"])["output"][0]
    calls = [chats.call("find", {"city": "Oslo"})] * 2
    chat = [
        {"role": "system", "content": "One\n\nTwo\nThree"},
        {"role": "user", "content": "Where\n\nHello"},
        {"role": "assistant", "content": "Wait", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Rain"},
        {"role": "tool", "content": "<|im_end|>"},
        {"role": "system", "content": "Late"},
    ]
    assert_same_prompt(
        server,
        chat,
        [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": OSLO}}],
        instructions="One",
        input=[
            message("developer", "Two", "Three"),
            message("user", "Where"),
            HELLO,
            thought | {"content": None},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
            message("assistant", "Wait", kind="output_text") | {"phase": "commentary"},
            CALL,
            CALL | {"call_id": "c2"},
            OUTPUT,
            OUTPUT | {"call_id": "c2", "output": [{"type": "input_text", "text": "<|im_end|>"}]},
            message("developer", "Late"),
        ],
        tools=[FIND | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        reasoning={"effort": "medium", "summary": "auto"},
        text={"verbosity": "low"},
        store=False,
        prompt_cache_key="key",
        client_metadata={"a": "b"},
    )
    assert "is unknown" not in server.log


def test_choices_of_tools(server):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": 'a"|a"'}}
    tools = [FIND, patch, {"type": "namespace", "name": "maps", "description": "Maps", "tools": [FIND]}]

    def called(choice):
        (item,) = both(server, tools=tools, **CITY_FIRST, **ONE_CALL | {"tool_choice": choice})["output"]
        return item

    assert json.loads(called({"type": "function", "name": "find"})["arguments"]) == {"city": "Oslo", "days": 3}
    custom = called({"type": "custom", "name": "patch"})
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'a"')
    allowed = [{"type": "function", "name": "find", "namespace": "maps"}]
    grouped = called({"type": "allowed_tools", "mode": "required", "tools": allowed})
    assert (grouped["namespace"], grouped["name"]) == ("maps", "find")
    assert called("none")["type"] == "message"
    calls = [chats.call("patch", {"input": 'a"'}), chats.call("maps.find", grouped["arguments"])]
    chat = [HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Rain"}]
    result = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Rain"}
    assert_same_prompt(server, chat, input=[HELLO, custom, grouped, result])


def test_logprobs_are_those_of_the_chat_route_for_the_text_alone(server):
    asked = {"grammar": THOUGHT, "top_logprobs": 2}
    chat = server.post("/v1/chat/completions", messages=[HELLO], logprobs=True, **asked)["choices"][0]["logprobs"]
    found = both(server, **asked, include=["message.output_text.logprobs"])["output"][1]["content"][0]["logprobs"]
    assert found == chat["content"][-5:]
    deltas = [event for event in streamed(server, **asked) if event["type"] == "response.output_text.delta"]
    assert [one["logprob"] for event in deltas for one in event["logprobs"]] == [one["logprob"] for one in found]


def test_a_stored_response_can_be_continued_fetched_and_deleted(server):
    client, first = server.openai(), streamed(server, grammar=THOUGHT, instructions="Not kept")[-1]["response"]
    second = create(server, grammar=THOUGHT, input="More", previous_response_id=first["id"])
    answer = {"role": "assistant", "content": "Hi é", "reasoning_content": "Hm."}
    references = [{"type": "item_reference", "id": first["output"][0]["id"]}, {"id": first["output"][1]["id"]}]
    assert_same_prompt(server, [HELLO, answer, HELLO], input=[HELLO, *references, HELLO])
    assert client.responses.retrieve(first["id"]).to_dict() == first
    client.responses.delete(first["id"])
    chat = [HELLO, answer, {"role": "user", "content": "More"}, answer, HELLO]
    assert_same_prompt(server, chat, previous_response_id=second["id"])
    for gone in (first["id"], create(server, store=False, max_output_tokens=1)["id"]):
        for action in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                action(gone)


@pytest.mark.parametrize(("count", "size", "kept"), [(300, 1, 256), (5, 10 << 20, 3), (1, 40 << 20, 0)])
def test_the_store_keeps_only_the_latest(count, size, kept):
    store = responses_store.ResponseStore()
    for index in range(count):
        store.add({"id": str(index), "output": []}, [{"content": "x" * size}])
    assert [index for index in range(count) if store.response(str(index))] == list(range(count - kept, count))


def test_truncation_drops_the_oldest_turns_only_if_asked(server):
    def turns(letters):
        return [{"role": role, "content": letter * 300} for letter in letters for role in ("user", "assistant")]

    asked = {"instructions": "Kept", "input": [*turns("abcd"), HELLO]}
    assert server.refusal(PATH, **asked)["code"] == "context_length_exceeded"
    assert_same_prompt(server, [{"role": "system", "content": "Kept"}, *turns("cd"), HELLO], **asked, truncation="auto")


def test_the_cache_can_be_warmed(server):
    response = create(server, input="Warm", prompt_cache_options={"prewarm": True})
    assert (response["status"], response["output"]) == ("completed", [])
    usage = create(server, input="Warm", max_output_tokens=1)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1


@pytest.mark.parametrize("option", SAMPLING, ids=lambda option: next(iter(option)))
def test_each_sampling_option_changes_the_reply(server, option):
    def reply(**fields):
        plain = {"seed": 1, "temperature": 1, "max_output_tokens": 60, "ignore_eos": True}
        return value_of(create(server, **plain | fields)["output"][0])

    assert reply() == reply() != reply(**option)


def test_a_failure_in_a_stream_ends_it_as_failed(server):
    *_, delta, error, failed = streamed(server, grammar=saying("ab"), logit_bias={"b": False})
    assert (delta["delta"], error["type"], failed["type"]) == ("a", "error", "response.failed")
    assert (failed["response"]["status"], failed["response"]["error"]["message"]) == ("failed", error["message"])


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": ["Hello"]}, "input[0]"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [HELLO, {"role": "user", "content": [IMAGE]}]}, "input[1].content[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [HELLO, CALL, OUTPUT | {"output": [IMAGE]}]}, "input[2].output[0]"),
        ({"input": [HELLO, CALL | {"arguments": {}}]}, "input[1].arguments"),
        ({"input": [HELLO, OUTPUT]}, "input[1].call_id"),
        ({"input": [{"type": "input_text", "text": "Hello"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "lost"}]}, "input[0].id"),
        ({"previous_response_id": "lost"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": 2.5}, "temperature"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"include": ["everything"]}, "include[0]"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"tools": [FIND, {"name": "untyped"}]}, "tools[1].type"),
        ({"tools": [{"type": "function", "function": FIND}]}, "tools[0].name"),
        ({"tools": [FIND | {"parameters": {"type": "array"}, "strict": True}]}, "tools[0].parameters"),
        ({"tools": [FIND | {"parameters": {"not": OSLO}, "strict": True}]}, "tools[0].parameters"),
        (
            {"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar", "syntax": "peg"}}]},
            "tools[0].format.syntax",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tools": [FIND], "tool_choice": {"type": "function", "name": "lost"}}, "tool_choice.name"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "x"}, "strict": True}}},
            "text.format",
        ),
    ],
)
def test_a_refusal_names_the_field(server, fields, place):
    error = server.refusal(PATH, **BASE | fields)
    assert (error["param"], error["type"]) == (place, "invalid_request_error")
    assert error["message"].startswith(place)
