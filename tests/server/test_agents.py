"""What coding agents send: custom, client-run and hosted tools, their items in histories, and context edits."""

import json
from itertools import product

import pytest
from anthropic.types.beta import BetaMessage, BetaMessageTokensCount, BetaRawMessageStreamEvent
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import chats
from tests.support.sdk import NO_THINKING, OSLO, TEMPLATE, conforming, named_events
from tests.support.server import serving

HELLO = {"role": "user", "content": "Hello"}
FIND = {"type": "function", "name": "find", "parameters": OSLO}
CHAT_FIND = {"type": "function", "function": {"name": "find", "parameters": OSLO}}
LARK = {"syntax": "lark", "definition": 'start: "*** Begin\\n" line "*** End"\nline: "+" /"é\\\\/ "\\n"'}
PATCH = '*** Begin\n+"é\\\n*** End'
# The model's text is noise, so this makes it end each string, number, list and object as soon as it may.
BRIEF = {
    "logit_bias": {'"': 90, "]": 80, "}": 70, ",": 60, **dict.fromkeys(".\\ \t\r\n", -50)},
    "temperature": 0,
    **NO_THINKING,
}


@pytest.fixture(scope="module")
def server(tiny_path):
    with serving("-m", tiny_path, "-c", 4096, "-np", 1, "-b", 64, "-t", 1, "--chat-template", TEMPLATE) as server:
        yield server


def respond(server, **fields):
    """A response, which the last event of its stream must give too."""

    def essence(output):
        return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]

    fields = {"input": "Hello", "max_output_tokens": 300, "parallel_tool_calls": False, **BRIEF, **fields}
    whole = conforming(Response, server.post("/v1/responses", **fields), "store", "status")
    events = [
        conforming(ResponseStreamEvent, e, "store", "status", "name")
        for e in named_events(server, "/v1/responses", **fields)
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert essence(done) == essence(events[-1]["response"]["output"]) == essence(whole["output"])
    return whole


def assert_same_prompt(server, path, fields, chat, tools=None):
    """Only a prompt that is the same, token for token, is found whole in the cache."""
    asked = {"messages": chat, "tools": tools, "max_tokens": 1, "continue_final_message": False, **NO_THINKING}
    total = server.post("/v1/chat/completions", **asked)["usage"]["prompt_tokens"]
    if path == "/v1/responses":
        usage = server.post(path, **fields, max_output_tokens=1, **NO_THINKING)["usage"]
        assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (total, total - 1)
    else:
        usage = server.post(path, **fields, max_tokens=1)["usage"]
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)


def exchange(name, arguments, result, content="", **more):
    calling = {"role": "assistant", "content": content, "tool_calls": [chats.call(name, arguments)], **more}
    return [calling, {"role": "tool", "content": result}]


def test_a_lark_tool_on_the_responses_route(server):
    asked = {"tools": [{"type": "custom", "name": "patch", "format": {"type": "grammar", **LARK}}]}
    asked["tool_choice"] = "required"
    (item,) = respond(server, **asked)["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", PATCH)
    events = named_events(server, "/v1/responses", input="Hello", parallel_tool_calls=False, **asked, **BRIEF)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 10) == (PATCH, True)


