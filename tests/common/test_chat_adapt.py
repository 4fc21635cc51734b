"""Histories and schemas that templates dislike are adapted, and the others are left alone."""

import json
import re
from itertools import pairwise

import pytest

from pyllama.common.chat import CHATML, ChatFormat, ChatRequest
from pyllama.common.chat.capabilities import capabilities_of
from pyllama.common.chat.templates import compiled
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.common.chat.tool_schemas import fitted
from pyllama.core.chat.builtin_templates import BUILTIN_TEMPLATES
from pyllama.errors import TemplateError
from tests.support import chats
from tests.support.awkward_chats import AwkwardChats, published, published_templates
from tests.support.chats import CALLS, QUESTION, TEMPLATES, TOOLS

MINISTRAL, NEMO = "mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"
GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"


def text_of(template, messages, tools=(), **more):
    request = ChatRequest(messages, tools, lenient_tools=[one["function"]["name"] for one in tools], **more)
    return ChatFormat(chats.vocab(), template).prepare(request).text


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def step(number, content="", **more):
    call = chats.call("find", json.dumps({"city": f"City{number}"}), f"call_{number}")
    return [
        said("assistant", content, tool_calls=[call], **more),
        said("tool", f"Result{number}", tool_call_id=call["id"]),
    ]


def assert_shows_all(template, seeds):
    for seed in seeds:
        awkward = AwkwardChats(seed)
        tools, messages = [awkward.tool() for _ in range(seed % 3)], awkward.messages()
        text = text_of(template, messages, tools)
        # To Harmony they are reasoning, which ends with its turn.
        optional = awkward.preambles if capabilities_of(template).has_channels else []
        assert [one for one in awkward.texts if one not in text and one not in optional] == [], seed


@pytest.mark.parametrize("name", published_templates())
def test_a_published_template_shows_all_of_any_request(name):
    assert_shows_all(published(name), range(30))


@pytest.mark.parametrize("name", [*TEMPLATES, *BUILTIN_TEMPLATES])
def test_a_small_template_shows_all_of_any_request(name):
    assert_shows_all(TEMPLATES.get(name, name), range(30, 42))


@pytest.mark.parametrize("name", published_templates())
def test_what_a_template_shows_in_full_is_not_adapted(name):
    template = published(name)
    native, opening = tool_capabilities_of(template), [said("system", "Obey <a> [b]"), *QUESTION]
    cases = [([*opening, said("assistant", "Here"), said("user", "Why?")], None)]
    if native and native.lists_tools:
        _, calling, result = chats.with_calls(CALLS[:1], "", False)
        cases.append(([*opening, native.shaped(calling), result], TOOLS))
    for messages, tools in cases:
        variables = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "enable_thinking": True, "tools": tools}
        try:
            expected = compiled(template)(messages, True, variables)
        except TemplateError:
            continue
        texts = ("find", "Result 0") if tools else ("Here", "Why?")
        if "Obey" in expected and all(one in expected.rpartition("Where is it?")[2] for one in texts):
            assert text_of(template, messages, tools or ()) == expected


@pytest.mark.parametrize("name", [MINISTRAL, "google-gemma-2-2b-it"])
def test_each_prompt_of_a_loop_starts_with_the_one_before(name):
    messages, texts = [said("system", "Obey")], []
    for more in (QUESTION, step(1, "Look."), step(2), [said("user", "No")], step(3, "So."), [said("system", "Mind")]):
        messages += more
        text = text_of(published(name), messages, TOOLS)
        texts.append(text[: text.rindex(more[-1]["content"])])
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))


def test_roles_are_made_to_alternate_with_few_words():
    def turns(*messages):
        return text_of(published(MINISTRAL), messages).partition("[/SYSTEM_PROMPT]")[2].replace("<|im_end|>", "|")

    assert turns(said("user", "a"), said("assistant", None), said("user", "b")) == "[INST]a\n\nb[/INST]"
    assert turns(said("assistant", "a"), said("user", "b")) == "[INST][/INST]a|[INST]b[/INST]"
    assert turns(*QUESTION, *step(1), said("user", "b")).endswith("Result1[/TOOL_RESULTS]OK.|[INST]b[/INST]")


