"""The reply parser on any text, in every syntax and with every kind of reasoning."""

import json
import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.common.chat import ChatPrompt
from pyllama.common.chat.syntax.description import Layout, ReplyForm
from pyllama.common.chat.syntax.learn_layout import layout_of
from pyllama.common.chat.syntax.markup import units
from pyllama.common.chat.syntax.written import HARMONY_LAYOUT, HERMES
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.common.chat.tools import ReplyConstraints
from pyllama.common.generation.reasoning_budget import ANALYSIS, REASONING_TAGS
from tests.support import chats
from tests.support.chats import decoded, parsed

TEMPLATES = chats.TEMPLATES | chats.INVENTED
ALL = tuple(TEMPLATES)
FUNCTIONS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in chats.TOOLS}
TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}

texts = st.text(st.sampled_from(' \n\r\t"\\{}[]<>`,:/=|é🦙a0') | st.characters(codec="utf-8"), max_size=8)
names = st.text("ab_é .", min_size=1)


def values(keys):
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )


def prompt_of(form, functions=FUNCTIONS, choice="auto"):
    return ChatPrompt([], "", None, [], frozenset(), form, ReplyConstraints(functions, choice, True, None))


def form_of(name):
    return ReplyForm(tool_capabilities_of(TEMPLATES[name]).syntax, layout_of(TEMPLATES[name]))


def written(syntax, calls):
    return syntax.write([chats.call(*call) for call in calls])


def divided(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=5)))
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


@st.composite
def forms(draw):
    syntax, layout = form_of(draw(st.sampled_from(ALL)))[:2]
    is_foreign = not layout.has_sections and draw(st.integers(0, 7)) == 7
    if not layout.has_sections:
        layout = HARMONY_LAYOUT if is_foreign else Layout(draw(st.none() | st.sampled_from(REASONING_TAGS)))
    begins_in = draw(st.sampled_from([None, None, "answer", "reasoning" if layout.think_tags else None]))
    continues = bool(begins_in) and draw(st.booleans())
    syntax = None if draw(st.integers(0, 7)) == 7 else syntax
    return ReplyForm(syntax, layout, begins_in, continues, True, draw(st.booleans()), is_foreign)


@st.composite
def replies(draw, form):
    """Whole calls, stretches of them, single marks and any text, in any order."""
    whole = written(form.syntax or HERMES, chats.CALLS)
    words = [word for markup in form.markup for word in (markup, *units(markup))]
    words += [whole, *FUNCTIONS, *ANALYSIS, "final", "<|call|>", '"name": ', '"arguments": ', '"\\ud800"']
    ends = st.integers(0, len(whole))
    stretches = st.builds(lambda start, stop: whole[start:stop], st.just(0) | ends, ends | st.just(len(whole)))
    return "".join(draw(st.lists(st.sampled_from(words) | stretches | texts, max_size=8)))


@settings(max_examples=100)
@given(forms(), st.sampled_from(["auto", "required", "none"]), st.data())
def test_any_text_gives_one_message_however_it_is_divided(form, choice, data):
    prompt, text = prompt_of(form, choice=choice), data.draw(replies(form))
    reasoning, content, calls = whole = parsed(prompt, text)
    assert parsed(prompt, *text) == whole
    assert parsed(prompt, *divided(data, text)) == whole
    assert all(name in FUNCTIONS for name, _ in calls)
    json.dumps(whole, ensure_ascii=False).encode()  # which a lone surrogate would fail
    if not (calls or form.layout.think_tags or form.endings or choice == "required"):
        assert (reasoning, content) == ("", text)


def schema_of(value, depth):
    """Gives the types down to that depth."""
    schema = {"type": TYPES.get(type(value), "object")}
    if depth and isinstance(value, dict):
        schema["properties"] = {key: schema_of(member, depth - 1) for key, member in value.items()}
    if depth and isinstance(value, list):
        schema["prefixItems"] = [schema_of(item, depth - 1) for item in value]
    return schema


@settings(max_examples=100)
@given(st.sampled_from(ALL), st.data())
def test_any_arguments_come_back(name, data):
    """Where arrays and objects are in tags too, only the schema tells [] from "", and inner keys are names of tags."""
    form = form_of(name)
    is_nested = bool(form.syntax.members and form.syntax.members.item)
    arguments = data.draw(st.dictionaries(names, values(names if is_nested else texts), max_size=3))
    schema = schema_of(arguments, math.inf if is_nested else 1)
    calls = [("f", arguments)] * data.draw(st.integers(1, 2))
    _, content, found = parsed(prompt_of(form, {"f": schema}), *divided(data, written(form.syntax, calls)))
    assert (content, decoded(found)) == ("", calls)


@settings(max_examples=50)
@given(st.sampled_from((*REASONING_TAGS, ANALYSIS)), texts, texts, st.data())
def test_any_reasoning_is_parted_from_any_answer(think_tags, reasoning, answer, data):
    has_channels = think_tags is ANALYSIS
    header = "<|start|>assistant<|channel|>final<|message|>" * has_channels
    prompt = prompt_of(ReplyForm(None, HARMONY_LAYOUT if has_channels else Layout(think_tags)))
    found = parsed(prompt, *divided(data, f"{think_tags.start}{reasoning}{think_tags.end}{header}a{answer}"))
    assert found == (reasoning.strip(" \t\r\n"), f"a{answer}", [])


@pytest.mark.parametrize("template", [name for name in ALL if name not in ("nested-tags", "name-last")])
@pytest.mark.parametrize("closing", ["]" * 12_000, ""], ids=["closed", "open"])
def test_deep_nesting_is_passed_on(template, closing):
    nested = "[" * 12_000 + closing  # deeper than Python's JSON parser goes
    text = written(form_of(template).syntax, [("find_all", {"tags": [7]})]).replace("[7]", nested)
    _, _, [(name, arguments)] = parsed(prompt_of(form_of(template)), text)
    assert (name, nested in arguments) == ("find_all", True)
