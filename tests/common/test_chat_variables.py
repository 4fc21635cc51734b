"""The variables that a template is given: thinking and its effort, the date, and `functions`."""

import json
import time

import pytest

from pyllama import Llama
from pyllama.common.chat import CHATML, ChatFormat, ChatRequest
from pyllama.common.chat.request import EFFORTS, with_defaults
from pyllama.errors import TemplateError
from tests.support import chats
from tests.support.awkward_chats import published, published_templates
from tests.support.chats import QUESTION, TOOLS

SHOWING = "{{ enable_thinking }} {{ reasoning_effort }}"


def text_of(template, messages=QUESTION, **request):
    return ChatFormat(chats.vocab(), template).prepare(ChatRequest(messages, **request)).text


@pytest.mark.parametrize(
    ("request_fields", "text"),
    [
        ({}, "True "),
        ({"reasoning": False}, "False "),
        ({"reasoning_effort": "low"}, "True low"),
        ({"reasoning_effort": "none"}, "False none"),
        ({"reasoning_effort": "none", "reasoning": True}, "True "),
        ({"reasoning_effort": "none", "arguments": {"enable_thinking": True}}, "False none"),
        ({"reasoning_effort": "high", "arguments": {"enable_thinking": False}}, "False high"),
        ({"reasoning_effort": "high", "arguments": {"reasoning_effort": 0.5}}, "True 0.5"),
        ({"reasoning_effort": "none", "arguments": {"reasoning_effort": "high"}}, "False none"),
    ],
)
def test_thinking_is_on_unless_the_request_says_otherwise(request_fields, text):
    assert text_of(SHOWING, **request_fields) == text


@pytest.mark.parametrize(
    ("request_fields", "defaults", "text"),
    [
        ({}, (False, {}), "False "),
        ({}, (None, {"reasoning_effort": "low"}), "True low"),
        ({"reasoning_effort": "high"}, (False, {"reasoning_effort": "low"}), "False high"),  # as in llama.cpp
        ({"reasoning_effort": "low"}, (None, {"enable_thinking": False}), "False low"),
        ({"reasoning_effort": "low"}, (None, {"reasoning_effort": "none"}), "True low"),
        ({"reasoning_effort": "none", "arguments": {"reasoning_effort": "high"}}, (True, {}), "False none"),
        ({"arguments": {"enable_thinking": True}}, (False, {}), "True "),
        ({"arguments": {"enable_thinking": True}}, (None, {"reasoning_effort": "none"}), "True "),
        ({"reasoning_effort": "none"}, (True, {}), "False none"),
    ],
)
def test_a_request_overrides_a_servers_defaults(request_fields, defaults, text):
    request = with_defaults(ChatRequest(QUESTION, **request_fields), *defaults)
    assert ChatFormat(chats.vocab(), SHOWING).prepare(request).text == text


@pytest.mark.parametrize("name", published_templates())
def test_a_published_template_takes_every_effort(name):
    assert all("Where is it?" in text_of(published(name), reasoning_effort=effort) for effort in EFFORTS)


@pytest.mark.parametrize(
    ("name", "effort", "words"),
    [
        ("openai-gpt-oss-120b", "high", "Reasoning: high"),
        ("muse-glimmer", "low", "strength: low"),
        ("muse-spark", "max", "strength: 256"),
        ("Kimi-K3", "medium", "thinking_effort=high"),
        ("IFM-K2-Horizon", "minimal", "<ifm|think_faster>"),
        ("tencent-Hy3", "xhigh", "reasoning_effort:high"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
        ("ByteDance-Seed-OSS", "none", "thinking budget is 0"),
        ("ibm-granite-granite-3.3-2B-Instruct", "low", "write down your thoughts"),
        ("Cohere2MoE", "none", "<|START_THINKING|><|END_THINKING|>"),
    ],
)
def test_an_effort_is_given_in_the_templates_own_terms(name, effort, words):
    assert words in text_of(published(name), reasoning_effort=effort)


@pytest.mark.parametrize("effort", [None, "none", "high"])
def test_a_template_that_cannot_stop_thinking_gets_its_lowest_level(effort):
    assert "Reasoning: low\n" in text_of(published("openai-gpt-oss-120b"), reasoning=False, reasoning_effort=effort)


def test_a_level_that_stands_for_the_default_is_not_raised():
    template = published("deepseek-ai-DeepSeek-V4")  # it acts only on max
    assert text_of(template, reasoning_effort="high") == text_of(template) != text_of(template, reasoning_effort="max")


def test_a_switch_of_another_name_follows_the_request_unless_it_is_given():
    template = "{{ 'on' if thinking else 'off' }}" + CHATML
    asked = [{}, {"reasoning": True}, {"reasoning": True, "arguments": {"thinking": False}}]
    assert [text_of(template, **one).partition("<")[0] for one in asked] == ["off", "on", "off"]


@pytest.mark.parametrize("name", ["GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "LFM2.5-8B-A1B"])
def test_earlier_reasoning_can_be_preserved(name):
    messages = [*QUESTION, {"role": "assistant", "content": "Here", "reasoning_content": "Thought"}, *QUESTION]
    assert "Thought" not in text_of(published(name), messages)
    assert "Thought" in text_of(published(name), messages, arguments={"preserve_reasoning": True})


def test_the_date_is_todays_unless_it_is_given(monkeypatch):
    strftime = time.strftime
    monkeypatch.setattr(time, "strftime", lambda form, *_: strftime(form, (2031, 3, 7, 0, 0, 0, 4, 66, 0)))
    assert text_of("{{ date_string }}, {{ datetime }}") == "07 Mar 2031, Mar 07 2031"
    assert text_of("{{ date_string }}", arguments={"date_string": "never"}) == "never"


def test_functions_are_the_tools_as_json_for_a_template_that_reads_no_tools():
    template = chats.TEMPLATES["hermes"].replace("{% if tools %}Tools: {{ tools | tojson }}{% endif %}", "")
    assert json.loads(text_of("{{ functions }}@" + template, tools=TOOLS).partition("@")[0]) == TOOLS
    assert text_of("{{ functions is defined }}" + chats.TEMPLATES["hermes"], tools=TOOLS).startswith("False")


def test_llama_takes_a_reasoning_effort(tiny_path):
    llama = Llama(tiny_path, chat_format="{{ raise_exception(enable_thinking ~ ' ' ~ reasoning_effort) }}")
    with pytest.raises(TemplateError, match="True low"):
        llama.create_chat_completion(QUESTION, reasoning_effort="low")
