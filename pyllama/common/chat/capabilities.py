"""Learns what a template can show, and how its model writes calls, by rendering small chats with it."""

import re
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from pyllama.common.chat.images import PLACEHOLDERS, UNNUMBERED
from pyllama.common.chat.request import Json
from pyllama.common.chat.syntaxes import HARMONY, NEXT_MESSAGE, SYNTAXES, Syntax, as_json
from pyllama.common.chat.templates import compiled
from pyllama.core.chat.budget import TemplateLimitError
from pyllama.errors import TemplateError

_SYSTEM = {"role": "system", "content": "Rule1"}
_QUESTION = {"role": "user", "content": "Question1"}
_ANSWER = {"role": "assistant", "content": "Answer1"}
_RESULT = {"role": "tool", "content": "Result1"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Purpose1", "parameters": _PARAMETERS}}]
_TAG = re.compile(r"\s*(<[^\s<>]+>|\[[^\s\[\]]+\])")


class Capabilities(NamedTuple):
    """What a chat template supports and expects in any chat, as found by rendering small ones."""

    no_tools: tuple[()] | None = None  # its `tools` when there are none
    wants_parts: bool = False  # content must be a list
    has_system: bool = True
    has_many_systems: bool = True  # it shows more system messages than the first
    has_results: bool = True  # it shows the role "tool"
    has_channels: bool = False  # Harmony
    end_of_turn: str = ""  # the tag after an answer

    def shaped(self, messages: list[Json]) -> list[Json]:
        if not self.wants_parts:
            return messages
        return [
            one
            if isinstance(one["content"], list)
            else one | {"content": [{"type": "text", "text": one["content"] or ""}]}
            for one in messages
        ]


class ToolCapabilities(NamedTuple):
    """How a chat template writes tools and calls, if it has a syntax that pyllama knows."""

    syntax: Syntax
    lists_tools: bool
    no_content: str | None  # the content of a message that only calls
    wants_text: bool  # arguments must be JSON text
    has_parallel: bool = True
    has_preamble: bool = True  # calls are still shown if there is content too

    def shaped(self, message: Json) -> Json:
        """A message with calls."""
        calls = message["tool_calls"]
        if self.wants_text:
            calls = [
                c | {"function": c["function"] | {"arguments": as_json(c["function"]["arguments"])}} for c in calls
            ]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


def _shown(
    template: str, capabilities: Capabilities, messages: list[Json], tools: object = None, prompt: bool = True
) -> str:
    """Empty if the template refuses."""
    variables = {"tools": tools or capabilities.no_tools, "bos_token": "", "eos_token": "EOS"}
    try:
        return compiled(template)(capabilities.shaped(messages), prompt, variables)
    except TemplateLimitError:
        raise
    except TemplateError:
        return ""


@lru_cache(maxsize=16)
def capabilities_of(template: str) -> Capabilities:
    for capabilities in (Capabilities(), Capabilities(no_tools=()), Capabilities(wants_parts=True)):
        if _QUESTION["content"] in (asked := _shown(template, capabilities, [_QUESTION])):
            break
    else:
        return Capabilities()
    answered = _shown(template, capabilities, [_QUESTION, _ANSWER, _QUESTION])
    twice = _shown(template, capabilities, [_SYSTEM, _QUESTION, _ANSWER, _SYSTEM, _QUESTION])
    tag = _TAG.match(answered.partition(_ANSWER["content"])[2])
    return capabilities._replace(
        has_system=_SYSTEM["content"] in _shown(template, capabilities, [_SYSTEM, _QUESTION]),
        has_many_systems=twice.count(_SYSTEM["content"]) > 1,
        has_results=_RESULT["content"] in _shown(template, capabilities, [_QUESTION, _ANSWER, _RESULT]),
        has_channels=asked.endswith(NEXT_MESSAGE) and (template == "gpt-oss" or "<|channel|>" in template),
        end_of_turn=tag[1] if tag else "",
    )


@lru_cache(maxsize=16)
def marking_template(template: str) -> str | None:
    """The template, changed to write a mark for each image among a user's parts. None if it knows no images."""
    asked = _QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": _QUESTION["content"]}]}
    for changed in (template.replace(one, UNNUMBERED) for one in PLACEHOLDERS if one in template):
        text = _shown(changed, capabilities_of(template), [asked])
        if text.count(UNNUMBERED) == 1 and _QUESTION["content"] in text and "'type'" not in text:
            return changed
    return None


@lru_cache(maxsize=16)
def tool_capabilities_of(template: str) -> ToolCapabilities | None:
    """Detect a template's tool calling. None if calls and results have to be written into ordinary messages."""
    capabilities = capabilities_of(template)
    lists_tools = "Purpose1" in _shown(template, capabilities, [_QUESTION], _TOOLS)
    calls = [_call("value1", "123456789"), _call("value2", "987654321")]

    def shown(tools: ToolCapabilities, count: int, content: str = "") -> str:
        calling = tools.shaped({"role": "assistant", "content": content, "tool_calls": calls[:count]})
        results = [_RESULT | {"tool_call_id": call["id"]} for call in calls[:count]]
        text = _shown(template, capabilities, [_QUESTION, calling, *results], _TOOLS if lists_tools else None)
        return _squeezed(text.partition(_QUESTION["content"])[2])

    for wants_text, no_content in product((False, True), (None, "")):
        tools = ToolCapabilities(HARMONY, lists_tools, no_content, wants_text)
        text = shown(tools, 1)
        if "Result1" not in text or (no_content is None and "None" in text.partition("Result1")[0]):
            continue
        if syntax := _syntax_in(text, calls[0], capabilities):
            has_parallel, has_preamble = "value2" in shown(tools, 2), "value1" in shown(tools, 1, "Preamble1")
            return tools._replace(syntax=syntax, has_parallel=has_parallel, has_preamble=has_preamble)
    return None


def _call(value: str, call_id: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": "probe", "arguments": {"key": value}}}


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _syntax_in(text: str, call: Json, capabilities: Capabilities) -> Syntax | None:
    if capabilities.has_channels:
        return HARMONY if f"{HARMONY.start}probe" in text and '{"key":"value1"}' in text else None
    # DeepSeek-R1's template leaves out the closing after a single call.
    return next((s for s in SYNTAXES if s.hint + _squeezed(s.write([call]).removesuffix(s.closing)) in text), None)