def test_mistral_nemo_keeps_the_system_message_and_lists_the_tools_once():
    text = text_of(
        published(NEMO), [said("system", "Obey"), *QUESTION, *step(1, "a"), *step(2, "b"), *step(3, "c")], TOOLS
    )
    assert (text.count("Obey"), text.count("[AVAILABLE_TOOLS]")) == (1, 1)


@pytest.mark.parametrize("template", [TEMPLATES["hermes"], CHATML], ids=["native", "fallback"])
def test_results_follow_the_order_of_their_calls_if_nothing_else_tells_them_apart(template):
    *head, first, second = chats.with_calls(CALLS)
    assert text_of(template, [*head, second, first], TOOLS) == text_of(template, [*head, first, second], TOOLS)


def test_a_result_with_no_call_is_the_users():
    text = text_of(published(GPT_OSS), [*QUESTION, said("assistant", "a"), said("tool", "Stray")])
    assert "<|start|>user<|message|><tool_response>\nStray\n</tool_response><|end|>" in text


def test_reasoning_goes_where_the_template_looks_for_it():
    loop = [*QUESTION, *step(1, "Look.", reasoning_content="Hm.")]
    assert "[THINK]Hm.[/THINK]Look.[TOOL_CALLS]" in text_of(published(MINISTRAL), loop, TOOLS)
    assert "analysis<|message|>Hm.\n\nLook.<|end|>" in text_of(published(GPT_OSS), loop, TOOLS)
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Look."}]
    assert text_of(published(MINISTRAL), [*QUESTION, *step(1, parts)]) == text_of(published(MINISTRAL), loop)


def test_a_turn_is_opened_after_results_if_the_template_ended_the_last():
    template = published(GEMMA)
    assert text_of(template, [*QUESTION, *step(1, "Look.")], TOOLS).endswith("Look.<turn|>\n<|turn>model\n")
    assert text_of(template, [*QUESTION, *step(1)], TOOLS).endswith("<tool_response|>")


