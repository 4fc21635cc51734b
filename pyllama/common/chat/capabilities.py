"""Learns what a template can show, by rendering small chats with it."""

import re
from functools import lru_cache
from typing import NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.images import PLACEHOLDERS, UNNUMBERED
from pyllama.common.chat.syntaxes import NEXT_MESSAGE
from pyllama.common.chat.templates import compiled
from pyllama.core.chat.budget import TemplateLimitError
from pyllama.errors import TemplateError

SYSTEM = {"role": "system", "content": "Rule1"}
QUESTION = {"role": "user", "content": "Question1"}
ANSWER = {"role": "assistant", "content": "Answer1"}
RESULT = {"role": "tool", "content": "Result1"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Purpose1", "parameters": _PARAMETERS}}]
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


def probed(
    template: str,
    capabilities: Capabilities,
    messages: list[Json],
    tools: object = None,
    prompt: bool = True,
    more: Json | None = None,
) -> str:
    """Render a probe chat, with `more` variables. Empty if the template refuses."""
    variables = {"tools": tools or capabilities.no_tools, "bos_token": "", "eos_token": "EOS"} | (more or {})
    try:
        return compiled(template)(capabilities.shaped(messages), prompt, variables)
    except TemplateLimitError:
        raise
    except TemplateError:
        return ""


@lru_cache(maxsize=16)
def capabilities_of(template: str) -> Capabilities:
    for capabilities in (Capabilities(), Capabilities(no_tools=()), Capabilities(wants_parts=True)):
        if QUESTION["content"] in (asked := probed(template, capabilities, [QUESTION])):
            break
    else:
        return Capabilities()
    answered = probed(template, capabilities, [QUESTION, ANSWER, QUESTION])
    twice = probed(template, capabilities, [SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION])
    tag = _TAG.match(answered.partition(ANSWER["content"])[2])
    return capabilities._replace(
        has_system=SYSTEM["content"] in probed(template, capabilities, [SYSTEM, QUESTION]),
        has_many_systems=twice.count(SYSTEM["content"]) > 1,
        has_results=RESULT["content"] in probed(template, capabilities, [QUESTION, ANSWER, RESULT]),
        has_channels=asked.endswith(NEXT_MESSAGE) and (template == "gpt-oss" or "<|channel|>" in template),
        end_of_turn=tag[1] if tag else "",
    )


@lru_cache(maxsize=16)
def marking_template(template: str) -> str | None:
    """The template, changed to write a mark for each image among a user's parts. None if it knows no images."""
    asked = QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": QUESTION["content"]}]}
    for changed in (template.replace(one, UNNUMBERED) for one in PLACEHOLDERS if one in template):
        text = probed(changed, capabilities_of(template), [asked])
        if text.count(UNNUMBERED) == 1 and QUESTION["content"] in text and "'type'" not in text:
            return changed
    return None