def test_a_lark_tool_on_the_chat_route(server):
    tools = [CHAT_FIND, {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": LARK}}}]
    asked = {"messages": [HELLO], "tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "patch"}}}
    (choice,) = conforming(ChatCompletion, server.post("/v1/chat/completions", **asked, **BRIEF), "timings")["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": PATCH})
    assert choice["finish_reason"] == "tool_calls"
    chunks = server.events("/v1/chat/completions", **asked, **BRIEF)
    first, *rest = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (first["type"], first["custom"]["name"], {tuple(one) for one in rest}) == (
        "custom",
        "patch",
        {("index", "custom")},
    )
    assert "".join(one["custom"]["input"] for one in (first, *rest)) == PATCH


def test_a_custom_tool_whose_grammar_is_broken_takes_any_text(server):
    broken = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: ("}}
    assert respond(server, tools=[broken], tool_choice="required")["output"][0]["type"] == "custom_tool_call"


@pytest.mark.parametrize(
    ("tool", "kind"),
    [
        ({"type": "shell", "environment": {"type": "local"}}, "shell_call"),
        ({"type": "local_shell"}, "local_shell_call"),
        ({"type": "apply_patch"}, "apply_patch_call"),
        ({"type": "computer"}, "computer_call"),
        (
            {"type": "computer_use_preview", "display_width": 8, "display_height": 6, "environment": "mac"},
            "computer_call",
        ),
        ({"type": "tool_search", "execution": "client", "parameters": OSLO}, "tool_search_call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_client_run_tool_is_answered_with_its_own_item(server, tool, kind):
    namesake = FIND | {"name": kind.removesuffix("_call")}
    asked = {"tools": [tool, namesake], "tool_choice": {"type": "allowed_tools", "mode": "required"}}
    asked["tool_choice"]["tools"] = [{"type": tool["type"]}]
    response = respond(server, **asked)
    assert [(item["type"], item["status"]) for item in response["output"]] == [(kind, "completed")]
    cut = respond(server, **asked, max_output_tokens=response["usage"]["output_tokens"] - len("}}\n</tool_call>") - 2)
    assert (cut["status"], cut["output"]) == ("incomplete", [])
    assert (
        respond(server, **asked | {"tool_choice": {"type": "function", "name": namesake["name"]}})["output"][0]["type"]
        == "function_call"
    )


RAN = [
    {"stdout": "a\n", "stderr": "b", "outcome": {"type": "exit", "exit_code": 1}},
    {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
]
UPDATE = {"type": "update_file", "path": "a", "diff": "@@"}
EXEC = {"type": "exec", "command": ["ls"], "env": {}, "user": None}


@pytest.mark.parametrize(
    ("call", "output", "name", "arguments", "result"),
    [
        (
            {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": None}},
            {"type": "shell_call_output", "call_id": "c", "output": RAN},
            *("shell", {"commands": ["ls"]}, "a\nb\nExit code: 1\nTimed out"),
        ),
        (
            {"type": "local_shell_call", "action": EXEC},
            {"type": "local_shell_call_output", "id": "c", "output": "a"},
            *("local_shell", {"command": ["ls"]}, "a"),
        ),
        (
            {"type": "local_shell_call", "action": EXEC},
            {"type": "function_call_output", "call_id": "c", "output": "a"},
            *("local_shell", {"command": ["ls"]}, "a"),
        ),
        (
            {"type": "apply_patch_call", "operation": UPDATE},
            {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "No"},
            *("apply_patch", {"operation": "update_file", "path": "a", "diff": "@@"}, "Error: No"),
        ),
        (
            {"type": "mcp_call", "name": "ask", "server_label": "s", "arguments": '{"a": 1}', "output": "b"},
            {"type": "mcp_list_tools", "tools": []},
            *("ask", {"a": 1}, "b"),
        ),
        (
            {"type": "web_search_call", "status": "completed", "action": {"query": "a"}},
            {"type": "image_generation_call", "result": "AAAA"},
            *("web_search", {"query": "a"}, "completed"),
        ),
        (
            {"type": "file_search_call", "queries": ["a"], "results": [{"text": "b", "score": None}]},
            {"type": "compaction", "encrypted_content": "gAAAA"},
            *("file_search", {"queries": ["a"]}, '[{"text": "b"}]'),
        ),
    ],
    ids=lambda value: value.get("type", "") if isinstance(value, dict) else "",
)
def test_the_items_of_a_history_are_shown_as_calls_and_results(server, call, output, name, arguments, result):
    items = [HELLO, call | {"call_id": "c"}, output]
    assert_same_prompt(server, "/v1/responses", {"input": items}, [HELLO, *exchange(name, arguments, result)])
    assert "is unknown" not in server.log


def test_hosted_tools_are_left_out_on_every_route(server):
    hosted = [
        *({"type": kind} for kind in ("web_search", "image_generation", "code_interpreter", "tool_search", "new")),
        {"type": "mcp", "server_label": "s"},
        {"type": "shell", "environment": {"type": "container_auto"}},
    ]
    fields = {"input": "Hello", "tools": [*hosted, FIND], "context_management": [{"type": "compaction"}]}
    assert_same_prompt(server, "/v1/responses", fields, [HELLO], [CHAT_FIND])
    kinds = ("web_search_20250305", "code_execution_20250825", "tool_search_tool_regex_20251119", "mcp_toolset")
    tools = [*({"type": kind, "name": "a"} for kind in kinds), {"name": "find", "input_schema": OSLO}]
    fields = {"messages": [HELLO], "tools": tools, "mcp_servers": [{"name": "s"}]}
    assert_same_prompt(server, "/v1/messages", fields, [HELLO], [CHAT_FIND])
    count = "/v1/chat/completions/input_tokens"
    assert server.post(count, messages=[HELLO], web_search_options={}) == server.post(count, messages=[HELLO])
    assert all(f"{kind!r} cannot be run here" in server.log for kind in (*kinds, *(tool["type"] for tool in hosted)))


def test_tools_that_a_history_adds_can_be_called(server):
    group = {"type": "namespace", "name": "maps", "tools": [FIND | {"defer_loading": True}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [group | {"name": "functions"}]},
        HELLO,
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "maps"}},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [group]},
    ]
    chat = [HELLO, *exchange("tool_search", {"query": "maps"}, "These tools can now be called: maps.find")]
    tools = [CHAT_FIND, {"type": "function", "function": CHAT_FIND["function"] | {"name": "maps.find"}}]
    assert_same_prompt(server, "/v1/responses", {"input": items}, chat, tools)
    for name in ("maps", "functions"):
        allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": name}]}
        (call,) = respond(server, input=items, tool_choice=allowed)["output"]
        assert (call["namespace"], call["name"]) == (name, "find")


def test_a_namespace_is_described_once(server):
    group = {"type": "namespace", "name": "maps", "description": "Maps", "tools": [FIND, FIND | {"name": "other"}]}
    shown = [{"name": "maps.find", "description": "Maps"}, {"name": "maps.other"}]
    tools = [{"type": "function", "function": one | {"parameters": OSLO}} for one in shown]
    again = {"type": "additional_tools", "role": "developer", "tools": [group]}
    for items in ([HELLO], [again, HELLO]):
        assert_same_prompt(server, "/v1/responses", {"input": items, "tools": [group]}, [HELLO], tools)


def test_allowed_tools_keep_the_prompt(server):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "find"}]}
    fields = {"input": "Hello", "tools": [FIND, FIND | {"name": "other"}], "tool_choice": allowed}
    other = {"type": "function", "function": CHAT_FIND["function"] | {"name": "other"}}
    assert_same_prompt(server, "/v1/responses", fields, [HELLO], [CHAT_FIND, other])


def test_a_message_from_another_agent_is_the_users_and_old_reasoning_can_be_dropped(server):
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    told = {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": "Hello"}]}
    answer = {"role": "assistant", "content": "Hi"}
    fields = {
        "input": [HELLO, thought("A"), answer, told, thought("B"), answer],
        "reasoning": {"context": "current_turn"},
    }
    assert_same_prompt(server, "/v1/responses", fields, [HELLO, answer, HELLO, answer | {"reasoning_content": "B"}])


@pytest.mark.parametrize(
    ("tool", "keys"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command"}),
        ({"type": "text_editor_20250124", "name": "str_replace_editor"}, {"command", "path"}),
        ({"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}, {"command", "path"}),
        ({"type": "memory_20250818", "name": "memory"}, {"command"}),
        ({"type": "computer_20251124", "name": "computer", "display_width_px": 8, "display_height_px": 6}, {"action"}),
    ],
)
def test_anthropics_client_run_tools_are_called(server, tool, keys):
    asked = {"messages": [HELLO], "tools": [tool], "tool_choice": {"type": "tool", "name": tool["name"]}}
    bias = {"logit_bias": BRIEF["logit_bias"] | {"c": 20}}
    (block,) = conforming(BetaMessage, server.post("/v1/messages", **asked, **BRIEF | bias, max_tokens=300))["content"]
    assert (block["type"], block["name"]) == ("tool_use", tool["name"])
    assert set(block["input"]) >= keys


def text(value):
    return {"type": "text", "text": value}


def test_anthropics_hosted_calls_are_shown_as_calls_and_results(server):
    page = {"type": "web_search_result", "title": "T", "encrypted_content": "AAAA"}
    blocks = [
        text("Wait"),
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        text("Found"),
    ]
    found = {"type": "search_result", "source": "S", "title": "T", "content": [text("a")]}
    asked = {"role": "user", "content": [found, {"type": "container_upload", "file_id": "f"}]}
    chat = [
        HELLO,
        *exchange("web_search", {"query": "a"}, json.dumps([{"type": "web_search_result", "title": "T"}]), "Wait"),
        {"role": "assistant", "content": "Found"},
        {"role": "user", "content": "T\nS\na"},
    ]
    messages = [HELLO, {"role": "assistant", "content": blocks}, asked]
    assert_same_prompt(server, "/v1/messages", {"messages": messages}, chat)
    paused = [HELLO, {"role": "assistant", "content": blocks[:3]}]
    assert_same_prompt(server, "/v1/messages", {"messages": paused}, chat[:3])


@pytest.mark.parametrize("role", ["assistant", "user", None])
def test_a_hosted_call_is_shown_if_its_result_comes_later_or_never(server, role):
    use = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a"}}
    result = {"role": role, "content": [{"type": "web_search_tool_result", "tool_use_id": "s", "content": "Found"}]}
    messages = [HELLO, {"role": "assistant", "content": [text("Wait"), use]}, *[result] * bool(role), HELLO]
    chat = [HELLO, *exchange("web_search", {"query": "a"}, "Found" if role else "", "Wait"), HELLO]
    assert_same_prompt(server, "/v1/messages", {"messages": messages}, chat)


def test_a_summary_replaces_what_came_before_and_messages_change_the_tools(server):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "find", "input_schema": OSLO}},
        },
    ]
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}, text("Hi")]}
    messages = [HELLO, compacted, HELLO, {"role": "system", "content": changes}]
    fields = {"system": "Kept", "messages": messages, "tools": [{"name": "old"}]}
    chat = [{"role": "system", "content": "Kept"}, {"role": "user", "content": "So far"}]
    assert_same_prompt(
        server, "/v1/messages", fields, [*chat, {"role": "assistant", "content": "Hi"}, HELLO], [CHAT_FIND]
    )


