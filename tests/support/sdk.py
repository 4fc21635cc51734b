"""A quick server that can reason and call tools, and strict checks against the SDKs' types."""

import json
from functools import cache

from pydantic import BaseModel, TypeAdapter

from tests.support.chats import TEMPLATES
from tests.support.server import serving

TEMPLATE = (
    TEMPLATES["hermes"]
    .replace("<|end_header_id|>", ":")
    .replace(
        "{{ m.content or '' }}",
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}",
    )
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)
OSLO = {"type": "object", "properties": {"city": {"const": "Oslo"}, "days": {"const": 3}}, "required": ["city", "days"]}
# A grammar allows any order and spacing. This gives {"city":"Oslo","days":3}.
CITY_FIRST = {"logit_bias": {"c": 50, "<": 50, **dict.fromkeys([*" \t\r\n", "\n\n"], -50)}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CONTEXT = 1536
# Each changes a reply that has a seed and a temperature of 1.
SAMPLING = [
    {"seed": 2},
    {"temperature": 0},
    {"top_k": 1},
    {"top_p": 0.05},
    {"min_p": 0.9},
    {"repeat_penalty": 5},
    {"presence_penalty": 2},
    {"frequency_penalty": 2},
    {"logit_bias": {"A": 100}},
]


def reasoning_server(path):
    """A token is a byte, but for a few."""
    return serving("-m", path, "-a", "tiny", "-c", CONTEXT, "-np", 2, "-t", 1, "--chat-template", TEMPLATE)


def chat_tokens(server, messages, **fields):
    """How many tokens the same chat has on the chat route, which then holds them in the cache."""
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)
    return reply["usage"]["prompt_tokens"]


def named_events(server, path, **fields):
    """Each event's name must be its type."""
    response = server.http.post(path, json=fields | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        if text != ":":
            name, data = text.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


_adapter = cache(TypeAdapter)


def conforming(kind, data, *extras):
    """`data`, which has no field that the type lacks but for `extras`."""
    assert _unknown(_adapter(kind).validate_json(json.dumps(data), strict=True)) <= set(extras)
    return data


def _unknown(value):
    if isinstance(value, BaseModel):
        return set(value.model_extra or ()) | _unknown([getattr(value, name) for name in type(value).model_fields])
    return set().union(*map(_unknown, value)) if isinstance(value, list) else set()
