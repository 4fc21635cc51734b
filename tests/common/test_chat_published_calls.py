"""Replies in the syntaxes of published templates: llama.cpp's cases, and random calls that a template itself writes."""

import json
import os
import random
import re
from functools import cache
from pathlib import Path

import pytest

from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.common.chat.capabilities import capabilities_of, probed
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.errors import FieldError
from tests.support import chats
from tests.support.chats import QUESTION, decoded, is_allowed, parsed
from tests.support.engine import public_data

NAMES = sorted(path.name for path in Path(os.environ.get("PYLLAMA_TEST_DATA", "absent"), "templates").glob("*.jinja"))
# The cases that are read otherwise, by their line from 0.
OTHERWISE = {
    14: "a second <think> is dropped, and not kept as reasoning",
    190: "a call in open reasoning is made only if it ends the reply",
    193: "needs an option that the case does not record",
    209: "needs an option that the case does not record",
    231: "needs an option that the case does not record",
    474: "needs an option that the case does not record",
    232: "an answer in JSON cannot be continued",
    289: "the template has no reasoning to continue",
    290: "the template has no reasoning to continue",
    410: "tags that fit the schema's object are that object, and not a string",
    419: "a header that the prompt already has is content",
    468: "the prompt's own words are not returned as reasoning",
    469: "the prompt's own words are not returned as reasoning",
    522: "a message to a tool that was not offered is content",
    523: "a message to a tool that was not offered is content",
}


@cache
def source(name):
    return public_data(f"templates/{name}").read_text(encoding="utf-8")


def is_read_rightly(case):
    form = case["schema"] and {"type": "json_schema", "json_schema": {"schema": case["schema"]}}
    same = ("messages", "tools", "tool_choice", "parallel_tool_calls", "arguments", "continue_final_message")
    request = ChatRequest(**{key: case[key] for key in same}, response_format=form, reasoning=case["enable_thinking"])
    try:
        prompt = ChatFormat(chats.vocab(), source(case["template"])).prepare(request)
    except FieldError:
        return False
    reasoning, content, calls = whole = parsed(prompt, case["output"])
    assert parsed(prompt, *case["output"]) == whole
    if case["continue_final_message"]:  # llama.cpp gives what the prompt has of the message too
        begun = case["messages"][-1]
        reasoning = begun["reasoning_content"] * (begun["reasoning_content"] in prompt.text) + reasoning
        content = begun["content"] + content
    expected = case["reasoning"].strip(), case["content"].strip(), [tuple(call) for call in case["calls"]]
    is_possible = prompt.constraint is None or is_allowed(chats.vocab(), prompt, case["output"])
    return is_possible and (reasoning.strip(), content.strip(), decoded(calls)) == expected


def test_llama_cpps_replies_are_read_and_allowed():
    cases = list(map(json.loads, public_data("chat_replies.jsonl").read_text(encoding="utf-8").splitlines()))
    assert {line for line, case in enumerate(cases) if not is_read_rightly(case)} == set(OTHERWISE)


OWN_ENDS = ("<|return|>", "<|call|>")  # without which a vocabulary takes <|end|> for the end of a turn
RENAMES = {
    "tool_call": "deed", "TOOL_CALL": "DEED", "TOOLCALL": "DEED", "tool▁call": "deed", "tools_": "deeds_",
    "function": "routine", "parameter": "field", "invoke": "run", "arg_": "slot_", "ARGS": "WITH", "Action": "Deed",
    "ACTION": "DEED", "think": "ponder", "THINK": "PONDER", "channel": "lane", "|start|": "|onset|", "DSML": "QX",
    '<|"|>': "<|q|>", "argument": "input", "message": "note", "minimax": "brand", "item>": "each>", "FINAL": "LAST",
    "|open|": "|in|", "|close|": "|out|", "CDATA": "RAW",
}  # fmt: skip


def renamed(template):
    filters = " | ".join(f"replace({old!r}, {new!r})" for old, new in RENAMES.items())
    return f"{{% filter {filters} %}}{template.rstrip()}{{% endfilter %}}"


PIECES = [
    "a",
    "Zürich",
    "🦙",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "\\n",
    "<b>",
    "</x>",
    "&",
    "{",
    "}",
    "[1]",
    ",",
    ")",
    ":",
    "12",
]


def random_value(rng, pieces, depth=0):
    """A value, and its schema."""
    kind = rng.choice(["string"] * 4 + ["integer", "number", "boolean"] + ["array", "object"] * (depth < 2) * 2)
    if kind == "object":
        members = {key: random_value(rng, pieces, depth + 1) for key in rng.sample("pqrs", rng.randint(0, 3))}
        schema = {"properties": {key: each for key, (_, each) in members.items()}, "additionalProperties": False}
        return {key: value for key, (value, _) in members.items()}, {"type": kind, "description": "Some", **schema}
    if kind == "array":
        value, schema = random_value(rng, pieces, depth + 1)
        return [value] * rng.randint(0, 2), {"type": kind, "description": "Some", "items": schema}
    text = "".join(rng.choices(pieces, k=rng.randint(0, 5)))
    values = {"string": text, "integer": rng.randint(-999, 999), "number": rng.randint(-99, 99) / 8 + 1 / 16}
    return values.get(kind, rng.random() < 0.5), {"type": kind, "description": "Some"}