CLEARED = "[This result was cleared to save space]"
LONG = "x" * 100
USES = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 2}}
USES["keep"] = {"type": "tool_uses", "value": 1}
THINKING = {"type": "clear_thinking_20251015"}


@pytest.mark.parametrize(
    ("edit", "results", "inputs", "thoughts", "report"),
    [
        (USES, "ab", "", "", {"cleared_tool_uses": 2}),
        (USES | {"exclude_tools": ["a"], "clear_tool_inputs": True}, "b", "b", "", {"cleared_tool_uses": 1}),
        (USES | {"clear_tool_inputs": ["a", "c"]}, "ab", "a", "", {"cleared_tool_uses": 2}),
        (USES | {"trigger": {"type": "input_tokens", "value": 300}}, "ab", "", "", {"cleared_tool_uses": 2}),
        (USES | {"trigger": {"type": "input_tokens", "value": 3000}}, "", "", "", None),
        (USES | {"trigger": {"type": "tool_uses", "value": 3}}, "", "", "", None),
        (USES | {"clear_at_least": {"type": "input_tokens", "value": 200}}, "", "", "", None),
        (THINKING, "", "", "ab", {"cleared_thinking_turns": 2}),
        (THINKING | {"keep": {"type": "thinking_turns", "value": 2}}, "", "", "a", {"cleared_thinking_turns": 1}),
        (THINKING | {"keep": {"type": "all"}}, "", "", "", None),
        ({"type": "compact_20260112"}, "", "", "", None),
    ],
)
def test_context_edits(server, edit, results, inputs, thoughts, report):
    """Three turns call the tools a, b and c. `results`, `inputs` and `thoughts` say which of them lose theirs."""
    messages, chat = [], []
    for name in "abc":
        use = {"type": "tool_use", "id": name, "name": name, "input": {"n": 1}}
        calling = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, use]}
        result = {"type": "tool_result", "tool_use_id": name, "content": LONG}
        messages += [HELLO, calling, {"role": "user", "content": [result]}]
        thought = {} if name in thoughts else {"reasoning_content": "Hm."}
        chat += [
            HELLO,
            *exchange(name, {} if name in inputs else {"n": 1}, CLEARED if name in results else LONG, **thought),
        ]
    fields = {"messages": messages, "context_management": {"edits": [edit]}}
    assert_same_prompt(server, "/v1/messages", fields, chat)
    before = server.post("/v1/messages/count_tokens", messages=messages)["input_tokens"]
    after = conforming(BetaMessageTokensCount, server.post("/v1/messages/count_tokens", **fields))
    assert after["context_management"] == {"original_input_tokens": before}
    applied = (
        [{"type": edit["type"], **report, "cleared_input_tokens": before - after["input_tokens"]}] if report else []
    )
    whole = conforming(BetaMessage, server.post("/v1/messages", **fields, max_tokens=1))
    delta = conforming(BetaRawMessageStreamEvent, named_events(server, "/v1/messages", **fields, max_tokens=1)[-2])
    assert whole["context_management"] == delta["context_management"] == {"applied_edits": applied}


