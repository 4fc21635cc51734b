import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.common.chat.reader import MAX_GAP, Reader
from pyllama.core.chat.template import ChatTemplate
from pyllama.errors import ArgumentError, GrammarError
from tests.support import chats, tiny
from tests.support.chats import CALLS, QUESTION, TEMPLATES, TOOLS, decoded, parsed

HERMES, XML, HARMONY = TEMPLATES["hermes"], TEMPLATES["qwen-xml"], TEMPLATES["harmony"]
CALL = '<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}}\n</tool_call>'
FOUND = [("find", '{"city": "Oslo"}')]
NAMED = {"type": "json_object", "schema": {"type": "object", "properties": {"name": {"type": "string"}}}}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"city": "Oslo"}'


def prepared(template, tools=TOOLS, markup="spelled", **request):
    return ChatFormat(chats.vocab(markup), template).prepare(ChatRequest(QUESTION, tools, **request))


def allows(template, reply, markup="spelled", **request):
    return chats.is_allowed(chats.vocab(markup), prepared(template, markup=markup, **request), reply)


def calls_for(name):
    return CALLS[1:] if name in ("llama3", "harmony") else CALLS


def written(name):
    """The calls as the template has them."""
    messages = chats.with_calls(calls_for(name), as_text=name == "deepseek-r1")[1:2]
    text = ChatTemplate(TEMPLATES[name]).render(messages, False, tools=None).partition("assistant")[2]
    return text.removeprefix("<|end_header_id|>").removesuffix("<|im_end|>").removesuffix("<|call|>")


