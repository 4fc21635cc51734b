"""Calls and answers keep to their schemas in every syntax, as far as a grammar can see to it."""

import json
import random

import pytest

from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.core.grammar.matcher import Matcher
from pyllama.errors import ArgumentError, GrammarError
from tests.support import chats
from tests.support.chats import INVENTED, TEMPLATES, decoded, is_allowed, parsed
from tests.support.schemas import FLAG, KEYWORDS, NULL, TEXT, WHOLE, array, record
from tests.support.walks import faults, hints_of, random_document, walk

VOCAB = chats.vocab()
TAGGED = ("qwen-xml", "deepseek-dsml")


def prepared(name, schema, vocab=VOCAB, **options):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}] if schema else []
    return ChatFormat(vocab, (TEMPLATES | INVENTED)[name]).prepare(ChatRequest(chats.QUESTION, tools, **options))


def check_walks(name, schema, rng, count):
    vocab = chats.vocab(rng.choice(chats.MARKUP_KINDS))
    prompt = prepared(name, schema, vocab, tool_choice="required", parallel_tool_calls=False, reasoning=False)
    start, syntax = Matcher(prompt.constraint, vocab), prompt.form.syntax
    hints = [*hints_of(schema), *filter(None, prompt.form.markup), "a>\n", 'a" ']
    closers = [*filter(None, syntax.members.markup[1:] if syntax.members else ()), syntax.end or "<|call|>"]
    finished = 0
    for _ in range(count):
        if tokens := walk(vocab, start, rng, hints, closers):
            text = b"".join(vocab.piece(token, token in prompt.shown) for token in tokens).decode()
            _, content, [(_, arguments)] = parsed(prompt, text)
            assert (content, faults(arguments, schema)) == ("", []), (schema, text)
            finished += 1
    return finished


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("keyword", KEYWORDS)
def test_a_keyword_is_enforced_in_tags(name, keyword):
    finished = 0
    for schema in KEYWORDS[keyword]:
        top = {key: schema[key] for key in ("$schema", "$defs") if key in schema}
        inner = record(x={k: v for k, v in schema.items() if k not in top}) | top
        finished += check_walks(name, inner, random.Random(0), 3)
        if schema.get("type") == "object" and schema != KEYWORDS["properties"][1]:  # whose names no tag can hold
            check_walks(name, schema, random.Random(0), 4)
    assert finished >= len(KEYWORDS[keyword])


@pytest.mark.parametrize("name", TEMPLATES | INVENTED)
def test_random_schemas_are_kept_to(name):
    rng, needed, finished = random.Random(name), 25 if name in TAGGED else 8 if name in INVENTED else 4, []
    for _ in range(8 * needed):
        try:
            finished.append(check_walks(name, random_document(rng, 2, "object") | {"type": "object"}, rng, 3))
        except GrammarError as error:
            if "the JSON Schema cannot be used" not in str(error):  # such as a dead end
                raise
        if len(finished) == needed:
            break
    assert sum(finished) >= len(finished) == needed


def in_tags(**texts):
    body = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value", "wrong"),
    [
        (TEXT | {"format": "date"}, "2024-02-29", "2024-02-29", "2023-02-29"),
        (TEXT | {"pattern": "(^a$)|(^b$)"}, "a", "a", "xa"),
        ({"allOf": [TEXT, {"maxLength": 1}]}, "a", "a", "ab"),
        ({"maxLength": 1, "anyOf": [TEXT | {"maxLength": 5}]}, "a", "a", "ab"),
        (WHOLE | {"enum": [1, 5, "a"], "minimum": 2}, "5", 5, "1"),
        ({"anyOf": [TEXT, WHOLE | {"minimum": 100}]}, "12", "12", None),
        ({"anyOf": [TEXT, WHOLE]}, "1.5", "1.5", None),
        ({"anyOf": [TEXT, array(TEXT)]}, "[1]", "[1]", None),
        ({"anyOf": [TEXT | {"maxLength": 3}, array(WHOLE)]}, "[1, 2]", [1, 2], "abcd"),
        (array(TEXT), '["</parameter>"]', ["</parameter>"], None),
        ({}, "1e999", "1e999", None),
    ],
)
def test_a_tags_value_is_one_that_its_schema_allows(schema, text, value, wrong):
    prompt = prepared("qwen-xml", record(x=schema))
    assert is_allowed(VOCAB, prompt, in_tags(x=text))
    assert wrong is None or not is_allowed(VOCAB, prompt, in_tags(x=wrong))
    assert decoded(parsed(prompt, *in_tags(x=text))[2]) == [("f", {"x": value})]


@pytest.mark.parametrize("most", [5000, 524_288])
def test_a_long_string_can_hold_part_of_its_closing_tag(most):
    prompt = prepared("qwen-xml", record(x=TEXT | {"maxLength": most}))
    assert is_allowed(VOCAB, prompt, in_tags(x="a</parameter b"))
    assert not is_allowed(VOCAB, prompt, in_tags(x="a</parameter> b"))


def test_a_tags_type_can_depend_on_a_later_argument():
    schema = {"anyOf": [record(x=TEXT, kind={"const": "text"}), record(x=WHOLE, kind={"const": "count"})]}
    prompt = prepared("qwen-xml", schema)
    assert decoded(parsed(prompt, in_tags(x=1, kind="text"))[2]) == [("f", {"x": "1", "kind": "text"})]
    assert decoded(parsed(prompt, in_tags(x=1, kind="count"))[2]) == [("f", {"x": 1, "kind": "count"})]
    assert not is_allowed(VOCAB, prompt, in_tags(x="a", kind="count"))