@pytest.mark.parametrize(
    ("path", "field", "limit"),
    [
        ("/v1/chat/completions", "messages", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens"),
        ("/v1/completions", "prompt", "max_tokens"),
    ],
)
def test_progress_runs_from_the_cached_tokens_to_the_whole_prompt(server, path, field, limit):
    def events(count, **more):
        words = f"{field} " * count
        given = words if field == "prompt" else [{"role": "user", "content": words}]
        return server.events(path, **{field: given, limit: 2}, ignore_eos=True, **more)

    assert not any("prompt_progress" in event for event in events(10))
    reports = [event for event in events(100, return_progress=True) if "prompt_progress" in event]
    ((cache, total),) = {(one["prompt_progress"]["cache"], one["prompt_progress"]["total"]) for one in reports}
    read = [one["prompt_progress"]["processed"] for one in reports]
    assert (read[0], read, read[-1]) == (cache, sorted(set(read)), total)
    assert 60 <= cache < 600 <= total
    assert {one.get("type") for one in reports} == {"response.in_progress" if field == "input" else None}


def test_a_response_has_timings_if_it_asks(server):
    asked = {"input": "Hi", "max_output_tokens": 3, "grammar": 'root ::= "abcd"', "timings_per_token": True}
    timed = [event for event in named_events(server, "/v1/responses", **asked) if "timings" in event]
    assert [event["type"] for event in timed] == [*["response.output_text.delta"] * 3, "response.incomplete"]
    assert timed[-1]["timings"]["predicted_n"] == server.post("/v1/responses", **asked)["timings"]["predicted_n"] == 3


def test_a_chats_tokens_are_counted(server):
    asked = {"messages": [HELLO], "tools": [CHAT_FIND]}
    total = server.post("/v1/chat/completions", **asked, max_tokens=1)["usage"]["prompt_tokens"]
    counted = server.post("/chat/completions/input_tokens", **asked)
    assert counted == {"object": "response.input_tokens", "input_tokens": total}


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


CUSTOM = {"name": "patch", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a"}}}
HOSTED = [
    {"type": "mcp_tool_use", "id": "s", "name": "a", "input": {}},
    {"type": "mcp_tool_result", "tool_use_id": "s"},
]
REQUESTS = {
    "/v1/chat/completions/input_tokens": {
        "messages": [
            HELLO,
            {"role": "assistant", "tool_calls": [{"type": "custom", "custom": {"name": "a", "input": "b"}}]},
        ],
        "tools": [{"type": "custom", "custom": CUSTOM}],
        "functions": [{"name": "f", "parameters": {"type": "object", "properties": {}, "required": []}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"name": "f"}]}},
    },
    "/v1/responses/input_tokens": {
        "input": [
            {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "a"}]},
            {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "c", "output": RAN[:1]},
            {"type": "local_shell_call", "id": "d", "action": EXEC},
            {"type": "apply_patch_call", "call_id": "e", "operation": UPDATE},
            {"type": "computer_call", "call_id": "f", "actions": [{"type": "wait"}]},
            {"type": "tool_search_call", "arguments": {}},
            {"type": "tool_search_output", "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "shell"}]}]},
            {"type": "mcp_call", "name": "a", "arguments": "{}", "output": "b", "status": "failed"},
        ],
        "tools": [{"type": "tool_search", "execution": "client", "parameters": {}}, {"type": "custom", **CUSTOM}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "shell"}, {"type": "namespace", "name": "n"}]},
    },
    "/v1/messages/count_tokens": {
        "messages": [HELLO, {"role": "assistant", "content": [{"type": "compaction", "content": "a"}, *HOSTED]}],
        "tools": [{"type": "bash_20250124", "name": "bash"}, {"name": "f", "input_schema": {"type": "object"}}],
        "context_management": {"edits": [USES, THINKING | {"keep": "all"}]},
    },
}


@pytest.mark.parametrize("path", REQUESTS)
def test_a_wrong_value_anywhere_is_taken_or_refused(server, path):
    server.post(path, **(request := REQUESTS[path]))
    for place, value in product(list(places(request))[1:], (None, 1, "?", [[]], {"a": 1})):
        response = server.http.post(path, json=replaced(request, place, value))
        assert response.status_code in (200, 400), (place, value)
