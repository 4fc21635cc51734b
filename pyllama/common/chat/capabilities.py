"""Learns what a template can show, by rendering small chats with it."""

import re
from functools import lru_cache
from typing import NamedTuple

from pyllama.common.chat.fields import Json
from pyllama.common.chat.images import PLACEHOLDERS, UNNUMBERED
from pyllama.common.chat.request import REASONING_KEYS
from pyllama.common.chat.templates import compiled, variables_of
from pyllama.core.chat.budget import TemplateLimitError
from pyllama.errors import TemplateError

HARMONY_HEADER = "<|start|>assistant"
SYSTEM = {"role": "system", "content": "Rule1"}
QUESTION = {"role": "user", "content": "Question1"}
ANSWER = {"role": "assistant", "content": "Answer1"}
RESULT = {"role": "tool", "content": "Result1"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Purpose1", "parameters": _PARAMETERS}}]
_ROLES = ("system", "user", "assistant", "tool")
_THOUGHT = dict.fromkeys(REASONING_KEYS, "Thought1")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "value1"}}}
_REASONING_PLACES = ("", "tool_plan", "thought", "content")
_PART_DEFAULTS = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}  # TranslateGemma's, as in llama.cpp
_TAG = re.compile(r"\s*(<[^\s<>]+>|\[[^\s\[\]]+\])")


class Capabilities(NamedTuple):
    """What a chat template supports and expects in any chat, as found by rendering small ones."""

    no_tools: tuple[()] | None = None  # its `tools` when there are none
    parts_for: tuple[str, ...] = ()  # the roles whose content must be a list
    part_variables: tuple[str, ...] = ()  # variables that it looks for in those parts
    needs_reasoning: bool = False  # every message of the assistant's must have some, if only an empty text
    reasoning_place: str = ""  # where it looks for reasoning, if not under the usual keys: a key, or "content"
    has_system: bool = True
    has_results: bool = True  # it shows the role "tool"
    has_channels: bool = False  # Harmony
    end_of_turn: str = ""  # the tag after an answer

    @property
    def wants_parts(self) -> bool:
        return bool(self.parts_for)

    def shaped(self, messages: list[Json], variables: Json | None = None) -> list[Json]:
        """The messages, with their content and reasoning in the template's form."""
        if self.needs_reasoning or self.reasoning_place:
            messages = [self._with_reasoning(one) if one["role"] == "assistant" else one for one in messages]
        if not self.parts_for:
            return messages
        more = {name: (variables or {}).get(name, _PART_DEFAULTS[name]) for name in self.part_variables}

        def parts(content: str | list[Json] | None) -> list[Json]:
            return [more | part for part in (content if isinstance(content, list) else [_text_part(content or "")])]

        return [one | {"content": parts(one["content"])} if one["role"] in self.parts_for else one for one in messages]

    def _with_reasoning(self, message: Json) -> Json:
        reasoning = message.get("reasoning_content")
        if not reasoning or not self.reasoning_place:
            return {"reasoning_content": ""} | message if self.needs_reasoning else message
        if self.reasoning_place != "content":
            return {self.reasoning_place: reasoning} | message
        text = [_text_part(message["content"])] if message["content"] else []
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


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
        return compiled(template)(capabilities.shaped(messages, variables), prompt, variables)
    except TemplateLimitError:
        raise
    except TemplateError:
        return ""


@lru_cache(maxsize=16)
def capabilities_of(template: str) -> Capabilities:
    in_parts = tuple(name for name in _PART_DEFAULTS if name in template)
    for capabilities in (
        Capabilities(),
        Capabilities(no_tools=()),
        Capabilities(parts_for=("user",), part_variables=in_parts) if in_parts else Capabilities(parts_for=_ROLES),
    ):
        if QUESTION["content"] in (asked := probed(template, capabilities, [QUESTION])):
            break
    else:
        return Capabilities()
    if not (answered := probed(template, capabilities, [QUESTION, ANSWER, QUESTION])):
        thinking = capabilities._replace(needs_reasoning=True)
        if answered := probed(template, thinking, [QUESTION, ANSWER, QUESTION]):
            capabilities = thinking
    tag = _TAG.match(answered.partition(ANSWER["content"])[2])
    return capabilities._replace(
        has_system=SYSTEM["content"] in probed(template, capabilities, [SYSTEM, QUESTION]),
        reasoning_place=_reasoning_place(template, capabilities) if variables_of(template) else "",
        has_results=RESULT["content"] in probed(template, capabilities, [QUESTION, ANSWER, RESULT]),
        has_channels=asked.endswith(HARMONY_HEADER) and (template == "gpt-oss" or "<|channel|>" in template),
        end_of_turn=tag[1] if tag else "",
    )


def _reasoning_place(template: str, capabilities: Capabilities) -> str:
    calling: list[Json] = [
        QUESTION,
        ANSWER | _THOUGHT | {"content": "", "tool_calls": [_CALL]},
        RESULT | {"tool_call_id": _CALL["id"]},
    ]
    for place in _REASONING_PLACES:
        for messages, tools in (([QUESTION, ANSWER | _THOUGHT], None), (calling, TOOLS)):
            trial = capabilities._replace(reasoning_place=place)
            text = probed(template, trial, messages, tools, False, {"enable_thinking": True})
            if "Thought1" in text and not re.search(r"""['"]Thought1""", text):  # and not as a printed list
                return place
    return ""


@lru_cache(maxsize=16)
def marking_template(template: str) -> str | None:
    """The template, changed to write a mark for each image among a user's parts. None if it knows no images."""
    asked = QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": QUESTION["content"]}]}
    for changed in (template.replace(one, UNNUMBERED) for one in PLACEHOLDERS if one in template):
        text = probed(changed, capabilities_of(template), [asked])
        if text.count(UNNUMBERED) == 1 and QUESTION["content"] in text and "'type'" not in text:
            return changed
    return None