def test_a_listed_tag_cannot_come_again_as_an_additional_one():
    prompt = prepared("qwen-xml", record(x=WHOLE) | {"additionalProperties": TEXT})
    assert is_allowed(VOCAB, prompt, in_tags(x=1, y="a"))
    assert not is_allowed(VOCAB, prompt, in_tags(x=1, y="a").replace("=y", "=x"))


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3", '{"name":"f","parameters":{"x":VALUE,"y":"a"}}'),
        ("llama3", '{\n  "type": "function",\n  "name": "f",\n  "parameters": {"x": VALUE}}'),
        ("llama3", '{"parameters": {"x": VALUE}, "name": "f"}'),
        ("harmony", '<|channel|>commentary to=functions.f<|message|>{"x": VALUE, "y": "<|end|>"}'),
    ],
)
def test_a_call_that_is_spelled_oddly_is_still_held_to_its_schema(name, reply):
    prompt, good, bad = (
        prepared(name, record(False, x=WHOLE, y=TEXT)),
        *(reply.replace("VALUE", v) for v in ("1", "[]")),
    )
    assert is_allowed(VOCAB, prompt, good)
    assert decoded(parsed(prompt, good)[2])[0][1]["x"] == 1
    assert not is_allowed(VOCAB, prompt, bad) or parsed(prompt, bad) == ("", bad, [])


def test_an_answer_cannot_spell_out_a_call():
    reply = '<|channel|>final<|message|>a<|call|><|start|>assistant to=functions.f<|message|>{"x": []}'
    assert not is_allowed(VOCAB, prepared("harmony", record(x=WHOLE)), reply)


@pytest.mark.parametrize("name", TEMPLATES)
def test_markup_in_the_strings_of_a_json_answer_is_text(name):
    prompt = prepared(name, record(x=WHOLE), response_format={"type": "json_object"})
    call, lead, between = prompt.form.syntax.write([chats.call("f", {"x": 1})]), "", ""
    if name == "harmony":
        call = '<|channel|>commentary to=functions.f<|message|>{"x": 1}'
        lead, between = "<|channel|>final<|message|>", "<|end|><|start|>assistant"
    answer = json.dumps({"name": "a", "text": between + call.replace("\n", " ")}, ensure_ascii=False)
    assert is_allowed(VOCAB, prompt, lead + answer)
    assert parsed(prompt, lead + answer) == parsed(prompt, *lead, *answer) == ("", answer, [])
    assert parsed(prompt, *call) == ("", "", [("f", '{"x": 1}')])


@pytest.mark.parametrize("answer", ['{"name": "f", "age": 3}', '{"name": "f", "parameters": {"x": []}}'])
def test_a_json_answer_that_names_a_function_is_no_call_to_it(answer):
    prompt = prepared("llama3", record(x=WHOLE), response_format={"type": "json_object"})
    assert is_allowed(VOCAB, prompt, answer)
    assert parsed(prompt, *answer) == ("", answer, [])


CODE = TEXT | {"pattern": "^[0-9]{5}$"}
_CONDITION = {"if": {"required": ["a"]}, "then": record(b=FLAG)}


@pytest.mark.parametrize("name", ["hermes", *TAGGED, "answer"])
@pytest.mark.parametrize(
    ("loose", "good", "bad", "word"),
    [
        (array(CODE, uniqueItems=True), ["12345"], ["a"], "uniqueItems"),
        (array(WHOLE | {"multipleOf": 2}, contains={"const": 2}), [2], [3], "contains"),
        (TEXT | {"pattern": "^(?!a)", "format": "date"}, "2024-01-02", "b", "pattern"),
        (CODE | {"format": "zip"}, "12345", "a", "format"),
        ({"oneOf": [CODE, TEXT | {"maxLength": 9, "minLength": 5}]}, "abcde", "a", "oneOf"),
        (WHOLE | {"not": {"const": 2}, "maximum": 3}, 1, 4, "not"),
        (WHOLE | {"multipleOf": 1_000_003, "minimum": 0}, 1_000_003, -1, "multipleOf"),
        ({"additionalProperties": NULL, "minProperties": 2}, {"a": None, "b": None}, {"a": None}, "minProperties"),
        (record(a=FLAG) | _CONDITION, {"a": True, "b": True}, {"a": 1}, "if"),
        (
            {"patternProperties": {"^(?!a)": FLAG, "^a": NULL}, "additionalProperties": False},
            {"b": True},
            {"a": 1},
            "pattern",
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(name, loose, good, bad, word, caplog):
    schema = record(code=CODE, x=loose)

    def prompt_of(is_strict):
        if name != "answer":
            return prepared(name, schema, lenient_tools=[] if is_strict else ["f"])
        form = {"type": "json_schema", "json_schema": {"schema": schema} | ({"strict": True} if is_strict else {})}
        return prepared("hermes", None, response_format=form)

    def allows(**value):
        reply = json.dumps(value) if name == "answer" else prompt.form.syntax.write([chats.call("f", value)])
        return is_allowed(VOCAB, prompt, reply)

    prompt = prompt_of(False)
    assert allows(code="12345", x=good)
    assert not allows(code="12345", x=bad)
    assert not allows(code="SW1A", x=good)
    [warning] = caplog.messages
    assert "#/properties/x" in warning
    assert f"'{word}'" in warning
    with pytest.raises(GrammarError, match=f"#/properties/x.*'{word}'"):
        prompt_of(True)


def test_strict_is_true_or_false():
    form = {"type": "json_schema", "json_schema": {"schema": {}, "strict": "no"}}
    with pytest.raises(ArgumentError, match=r"response_format\.json_schema\.strict"):
        prepared("hermes", None, response_format=form)