def random_calls(rng, pieces, most):
    """Tools, and calls to them that have their arguments in another order and leave optional ones out."""
    tools, calls = [], []
    for name in rng.sample(["get", "get_all", "files.read", "save-note", "allocate"], 3):
        keys = rng.sample(["city", "max_days", "oldText", "x", "x2"], rng.randint(0, 4))
        members = {key: random_value(rng, pieces) for key in keys}
        given = rng.sample(keys, rng.randint(0, len(keys)))
        tools.append(chats.tool(name, given[::2], **{key: schema for key, (_, schema) in members.items()}))
        calls.append((name, {key: members[key][0] for key in given}))
    return tools, rng.choices(calls, k=rng.randint(1, most))


def rendered(template, message, tools):
    variables = {"enable_thinking": True, "eos_token": "<|im_end|>"}
    text = probed(template, capabilities_of(template), [*QUESTION, message], tools, False, variables)
    return text.partition(QUESTION[0]["content"])[2]


def calling(calls, content, as_text, thought=""):
    message = chats.with_calls(calls, content, as_text)[1]
    return message | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought)


def writes_calls(template):
    messages = [calling(chats.CALLS[:1], content, as_text) for content in ("", None) for as_text in (False, True)]
    return any("Paulo" in rendered(template, message, chats.TOOLS[:1]) for message in messages)


def reply_in(turn, prompt, thought, postscript):
    """What the model writes of a turn: from where the prompt ends, and up to the tag that stops it."""
    asked = prompt.text.partition(QUESTION[0]["content"])[2].replace(
        postscript and postscript + "<|END_OF_TURN_TOKEN|>", ""
    )
    turn, tags = turn.replace(postscript, ""), prompt.form.layout.think_tags
    shared = re.match(
        "".join(rf"(?:\s*{re.escape(part)}" for part in "".join(asked.split())) + ")?" * len("".join(asked.split())),
        turn,
    )
    is_whole = "".join(shared[0].split()) == "".join(asked.split())
    reply = turn[shared.end() if is_whole else max(shared[0].rfind(mark) + 1 for mark in ">\n ") :]
    if thought not in reply and prompt.form.begins_in == "reasoning" and tags.end not in reply:
        reply = thought + tags.end + reply  # the template drops reasoning that its prompt opens
    return re.split("|".join(map(re.escape, ["<|im_end|>", *prompt.stops])), reply)[0]


@pytest.mark.parametrize("change", [str, renamed], ids=["published", "renamed"])
@pytest.mark.parametrize("name", NAMES or ["none"])
def test_random_calls_that_a_template_writes_come_back(name, change):
    template, rng = change(source(name)), random.Random(name)
    native = tool_capabilities_of(template)
    assert bool(native and native.writes_calls) == writes_calls(template)
    if not writes_calls(template):
        return
    members, pieces = native.syntax.members, PIECES
    if members and members.followers:  # it escapes nothing, so these would be ambiguous
        pieces = [piece for piece in PIECES if piece not in ("\\", "\\n", ",", ")")]
    most = 1 if not native.has_parallel else 2 if "R1-Distill-Llama" in name else 3  # which ends its turn after two
    answer = rendered(template, {"role": "assistant", "content": "Yes"}, chats.TOOLS[:1])
    postscript = "".join(re.findall(r"<\|START_OF_TURN_TOKEN\|><\|SYSTEM_TOKEN\|>Write.*```", answer, re.DOTALL))
    for _ in range(5):
        tools, calls = random_calls(rng, pieces, most)
        thought = f"I wonder: {''.join(rng.choices(PIECES, k=3))}."
        turn = rendered(template, calling(calls, native.no_content, native.wants_text, thought), tools)
        request = ChatRequest(QUESTION, tools, rng.choice(["auto", "required"]), reasoning=True)
        spelled = ChatFormat(chats.vocab(), template).prepare(request)
        reply = reply_in(turn, spelled, thought, postscript)
        tags = re.findall(r"\]<\]\w+\[>\[|<[^\s<>\]\ue000-\ue003]+>|\[/?[A-Z_]+\]", " ".join(spelled.form.markup))
        for vocab in (chats.vocab(), chats.vocab("control", texts=" ".join(sorted({*tags, *OWN_ENDS})))):
            prompt = ChatFormat(vocab, template).prepare(request)
            assert is_allowed(vocab, prompt, reply), reply
            text = chats.as_generated(vocab, prompt, reply)
            reasoning, content, found = whole = parsed(prompt, text)
            assert (reasoning, content, decoded(found)) == (thought * (thought in reply), "", calls), reply
            assert parsed(prompt, *text) == whole


def test_a_text_may_end_with_the_mark_that_its_header_is_made_of():
    prompt = ChatFormat(chats.vocab(), source("meetkai-functionary-medium-v3.2.jinja")).prepare(
        ChatRequest(QUESTION, chats.TOOLS)
    )
    reply = 'all\nSee <b>>>>find\n{"city": "Oslo"}'
    assert is_allowed(chats.vocab(), prompt, reply)
    assert parsed(prompt, reply) == parsed(prompt, *reply) == ("", "See <b>", [("find", '{"city": "Oslo"}')])
