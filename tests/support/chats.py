"""Tools, chats, small templates in each syntax, and ways to put a reply to a prompt's parser and constraint."""

import json
from functools import cache
from itertools import product

import numpy as np

from pyllama.core.grammar import GrammarSampler
from pyllama.core.tokenizer import Vocab
from pyllama.errors import GrammarError
from pyllama.ggml.gguf.metadata import Metadata
from tests.support import tiny


def tool(name, required=(), description="Does a thing", **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def call(name, arguments, id="abcdefgh1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _of(type, **more):
    return {"type": type, "description": f"Some {type}", **more}


TOOLS = [
    tool("find", ["city"], city=_of("string"), days=_of("integer"), exact=_of("boolean")),
    tool("find_all", ["code"], code=_of("string"), tags=_of("array", items={"type": "string"}), at=_of("object")),
]
CALLS = [
    ("find", {"city": "São Paulo 🦙", "days": 3, "exact": True}),
    ("find_all", {"code": 'if a < b:\n  print("}\\n")', "tags": ["1", "</x>"], "at": {"x": -1.5}}),
]
QUESTION = [{"role": "user", "content": "Where is it?"}]


def with_calls(calls, content="", as_text=True):
    """A question, calls, and their results."""
    made = [
        call(name, json.dumps(given, ensure_ascii=False) if as_text else given, f"abcdefgh{i}")
        for i, (name, given) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"Result {i}"} for i, c in enumerate(made)]
    return [*QUESTION, {"role": "assistant", "content": content, "tool_calls": made}, *results]


# Every order of up to three roles, and one long chat, for the built-in formats.
_ROLES = ("system", "user", "assistant", "tool", "function", "model", "assistant_tool_call")
_ORDERS = [*(order for n in (1, 2, 3) for order in product(_ROLES, repeat=n)), (*_ROLES[:3], *_ROLES[:3], "user")]
ROLE_CHATS = [[(role, f" \n{{é{i}}}\u00a0\t") for i, role in enumerate(order)] for order in _ORDERS]
ROLE_CHATS += [[("system", ""), ("user", "")], [("system", " "), ("user", "a")]]


def _template(each, opening="", closing="", prompt=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}<|end_header_id|>{{ m.content or '' }}"
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{each}{{% endfor %}}"
        f"{closing}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant<|end_header_id|>{prompt}{{% endif %}}"
    )


