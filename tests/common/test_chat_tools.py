"""A request's tools, tool choice and response format, in the shapes of OpenAI's Chat Completions."""

import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyllama import Llama
from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.common.chat.custom_tools import InputDecoder
from pyllama.common.chat.tools import checked_tools, not_strict, with_functions
from pyllama.errors import FieldError
from tests.support import chats
from tests.support.chats import QUESTION, TEMPLATES, TOOLS

GRAMMAR = {"syntax": "lark", "definition": 'start: "a\\"" "\\n" "é"'}
PATCH = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
SEARCH = {"type": "web_search"}


def checked(tools=(), choice="auto", form=None):
    return checked_tools(tools, choice, True, form, not_strict(tools))


def prepared(messages=QUESTION, tools=(), **request):
    request = ChatRequest(messages, tools, lenient_tools=not_strict(tools), **request)
    return ChatFormat(chats.vocab(), TEMPLATES["hermes"]).prepare(request)


def named(name, kind="function"):
    return {"type": kind, kind: {"name": name}}


def test_a_tool_that_cannot_be_run_is_left_out_with_a_warning(caplog):
    assert prepared(tools=[SEARCH, *TOOLS, {"type": "new"}]).text == prepared(tools=TOOLS).text
    assert prepared(tools=[SEARCH]).text == prepared().text
    assert all(f"{kind!r} cannot be run here" in caplog.text for kind in ("web_search", "new"))


def test_an_error_names_the_place_that_the_client_gave_the_tool():
    strict = chats.tool("f", tags={"type": "array", "uniqueItems": True})
    strict["function"]["strict"] = True
    with pytest.raises(ValueError, match=r"tools\[1\]\.function\.parameters"):
        prepared(tools=[SEARCH, strict])


def test_the_model_is_shown_a_custom_tools_grammar_only_in_its_description():
    (tool,), constraints = checked([PATCH])
    assert tool["function"]["description"].endswith(GRAMMAR["definition"])
    assert tool["function"]["parameters"]["properties"] == {"input": {"type": "string"}}
    assert constraints.functions["patch"]["properties"]["input"]["x-grammar"] == GRAMMAR


def test_the_flat_shapes_of_the_responses_api_mean_the_same():
    flat = [{"type": "function", **TOOLS[0]["function"]}, {"type": "custom", "name": "patch"}]
    flat[1]["format"] = {"type": "grammar", **GRAMMAR}
    assert checked(flat, {"type": "custom", "name": "patch"}) == checked([TOOLS[0], PATCH], named("patch", "custom"))


@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize(
    ("mode", "allowed", "choice", "names"),
    [
        ("auto", [named("find_all"), SEARCH], "auto", ["find_all"]),
        ("required", [named("patch", "custom"), {"type": "function", "name": "find"}], "required", ["find", "patch"]),
        ("auto", [SEARCH], "none", []),
    ],
)
def test_allowed_tools_narrow_the_reply_and_not_the_prompt(is_nested, mode, allowed, choice, names):
    tools, fields = [*TOOLS, PATCH, SEARCH], {"mode": mode, "tools": allowed}
    prompt = prepared(
        tools=tools, tool_choice={"type": "allowed_tools"} | ({"allowed_tools": fields} if is_nested else fields)
    )
    assert prompt.text == prepared(tools=tools).text
    assert (prompt.constraints.choice, list(prompt.constraints.functions)) == (choice, names)


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        ([SEARCH], "required", "tool_choice"),
        ([SEARCH], SEARCH, "tool_choice.type"),
        (TOOLS, {"type": "allowed_tools", "tools": [named("lost")]}, "tool_choice.tools[0]"),
        (
            TOOLS,
            {"type": "allowed_tools", "allowed_tools": {"mode": "any", "tools": []}},
            "tool_choice.allowed_tools.mode",
        ),
        ([{"type": "custom"}], "auto", "tools[0].custom"),
        ([{"type": "custom", "name": "a", "format": {"type": "xml"}}], "auto", "tools[0].format.type"),
        ([PATCH, named("patch")], "auto", "tools[1].function.name"),
    ],
)
def test_a_refusal_names_its_field(tools, choice, field):
    with pytest.raises(FieldError) as refusal:
        checked(tools, choice)
    assert refusal.value.field == field


CITY = {"city": {"type": "string"}}


@pytest.mark.parametrize(
    ("given", "mended"),
    [
        ({"type": "dict", "properties": CITY, "required": ["city"]}, {"properties": CITY, "required": ["city"]}),
        ({"type": None, "properties": CITY}, {"properties": CITY}),
        ({"properties": []}, {"properties": {}}),
        ({"properties": CITY, "required": None}, {"properties": CITY, "required": []}),
        ({"properties": CITY, "required": "city"}, {"properties": CITY, "required": []}),
        (["city"], {}),
        ("city", {}),
    ],
)
def test_a_broken_schema_costs_only_its_keyword_unless_it_is_strict(given, mended, caplog):
    def tools(**more):
        return [{"type": "function", "function": {"name": "f", "parameters": given, **more}}]

    assert prepared(tools=tools()).constraints.functions["f"] == {"type": "object", **mended}
    assert "tools[0].function.parameters" in caplog.text
    with pytest.raises(FieldError, match=r"tools\[0\]\.function\.parameters"):
        checked(tools(strict=True))


