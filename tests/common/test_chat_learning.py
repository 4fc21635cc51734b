"""A syntax that no model has is learnt from its template, and replies may stray from it as models' do."""

import json

import numpy as np
import pytest

from pyllama.common.chat import ChatFormat, ChatRequest, limit_reasoning
from pyllama.common.chat.literals import literal_as_json
from pyllama.common.chat.tool_capabilities import tool_capabilities_of
from pyllama.common.sampling import SamplingOptions
from pyllama.core.chat.template import ChatTemplate
from pyllama.core.grammar import constrained
from tests.support import chats, tiny
from tests.support.chats import CALLS, INVENTED, QUESTION, TEMPLATES, TOOLS, decoded, is_allowed, parsed

VOCAB = chats.vocab()
XML = TEMPLATES["qwen-xml"]
FIND = "<function=find>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
CALL, FOUND = "<tool_call>\n" + FIND, [("find", {"city": "Oslo"})]


def prepared(template, tools=TOOLS, vocab=VOCAB, **request):
    return ChatFormat(vocab, template).prepare(ChatRequest(QUESTION, tools, **request))


def read(prompt, reply):
    """What the parser gives for a reply that the grammar allows."""
    assert is_allowed(VOCAB, prompt, reply)
    reasoning, content, calls = whole = parsed(prompt, reply)
    assert parsed(prompt, *reply) == whole
    return reasoning, content, decoded(calls)


def written(template, message):
    turn = ChatTemplate(template).render([message], False, tools=None).partition("assistant")[2]
    return turn.removeprefix("<|end_header_id|>").removesuffix("<|im_end|>")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", INVENTED)
def test_calls_in_a_new_syntax_are_allowed_and_parsed_back(name, choice):
    prompt, reply = prepared(INVENTED[name], tool_choice=choice), written(INVENTED[name], calling(CALLS))
    assert "<tool_call>" not in prompt.text
    assert read(prompt, reply) == ("", "", CALLS)
    assert not is_allowed(VOCAB, prompt, reply.replace("code", "cod"))
    for length in range(len(reply)):
        _, content, calls = parsed(prompt, reply[:length])
        assert content == ("" if calls or choice == "required" else reply[:length]), reply[:length]


def calling(calls):
    return chats.with_calls(calls, as_text=False)[1]


@pytest.mark.parametrize("name", TEMPLATES | INVENTED)
def test_arguments_come_in_any_order_but_once_and_with_those_required(name):
    template = (TEMPLATES | INVENTED)[name]
    prompt, write = prepared(template), tool_capabilities_of(template).syntax.write
    arguments = {"exact": False, "city": "Oslo", "days": 2}
    reply = write([chats.call("find", arguments)])
    assert read(prompt, reply) == ("", "", [("find", arguments)])
    assert not is_allowed(VOCAB, prompt, write([chats.call("find", {"days": 2})]))
    assert not is_allowed(VOCAB, prompt, reply.replace("exact", "days").replace("false", "1"))


def test_reasoning_and_answers_in_sections_are_learnt():
    template = INVENTED["sections"]
    thought = {"reasoning_content": "Hm."}
    answer = written(template, {"role": "assistant", "content": "Yes"} | thought)
    assert read(prepared(template), answer) == ("Hm.", "Yes", [])
    assert parsed(prepared(template, ()), answer) == ("Hm.", "Yes", [])
    assert read(prepared(template), written(template, calling(CALLS) | thought)) == ("Hm.", "", CALLS)
    as_json = prepared(template, (), response_format={"type": "json_object"})
    assert read(as_json, answer.replace("Yes", "{}")) == ("Hm.", "{}", [])
    assert not is_allowed(VOCAB, as_json, answer)