def test_translategemma_gets_its_languages_from_the_variables():
    languages = {"source_lang_code": "cs", "target_lang_code": "de"}
    text = text_of(published("google-translategemma-4b-it"), QUESTION, arguments=languages)
    assert "Czech text into German:\n\n\nWhere is it?" in text


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *((text, {"arguments": text}) for text in ('{"a": "cut', "[1]", "12", "[" * 5000, '{"a": "\\ud800"}')),
        *((empty, {}) for empty in ("", " ", "null", None)),
        ([1], {"arguments": [1]}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_that_are_no_object_are_shown_as_one_value(given, shown):
    text = text_of(CHATML, [*QUESTION, said("assistant", "", tool_calls=[chats.call("f", given)])])
    assert json.loads(re.search("<tool_call>\n(.*)\n", text)[1]) == {"name": "f", "arguments": shown}


def test_only_the_tool_that_a_template_refuses_is_changed():
    level = chats.tool("set", level={"type": "integer", "enum": [1, 2], "default": 1})
    assert fitted(published(GPT_OSS), [*TOOLS, level])[:2] == TOOLS
    assert "level?: number, // default: 1," in text_of(published(GPT_OSS), QUESTION, [level])


def test_what_a_simpler_schema_cannot_say_is_in_its_description():
    template = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    template += "{{ p.type + ': ' + p.description }}{% endfor %}{% endfor %}"
    tool = chats.tool("f", a={"type": ["null", "integer"], "minimum": 1, "description": "Size"})
    text = text_of(template + TEMPLATES["hermes"], QUESTION, [tool])
    assert text.startswith('integer: Size (JSON Schema: {"type": ["null", "integer"], "minimum": 1})')


def test_definitions_and_parameters_that_a_template_hides_are_shown():
    tool = chats.tool("f", at={"$ref": "#/$defs/At"})
    tool["function"]["parameters"]["properties"]["type"] = {"type": "string", "description": "Hidden"}
    tool["function"]["parameters"]["$defs"] = {"At": {"type": "object", "properties": {"depth": {"type": "number"}}}}
    text = text_of(published(GEMMA), QUESTION, [tool])
    assert "at:{properties:{depth:{" in text
    assert "Hidden" in text
    assert fitted(published("Qwen-Qwen3-0.6B"), [tool]) == [tool]


def holding(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS, "ByteDance-Seed-OSS", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"])
def test_a_property_is_shown_however_deep_it_lies(name):
    inner = holding(altitude={"type": "number"})
    schemas = [
        *({key: [inner]} for key in ("anyOf", "oneOf", "allOf")),
        {"$ref": "#/$defs/At", "$defs": {"At": inner}},
        holding(at={"anyOf": [{"$ref": "#/$defs/At"}, {"type": "null"}], "default": None}) | {"$defs": {"At": inner}},
        *(holding(at={"type": kind, "items": inner}) for kind in ("array", ["array", "null"])),
        holding(at={"type": "object", "additionalProperties": inner}),
        holding(at={"type": "array", "items": holding(description=inner)}),
        holding(at=holding(type=inner)),
    ]
    for schema in schemas:
        tool = {"type": "function", "function": {"name": "f", "description": "Finds", "parameters": schema}}
        assert "altitude" in text_of(published(name), QUESTION, [tool]), schema
        assert fitted(published("Qwen-Qwen3-0.6B"), [tool]) == [tool]


@pytest.mark.parametrize("name", ["Reka-Edge", "muse-spark", GEMMA])
def test_an_agents_long_history_is_taken(name):
    messages = list(QUESTION)
    for at in range(150):
        messages += [said("assistant", "Next", tool_calls=[chats.call("find", {}, f"id{at}")])]
        messages += [said("tool", f"Result{at}:" + "x" * 4000, tool_call_id=f"id{at}")]
    assert text_of(published(name), messages, TOOLS).count("Result") >= 150


def test_a_template_is_spared_the_search_for_a_results_name():
    search = "{% if m.role == 'tool' and not m.name %}{{ raise_exception('Slow') if m.content == 'Long' }}{% endif %}"
    template = "{% for m in messages %}" + search + "{% endfor %}" + published("muse-spark")
    calling = said("assistant", "", tool_calls=[chats.call("find", {}, "id")])
    assert 'name="find"' in text_of(template, [*QUESTION, calling, said("tool", "Long", tool_call_id="id")], TOOLS)


def test_references_that_would_expand_without_bound_are_not_inlined():
    tool = chats.tool("f", at={"$ref": "#/$defs/0"})
    both = [{name: {"$ref": f"#/$defs/{n + 1}"} for name in "ab"} for n in range(40)]
    tool["function"]["parameters"]["$defs"] = {str(n): {"properties": one} for n, one in enumerate([*both, {}])}
    assert len(json.dumps(fitted(published(GPT_OSS), [tool]))) < 20 * len(json.dumps(tool))


def test_a_refusal_that_no_repair_helps_is_the_templates_own():
    template = "{{ raise_exception('No secrets') if 'secret' in messages[-1].content }}" + CHATML
    with pytest.raises(TemplateError, match="No secrets"):
        text_of(template, [said("user", "secret")])


def test_calls_become_text_for_a_template_that_refuses_their_values():
    picky = "{% for m in messages %}{% for c in m.tool_calls %}"
    picky += "{{ raise_exception('No') if c.function.arguments.days }}{% endfor %}{% endfor %}"
    assert '"days": 3' in text_of(picky + TEMPLATES["hermes"], chats.with_calls(CALLS), TOOLS)


@pytest.mark.parametrize(("markup", "more"), [("control", ""), ("spelled", "<think>c</think>d")])
@pytest.mark.parametrize("name", published_templates())
def test_escaping_changes_no_text_that_is_not_a_control_token(name, markup, more):
    vocab, text = chats.vocab(markup), 'if a < b[0] && "<p>": [e]' + more
    calling = said("assistant", text, tool_calls=[chats.call("find", {"city": text})], reasoning_content=text)
    messages = [said("system", text), said("user", text), calling, said("tool", text), said("assistant", text)]
    request = ChatRequest([*messages, *QUESTION], [chats.tool("find", description=text, city={"enum": [text]})])
    guarded, trusting = (ChatFormat(vocab, published(name), special).prepare(request) for special in (False, True))
    assert guarded.text == trusting.text