@pytest.mark.parametrize(
    ("form", "schema", "is_strict"),
    [
        ({"schema": {"const": 1}, "strict": True}, {"const": 1}, True),
        ({"schema": {"const": 1}, "json_schema": {"schema": {"const": 2}}}, {"const": 2}, False),
        ({"schema": {"const": 1}, "json_schema": {"schema": {}}}, {}, False),
        ({"json_schema": {"schema": "a"}}, {"type": "object"}, False),
    ],
)
def test_the_schema_of_a_response_format(form, schema, is_strict):
    _, constraints = checked(form={"type": "json_schema", **form})
    assert (constraints.schema, constraints.is_strict) == (schema, is_strict)


@pytest.mark.parametrize("parameters", [None, {}, [], ""])
def test_empty_parameters_mean_no_arguments(parameters):
    (tool,), constraints = checked([{"function": {"name": "f", "parameters": parameters}}])
    assert tool["function"]["parameters"] in (None, {})
    assert constraints.functions["f"] == {"type": "object", "properties": {}}


def test_the_older_functions_join_the_tools_once():
    assert with_functions(TOOLS[:1], [tool["function"] for tool in TOOLS]) == TOOLS


def test_custom_calls_and_tool_references_in_a_history():
    call = {"id": "abcdefgh1", "type": "custom", "custom": {"name": "patch", "input": "a\n"}}
    found = [{"type": "tool_reference", "name": "find"}]

    def text(call, result):
        return prepared(
            [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
        ).text

    assert text(call, found) == text(chats.call("patch", {"input": "a\n"}), "find")


def decoded(text, cuts):
    decoder, bounds = InputDecoder(), [0, *sorted(cuts), len(text)]
    return "".join(decoder.push(text[start:end]) for start, end in pairwise(bounds))


CUTS = st.lists(st.integers(0, 60), max_size=30)


@given(st.text('a"\\\n\x01/u🦙é'), st.booleans(), st.sampled_from([None, 1]), CUTS)
def test_a_custom_input_is_decoded_however_it_is_divided(value, is_ascii, indent, cuts):
    text = json.dumps({"input": value}, ensure_ascii=is_ascii, indent=indent)
    assert decoded(text, [min(cut, len(text)) for cut in cuts]) == value


@given(st.lists(st.sampled_from(['"', "\\", "u", "d83e", "dd99", "n", "x", "}", "0"])), CUTS)
def test_any_arguments_give_one_valid_input(pieces, cuts):
    text = '{"input": "' + "".join(pieces)
    assert decoded(text, [min(cut, len(text)) for cut in cuts]).encode() == decoded(text, []).encode()


JSON = st.recursive(
    st.sampled_from([None, True, 0, "", "function", "custom", "grammar", "lark", "allowed_tools", "json_schema", "f"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "type",
                    "function",
                    "custom",
                    "name",
                    "format",
                    "grammar",
                    "syntax",
                    "definition",
                    "parameters",
                    "properties",
                    "required",
                    "tools",
                    "mode",
                    "allowed_tools",
                    "json_schema",
                    "schema",
                    "strict",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@given(st.lists(JSON, max_size=2), JSON, JSON)
def test_any_json_is_taken_or_refused_by_field(tools, choice, form):
    for request in ([tools], [[named("f")], choice], [[], "auto", form]):
        with suppress(FieldError):
            checked(*request)


def test_the_llama_class_answers_with_a_custom_call(tiny_path):
    with Llama(tiny_path, n_ctx=1024, chat_format=TEMPLATES["hermes"]) as llama:
        options = {"tools": [SEARCH, PATCH], "tool_choice": named("patch", "custom"), "seed": 1}
        message = llama.create_chat_completion(QUESTION, **options)["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": 'a"\né'}
    assert "function_call" not in message


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"type": "integer"}, "strict": True},
        {"json_schema": {"name": "a", "type": "integer", "strict": True}},
        {"json_schema": {"name": "a", "strict": True}, "schema": {"type": "integer"}},
        {"json_schema": {"schema": {"type": "integer"}}, "strict": True},
    ],
)
@pytest.mark.parametrize("kind", ["json_schema", "json_object"])
def test_an_answers_schema_and_strict_are_found_wherever_they_stand(kind, fields):
    constraints = checked_tools([], None, True, {"type": kind, **fields}, ())[1]
    assert (constraints.schema, constraints.is_strict) == ({"type": "integer"}, True)


@pytest.mark.parametrize(("properties", "is_open"), [([{"name": "city"}], True), ("city", True), ([], False)])
def test_malformed_properties_forbid_no_argument(properties, is_open):
    tools = [{"name": "f", "parameters": {"type": "object", "properties": properties}}]
    request = ChatRequest(chats.QUESTION, tools, "required", lenient_tools=["f"])
    prompt = ChatFormat(chats.vocab(), chats.TEMPLATES["hermes"]).prepare(request)
    call = '<tool_call>\n{"name": "f", "arguments": {"city": 1}}\n</tool_call>'
    assert chats.is_allowed(chats.vocab(), prompt, call) == ("city" in prompt.text) == is_open
