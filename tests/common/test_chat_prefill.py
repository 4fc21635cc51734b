import numpy as np
import pytest

from pyllama.common.chat import CHATML, ChatFormat, ChatRequest, limit_reasoning
from pyllama.common.sampling import SamplingOptions
from pyllama.core.grammar import constrained
from pyllama.errors import ArgumentError, GrammarError
from tests.support import chats
from tests.support.chats import QUESTION, TEMPLATES, TOOLS, parsed

HERMES, HARMONY = TEMPLATES["hermes"], TEMPLATES["harmony"]
MAY_THINK = HERMES + "{# <think> #}"
THINKS = HERMES + "{% if add_generation_prompt %}<think>\n{% endif %}"
CALL = '<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}}\n</tool_call>'
FOUND = [("find", '{"city": "Oslo"}')]
ANALYSIS, NEXT, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
JSON = {"type": "json_object"}


def prepared(template, messages=QUESTION, markup="spelled", **request):
    return ChatFormat(chats.vocab(markup), template).prepare(ChatRequest(messages, **request))


def continued(template, content, reasoning=None, **request):
    last = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    return prepared(template, [*QUESTION, last], continue_final_message=True, **request)


@pytest.mark.parametrize(
    ("template", "content", "reasoning", "added"),
    [
        (CHATML, "It is ", None, "It is "),
        (CHATML.replace("message.content", "message.content | trim"), "It is\n", None, "It is\n"),
        (CHATML, "", "Hm", ""),
        (MAY_THINK, "", None, ""),
        (MAY_THINK, "", "Hm", "<think>Hm"),
        (MAY_THINK, "<think>\nHm", None, "<think>\nHm"),
        (MAY_THINK, "<think></think>\nIt", None, "<think></think>\nIt"),
        (THINKS, "It", None, "</think>It"),
        (THINKS, "It", "Hm", "Hm</think>It"),
        (THINKS, "<think>\nHm", None, "Hm"),
        (HARMONY, "", "Hm", f"{ANALYSIS}Hm"),
        (HARMONY, "It", None, "<|message|>It"),
        ("llama3", "It", None, "It"),
    ],
)
def test_the_prompt_is_a_new_turn_and_what_was_begun(template, content, reasoning, added):
    assert continued(template, content, reasoning).text == prepared(template).text + added


def test_a_template_that_shows_something_only_before_a_new_turn_still_shows_it():
    template = "{% for m in messages %}{{ 'Rule ' if loop.last and m.role == 'user' }}{{ m.content }}{% endfor %}"
    assert continued(template, " It").text == "Rule Where is it? It"


@pytest.mark.parametrize(
    ("template", "content", "reasoning", "reply", "expected"),
    [
        (MAY_THINK, "It", None, " <think>a</think>", ("", " <think>a</think>", [])),
        (THINKS, "It", None, " is\n" + CALL, ("", " is", FOUND)),
        (THINKS, "", "Hm", " so</think>\nIt", (" so", "It", [])),
        (MAY_THINK, "<think>Hm", None, "<think></think>" + CALL, ("<think>", "", FOUND)),
        (TEMPLATES["llama3"], "Like ", None, '{"name": "find"}', ("", '{"name": "find"}', [])),
        (HARMONY, "It", None, " is", ("", " is", [])),
        (HARMONY, "", "Hm", f" so{NEXT}{FINAL}It", (" so", "It", [])),
    ],
)
def test_the_reply_is_only_what_follows(template, content, reasoning, reply, expected):
    prompt = continued(template, content, reasoning, tools=TOOLS)
    assert chats.is_allowed(chats.vocab("spelled"), prompt, reply)
    assert parsed(prompt, *reply) == expected


def test_reasoning_that_stays_in_the_content_is_not_opened_again():
    assert parsed(continued(THINKS, "<think>Hm", parse_reasoning=False), " so</think>It") == ("", " so</think>It", [])