@pytest.mark.parametrize("markup", chats.MARKUP_KINDS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_allowed_and_parsed_back(name, markup):
    vocab, reply = chats.vocab(markup), written(name)
    for choice in ("auto", "required"):
        prompt = prepared(TEMPLATES[name], markup=markup, tool_choice=choice)
        assert chats.is_allowed(vocab, prompt, reply)
        assert not chats.is_allowed(vocab, prompt, reply.replace("code", "cod"))
        reasoning, content, calls = parsed(prompt, *chats.as_generated(vocab, prompt, reply))
        assert (reasoning, content, decoded(calls)) == ("", "", calls_for(name))
    assert not allows(TEMPLATES[name], reply, markup, tool_choice="none")


@pytest.mark.parametrize("markup", ["spelled", "control"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_allowed_unless_a_call_is_required(name, markup):
    start = "<|channel|>final<|message|>" if name == "harmony" else ""
    for answer in ('{"name": "Bob"}', "a < b [1]\n"):
        assert allows(TEMPLATES[name], start + answer, markup)
        assert not allows(TEMPLATES[name], start + answer, markup, tool_choice="required")
        assert parsed(prepared(TEMPLATES[name]), start + answer) == ("", answer, [])
    as_json = {"markup": markup, "response_format": NAMED}
    assert allows(TEMPLATES[name], start + '{"name": "Bob"}', **as_json)
    assert allows(TEMPLATES[name], written(name), **as_json)
    assert not allows(TEMPLATES[name], start + "Bob", **as_json)


@pytest.mark.parametrize("name", TEMPLATES)
def test_deltas_join_to_one_message_however_the_text_is_divided(name):
    prompt, reply = prepared(TEMPLATES[name] + "{# <think> #}"), written(name)
    parts = st.sampled_from([reply, *chats.MARKUP.split(), ANALYSIS, *' \n"\\{}<[é'])
    slices = st.tuples(st.just(0) | st.integers(0, len(reply)), st.integers(0, len(reply)))

    @settings(max_examples=40)
    @given(st.lists(parts | slices.map(lambda ends: reply[slice(*ends)]), max_size=6).map("".join), st.randoms())
    def check(text, random):
        cuts = [0, *sorted(random.choices(range(len(text) + 1), k=5)), len(text)]
        whole = parsed(prompt, text)
        assert parsed(prompt, *text) == whole
        assert parsed(prompt, *map(text.__getitem__, map(slice, cuts, cuts[1:]))) == whole

    check()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_that_is_cut_short_loses_no_text(name):
    prompt, reply = prepared(TEMPLATES[name]), written(name)
    for length in range(len(reply)):
        _, content, calls = parsed(prompt, reply[:length])
        assert calls or content == reply[:length]
        kept = json.dumps([content, calls], ensure_ascii=False)
        values = ("São P", "if a < b", "-1.")
        assert [word for word in values if word in reply[:length]] == [word for word in values if word in kept]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_that_are_cut_short_leave_no_markup_in_the_content(name, choice):
    prompt, reply = prepared(TEMPLATES[name], tool_choice=choice), written(name)
    for length in range(len(reply)):
        _, content, calls = parsed(prompt, reply[:length])
        assert content == ("" if calls or choice == "required" else reply[:length]), reply[:length]
        assert parsed(prompt, *reply[:length])[1:] == (content, calls)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Let me see.\n\n{CALL}\n", ("Let me see.", FOUND)),
        (f"{CALL}\nDone.\n{CALL}", ("Done.", FOUND * 2)),
        ('<tool_call>{"arguments":{"city": "Oslo"},"name":"find"}</tool_call>', ("", FOUND)),
        ('<tool_call>{"name": "find", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>', ("", FOUND)),
        ('<tool_call>{"name": "find"}</tool_call>', ("", [("find", "{}")])),
        ('<tool_call>{"name": "find", "arguments": {"a": "</tool_call>"}}', ("", [("find", '{"a": "</tool_call>"}')])),
        ('<tool_call>{"name": "find", "arguments": {"a": 1</tool_call>', ("</tool_call>", [("find", '{"a": 1')])),
        (CALL.replace("}}", '}, "why": 1}'), (', "why": 1}\n</tool_call>', FOUND)),
        (CALL.replace("find", "other"), None),
        (CALL.replace('"find"', '"\\ud800"'), None),
        ("a <tool_call> b <tool_call>\n", None),
    ],
)
def test_loose_and_malformed_calls(reply, expected):
    assert parsed(prepared(HERMES), *reply)[1:] == (expected or (reply, []))


def test_plain_chat_passes_text_on_at_once():
    prompt = prepared(tiny.TEMPLATE, ())
    assert (prompt.constraint, prompt.stops, prompt.shown) == (None, [], frozenset())
    parser = prompt.parser()
    for piece in (" \n", "<", "think>", CALL, " "):
        assert parser.push(piece) == [{"content": piece}]
    assert parser.push("", last=True) == []
    with pytest.raises(ArgumentError, match="last text"):
        parser.push("more")


@pytest.mark.parametrize("name", TEMPLATES)
def test_arguments_stream_before_the_call_ends(name):
    deltas = prepared(TEMPLATES[name]).parser().push(written(name).partition("a < b")[0])
    assert deltas[-1]["tool_calls"][0]["function"] == {"name": "find_all", "arguments": '{"code": "if '}


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>", '<tool_call>{"name": "find", "arguments": {"a": "'])
@pytest.mark.parametrize("piece", [" ", "<", "\\"])
def test_the_reader_never_gathers_text_to_scan_again(monkeypatch, start, piece):
    lengths, feed = [], Reader.feed
    monkeypatch.setattr(Reader, "feed", lambda self, *given: (feed(self, *given), lengths.append(len(self._text))))
    parsed(prepared(chats.THINKER), start, *[piece] * 500)
    assert max(lengths[1:]) < MAX_GAP + 20


@pytest.mark.parametrize(
    ("template", "options", "reply", "expected"),
    [
        (chats.THINKER, {}, "\n<think>\nHm.\n</think>\n\nYes\n", ("Hm.", "Yes\n", [])),
        (chats.THINKER, {}, f"<think>Or {CALL}?</think>{CALL}", (f"Or {CALL}?", "", FOUND)),
        (chats.THINKER, {}, " Use <think> tags", ("", " Use <think> tags", [])),
        (chats.THINKER, {}, "<think>Hm</thi", ("Hm</thi", "", [])),
        (
            chats.THINKER,
            {"parse_reasoning": False},
            f"<think>{CALL}</think>{CALL}",
            ("", f"<think>{CALL}</think>", FOUND),
        ),
        (chats.BEGINS_THINKING, {}, "Hm.</think>Yes", ("Hm.", "Yes", [])),
        (chats.BEGINS_THINKING, {"parse_reasoning": False}, "Hm.</think>Yes", ("", "<think>Hm.</think>Yes", [])),
        (chats.BEGINS_THINKING, {"reasoning": False}, "Yes", ("", "Yes", [])),
        (HERMES + "{# [THINK] #}", {}, "[THINK]Hm.[/THINK]Yes", ("Hm.", "Yes", [])),
        (HARMONY, {}, f"{ANALYSIS}<|channel|>final<|message|>Yes<|return|>", ("Hm.", "Yes", [])),
        (HARMONY, {}, f"{ANALYSIS * 2}{HARMONY_CALL}<|call|>", ("Hm.\nHm.", "", FOUND)),
        (HARMONY, {}, ANALYSIS.replace("analysis", "commentary") + HARMONY_CALL, ("", "Hm.", FOUND)),
        (HARMONY, {}, HARMONY_CALL.replace("functions", "web"), ("", HARMONY_CALL.replace("functions", "web"), [])),
        (HARMONY, {}, "No header", ("", "No header", [])),
        ("gpt-oss", {}, f"{ANALYSIS}<|channel|>final<|message|>{CALL}", ("Hm.", "", FOUND)),
    ],
)
def test_reasoning(template, options, reply, expected):
    assert parsed(prepared(template, **options), *reply) == expected


@pytest.mark.parametrize("markup", chats.MARKUP_KINDS)
def test_reasoning_may_precede_a_constrained_answer_or_call(markup):
    for answer, options in [(CALL, {"tool_choice": "required"}), ("{}", {"tools": (), "response_format": NAMED})]:
        thought = "I could say {, or <b.\n</think>\n\n"
        assert allows(chats.THINKER, answer, markup, **options)
        assert allows(chats.THINKER, f"<think>{thought}{answer}", markup, **options)
        assert not allows(chats.THINKER, f"<think>{thought}No", markup, **options)
        assert not allows(chats.THINKER, f"<think>{thought}{answer}", markup, reasoning=False, **options)
        assert allows(chats.BEGINS_THINKING, thought + answer, markup, **options)
        assert allows(chats.BEGINS_THINKING, answer, markup, **options) == (answer == CALL)  # which ends reasoning
    assert allows(chats.THINKER, f"<think>Hm.</think>\nLet me see.\n{CALL}", markup)
    assert allows(HARMONY, ANALYSIS + HARMONY_CALL, markup, tool_choice="required")
    assert allows(HARMONY, f"{ANALYSIS}<|channel|>final<|message|>{{}}", markup, response_format=NAMED)
    assert allows("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>{CALL}", markup, tool_choice="required")


def test_the_choice_of_tool_and_the_number_of_calls_are_enforced():
    def named(name):
        return {"type": "function", "function": {"name": name}}

    assert allows(HERMES, f"{CALL}\n{CALL}")
    assert not allows(HERMES, f"{CALL}\n{CALL}", parallel_tool_calls=False)
    assert allows(HERMES, CALL, tool_choice=named("find"))
    assert not allows(HERMES, CALL, tool_choice=named("find_all"))
    assert not allows(HERMES, CALL.replace('"Oslo"', '"Oslo", "unlisted": 1'))


@pytest.mark.parametrize(
    ("schema", "text", "value", "wrong"),
    [
        ({"type": "string"}, "12", "12", None),
        ({"type": "string"}, '\n "a"\n', '\n "a"\n', None),
        ({"type": "string", "maxLength": 2}, "éé", "éé", "abc"),
        ({"type": "string", "pattern": r"^\d+/a$"}, "12/a", "12/a", "12/ab"),
        ({"type": "string", "pattern": r"^a|b$"}, "ax", "ax", "xax"),
        ({"type": "integer", "minimum": 1}, "12", 12, "0"),
        ({"type": "boolean"}, "False", False, "None"),
        ({"type": ["string", "null"]}, "null", None, None),
        ({"type": ["string", "null"]}, "12", "12", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None, "True"),
        ({"enum": ["1", "a b", 2]}, "a b", "a b", "a"),
        ({"enum": ["1", "a b", 2]}, "2", 2, "3"),
        ({"enum": ["1", "a b", 2]}, "1", "1", "3"),
        ({"$ref": "#/$defs/word"}, "12", "12", None),
        ({"type": "array", "items": {"$ref": "#/$defs/word"}}, '["a"]', ["a"], "[1]"),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"x": []}]', [{"x": []}], "[{}]"),
        ({}, "[1]", [1], None),
        ({}, "NaN", "NaN", None),
    ],
)
def test_a_tags_value_follows_its_schema(schema, text, value, wrong):
    tool = chats.tool("f", ["x"], x=schema)
    tool["function"]["parameters"]["$defs"] = {"word": {"type": "string"}}
    reply = "<tool_call>\n<function=f>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>".format
    assert allows(XML, reply(text), tools=[tool])
    assert wrong is None or not allows(XML, reply(wrong), tools=[tool])
    assert decoded(parsed(prepared(XML, [tool]), *reply(text))[2]) == [("f", {"x": value})]


@pytest.mark.parametrize("template", [HERMES, XML])
def test_a_schema_that_cannot_be_used_is_refused_by_name(template):
    with pytest.raises(GrammarError, match=r"^tools\[0\].function.parameters: "):
        prepared(template, [chats.tool("f", x={"type": "nonsense"})])
    with pytest.raises(GrammarError, match="response_format"):
        prepared(template, response_format={"type": "json_schema", "schema": {"$ref": "#/nowhere"}, "strict": True})
