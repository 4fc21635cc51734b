"""Chat against llama.cpp's built-in formats, and against transformers on the templates that models publish."""

import os
import time
from itertools import combinations
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import include_api as api
from pyllama.common.chat import ChatFormat, ChatRequest
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.core.chat.template import ChatTemplate
from pyllama.core.chat.template_detection import _MARKERS
from pyllama.errors import TemplateError
from tests.conformance import libllama, record_chats
from tests.support import chats, probes
from tests.support.chats import CALLS, QUESTION, TOOLS

FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", "absent"), "models", "templates")
PUBLISHED = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
TOKENS = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
DEFAULTS = {"enable_thinking": True, "date_string": time.strftime("%d %b %Y")}  # as llama.cpp gives them
# They need more than transformers has: a list that can grow, or `tojson` of a generator.
ONLY_FOR_LLAMA_CPP = ("Kimi-K2-Instruct", "Kimi-K2-Thinking", "llama-cpp-deepseek-r1")
THOUGHT_IN_CONTENT = [*QUESTION, {"role": "assistant", "content": "<think>a</think>b"}, *QUESTION]
THOUGHT_APART = [*QUESTION, {"role": "assistant", "content": "b", "reasoning_content": "a"}, *QUESTION]
THOUGHT_ELSEWHERE = {
    "LFM2.5-VL": {"thinking": "a"},
    "mistralai-Ministral-3-14B-Reasoning-2512": {
        "content": [{"type": "thinking", "thinking": "a"}, {"type": "text", "text": "b"}]
    },
}


def theirs(source, messages, tools=None, prompt=True, **variables):
    """None if it is refused."""
    try:
        texts, _ = render_jinja_template(
            [messages], tools, chat_template=source, add_generation_prompt=prompt, **TOKENS, **variables
        )
    except Exception:  # noqa: BLE001
        return None
    return texts[0]


def applied(template, conversations):
    given = [[api.llama_chat_message(*message) for message in chat] for chat in conversations]
    try:
        return [api.llama_chat_apply_template(template, chat, add) for chat in given for add in (False, True)]
    except TemplateError:
        return None


def test_the_built_in_formats_match_llama_cpp():
    assert api.llama_chat_builtin_templates() == sorted([*libllama.ask(record_chats.builtin_names), *chats.NEWER_NAMES])
    conversations = [[], *chats.ROLE_CHATS]
    for name in api.llama_chat_builtin_templates():
        expected = libllama.ask(record_chats.applied, chats.NEWER_NAMES.get(name, name), conversations)
        assert applied(name, conversations) == expected, name


def test_templates_are_recognized_as_llama_cpp_does():
    rows = [" ".join(markers) for _, *markers in _MARKERS]
    partial = [marker for _, *markers in _MARKERS for marker in markers]
    for source in [*PUBLISHED.values(), *rows, *partial, *map(" ".join, combinations(rows, 2)), "mistral", ""]:
        expected = libllama.ask(record_chats.applied, source, chats.ROLE_CHATS[-3:])
        assert applied(source, chats.ROLE_CHATS[-3:]) == expected, source


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_renders_as_in_transformers(name):
    template = ChatTemplate(PUBLISHED[name])
    cases = [(messages, None, {}) for messages in [*probes.CHATS, THOUGHT_IN_CONTENT]]
    cases += [(QUESTION, TOOLS, {"enable_thinking": value}) for value in (False, True)]
    cases += [(chats.with_calls(CALLS[:n], text, False), TOOLS, {}) for n in (1, 2) for text in ("", None, "Wait")]
    for messages, tools, variables in cases:
        for prompt in (False, True):
            try:
                ours = template.render(messages, prompt, tools=tools, documents=None, **TOKENS, **variables)
            except TemplateError:
                ours = None
            expected = theirs(PUBLISHED[name], messages, tools, prompt, **variables)
            assert ours == expected or (expected is None and name in ONLY_FOR_LLAMA_CPP)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_plain_request_gives_the_prompt_that_transformers_does(name):
    marked = [{"role": "user", "content": "a < b[0] <|im_end|>"}]
    for messages in [*probes.CHATS, marked, THOUGHT_APART, [*THOUGHT_IN_CONTENT[:2], *marked]]:
        given = messages
        if messages is THOUGHT_APART and name in THOUGHT_ELSEWHERE:
            given = [messages[0], messages[1] | THOUGHT_ELSEWHERE[name], messages[2]]
        expected = theirs(PUBLISHED[name], given, **DEFAULTS)
        if expected and messages[0]["content"] in expected:
            assert ChatFormat(chats.vocab(), PUBLISHED[name]).prepare(ChatRequest(messages)).text == expected


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_template_that_can_chat_shows_tools_calls_and_results(name):
    if not any("Where is it?" in (theirs(PUBLISHED[name], THOUGHT_IN_CONTENT, tools) or "") for tools in (None, TOOLS)):
        pytest.skip("transformers cannot chat with it either")
    bare = {"type": "function", "function": {"name": "undescribed"}}
    request = ChatRequest(chats.with_calls(CALLS), [*TOOLS, bare])
    text = ChatFormat(chats.vocab(), PUBLISHED[name]).prepare(request).text
    assert [w for w in ("undescribed", "Paulo", "-1.5", "Result 0", "Result 1") if w not in text] == []


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_request_with_tools_gives_the_prompt_that_transformers_does(name):
    source = PUBLISHED[name]
    if not ((native := tool_capabilities_of(source)) and native.writes_calls):
        pytest.skip("it writes no calls")
    calls = CALLS if native.has_parallel else CALLS[:1]
    request = ChatRequest(chats.with_calls(calls, None), TOOLS if native.lists_tools else ())
    expected = theirs(
        source, chats.with_calls(calls, native.no_content, native.wants_text), request.tools or None, **DEFAULTS
    )
    if expected is None:
        pytest.skip("transformers refuses this chat")
    assert ChatFormat(chats.vocab(), source).prepare(request).text == expected