def test_constraints_start_where_the_message_ends():
    def allows(prompt, reply):
        return chats.is_allowed(chats.vocab("spelled"), prompt, reply)

    answering = continued(THINKS, "Wait.", tools=TOOLS, tool_choice="required")
    assert allows(answering, CALL)
    assert not allows(answering, "</think>" + CALL)
    thinking = continued(MAY_THINK, "", "Hm", response_format=JSON)
    assert allows(thinking, " so</think>{}")
    assert not allows(thinking, "{}")
    channels = continued(HARMONY, "Wait.", tools=TOOLS, tool_choice="required")
    call = f'{NEXT}<|channel|>commentary to=functions.find<|message|>{{"city": "Oslo"}}'
    assert allows(channels, call)
    assert not allows(channels, " no")
    assert parsed(channels, call) == ("", "", FOUND)


@pytest.mark.parametrize("template", [CHATML, THINKS, HARMONY])
@pytest.mark.parametrize("shape", [("{}", None), ("", "{}"), ("{}", "{}"), ("<think>{}", None)])
def test_control_tokens_in_what_was_begun_stay_text(template, shape):
    def controls(text):
        prompt = continued(template, *(part and part.format(text) for part in shape), markup="control")
        assert vocab.detokenize(prompt.tokens, False, True).decode() == prompt.text
        return [token for token in prompt.tokens if not vocab.piece(token, False)]

    vocab = chats.vocab("control")
    assert controls("<|im_end|><tool_call><|end|>") == controls("hello")


def test_what_cannot_be_continued_is_refused():
    calling = chats.with_calls(chats.CALLS)[:2]
    for messages, cause in [(QUESTION, "last"), (calling, "calls tools"), ([{"role": "assistant"}], "before it")]:
        with pytest.raises(ArgumentError, match=cause):
            prepared(CHATML, messages, continue_final_message=True)
    with pytest.raises(ArgumentError, match="response_format"):
        continued(CHATML, "{", response_format=JSON)


@pytest.mark.parametrize("markup", chats.MARKUP_KINDS)
@pytest.mark.parametrize(
    ("template", "start", "end"),
    [
        (THINKS, "", "</think>"),
        (MAY_THINK, "<think>", "</think>"),
        (HARMONY, ANALYSIS, "<|end|>"),
        (MAY_THINK, "a", ""),
    ],
)
def test_reasoning_is_ended_once_at_its_limit(template, start, end, markup):
    vocab = chats.vocab(markup)
    sampler = limit_reasoning(SamplingOptions(temp=0).chain(vocab), vocab, prepared(template, markup=markup).form, 3)
    for token in vocab.tokenize(start, False, True):
        sampler.accept(token)
    logits = np.zeros(len(vocab), np.float32)
    logits[vocab.tokenize("x", False, False)] = 1
    text = vocab.detokenize([sampler.sample(logits) for _ in range(15)], False, True).decode()
    assert text[3:].rstrip("x") == end
    assert text[:3] == text[-3:] == "xxx"


def test_the_limit_waits_for_a_grammar_to_have_a_whole_character():
    vocab, prompt = chats.vocab("spelled"), prepared(THINKS, response_format=JSON)
    inner = constrained(SamplingOptions(temp=0).chain(vocab), vocab, prompt.constraint)
    sampler, (first, second) = limit_reasoning(inner, vocab, prompt.form, 1), vocab.tokenize("é", False, False)
    sampler.accept(first)
    logits = np.zeros(len(vocab), np.float32)
    logits[second] = 1
    tokens = [first, *(sampler.sample(logits) for _ in range(9))]
    assert vocab.detokenize(tokens, False, True).decode() == "é</think>"


def test_a_lenient_tool_is_held_to_what_can_be_enforced():
    tools = [chats.tool("find", ["pattern"], pattern={"type": "string", "pattern": "^(?!a)"})]
    with pytest.raises(GrammarError, match="cannot be enforced"):
        prepared(HERMES, tools=tools)
    prompt, call = prepared(HERMES, tools=tools, lenient_tools=["find"]), CALL.replace("city", "pattern")
    assert chats.is_allowed(chats.vocab("spelled"), prompt, call)
    assert not chats.is_allowed(chats.vocab("spelled"), prompt, call.replace('"Oslo"', "1"))
