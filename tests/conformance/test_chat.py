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
SYNTAXES = {
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen-QwQ-32B": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "Qwen3-Coder": "Qwen-XML",
    "Qwen3.5-4B": "Qwen-XML",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen-XML",
    "StepFun3.5-Flash": "Qwen-XML",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama 3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama 3",
    "meetkai-functionary-medium-v3.1": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "DeepSeek",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek",
    "deepseek-ai-DeepSeek-V4": "DeepSeek",
    "openai-gpt-oss-120b": "Harmony",
}
THOUGHT_IN_CONTENT = [*QUESTION, {"role": "assistant", "content": "<think>a</think>b"}, *QUESTION]
THOUGHT_APART = [*QUESTION, {"role": "assistant", "content": "b", "reasoning_content": "a"}, *QUESTION]
ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|call|>")
THOUGHT_ELSEWHERE = {
    "LFM2.5-VL": {"thinking": "a"},
    "mistralai-Ministral-3-14B-Reasoning-2512": {
        "content": [{"type": "thinking", "thinking": "a"}, {"type": "text", "text": "b"}]
    },
}


def published(name):
    if name not in PUBLISHED:
        pytest.skip(f"LLAMA_CPP_SOURCE has no template {name}")
    return PUBLISHED[name]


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
    assert api.llama_chat_builtin_templates() == libllama.ask(record_chats.builtin_names)
    conversations = [[], *chats.ROLE_CHATS]
    for name in api.llama_chat_builtin_templates():
        assert applied(name, conversations) == libllama.ask(record_chats.applied, name, conversations), name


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
            assert ours == theirs(PUBLISHED[name], messages, tools, prompt, **variables)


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


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_request_with_tools_gives_the_prompt_that_transformers_does(name):
    source = published(name)
    native = tool_capabilities_of(source)
    calls = CALLS if native.has_parallel else CALLS[:1]
    request = ChatRequest(chats.with_calls(calls, None), TOOLS if native.lists_tools else ())
    expected = theirs(
        source, chats.with_calls(calls, native.no_content, native.wants_text), request.tools or None, **DEFAULTS
    )
    assert ChatFormat(chats.vocab(), source).prepare(request).text == expected


@pytest.mark.parametrize("markup", chats.MARKUP_KINDS)
@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_that_a_published_template_writes_are_allowed_and_parsed_back(name, markup):
    source, vocab = published(name), chats.vocab(markup)
    native = tool_capabilities_of(source)
    assert native.syntax.name == SYNTAXES[name]
    single = [] if name == "deepseek-ai-DeepSeek-R1-Distill-Llama-8B" else [CALLS[:1], CALLS[1:]]  # it omits the end
    for calls in [*single, CALLS] if native.has_parallel else single:
        messages = chats.with_calls(calls, native.no_content, native.wants_text)
        turn = theirs(source, messages, TOOLS, False).rpartition(QUESTION[0]["content"])[2]
        start = turn.index(
            {"Harmony": " to="}.get(SYNTAXES[name], "{" if native.syntax.is_bare else native.syntax.marker)
        )
        reply = turn[start : min(at for end in ENDS_OF_TURN if (at := turn.find(end, start)) >= 0)]
        for choice in ("auto", "required"):
            prompt = ChatFormat(vocab, source).prepare(ChatRequest(QUESTION, TOOLS, choice))
            thought = "Hm.\n</think>\n\n" if prompt.text.rstrip().endswith("<think>") else ""
            assert chats.is_allowed(vocab, prompt, thought + reply), reply
            reasoning, content, found = chats.parsed(prompt, *chats.as_generated(vocab, prompt, thought + reply))
            assert (reasoning, content, chats.decoded(found)) == (thought[:3], "", calls)