@pytest.mark.parametrize(
    "template",
    [
        XML.replace("{{ m.content", "{{ '<mull>' + m.reasoning + '</mull>' if m.reasoning }}{{ m.content") + "<mull>",
        XML + "{{ '<mull>' if add_generation_prompt }}{# cut at </mull> #}",
    ],
    ids=["shown in past turns", "only opened"],
)
def test_reasoning_tags_are_learnt(template):
    template = template.replace("{% endif %}<mull>", "<mull>{% endif %}")
    assert read(prepared(template), f"Hm.</mull>{CALL}") == ("Hm.", "", FOUND)
    assert prepared(template, reasoning=False).text.endswith("<mull></mull>")


THINKING = XML.removesuffix("{% endif %}") + "<think>\n{% endif %}{# </think> #}"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Hm.\n{CALL}", ("Hm.", "", FOUND)),
        (f"Hm.\n{CALL}\n{CALL}\n", ("Hm.", "", FOUND * 2)),
        (f"Or {CALL}? No.</think>Yes", (f"Or {CALL}? No.", "Yes", [])),
        ('Use <tool_call>{"name": "</think>Yes', ('Use <tool_call>{"name": "', "Yes", [])),
        ("Use <tool_call> tags.</think>Yes", ("Use <tool_call> tags.", "Yes", [])),
        (f"</think>Look:\n{FIND}", ("", "Look:", FOUND)),
        (f"</think>{CALL.replace(chr(10) + '</p', '</p').removesuffix('</tool_call>')}", ("", "", FOUND)),
    ],
)
def test_replies_that_stray_from_the_template_are_taken(reply, expected):
    assert read(prepared(THINKING), reply) == expected


@pytest.mark.parametrize("rest", [" or not", "</think>"])
def test_a_call_in_reasoning_is_not_made_unless_it_ends_the_reply(rest):
    assert parsed(prepared(THINKING), CALL + rest)[2] == []
    assert parsed(prepared(THINKING), CALL[:49]) == (CALL[:49], "", [])


def test_a_required_call_may_follow_one_short_line_after_reasoning():
    prompt = prepared(THINKING, tool_choice="required")
    assert read(prompt, f"</think>\n\nLet me look.\n{CALL}") == ("", "Let me look.", FOUND)
    assert not is_allowed(VOCAB, prompt, f"</think>{'a' * 400}{CALL}")
    assert not is_allowed(VOCAB, prepared(XML, tool_choice="required"), f"Let me look.\n{CALL}")


@pytest.mark.parametrize("answer", ['{"a":1}', '{"a": 1, "b":[1, 2]}'])
@pytest.mark.parametrize("around", ["{}", "```json\n{}\n```", "{}\n"])
def test_an_answer_in_json_may_be_compact_or_fenced(answer, around):
    prompt = prepared(tiny.TEMPLATE, (), response_format={"type": "json_object"})
    assert read(prompt, around.format(answer)) == ("", answer, [])