_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON
_EACH = "{% for k, v in f.arguments.items() %}"
_DSML = (
    '<｜DSML｜invoke name="{{ f.name }}">\n' + _EACH + '<｜DSML｜parameter name="{{ k }}" string="'
    '{{ (v is string) | tojson }}">{{ v if v is string else v | tojson }}</｜DSML｜parameter>\n{% endfor %}'
    "</｜DSML｜invoke>\n"
)
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
TEMPLATES = {
    "hermes": _template("<tool_call>\n" + _OBJECT + "}\n</tool_call>\n"),
    "qwen-xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n" + _EACH + "<parameter={{ k }}>\n"
        "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>\n"
    ),
    "llama3": _template("{% if loop.first %}" + _OBJECT.replace('"arguments"', '"parameters"') + "}{% endif %}"),
    "llama3-function": _template("<function={{ f.name }}>" + _JSON + "</function>"),
    "mistral-list": _template(_OBJECT + ', "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}', "[TOOL_CALLS][", "]"),
    "mistral": _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON),
    "mistral-id": _template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    "deepseek": _template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", *_DEEPSEEK
    ),
    "deepseek-r1": _template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ f.arguments + '' }}\n```<｜tool▁call▁end｜>",
        *_DEEPSEEK,
    ),
    "deepseek-dsml": _template(_DSML, "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"),
    "harmony": (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
        "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + _JSON
        + "<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
_VALUE = "{{ v if v is string else v | tojson }}"
_COMMA = "{{ '' if loop.last else ',' }}{% endfor %}"
_LITERAL = (
    "{% macro literal(v) %}{% if v is string %}<|q|>{{ v }}<|q|>"
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k if k.isalnum() else k | tojson }}:{{ literal(x) }}"
    + _COMMA
    + "}{% elif v is sequence %}[{% for x in v %}{{ literal(x) }}"
    + _COMMA
    + "]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro tag(k, v) %}<:{{ k }}>{% if v is mapping %}{% for n, x in v.items() %}{{ tag(n, x) }}{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for x in v %}{{ tag('li', x) }}{% endfor %}"
    "{% else %}" + _VALUE + "{% endif %}<:/{{ k }}>{% endmacro %}"
)
_WRAPPED = "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
_SECTIONS = (
    "{{ tools | tojson }}{% for m in messages %}<|by|>{{ m.role }}{% if m.role != 'assistant' %} {{ m.content }}"
    "{% else %}{% if m.reasoning_content %}<|aside|>{{ m.reasoning_content }}<|over|><|by|>assistant{% endif %}"
    "{% for c in m.tool_calls or () %}{% set f = c.function %}<|use|>{{ f.name }}#{{ loop.index }}<|with|>"
    + _JSON
    + "{{ '' if loop.last else '<|over|><|by|>assistant' }}{% else %}<|say|>{{ m.content }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|by|>assistant{% endif %}"
)
# Each stands for a kind of syntax, and is no model's.
INVENTED = {
    "key-value": _template(
        "<act>{{ f.name }}" + _EACH + "<k>{{ k }}</k><v>" + _VALUE + "</v>{% endfor %}</act>", "<acts>", "</acts>"
    ),
    "typed-tags": _template(
        "(do {{ f.name }})" + _EACH + "<in {{ k }}|"
        "{{ 'text' if v is string else 'flag' if v is boolean else 'data' }}>" + _VALUE + "</in>{% endfor %}(done)"
    ),
    "cdata": _template('<fn id="{{ f.name }}">' + _EACH + '<p id="{{ k }}">' + _WRAPPED + "</p>{% endfor %}</fn>\n"),
    "entities": _template(
        '<fn id="{{ f.name }}">' + _EACH + '<p id="{{ k }}">{{ v | e if v is string else v | tojson }}</p>'
        "{% endfor %}</fn>"
    ),
    "nested-tags": _NESTED + _template("<do {{ f.name }}>" + _EACH + "{{ tag(k, v) }}{% endfor %}</do>"),
    "own-quotes": _LITERAL + _template("<|do|>{{ f.name }}{{ literal(f.arguments) }}<|done|>"),
    "pythonic": _template(
        "{{ f.name }}(" + _EACH + "{{ k }}={{ v | tojson }}" + _COMMA + "){{ '' if loop.last else ', ' }}", "[", "]"
    ),
    "quoted-values": _template("<do {{ f.name }}>" + _EACH + "<k>{{ k }}</k>{{ v | tojson }}<.>{% endfor %}</do>"),
    "name-as-key": _template('{"{{ f.name }}": ' + _JSON + "}{{ '' if loop.last else ', ' }}", "CALLS [", "]"),
    "name-last": _template('<do>{"input": ' + _JSON + ', "tool": "{{ f.name }}"}</do>'),
    "sections": _SECTIONS,
}  # fmt: skip
NEWER_NAMES = {"granite-4.1": "granite-4.0", "hunyuan-vl": "hunyuan-ocr"}  # in llama.cpp 1.0, and in build 9222
THINKER = TEMPLATES["hermes"] + "{% if enable_thinking is false %}<think></think>{% endif %}"
BEGINS_THINKING = TEMPLATES["hermes"] + "<think>\n\n"  # Jinja drops a last line end

MARKUP = (
    "<tool_call> </tool_call> <think> </think> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] ｜DSML｜ "
    "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> "
    "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
)
_TYPES = {"control": 3, "user-defined": 4}
MARKUP_KINDS = ("spelled", *_TYPES)


@cache
def vocab(markup="spelled", add_bos=False, texts=MARKUP):
    """Bytes, tiny's control tokens, and the markup as tokens of that kind."""
    more = [text for text in texts.split() if text not in tiny.CONTROL] if markup in _TYPES else []
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*tiny.CONTROL, *tiny.byte_letters(), "AA", *more],
        "token_type": np.array([3] * 3 + [1] * 257 + [_TYPES.get(markup)] * len(more)),
        "merges": ["A A"],
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": add_bos,
        "clean_spaces": False,
    }
    return Vocab(Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items()}))


def is_allowed(vocab, prompt, reply):
    """Whether the constraint takes the reply, and lets it end there."""
    sampler = GrammarSampler(vocab, prompt.constraint)
    try:
        for token in vocab.tokenize(reply, False, True):
            sampler.accept(token)
    except GrammarError:
        return False
    return sampler.allows(vocab.eos)


def as_generated(vocab, prompt, reply):
    """The pieces of text that the generation loop would give."""
    tokens = vocab.tokenize(reply, False, True)
    return b"".join(vocab.piece(token, token in prompt.shown) for token in tokens).decode()


def parsed(prompt, *pieces):
    """The reasoning, content, and each call's name and arguments. The deltas must join to the message."""
    parser, joined = prompt.parser(), {"role": "assistant", "content": None}
    for delta in [d for piece in pieces for d in parser.push(piece)] + parser.push("", last=True):
        ((field, value),) = delta.items()
        if field != "tool_calls":
            joined[field] = (joined.get(field) or "") + value
            continue
        (part,), calls = value, joined.setdefault(field, [])
        if part.pop("index") == len(calls):
            calls.append(part)
        else:
            assert part == {"function": {"arguments": part["function"]["arguments"]}}
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    message = parser.message()
    assert message == joined | ({} if "tool_calls" in joined else {"content": joined["content"] or ""})
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"] or "", calls


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