LISTS_TOOLS = (
    "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


def test_a_template_that_only_lists_tools_gets_its_models_calls():
    prompt = ChatFormat(VOCAB, LISTS_TOOLS).prepare(ChatRequest(chats.with_calls(FOUND), TOOLS))
    assert '<|tool_call_start|>[find(city="Oslo")]<|tool_call_end|>' in prompt.text
    assert read(prompt, "<|tool_call_start|>[find(exact=True, city='Oslo')]<|tool_call_end|>")[2] == [
        ("find", {"exact": True, "city": "Oslo"})
    ]


def test_a_function_that_was_not_offered_is_not_forced_onto_one_that_was():
    reply = "<|tool_call_start|>[reboot(now=True)]<|tool_call_end|>"
    assert read(prepared(LISTS_TOOLS), reply) == ("", "", [("reboot", {"now": True})])
    assert not is_allowed(VOCAB, prepared(LISTS_TOOLS), reply.replace("reboot", "find"))
    assert not is_allowed(VOCAB, prepared(LISTS_TOOLS, tool_choice="required"), reply)


def test_a_syntax_that_cannot_be_learnt_is_logged(caplog):
    prompt = prepared(LISTS_TOOLS.replace("List of tools", "Tools"))
    assert "<tool_call>" in prompt.text
    assert "does not show how a call is written" in caplog.text


def test_a_template_may_print_an_id_that_holds_the_name():
    template = TEMPLATES["mistral"].replace("[TOOL_CALLS]{{ f.name }}", "<do>{{ c.id }}")
    prompt = ChatFormat(VOCAB, template).prepare(ChatRequest(chats.with_calls(FOUND), TOOLS))
    assert '<do>functions.find:0[ARGS]{"city": "Oslo"}' in prompt.text
    assert read(prompt, '<do>functions.find:1[ARGS]{"city": "Oslo"}') == ("", "", FOUND)


def test_a_variable_can_choose_the_syntax():
    template = "{% if form == 'tags' %}" + XML + "{% else %}" + TEMPLATES["hermes"] + "{% endif %}"
    assert read(prepared(template, arguments={"form": "tags"}), CALL) == ("", "", FOUND)
    assert not is_allowed(VOCAB, prepared(template), CALL)


def test_a_set_of_tools_is_compiled_once():
    assert prepared(XML).constraint is prepared(XML, json.loads(json.dumps(TOOLS))).constraint
    assert prepared(XML).constraint != prepared(XML, TOOLS[:1]).constraint


@pytest.mark.parametrize(
    "value", [{"it's": ['"', "'\"", "\\", "\n\t\x00\x7f", "é\u2028🦙\U000e0001"]}, [None, True, -1.5e-7, {}, [[]]]]
)
def test_pythons_literals_are_read(value):
    for text in (repr(value), ascii(value), json.dumps(value, indent=1)):
        assert json.loads(literal_as_json(text)) == value


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "mistral", "key-value"])
@pytest.mark.parametrize("vocab", [VOCAB, chats.vocab("user-defined")])
def test_reasoning_may_show_how_a_call_is_written(name, vocab):
    template = (TEMPLATES | INVENTED)[name] + "{# <think> #}"
    example = tool_capabilities_of(template).syntax.write([chats.call("example", {"a": 1})])
    prompt, reply = prepared(template, vocab=vocab), f"<think>It is {example}, but no.</think>Yes"
    assert is_allowed(vocab, prompt, reply)
    assert parsed(prompt, reply) == (f"It is {example}, but no.", "Yes", [])


@pytest.mark.parametrize(
    ("rest", "calls"), [("<|im_end|>", FOUND), (f"\n{CALL}<|im_end|>", FOUND * 2), ("a" * 200, [])]
)
def test_a_reasoning_budget_waits_for_the_end_of_a_call(rest, calls):
    vocab = chats.vocab("user-defined")
    prompt = prepared(THINKING, vocab=vocab)
    sampler = constrained(SamplingOptions(temp=0).chain(vocab), vocab, prompt.constraint)
    sampler, logits = limit_reasoning(sampler, vocab, prompt.form, 36), 9 * np.eye(len(vocab), dtype=np.float32)
    picked = [sampler.sample(logits[token]) for token in vocab.tokenize(CALL + rest, False, True)]
    text = b"".join(vocab.piece(token, False) for token in picked).decode()
    assert (text.startswith(CALL), "</think>" in text) == (True, not calls)
    assert decoded(parsed(prompt, text)[2]) == calls


def test_a_call_may_end_reasoning_that_is_a_section():
    shown = "<mull>{{ m.reasoning_content }}</mull>{% if m.content %}<say>{{ m.content }}</say>{% endif %}"
    calls = "{% for c in m.tool_calls or () %}<do>" + OBJECT + "</do>{% endfor %}"
    prompt = prepared(turns(f"<s>bot: {shown}{calls}", "{{ '<s>bot: <mull>' if add_generation_prompt }}"))
    found = [("find", {"city": "a, b", "days": 2})]
    assert read(prompt, f"Hm.<do>{IN_JSON}</do>") == read(prompt, f"Hm.</mull><do>{IN_JSON}</do>") == ("Hm.", "", found)
    assert read(prompt, f"<do>{IN_JSON}</do></mull><say>No</say>") == (f"<do>{IN_JSON}</do>", "No", [])


def test_a_sentence_that_begins_with_a_functions_name_is_no_call():
    call = "{% for c in m.tool_calls or () %}{{ c.function.name }}\n{{ c.function.arguments | tojson }}{% endfor %}"
    prompt = prepared(turns("<s>bot: {{ m.content or '' }}" + call, "{{ '<s>bot: ' if add_generation_prompt }}"))
    assert read(prompt, "find it yourself") == ("", "find it yourself", [])
    assert read(prompt, 'find\n{"city": "Oslo"}') == ("", "", FOUND)


def turns(assistant, prompt):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}" + assistant + "{% else %}"
        "<s>{{ m.role }}: {{ m.content }}{% endif %}<|im_end|>{% endfor %}" + prompt
    )


@pytest.mark.parametrize(
    ("assistant", "prompt"),
    [
        ("<s>assistant: {{ m.content }}", "{{ '<s>model: ' if add_generation_prompt }}"),
        ("<s>assistant: {{ m.content }}", ""),
        ('<s>bot: "{{ m.content }}"', "{{ '<s>bot: ' if add_generation_prompt }}"),
        ("<s>bot: {{ m.reasoning_content }} {{ m.content }}", "{{ '<s>bot: ' if add_generation_prompt }}"),
    ],
)
def test_a_past_turns_header_is_no_markup(assistant, prompt):
    template, reply = turns(assistant, prompt), 'The assistant: "ok"'
    assert parsed(prepared(template, ()), reply) == read(prepared(template), reply) == ("", reply, [])
    assert read(prepared(template, (), response_format={"type": "json_object"}), "{}") == ("", "{}", [])


def test_a_built_in_template_may_open_reasoning():
    assert parsed(prepared("bailing-think", ()), "Hm.</think>Yes") == ("Hm.", "Yes", [])


def test_reasoning_that_was_not_asked_for_is_reasoning():
    assert parsed(prepared(chats.THINKER, (), reasoning=False), "<think>Hm.</think>Yes") == ("Hm.", "Yes", [])


OBJECT = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
PYTHON = (
    "{{ c.function.name }}({% for k, v in c.function.arguments.items() %}"
    "{{ k }}=VALUE{{ ', ' if not loop.last }}{% endfor %})"
)
IN_JSON = '{"name": "find", "parameters": {"city": "a, b", "days": 2}}'


@pytest.mark.parametrize(
    ("opening", "call", "closing", "reply"),
    [
        ("[", PYTHON.replace("VALUE", "{{ v }}"), "]", '[find(city="a, b", days=2)]'),
        ("[", PYTHON.replace("VALUE", '"{{ v }}"'), "]", "[find(city='a, b', days=2)]"),
        ("<|in|>{{ m.content or '' }}<|out|>", OBJECT, "", IN_JSON),
        ("<|in|>{{ m.content or '' }}<|out|>", OBJECT, "", "<|in|><|out|>" + IN_JSON),
        ('{"calls": [', OBJECT, "]}", f'{{"calls": [{IN_JSON}]}}'),
    ],
)
def test_calls_are_taken_as_a_model_writes_them_where_its_template_is_loose(opening, call, closing, reply):
    calls = f"{opening}{{% for c in m.tool_calls %}}{call}{{{{ ', ' if not loop.last }}}}{{% endfor %}}{closing}"
    assistant = f"<s>bot: {{% if m.tool_calls %}}{calls}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    prompt = prepared(turns(assistant, "{{ '<s>bot: ' if add_generation_prompt }}"))
    assert read(prompt, reply) == ("", "", [("find", {"city": "a, b", "days": 2})])


@pytest.mark.parametrize(("schema", "text", "value"), [({"minLength": 1}, r"'it\'s\n'", "it's\n"), ({}, "'a'", "a")])
def test_a_literal_may_have_escapes_and_its_name_brackets(schema, text, value):
    prompt = prepared(LISTS_TOOLS, [chats.tool("f", **{"x[id]": {"type": "string"} | schema})])
    assert read(prompt, f"<|tool_call_start|>[f(x[id]={text})]<|tool_call_end|>")[2] == [("f", {"x[id]": value})]
